use std::fs;

use memory_os::{CgroupVersion, HostCapacity};
use tempfile::TempDir;

const GIB: u64 = 1 << 30;
const MEMINFO: (&str, &str) = (
    "proc/meminfo",
    "MemTotal: 268435456 kB\nMemFree: 1024 kB\nMemAvailable: 209715200 kB\n",
);
const V2_MOUNT: (&str, &str) = (
    "proc/self/mountinfo",
    "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n",
);
const BOTH_MOUNTS: (&str, &str) = (
    "proc/self/mountinfo",
    "31 30 0:27 / /cg/unified rw - cgroup2 cgroup2 rw\n\
     32 30 0:28 / /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
     33 30 0:29 / /cg/memory rw - cgroup cgroup rw,memory\n",
);

fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

fn read(files: &[(&str, &str)]) -> HostCapacity {
    HostCapacity::read(tree(files).path())
}

fn gib(count: f64) -> String {
    ((count * GIB as f64) as u64).to_string()
}

#[test]
fn c1_a_parents_limit_counts_when_the_own_cgroup_has_none() {
    let host = read(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/pod/app\n"),
        ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
        ("sys/fs/cgroup/pod/app/memory.current", &gib(0.25)),
        ("sys/fs/cgroup/pod/memory.max", &gib(2.0)),
        ("sys/fs/cgroup/pod/memory.current", &gib(0.5)),
    ]);
    assert_eq!(
        (host.total, host.available),
        (Some(2 * GIB), Some(3 * GIB / 2))
    );
    assert!(host.limited_by_cgroup);
    assert!(host.tightest.unwrap().folder.ends_with("pod"));
}

#[test]
fn the_total_and_the_headroom_can_come_from_different_levels() {
    let host = read(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/pod/app\n"),
        ("sys/fs/cgroup/pod/app/memory.max", &gib(3.0)),
        ("sys/fs/cgroup/pod/app/memory.high", &gib(1.0)),
        ("sys/fs/cgroup/pod/app/memory.current", "0"),
        ("sys/fs/cgroup/pod/memory.high", &gib(4.0)),
        ("sys/fs/cgroup/pod/memory.current", &gib(4.5)),
    ]);
    assert_eq!((host.total, host.available), (Some(GIB), Some(0)));
}

#[test]
fn c2_the_hierarchy_with_the_memory_controller_counts() {
    let with_limit = |limit| {
        read(&[
            MEMINFO,
            BOTH_MOUNTS,
            (
                "proc/self/cgroup",
                "4:memory:/job\n2:cpu,cpuacct:/\n0::/job\n",
            ),
            ("cg/unified/job/memory.max", &gib(1.0)),
            ("cg/memory/job/memory.limit_in_bytes", limit),
            ("cg/memory/job/memory.usage_in_bytes", &gib(3.0)),
            (
                "cg/memory/job/memory.stat",
                "active_file 1\ntotal_active_file 1073741824\n",
            ),
        ])
    };
    let unlimited = with_limit("9223372036854771712\n");
    assert_eq!(
        (unlimited.total, unlimited.available),
        (Some(256 * GIB), Some(200 * GIB))
    );
    assert!(!unlimited.limited_by_cgroup);
    assert_eq!(unlimited.cgroup.unwrap().version, CgroupVersion::V1);

    let limited = with_limit("8589934592\n");
    assert_eq!(
        (limited.total, limited.available),
        (Some(8 * GIB), Some(6 * GIB))
    );
}

#[test]
fn c3_a_cgroup_mounted_from_a_sub_path_is_found() {
    let root = tree(&[
        MEMINFO,
        ("proc/self/cgroup", "4:memory:/docker/abc/worker\n"),
        (
            "proc/self/mountinfo",
            "40 30 0:29 /docker/ab /other rw - cgroup cgroup rw,memory\n\
             41 30 0:29 /docker/abc /my\\040cgroup ro master:9 - cgroup cgroup rw,memory\n",
        ),
        ("other/memory.limit_in_bytes", &gib(1.0)),
        ("my cgroup/memory.limit_in_bytes", &gib(4.0)),
        ("my cgroup/worker/memory.usage_in_bytes", "4096"),
    ]);
    let host = HostCapacity::read(root.path());
    assert_eq!(host.total, Some(4 * GIB));
    let cgroup = host.cgroup.unwrap();
    assert_eq!(cgroup.folder, root.path().join("my cgroup/worker"));
    assert_eq!(cgroup.usage(), Some(4096));
}

