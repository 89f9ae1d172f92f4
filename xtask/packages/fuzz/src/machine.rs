//! The files of `/proc` and `/sys`, cgroups included.

use std::path::PathBuf;
use std::{env, fs, process};

use memory_numa::Topology;
use memory_telemetry::Inventory;

/// An input is the contents of these files, with a form feed between them. An empty one is missing.
const FILES: [&str; 33] = [
    "proc/meminfo",
    "proc/self/cgroup",
    "proc/self/mountinfo",
    "proc/self/status",
    "sys/fs/cgroup/memory.max",
    "sys/fs/cgroup/job/memory.max",
    "sys/fs/cgroup/job/memory.high",
    "sys/fs/cgroup/job/memory.current",
    "sys/fs/cgroup/job/memory.stat",
    "sys/fs/cgroup/job/cpuset.mems.effective",
    "sys/devices/system/node/online",
    "sys/devices/system/node/has_memory",
    "sys/devices/system/node/node0/meminfo",
    "sys/devices/system/node/node0/cpulist",
    "sys/devices/system/node/node0/distance",
    "sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages",
    "sys/devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages",
    "sys/devices/system/node/node1/meminfo",
    "sys/devices/system/node/node1/cpumap",
    "sys/devices/system/node/node1/distance",
    "proc/self/cpuset",
    "proc/mounts",
    "sys/fs/cgroup/memory/memory.limit_in_bytes",
    "sys/fs/cgroup/memory/memory.usage_in_bytes",
    "sys/fs/cgroup/memory/memory.stat",
    "sys/fs/cgroup/cpu set/cpuset.mems",
    "sys/devices/system/cpu/online",
    "sys/class/drm/card0/device/mem_info_vram_total",
    "sys/class/drm/card0/device/mem_info_vram_used",
    "sys/class/drm/card0/device/vendor",
    "sys/class/drm/card0/device/unique_id",
    "sys/class/drm/card0/device/uevent",
    "sys/bus/pci/devices/0000:3b:00.0/numa_node",
];

/// No figure is above its total, and the lists of nodes and CPUs are in order.
pub(crate) fn tree(input: &[u8]) -> bool {
    let root = write_tree(input);
    let (inventory, topology) = (Inventory::read(&root), Topology::read(&root));
    for node in topology.nodes() {
        assert!(node.cpus.is_sorted_by(|a, b| a < b));
        let nearest = topology.nearest_memory(node.id);
        assert!(nearest.is_none_or(|id| topology.node(id).is_some()));
    }
    assert!(topology.nodes().is_sorted_by(|a, b| a.id < b.id));
    fs::remove_dir_all(&root).unwrap();

    let inventory = inventory.unwrap();
    for resource in inventory.resources() {
        if let Some((available, total)) = resource.available_bytes.zip(resource.total_bytes) {
            assert!(available <= total, "{resource:?}");
        }
    }
    inventory.host().total_bytes.is_some()
}

fn write_tree(input: &[u8]) -> PathBuf {
    let root = env::temp_dir().join(format!("memory-fuzz-{}", process::id()));
    fs::create_dir_all(root.join("proc")).unwrap();
    let contents = input.split(|&byte| byte == b'\x0c');
    for (file, content) in FILES.iter().zip(contents).filter(|it| !it.1.is_empty()) {
        let path = root.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    root
}
