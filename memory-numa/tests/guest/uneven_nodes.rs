//! In the guest, node 2 has no memory and node 3 no CPUs.

use memory_numa::prelude::*;
use memory_numa::{NumaBackend, Placement, Topology, bind_thread_to_node, local_node, migrate};

use crate::kernel::{runs, set_cgroup};
use crate::{MIB, assert_refused, required};

fn preferred_lands_on(wanted: u16, expected: u16) {
    let memory = Memory::new(
        NumaBackend::new(Placement::Node(wanted), Need::Preferred)
            .unwrap()
            .populated(),
    );
    let block = memory.alloc(MIB).unwrap();
    assert_eq!(
        (runs(&block), block.granted().node()),
        (vec![(expected, MIB)], Some(expected))
    );
    assert!(
        memory
            .fallback()
            .unwrap()
            .to_string()
            .contains(&format!("node {wanted}"))
    );
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_the_topology_is_that_of_the_machine() {
    let topology = Topology::discover();
    let cpus: Vec<_> = topology.nodes().iter().map(|node| &node.cpus[..]).collect();
    assert_eq!(cpus, [&[0][..], &[1], &[2], &[]]);
    assert_eq!(topology.allowed_nodes(), [0, 1, 3]);
    let node = topology.node(1).unwrap();
    assert_eq!(node.distances, [(0, 21), (1, 10), (2, 12), (3, 40)].into());
    assert_eq!(
        (node.huge_pages[0].page_bytes, node.huge_pages[0].free_pages),
        (2 << 20, Some(8))
    );
    assert_eq!(topology.node_of_pci("0000:00:00.0"), None);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n2_local_memory_of_a_node_without_any_is_the_nearest() {
    for (node, local) in [(0, 0), (1, 1), (2, 1)] {
        bind_thread_to_node(node).unwrap();
        assert_eq!(local_node().unwrap(), local);
    }
    assert_refused(
        NumaBackend::on_node(2),
        ErrorKind::Unavailable,
        "node 2 has no memory",
    );
    preferred_lands_on(2, 1);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n2_a_node_without_cpus_takes_pages_but_no_threads() {
    let block = required(Placement::Node(3), PageType::Default)
        .alloc(9 * MIB)
        .unwrap();
    assert_eq!(runs(&block), [(3, 9 * MIB)]);
    assert_refused(
        bind_thread_to_node(3),
        ErrorKind::Unavailable,
        "node 3 has no CPUs",
    );
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n6_a_node_outside_the_cpuset_is_an_error_and_not_a_narrowed_mask() {
    let interleaved = || Placement::Interleaved([0, 3].into());
    let earlier =
        [Placement::Node(3), interleaved()].map(|placement| required(placement, PageType::Default));
    set_cgroup("cpuset.mems", "0-1");
    set_cgroup("cpuset.cpus", "0");

    for placement in [Placement::Node(3), interleaved()] {
        let backend = NumaBackend::new(placement, Need::Required);
        assert_refused(
            backend,
            ErrorKind::Unavailable,
            "node 3 is outside the cpuset",
        );
    }
    for memory in earlier {
        assert_refused(memory.alloc(MIB), ErrorKind::Unavailable, "cpuset");
    }
    assert_refused(
        migrate(&[1_u8], 3),
        ErrorKind::Unavailable,
        "outside the cpuset",
    );
    assert_refused(
        bind_thread_to_node(1),
        ErrorKind::Unavailable,
        "outside the cpuset",
    );
    preferred_lands_on(3, 0);
}
