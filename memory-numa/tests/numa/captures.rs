//! Trees captured from real machines, which are not part of the repository.

use std::path::Path;
use std::process::Command;

use memory_numa::Topology;

fn capture(name: &str) -> Topology {
    let shared = std::env::var_os("MEMORY_SHARED_DIR").expect("MEMORY_SHARED_DIR is set");
    let archive = Path::new(&shared).join(format!("machines/{name}.tar.bz2"));
    let folder = tempfile::tempdir().unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-xjf"])
        .arg(archive)
        .arg("-C")
        .arg(folder.path());
    assert!(tar.status().unwrap().success());
    Topology::read(folder.path())
}

/// An archive, its nodes, its CPUs in all, and its first node's KiB and distance to the last.
type Expected = (&'static str, &'static [u16], usize, u64, Option<u32>);

#[rustfmt::skip]
const MACHINES: [Expected; 9] = [
    ("256ppc-8n8s4t", &[0, 1, 4, 5, 8, 9, 12, 13], 256, 58_458_112, Some(40)),
    ("2arm-2c", &[0], 2, 280_840, Some(10)),
    ("32amd64-4s2n4c-cgroup2", &[0, 1, 2, 3, 4, 5, 6, 7], 32, 16_775_084, Some(22)),
    ("48amd64-4pa2n6c-sparse", &[0, 1, 2, 33, 34, 45, 72, 73], 48, 8_386_460, Some(22)),
    ("fakeheteromemtiers", &[0, 1, 2, 4, 6, 8, 9], 6, 3_005_392, Some(20)),
    ("nvidia-dgx-gb10", &[0], 20, 125_508_468, Some(10)),
    ("nvidiagpunumanodes", &[0, 8, 250, 251, 252, 253, 254, 255], 176, 129_839_104, Some(80)),
    ("offline-cpu0-node0", &[1], 12, 67_108_864, None),
    ("qemu-4node-nested-cgroup", &[0, 1, 2, 3], 3, 476_960, Some(30)),
];

#[test]
#[ignore = "needs the captured machines under MEMORY_SHARED_DIR"]
fn shared_captures_give_their_nodes_cpus_sizes_and_distances() {
    for (name, ids, cpus, kib, distance) in MACHINES {
        let topology = capture(name);
        let nodes = topology.nodes();
        assert_eq!(
            nodes.iter().map(|node| node.id).collect::<Vec<_>>(),
            ids,
            "{name}"
        );
        assert_eq!(
            nodes.iter().map(|node| node.cpus.len()).sum::<usize>(),
            cpus,
            "{name}"
        );
        assert_eq!(nodes[0].total_bytes, Some(kib << 10), "{name}");
        assert_eq!(
            nodes[0].distances.get(ids.last().unwrap()).copied(),
            distance,
            "{name}"
        );
        let plausible = |node: &memory_numa::Node| {
            node.available_bytes.is_some() && node.available_bytes <= node.total_bytes
        };
        assert!(nodes.iter().all(plausible), "{name}");
    }
}

#[test]
#[ignore = "needs the captured machines under MEMORY_SHARED_DIR"]
fn shared_captures_give_their_cpusets_and_container_limits() {
    let job = capture("32amd64-4s2n4c-cgroup2");
    assert_eq!(job.allowed_nodes(), [0, 1, 2, 3, 4, 5]);
    assert_eq!(job.allowed_cpus(), [0, 1, 2, 3, 4, 5]);
    assert_eq!(capture("nvidiagpunumanodes").allowed_nodes(), [0]);

    let pod = capture("qemu-4node-nested-cgroup");
    assert_eq!(pod.allowed_nodes(), [0, 1]);
    assert_eq!(pod.nearest_memory(2), Some(1));
    assert!(
        pod.nodes()
            .iter()
            .all(|node| node.available_bytes <= Some(256 << 20))
    );
}
