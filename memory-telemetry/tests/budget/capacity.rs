//! The host, its nodes, a disk and the process, on made-up trees and on this machine.

use memory_core::ErrorKind;
use memory_telemetry::{
    CapacitySource, Inventory, MemoryResource, MemoryResourceKind, ProcessUsage,
};
use serde_json::json;

use crate::rig::{GIB, MIB, Tree, figures};

fn assert_host(tree: &Tree, total: u64, available: u64, source: CapacitySource) {
    let inventory = tree.inventory();
    assert_eq!(figures(inventory.host()), (Some(total), Some(available)));
    assert_eq!(inventory.host().capacity_source, source);
}

#[test]
fn c1_a_parents_limit_binds_a_cgroup_that_has_none() {
    let tree = Tree::with_memory(64 * GIB, 60 * GIB);
    tree.join("/pod/app")
        .put("sys/fs/cgroup/pod/app/memory.max", "max")
        .put("sys/fs/cgroup/pod/memory.max", 2 * GIB)
        .put("sys/fs/cgroup/pod/memory.current", 512 * MIB);
    assert_host(&tree, 2 * GIB, 1536 * MIB, CapacitySource::Cgroup);

    tree.put("sys/fs/cgroup/pod/app/memory.high", GIB)
        .put("sys/fs/cgroup/pod/app/memory.current", GIB + 1);
    assert_host(&tree, GIB, 0, CapacitySource::Cgroup);
}

#[test]
fn c2_the_hierarchy_with_the_memory_controller_counts() {
    let tree = Tree::with_memory(64 * GIB, 60 * GIB);
    let limit = "sys/fs/cgroup/memory/job/memory.limit_in_bytes";
    tree.put("proc/self/cgroup", "4:memory:/job\n0::/job")
        .put(
            "proc/self/mountinfo",
            "30 1 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
             31 1 0:27 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
        )
        .put("sys/fs/cgroup/unified/job/memory.max", GIB)
        .put(limit, 9_223_372_036_854_771_712u64);
    assert_host(&tree, 64 * GIB, 60 * GIB, CapacitySource::OperatingSystem);

    tree.put(limit, 4 * GIB)
        .put("sys/fs/cgroup/memory/job/memory.usage_in_bytes", GIB);
    assert_host(&tree, 4 * GIB, 3 * GIB, CapacitySource::Cgroup);
}

#[test]
fn c3_the_cgroup_is_found_under_a_sub_path_mount_and_in_the_hosts_namespace() {
    let tree = Tree::with_memory(64 * GIB, 60 * GIB);
    tree.join("/docker/abc")
        .put("sys/fs/cgroup/docker/abc/memory.max", 3 * GIB);
    assert_host(&tree, 3 * GIB, 3 * GIB, CapacitySource::Cgroup);

    let mount = "30 1 0:26 /docker/abc /run/cg rw - cgroup2 cgroup2 rw";
    tree.put("proc/self/mountinfo", mount)
        .put("run/cg/memory.max", GIB);
    assert_host(&tree, GIB, GIB, CapacitySource::Cgroup);
}

#[test]
fn c4_page_cache_is_available_and_shared_memory_is_not() {
    let tree = Tree::with_memory(512 * GIB, 400 * GIB);
    let cache = 689 * GIB / 10;
    let stat = |files: u64, shared: u64| {
        let (active, inactive) = (files / 3, files - files / 3);
        format!("file {cache}\nshmem {shared}\nactive_file {active}\ninactive_file {inactive}")
    };
    tree.join("/")
        .put("sys/fs/cgroup/memory.max", 70 * GIB)
        .put("sys/fs/cgroup/memory.current", cache + GIB)
        .put("sys/fs/cgroup/memory.stat", stat(cache, 0));
    assert_host(&tree, 70 * GIB, 69 * GIB, CapacitySource::Cgroup);

    tree.put("sys/fs/cgroup/memory.stat", stat(cache - 9 * GIB, 9 * GIB));
    assert_host(&tree, 70 * GIB, 60 * GIB, CapacitySource::Cgroup);
}

#[cfg(feature = "numa")]
#[test]
fn c5_a_nodes_available_figure_is_capped_by_the_hosts() {
    let tree = Tree::with_memory(1500 * GIB, 1400 * GIB);
    let (total, free) = (750 * MIB, 692 * MIB);
    let meminfo = format!("Node 3 MemTotal: {total} kB\nNode 3 MemFree: {free} kB");
    tree.join("/")
        .put("sys/fs/cgroup/memory.max", 150 * GIB)
        .put("sys/fs/cgroup/memory.current", 10 * GIB)
        .put("sys/devices/system/node/node3/meminfo", meminfo);
    let inventory = tree.inventory();
    let node = inventory.resource("numa:3").unwrap();
    assert_eq!(figures(node), (Some(750 * GIB), Some(140 * GIB)));
    assert!(node.is_host_memory());
}

#[test]
fn c6_without_mem_available_it_is_estimated_and_at_most_the_total() {
    let tree = Tree::empty();
    let meminfo = |free: u64| {
        format!(
            "MemTotal: 1000 kB\nMemFree: {free} kB\nActive(file): 30 kB\n\
             Inactive(file): 20 kB\nSReclaimable: 5 kB"
        )
    };
    let source = CapacitySource::OperatingSystem;
    assert_host(
        tree.put("proc/meminfo", meminfo(100)),
        1000 << 10,
        155 << 10,
        source,
    );
    assert_host(
        tree.put("proc/meminfo", meminfo(990)),
        1000 << 10,
        1000 << 10,
        source,
    );
}

