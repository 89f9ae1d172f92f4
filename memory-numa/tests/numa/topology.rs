use std::fs;

use memory_numa::Topology;
use tempfile::TempDir;

const GIB: u64 = 1 << 30;

/// A captured machine, built file by file.
struct Tree(TempDir);

impl Tree {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn file(self, path: &str, text: &str) -> Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    fn nodes_file(self, path: &str, text: &str) -> Self {
        self.file(&format!("sys/devices/system/node/{path}"), text)
    }

    fn node(self, id: u16, cpus: &str, gib: u64, distances: &str) -> Self {
        let kib = gib << 20;
        let meminfo = format!("\nNode {id} MemTotal: {kib} kB\nNode {id} MemFree: {kib} kB");
        self.nodes_file(&format!("node{id}/cpulist"), cpus)
            .nodes_file(&format!("node{id}/meminfo"), &meminfo)
            .nodes_file(&format!("node{id}/distance"), distances)
    }

    /// Node 1 has no memory, and node 2 no CPUs.
    fn three_nodes() -> Self {
        Self::new()
            .node(0, "0-1", 4, "10 30 20")
            .node(1, "2,5", 0, "30 10 15")
            .node(2, "", 8, "20 15 10")
    }

    fn read(&self) -> Topology {
        Topology::read(self.0.path())
    }
}

fn ids(topology: &Topology) -> Vec<u16> {
    topology.nodes().iter().map(|node| node.id).collect()
}

#[test]
fn n1_distance_columns_follow_the_online_nodes() {
    let tree = Tree::new()
        .nodes_file("online", "0-1,3-9,33")
        .node(3, "0", 1, "20 21 10 24 25 26 27 28 29 53")
        .node(33, "1", 1, "10 20");
    let topology = tree.read();
    assert_eq!(ids(&topology), [0, 1, 3, 4, 5, 6, 7, 8, 9, 33]);
    let distances = &topology.node(3).unwrap().distances;
    assert_eq!((distances[&1], distances[&3], distances[&33]), (21, 10, 53));
    assert!(topology.node(33).unwrap().distances.is_empty());
    assert_eq!(topology.node(4).unwrap().total_bytes, None);
}

#[test]
fn n1_a_machine_may_lack_node_0_and_the_online_file() {
    let topology = Tree::new()
        .node(12, "1", 1, "40 10")
        .node(2, "0", 1, "10 40")
        .read();
    assert_eq!(ids(&topology), [2, 12]);
    assert_eq!(topology.node(2).unwrap().distances[&12], 40);
    assert_eq!(topology.nearest_memory(0), None);
}

#[test]
fn n1_a_kernel_without_numa_is_one_node() {
    let topology = Tree::new()
        .file("proc/meminfo", "MemTotal: 1048576 kB\nMemAvailable: 512 kB")
        .file("sys/devices/system/cpu/online", "0-2")
        .read();
    let [node] = topology.nodes() else {
        panic!("{topology:?}")
    };
    assert_eq!((node.id, &node.cpus[..]), (0, &[0, 1, 2][..]));
    assert_eq!(
        (node.total_bytes, node.available_bytes),
        (Some(GIB), Some(512 << 10))
    );
    assert_eq!(topology.allowed_nodes(), [0]);
}

#[test]
fn n2_nodes_without_memory_or_cpus_are_listed_and_local_is_the_nearest_memory() {
    let topology = Tree::three_nodes().read();
    assert_eq!(ids(&topology), [0, 1, 2]);
    assert!(!topology.node(1).unwrap().has_memory());
    assert!(topology.node(2).unwrap().cpus.is_empty());
    assert_eq!(topology.node_of_cpu(5), Some(1));
    assert_eq!(
        [0, 1, 2].map(|id| topology.nearest_memory(id)),
        [Some(0), Some(2), Some(2)]
    );
}

#[test]
fn n2_cpus_are_read_from_the_mask_when_there_is_no_list() {
    let topology = Tree::new()
        .nodes_file("node0/cpumap", "1,00000000,80000005")
        .read();
    assert_eq!(topology.nodes()[0].cpus, [0, 2, 31, 64]);
}

#[test]
fn n3_a_device_on_node_minus_one_is_on_no_node() {
    let tree = Tree::three_nodes()
        .file("sys/bus/pci/devices/0000:01:00.0/numa_node", "-1")
        .file("sys/bus/pci/devices/0000:3b:00.0/numa_node", "1");
    let topology = tree.read();
    for unknown in ["0000:01:00.0", "0000:02:00.0", "../0000:3b:00.0", ""] {
        assert_eq!(topology.node_of_pci(unknown), None, "{unknown}");
    }
    for spelling in ["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0"] {
        assert_eq!(topology.node_of_pci(spelling), Some(1), "{spelling}");
    }
    let memory_near = |address| memory_os::memory_node_near_pci(tree.0.path(), address);
    assert_eq!(
        (memory_near("3b:00.0"), memory_near("01:00.0")),
        (Some(2), None)
    );
}

#[test]
fn the_cpuset_narrows_what_is_allowed_and_what_is_local() {
    let status = "Cpus_allowed_list:\t1-2\nMems_allowed_list:\t0";
    let topology = Tree::three_nodes().file("proc/self/status", status).read();
    assert_eq!(topology.allowed_nodes(), [0]);
    assert_eq!(topology.allowed_cpus(), [1, 2]);
    assert_eq!(topology.nearest_memory(1), Some(0));
}

#[test]
fn c5_a_nodes_available_figure_is_capped_by_the_container() {
    let topology = Tree::new()
        .node(0, "0", 692, "10")
        .file("proc/self/cgroup", "0::/")
        .file("sys/fs/cgroup/memory.max", &(150 * GIB).to_string())
        .file("sys/fs/cgroup/memory.current", &GIB.to_string())
        .read();
    let node = &topology.nodes()[0];
    assert_eq!(
        (node.total_bytes, node.available_bytes),
        (Some(692 * GIB), Some(149 * GIB))
    );
}

#[test]
fn huge_page_pools_are_listed_by_size() {
    let topology = Tree::new()
        .nodes_file("node0/hugepages/hugepages-1048576kB/nr_hugepages", "2")
        .nodes_file("node0/hugepages/hugepages-2048kB/nr_hugepages", "8")
        .nodes_file("node0/hugepages/hugepages-2048kB/free_hugepages", "5")
        .read();
    let pools = topology.nodes()[0].huge_pages.iter();
    let pools: Vec<_> = pools
        .map(|p| (p.page_bytes, p.total_pages, p.free_pages))
        .collect();
    assert_eq!(pools, [(2 << 20, Some(8), Some(5)), (GIB, Some(2), None)]);
}

#[test]
fn absurd_lists_are_unknown() {
    let topology = Tree::new()
        .nodes_file("online", "0-4294967295")
        .node(0, "9-3", 1, "ten")
        .read();
    assert_eq!(ids(&topology), [0]);
    assert!(topology.nodes()[0].cpus.is_empty() && topology.nodes()[0].distances.is_empty());
}
