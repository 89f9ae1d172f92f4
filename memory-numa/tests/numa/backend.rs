//! These only prefer nodes, since a container may refuse the NUMA system calls.

use memory_core::conformance;
use memory_numa::prelude::*;
use memory_numa::{NodeLen, NodeRatio, NumaBackend, Placement, Ratio, Topology, local_node};

fn refusal(placement: Placement) -> String {
    let error = NumaBackend::new(placement, Need::Preferred).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    error.to_string()
}

#[test]
fn preferred_placements_conform() {
    let node = local_node().unwrap();
    let half = NodeRatio {
        node,
        ratio: Ratio::new(1, 2).unwrap(),
    };
    for (placement, grows_by_pages) in [
        (Placement::Node(node), true),
        (
            Placement::Interleaved(Topology::discover().allowed_nodes().into()),
            true,
        ),
        (Placement::Ratios([half; 2].into()), false),
    ] {
        let report = conformance::check(NumaBackend::new(placement, Need::Preferred).unwrap());
        assert_eq!(
            report.unwrap().passed().contains(&"virtual memory"),
            grows_by_pages
        );
    }
}

#[test]
fn an_unknown_node_is_an_error_that_lists_the_known_ones() {
    let message = refusal(Placement::Node(u16::MAX));
    assert!(
        message.contains("numa:65535")
            && message.contains("unknown node 65535; this machine's nodes are [")
    );
    assert!(refusal(Placement::Interleaved([].into())).contains("no node"));
    let error = memory_numa::migrate(&[0_u8; 8], u16::MAX).unwrap_err();
    assert!(error.to_string().contains("unknown node"), "{error}");
}

#[test]
fn ratios_that_do_not_sum_to_one_are_an_error_that_gives_the_sum() {
    let node = local_node().unwrap();
    let shares = |below: [u64; 2]| {
        let ratio = |below| NodeRatio {
            node,
            ratio: Ratio::new(1, below).unwrap(),
        };
        Placement::Ratios(below.map(ratio).into())
    };
    assert!(refusal(shares([2, 3])).contains("must sum to one, not to 5/6"));
    assert!(refusal(shares([u64::MAX, u64::MAX - 1])).contains("must sum to one"));
    assert!(refusal(Placement::Ratios([].into())).contains("must sum to one"));
}

#[test]
fn lengths_that_do_not_sum_to_the_size_are_an_error() {
    let node = local_node().unwrap();
    let alloc = |lengths: [usize; 2], size| {
        let placement = Placement::Lengths(lengths.map(|len| NodeLen { node, len }).into());
        Memory::new(NumaBackend::new(placement, Need::Preferred).unwrap()).alloc(size)
    };
    assert_eq!(alloc([100, 5000], 5100).unwrap().size(), 5100);
    for error in [alloc([100, 5000], 5101), alloc([usize::MAX, 2], 1)].map(Result::unwrap_err) {
        assert!(
            error.to_string().contains("must sum to the size"),
            "{error}"
        );
    }
}

#[test]
fn a_bound_thread_runs_where_it_was_bound() {
    let topology = Topology::discover();
    let cpu = *topology.allowed_cpus().last().unwrap();
    let bound = std::thread::spawn(move || {
        assert!(memory_numa::bind_thread_to_cpu(u32::MAX).is_err());
        memory_numa::bind_thread_to_cpu(cpu).unwrap();
        (
            nix::sched::sched_getcpu().unwrap() as u32,
            local_node().ok(),
        )
    });
    let local = topology.nearest_memory(topology.node_of_cpu(cpu).unwrap());
    assert_eq!(bound.join().unwrap(), (cpu, local));
}