#[test]
fn a_missing_file_makes_a_figure_unknown_and_the_reason_is_given() {
    let inventory = Tree::empty().put("proc/version", "Linux").inventory();
    assert_eq!(figures(inventory.host()), (None, None));
    assert_eq!(inventory.process(), ProcessUsage::default());
    for (probe, cause) in [("host", "proc/meminfo"), ("drm", "sys/class/drm")] {
        let failure = inventory.failures().iter().find(|f| f.probe == probe);
        assert!(failure.unwrap().reason.contains(cause), "{failure:?}");
    }
}

#[test]
fn a_folder_that_is_no_capture_is_refused() {
    let tree = Tree::empty();
    let message = |path| Inventory::read(path).unwrap_err().to_string();
    assert!(message(tree.root().join("absent")).contains("absent"));
    assert!(message(tree.root().into()).contains("neither `proc` nor `sys`"));
}

#[test]
fn the_processes_own_use_comes_from_its_status_and_its_cgroup() {
    let tree = Tree::with_memory(GIB, GIB);
    let status = "VmLck:\t 1 kB\nVmHWM:\t 90 kB\nVmRSS:\t 60 kB\nRssAnon:\t 30 kB\n\
                  RssFile:\t 20 kB\nRssShmem:\t 10 kB\nVmSwap:\t 2 kB\nHugetlbPages:\t 4 kB";
    tree.join("/")
        .put("proc/self/status", status)
        .put("sys/fs/cgroup/memory.current", 77);
    let expected = json!({
        "resident_bytes": 60 << 10, "peak_resident_bytes": 90 << 10, "anonymous_bytes": 40 << 10,
        "swapped_bytes": 2 << 10, "locked_bytes": 1 << 10, "huge_page_bytes": 4 << 10,
        "cgroup_bytes": 77,
    });
    assert_eq!(json!(tree.inventory().process()), expected);
}

#[test]
fn a_refresh_replaces_observed_figures_and_keeps_the_programs_own() {
    let folder = Tree::empty();
    for live in [
        MemoryResource::host(),
        MemoryResource::disk(folder.root()).unwrap(),
    ] {
        let mut stale = MemoryResource {
            total_bytes: Some(1),
            available_bytes: None,
            ..live.clone()
        };
        stale.refresh().unwrap();
        assert_eq!(stale.total_bytes, live.total_bytes);
        assert!(stale.available_bytes.is_some());

        let mut stated = live.with_capacity(10, Some(20));
        stated.refresh().unwrap();
        assert_eq!(figures(&stated), (Some(10), Some(10)));
        assert_eq!(stated.capacity_source, CapacitySource::User);
    }
}

#[test]
fn a_failed_refresh_leaves_the_figures_and_names_the_folder() {
    let folder = Tree::empty();
    let mut disk = MemoryResource::disk(folder.root()).unwrap();
    assert_eq!((&*disk.id, disk.kind), ("disk", MemoryResourceKind::Disk));
    let file = folder.put("file", "").root().join("file");
    assert_eq!(
        MemoryResource::disk(file).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );

    let before = disk.clone();
    drop(folder);
    assert!(disk.refresh().unwrap_err().to_string().contains(&disk.name));
    assert_eq!(disk, before);
}

#[test]
fn a_backends_name_gives_its_resource_or_the_reason() {
    for id in ["host", "disk"] {
        assert_eq!(MemoryResource::discover(id).unwrap().id, id);
    }
    for id in [
        "",
        "gpu:0",
        "numa:x",
        "cuda:-1",
        "pinned",
        "pinned:numa:0",
        "host:0",
    ] {
        let error = MemoryResource::discover(id).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{id}");
    }
    for id in ["numa:60000", "cuda:60000", "pinned:rocm:60000"] {
        let kind = MemoryResource::discover(id).unwrap_err().kind();
        assert!(matches!(
            kind,
            ErrorKind::Unavailable | ErrorKind::Unsupported
        ));
    }
}

#[test]
fn the_host_is_only_the_nodes_that_a_cpuset_allows() {
    let tree = Tree::with_memory(128 * GIB, 121 * GIB);
    tree.put("sys/devices/system/node/online", "0-2");
    for (node, total, free) in [(0, 64 * GIB, 60 * GIB), (1, 64 * GIB, 50 * GIB), (2, 0, 0)] {
        let (total, free) = (total >> 10, free >> 10);
        let meminfo = format!("Node {node} MemTotal: {total} kB\nNode {node} MemFree: {free} kB");
        tree.put(
            &format!("sys/devices/system/node/node{node}/meminfo"),
            meminfo,
        );
    }
    let host_with = |allowed: &str| {
        tree.put("proc/self/status", format!("Mems_allowed_list:\t{allowed}"));
        figures(tree.inventory().host())
    };
    assert_eq!(host_with("0"), (Some(64 * GIB), Some(60 * GIB)));
    assert_eq!(host_with("1-2"), (Some(64 * GIB), Some(50 * GIB)));
    assert_eq!(host_with("0-1"), (Some(128 * GIB), Some(121 * GIB)));
    tree.put("proc/meminfo", "MemTotal: 1048576 kB");
    assert_eq!(host_with("0"), (Some(GIB), Some(GIB)));
}
