//! The `memory-probe` command.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use memory_telemetry::MemoryResource;
use serde_json::{Value, json};

use crate::rig::{GIB, MIB, Tree};

/// The exit status, and standard output on success or standard error on failure.
fn run(folder: &Path, args: &[impl AsRef<OsStr>]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memory-probe"));
    let output = command.current_dir(folder).args(args).output().unwrap();
    let status = output.status.code().unwrap();
    let text = if status == 0 {
        output.stdout
    } else {
        output.stderr
    };
    (status, String::from_utf8(text).unwrap())
}

fn output(folder: &Path, args: &[&str]) -> String {
    let (status, text) = run(folder, args);
    assert_eq!(status, 0, "{text}");
    text
}

pub(crate) fn probe(root: &Path, budget: &str) -> Value {
    let json = output(root, &["--root", ".", "--json", "--budget", budget]);
    serde_json::from_str(&json).unwrap()
}

fn container() -> Tree {
    let tree = Tree::with_memory(64 * GIB, 60 * GIB);
    tree.join("/")
        .put("sys/fs/cgroup/memory.max", 2 * GIB)
        .put("sys/fs/cgroup/memory.current", GIB)
        .put("sys/devices/system/node/online", "1,33");
    for (id, cpus, distance, kib) in [(1, "0-2,7", "10 21", 1 << 26), (33, "", "21 10", 0)] {
        let meminfo = format!("Node {id} MemTotal: {kib} kB\nNode {id} MemFree: {kib} kB");
        let file = |name| format!("sys/devices/system/node/node{id}/{name}");
        tree.put(&file("cpulist"), cpus)
            .put(&file("distance"), distance)
            .put(&file("meminfo"), meminfo);
    }
    tree
}

#[test]
fn json_has_the_fields_that_scripts_rely_on() {
    let found = probe(container().root(), "50 %");
    assert_eq!(found["budget_bytes"], GIB);
    let host = json!({
        "id": "host", "name": "Host memory", "kind": "host", "total_bytes": 2 * GIB,
        "available_bytes": GIB, "capacity_source": "cgroup", "device_identity": null,
    });
    assert_eq!(found["resources"][0], host);
    let nodes = json!([
        {"id": 1, "cpus": [0, 1, 2, 7], "total_bytes": 64 * GIB, "available_bytes": GIB,
         "distances": {"1": 10, "33": 21}, "allowed": true},
        {"id": 33, "cpus": [], "total_bytes": 0, "available_bytes": 0,
         "distances": {"1": 21, "33": 10}, "allowed": false},
    ]);
    assert_eq!(found["numa_nodes"], nodes);
}

/// The host's total and available bytes, and the `auto` budget, on a machine in `fixtures`.
fn host_figures(machine: &str) -> [u64; 3] {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/budget/fixtures");
    let found = probe(&fixtures.join(machine), "auto");
    let host = &found["resources"][0];
    [
        &host["total_bytes"],
        &host["available_bytes"],
        &found["budget_bytes"],
    ]
    .map(|it| it.as_u64().unwrap())
}

#[test]
fn the_kernels_reclaimable_objects_count_as_available() {
    let available = 8 * GIB - 256 * MIB;
    assert_eq!(
        host_figures("dentry-cache"),
        [8 * GIB, available, available * 4 / 5]
    );
}

#[test]
fn the_automatic_budget_fits_the_one_node_that_a_cpuset_allows() {
    assert_eq!(
        host_figures("cpuset-one-node"),
        [64 * GIB, 60 * GIB, 48 * GIB]
    );
}

#[test]
fn a_budget_on_an_unknown_capacity_is_null() {
    let found = probe(Tree::empty().put("proc/version", "Linux").root(), "auto");
    assert_eq!(found.get("budget_bytes"), Some(&Value::Null));
    assert_eq!(found["unavailable"][0]["probe"], "host");
}

#[test]
fn the_tables_and_the_metrics_show_the_same_figures() {
    let tree = container();
    let tables = output(tree.root(), &["--root", "."]);
    let tables = tables.split_whitespace().collect::<Vec<_>>().join(" ");
    for row in [
        "host 2 GiB 1 GiB cgroup",
        "numa:1 64 GiB 1 GiB 0-2,7 10 21",
        "`auto` on host: 819.2 MiB",
        "drm no AMD card",
    ] {
        assert!(tables.contains(row), "{tables}");
    }
    let metrics = output(tree.root(), &["--root", ".", "--prometheus", "--budget=7k"]);
    for bytes in [2 * GIB, GIB, 7 << 10] {
        let is_it = |line: &str| line.contains("\"host\"") && line.ends_with(&format!(" {bytes}"));
        assert!(metrics.lines().any(is_it), "{metrics}");
    }
}

#[test]
fn the_live_system_lists_the_folder_given_and_each_vendor_or_why_not() {
    let tree = Tree::empty();
    let found: Value = serde_json::from_str(&output(tree.root(), &["--json", "--dir=."])).unwrap();
    let resources: Vec<MemoryResource> =
        serde_json::from_value(found["resources"].clone()).unwrap();
    assert_eq!(resources[0].total_bytes, MemoryResource::host().total_bytes);
    let disks: Vec<_> = resources
        .iter()
        .filter(|r| r.id == "disk")
        .map(|r| &r.name)
        .collect();
    assert_eq!(
        disks,
        [tree.root().canonicalize().unwrap().to_str().unwrap()]
    );
    for api in ["cuda", "rocm"] {
        let failures = found["unavailable"].as_array().unwrap();
        let is_explained = failures.iter().any(|failure| failure["probe"] == api);
        assert_ne!(
            resources.iter().any(|r| r.id.starts_with(api)),
            is_explained
        );
    }
}

#[test]
fn bad_input_ends_with_status_2_and_names_the_cause() {
    let tree = Tree::empty();
    tree.put("cut.json", "{\n\"version\": 1,\n\"name\": ");
    for (args, cause) in [
        (&["--budget", "150%"][..], "at most 100%"),
        (&["--budget", "-1G"], "negative"),
        (&["--root", "absent"], "absent"),
        (&["--dir", "absent"], "absent"),
        (&["--json", "--prometheus"], "cannot be used with"),
        (
            &["report", "absent.json", "--out", "page.html"],
            "absent.json",
        ),
        (&["report", "cut.json", "--out", "page.html"], "line 4"),
    ] {
        let (status, message) = run(tree.root(), args);
        assert!(
            status == 2 && message.contains(cause),
            "{args:?}: {message}"
        );
    }
    assert!(!tree.root().join("page.html").exists());
}

#[test]
fn a_snapshot_becomes_a_page_and_is_never_overwritten() {
    let tree = Tree::empty();
    let snapshot = include_str!("../observe/fixtures/snapshot-v1.json").trim_end();
    let report = |out| run(tree.root(), &["report", "peak.json", "--out", out]).0;
    tree.put("peak.json", snapshot);
    assert_eq!(
        [
            report("page.html"),
            report("./peak.json"),
            report("/dev/full")
        ],
        [0, 2, 1]
    );
    let read = |file| fs::read_to_string(tree.root().join(file)).unwrap();
    assert!(read("page.html").trim_end().ends_with("</html>"));
    assert_eq!(read("peak.json").trim_end(), snapshot);
}
