//! Backends held to a budget.

use memory_core::conformance::{self, Faults, Faulty};
use memory_core::prelude::*;
use memory_host::{HeapBackend, HostBackend};

use crate::rig::{Holder, MIB, budget};

#[test]
fn it_conforms_and_offers_exactly_the_upstreams_capabilities() {
    let budget = budget(256 * MIB);
    let backends = [
        Memory::new(HostBackend::new()).erased(),
        Memory::new(HeapBackend::new()).erased(),
    ];
    for backend in backends {
        let bare = conformance::check(backend.clone()).unwrap();
        let wrapped = Memory::new(budget.wrap("suite", backend));
        let report = conformance::check(wrapped.clone()).unwrap();
        assert_eq!(report.passed(), bare.passed());
        assert_eq!(wrapped.budget().held_bytes(), 0);
    }
}

#[test]
fn a_failure_at_any_call_refunds_the_charge() {
    let budget = budget(256 * MIB);
    let faults = Faults::new();
    let wrapped = Memory::new(budget.wrap("faulty", Faulty::new(HostBackend::new(), &faults)));
    for nth in 1..=8 {
        faults.fail_nth(nth);
        let blocks: Vec<_> = (0..8).map(|_| wrapped.alloc(1 << 20)).collect();
        assert_eq!(blocks.iter().filter(|block| block.is_err()).count(), 1);
        assert_eq!(budget.held_bytes(), 7 * MIB);
    }
    assert!(faults.is_clean() && budget.held_bytes() == 0);
}

#[test]
fn an_allocation_costs_the_pages_that_it_takes() {
    let budget = budget(MIB);
    let wrapped = Memory::new(budget.wrap("small", HostBackend::new()));
    let page = memory_os::page_size() as u64;
    let blocks = [0, 1, page as usize + 1].map(|size| wrapped.alloc(size).unwrap());
    assert_eq!(budget.held_bytes(), 3 * page);
    drop(wrapped);
    assert_eq!(budget.held_bytes(), 3 * page);
    drop(blocks);
    assert_eq!(budget.held_bytes(), 0);
}

#[test]
fn a_refused_request_never_reaches_the_upstream() {
    let budget = budget(MIB);
    let faults = Faults::new();
    let wrapped = Memory::new(budget.wrap("cache", Faulty::new(HostBackend::new(), &faults)));
    let error = wrapped.alloc(2 << 20).unwrap_err();
    assert_eq!(
        (error.kind(), error.requested()),
        (ErrorKind::OutOfMemory, Some(2 << 20))
    );
    assert_eq!(faults.calls(), 0);
}

#[test]
fn an_allocation_asks_others_to_give_way() {
    let budget = budget(4 * MIB);
    let pool = Holder::pool(&budget, "pool", 4 * MIB, 4 << 20);
    let _block = Memory::new(budget.wrap("cache", HostBackend::new()))
        .alloc(3 << 20)
        .unwrap();
    assert_eq!(pool.lease.bytes(), MIB);
}

#[test]
#[allow(unsafe_code)]
fn commits_are_charged_and_reserved_addresses_are_not() {
    let budget = budget(4 * MIB);
    let faults = Faults::new();
    let wrapped = budget.wrap("paged", Faulty::new(HostBackend::new(), &faults));
    let paging = wrapped.virtual_memory().unwrap();
    let step = Request::new(2 << 20);
    // SAFETY: every range is whole pages of the one reservation, committed before it is
    // decommitted, and nothing uses the memory.
    unsafe {
        let range = paging.reserve(&Request::new(64 << 20)).unwrap();
        let at = |index: usize| range.addr() + index * step.size();
        assert_eq!(budget.held_bytes(), 0);
        faults.fail_nth(2);
        let outcomes = [0, 1, 1, 2].map(|index| paging.commit(at(index), &step).is_ok());
        assert_eq!(outcomes, [true, false, true, false]);
        assert_eq!(
            (budget.held_bytes(), faults.held_bytes()),
            (4 * MIB, 4 << 20)
        );
        paging.decommit(at(0), 2 * step.size());
        paging.unreserve(range);
    }
    assert!(faults.is_clean() && budget.held_bytes() == 0);
}