#[test]
fn c3_a_container_in_the_hosts_namespace_reads_its_own_folder() {
    let host = read(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/system.slice/docker-a:b.scope\n"),
        (
            "sys/fs/cgroup/system.slice/docker-a:b.scope/memory.max",
            &gib(5.0),
        ),
        (
            "sys/fs/cgroup/system.slice/neighbour.scope/memory.max",
            &gib(1.0),
        ),
    ]);
    assert_eq!(host.total, Some(5 * GIB));
}

#[test]
fn c3_a_limit_above_a_version_1_mount_still_counts() {
    let host = read(&[
        MEMINFO,
        ("proc/self/cgroup", "4:memory:/pod/app\n"),
        (
            "proc/self/mountinfo",
            "41 30 0:29 /pod/app /cg ro - cgroup cgroup rw,memory\n",
        ),
        ("cg/memory.limit_in_bytes", "9223372036854771712"),
        ("cg/memory.stat", "hierarchical_memory_limit 2147483648\n"),
    ]);
    assert_eq!(host.total, Some(2 * GIB));
}

#[test]
fn c3_a_cgroup_outside_the_namespace_is_unknown() {
    let host = read(&[
        MEMINFO,
        V2_MOUNT,
        ("proc/self/cgroup", "0::/../elsewhere\n"),
        ("sys/fs/cgroup/memory.max", &gib(1.0)),
    ]);
    assert_eq!((host.total, host.cgroup), (Some(256 * GIB), None));
}

#[test]
fn c4_page_cache_is_available_and_shared_memory_is_not() {
    let available = |stat: &str| {
        let host = read(&[
            MEMINFO,
            V2_MOUNT,
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", &gib(70.0)),
            ("sys/fs/cgroup/memory.current", &gib(69.9)),
            ("sys/fs/cgroup/memory.stat", stat),
        ]);
        (host.available.unwrap() as f64 / GIB as f64).round()
    };
    let stat = |shared, active| {
        let (file, shared, inactive, active) = (gib(68.9), gib(shared), gib(8.9), gib(active));
        format!("file {file}\nshmem {shared}\ninactive_file {inactive}\nactive_file {active}\n")
    };
    assert_eq!(available(&stat(0.0, 60.0)), 69.0);
    assert_eq!(available(&stat(20.0, 40.0)), 49.0);
}

#[test]
fn c6_a_missing_available_line_is_estimated_and_capped() {
    let available = |text| {
        read(&[("proc/meminfo", text)])
            .available
            .map(|bytes| bytes / 1024)
    };
    let with_lists = "MemTotal: 1000 kB\nMemFree: 100 kB\nCached: 700 kB\nActive(file): 200 kB\n\
                      Inactive(file): 50 kB\nSReclaimable: 5 kB\n";
    assert_eq!(available(with_lists), Some(355));
    let older =
        "MemTotal: 1000 kB\nMemFree: 100 kB\nBuffers: 10 kB\nSwapCached: 9 kB\nCached: 300 kB\n";
    assert_eq!(available(older), Some(410));
    assert_eq!(
        available("MemTotal: 1000 kB\nMemFree: 900 kB\nCached: 900 kB\n"),
        Some(1000)
    );
}

#[test]
fn missing_and_damaged_files_make_figures_unknown() {
    for text in [
        "",
        "MemTotal: many kB\n",
        "MemTotal: 18446744073709551615 kB\n",
    ] {
        let host = read(&[("proc/meminfo", text), ("proc/self/cgroup", "nonsense")]);
        assert_eq!(
            (host.total, host.available, host.limited_by_cgroup),
            (None, None, false)
        );
    }
}
