//! `memory-probe --root` on captures of real machines. The expected figures were worked out from
//! each capture's raw files; where they are sums, the terms are free memory, active and inactive
//! file pages, and reclaimable slab.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::probe::probe;
use crate::rig::Tree;

type Cpus = fn() -> Vec<u32>;

struct Machine {
    archive: &'static str,
    /// Total and available, in bytes.
    host: [u64; 2],
    source: &'static str,
    /// Each node's id, number of CPUs and total in KiB.
    nodes: &'static [(u64, usize, u64)],
    /// Of the last node: its CPUs, its available KiB and its row of distances.
    last: (Cpus, u64, &'static [u64]),
}

const KERNEL: &str = "operating_system";

const fn kib(total: u64, available: u64) -> [u64; 2] {
    [total << 10, available << 10]
}

#[rustfmt::skip]
const MACHINES: [Machine; 9] = [
    Machine {
        archive: "256ppc-8n8s4t",
        host: kib(514318208, 508793344 + 603072 + 2658368 + 370368),
        source: KERNEL,
        nodes: &[(0, 32, 58458112), (1, 32, 66322432), (4, 32, 66846720), (5, 32, 67108864),
                 (8, 32, 66846720), (9, 32, 67108864), (12, 32, 66846720), (13, 32, 56885248)],
        last: (|| (224..256).collect(), 55992000 + 100800 + 344320 + 15296,
               &[40, 40, 40, 40, 40, 40, 20, 10]),
    },
    Machine {
        archive: "2arm-2c",
        host: kib(280840, 250460 + 8240 + 7656 + 3484),
        source: KERNEL,
        nodes: &[(0, 2, 280840)],
        last: (|| vec![0, 1], 250460 + 8240 + 7656 + 3484, &[10]),
    },
    Machine {
        archive: "32amd64-4s2n4c-cgroup2",
        host: kib(132295672, 127603440 + 223008 + 230016 + 146440),
        source: KERNEL,
        nodes: &[(0, 4, 16775084), (1, 4, 16777216), (2, 4, 16777216), (3, 4, 16777216),
                 (4, 4, 16777216), (5, 4, 16777216), (6, 4, 16777216), (7, 4, 16777216)],
        last: (|| (28..32).collect(), 16010604 + 22680 + 10700 + 2500,
               &[22, 16, 22, 16, 22, 16, 16, 10]),
    },
    Machine {
        archive: "48amd64-4pa2n6c-sparse",
        host: kib(99202688, 98503744 + 87152 + 205940 + 77264),
        source: KERNEL,
        nodes: &[(0, 6, 8386460), (1, 6, 16777216), (2, 6, 8388608), (33, 6, 16777216),
                 (34, 6, 8388608), (45, 6, 16777216), (72, 6, 8388608), (73, 6, 16777216)],
        last: (|| (42..48).collect(), 16478272 + 7124 + 17580 + 6692,
               &[22, 16, 16, 22, 22, 16, 16, 10]),
    },
    Machine {
        archive: "fakeheteromemtiers",
        host: kib(6254296, 5866564),
        source: KERNEL,
        nodes: &[(0, 2, 3005392), (1, 2, 1002460), (2, 2, 524288), (4, 0, 524288),
                 (6, 0, 393216), (8, 0, 393216), (9, 0, 393216)],
        last: (Vec::new, 393216, &[20, 20, 20, 20, 20, 20, 10]),
    },
    Machine {
        archive: "nvidia-dgx-gb10",
        host: kib(125508468, 121737812),
        source: KERNEL,
        nodes: &[(0, 20, 125508468)],
        // The node's own sum is above the host's `MemAvailable`.
        last: (|| (0..20).collect(), 121737812, &[10]),
    },
    Machine {
        archive: "nvidiagpunumanodes",
        host: kib(358162944, 346254144),
        source: KERNEL,
        nodes: &[(0, 88, 129839104), (8, 88, 133952000), (250, 0, 15728640), (251, 0, 15728640),
                 (252, 0, 15728640), (253, 0, 15728640), (254, 0, 15728640), (255, 0, 15728640)],
        last: (Vec::new, 15728576, &[80, 80, 80, 80, 80, 80, 80, 10]),
    },
    Machine {
        archive: "offline-cpu0-node0",
        host: kib(131737080, 115928384),
        source: KERNEL,
        nodes: &[(1, 12, 67108864)],
        // Two columns for one online node: the distances are unknown.
        last: (|| (1..24).step_by(2).collect(), 57913400 + 42116 + 98384 + 25472, &[]),
    },
    Machine {
        archive: "qemu-4node-nested-cgroup",
        // The limit, less what is charged and is not reclaimable slab.
        host: [268435456, 268435456 - 1576960 + 242144],
        source: "cgroup",
        nodes: &[(0, 1, 476960), (1, 1, 3546536), (2, 1, 0), (3, 0, 256632)],
        last: (Vec::new, 238480 + 164, &[30, 40, 45, 10]),
    },
];

#[test]
#[ignore = "needs the captured machines in MEMORY_SHARED_DIR, and tar"]
fn shared_the_probe_is_right_on_every_captured_machine() {
    let folder = PathBuf::from(std::env::var_os("MEMORY_SHARED_DIR").unwrap()).join("machines");
    for machine in MACHINES {
        println!("{}", machine.archive);
        let tree = Tree::empty();
        let mut tar = Command::new("tar");
        tar.arg("-xf")
            .arg(folder.join(format!("{}.tar.bz2", machine.archive)));
        tar.arg("--strip-components=1").arg("-C").arg(tree.root());
        assert!(tar.status().unwrap().success());
        machine.check(&probe(tree.root(), "auto"));
    }
}

impl Machine {
    fn check(&self, found: &Value) {
        let [total, available] = self.host;
        let host = &found["resources"][0];
        assert_eq!(host["total_bytes"], total);
        assert_eq!(host["available_bytes"], available);
        assert_eq!(host["capacity_source"], self.source);
        assert_eq!(found["budget_bytes"], available * 4 / 5);

        let nodes = found["numa_nodes"].as_array().unwrap();
        assert_eq!(nodes.len(), self.nodes.len());
        for (node, &(id, cpus, kib)) in nodes.iter().zip(self.nodes) {
            assert_eq!(
                (&node["id"], &node["total_bytes"]),
                (&json!(id), &json!(kib << 10))
            );
            assert_eq!(node["cpus"].as_array().unwrap().len(), cpus);
            assert!(node["available_bytes"].as_u64().unwrap() <= available.min(kib << 10));
        }
        let with_memory = self.nodes.iter().filter(|node| node.2 > 0).count();
        assert_eq!(
            found["resources"].as_array().unwrap().len(),
            1 + with_memory
        );

        let (last, (cpus, kib, row)) = (nodes.last().unwrap(), self.last);
        assert_eq!(last["cpus"], json!(cpus()));
        assert_eq!(last["available_bytes"], kib << 10);
        let distances = self
            .nodes
            .iter()
            .map(|node| node.0)
            .zip(row.iter().copied());
        let distances: Value = distances.map(|(id, far)| (id.to_string(), far)).collect();
        assert_eq!(last["distances"], distances);
    }
}
