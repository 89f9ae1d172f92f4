//! What a poll does, what the background does, and what dropping a future leaves.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{Pool, TensorBlockPool};
use memory_telemetry::Tracker;

use crate::callbacks::holder;
use crate::executor::{eventually, start};
use crate::stacks::{Source, UNIT, UNITS, on_every_pair};
use crate::{MIB, budget};

#[test]
fn memory_that_is_free_comes_from_the_first_poll() {
    on_every_pair("at once", |source, _| {
        drop(source.take(2, None).unwrap());
        assert!(start(source.take_async(2)).ends_within(Duration::ZERO));
    });
}

#[test]
fn no_poll_waits_for_a_holder_that_spills_and_cancelling_meanwhile_leaks_nothing() {
    for (kind, is_cancelled) in (0..3).flat_map(|kind| [(kind, false), (kind, true)]) {
        let (budget, faults) = (budget(UNITS * UNIT), Faults::new());
        let upstream = budget.wrap("asks", Faulty::new(HostBackend::new(), &faults));
        let source = match kind {
            0 => Source::Leases(budget.clone()),
            1 => Source::pool(upstream, usize::MAX),
            _ => Source::blocks(upstream),
        };
        let lease = Arc::new(budget.lease("spills", budget.limit_bytes()).unwrap());
        let (spill, held) = (Arc::new(Barrier::new(2)), lease.clone());
        let (disk, poller) = (spill.clone(), thread::current().id());
        let answer = move |_| {
            assert_ne!(thread::current().id(), poller);
            disk.wait();
            disk.wait();
            held.shrink(u64::MAX);
            UNITS * UNIT
        };
        let _holder = holder(|it| lease.subscribe(it), answer);

        let mut task = start(source.take_async(UNITS));
        spill.wait();
        assert!(task.waits());
        // Another thread serves requests that have nothing to do with this one.
        start(Source::blocks(HostBackend::new()).take_async(1))
            .finish()
            .unwrap();
        let task = (!is_cancelled).then_some(task);
        spill.wait();
        drop((task.map(|task| task.finish().unwrap()), source));
        eventually(|| budget.held_bytes() == 0 && faults.is_clean());
    }
}

#[test]
fn memory_that_a_future_got_and_nobody_collected_goes_back() {
    let budget = budget(100);
    let blocker = budget.lease("blocker", 100).unwrap();
    let task = start(budget.lease_async("forgotten", 60));
    drop(blocker);
    eventually(|| budget.held_bytes() == 60);
    drop(task);
    eventually(|| budget.held_bytes() == 0);
}

#[test]
fn a_thousand_waiters_of_which_a_third_are_cancelled_are_all_served() {
    let pool = TensorBlockPool::new(HostBackend::new(), 64, 1).unwrap();
    let mut block = pool.alloc("first").unwrap();
    let mut tasks: Vec<_> = (0..1000)
        .map(|n| (n, start(pool.alloc_async("next"))))
        .collect();
    tasks.retain(|(n, _)| n % 3 != 0);
    for (_, task) in tasks {
        drop(block);
        block = task.finish().unwrap();
    }
    drop(block);
    assert_eq!(pool.stats().free_blocks, 1);
}

#[test]
fn a_future_ends_at_its_deadline_and_counts_as_one_failure() {
    let pool = Pool::builder(HostBackend::new())
        .limit(MIB)
        .build()
        .unwrap();
    let memory = Memory::new(Tracker::new(pool));
    let held = memory.alloc(MIB).unwrap();
    let deadline = Deadline::from(Duration::from_millis(20));
    let request = Request::new(MIB).with_deadline(deadline);
    let error = start(memory.alloc_with_async(request))
        .finish()
        .unwrap_err();
    assert!(deadline.has_passed());
    assert_eq!(error.limit(), Some(("the pool's limit", MIB)));

    let task = start(memory.alloc_async(MIB));
    drop(held);
    task.finish().unwrap();
    assert_eq!(memory.usage().failed_allocations, 1);
}

#[test]
fn a_future_keeps_the_whole_request() {
    let pool = Memory::new(Pool::new(HostBackend::new()).unwrap());
    pool.alloc(4 * MIB).unwrap().fill_bytes(7).unwrap();
    let request = Request::new(MIB)
        .with_align(MIB)
        .with_label("kept")
        .zeroed();
    let block = start(pool.alloc_with_async(request)).finish().unwrap();
    assert_eq!((block.addr() % MIB, block.label().as_str()), (0, "kept"));
    assert!(block.as_bytes().unwrap().iter().all(|&byte| byte == 0));
    let refusal = start(pool.alloc_with_async(request.with_align(3))).finish();
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_lease_grows_when_its_future_ends_and_not_if_that_is_dropped() {
    let budget = budget(100);
    let [lease, blocker] = [30, 70].map(|bytes| budget.lease("lease", bytes).unwrap());
    assert!(start(lease.grow_async(71)).finish().is_err());
    drop(start(lease.grow_async(10)));
    let task = start(lease.grow_async(70));
    drop(blocker);
    task.finish().unwrap();
    assert_eq!((lease.bytes(), budget.held_bytes()), (100, 100));
}

#[test]
fn a_waiter_polls_a_holder_that_cannot_wake_it() {
    let budget = budget(100);
    let lease = Arc::new(budget.lease("cache", 100).unwrap());
    let (asked, held) = (AtomicUsize::new(0), lease.clone());
    let at_the_tenth_time = move |_| {
        held.shrink(if asked.fetch_add(1, SeqCst) < 10 {
            0
        } else {
            50
        });
        0
    };
    let _holder = holder(|it| lease.subscribe(it), at_the_tenth_time);
    start(budget.lease_async("waiter", 50))
        .finish()
        .unwrap()
        .shrink(0);
}

#[test]
fn a_waiter_on_pools_and_budgets_sleeps_until_memory_is_freed() {
    let budget = budget(MIB);
    let upstream = Memory::new(Tracker::new(budget.wrap("pool", HostBackend::new())));
    let pool = Memory::new(Pool::new(upstream.clone()).unwrap());
    let held = pool.alloc(MIB).unwrap();
    let mut task = start(pool.alloc_async(MIB));
    let refusals = || upstream.usage().failed_allocations;
    eventually(|| {
        let before = refusals();
        thread::sleep(Duration::from_millis(200));
        before > 2 && refusals() == before
    });
    assert!(task.waits());
    drop(held);
    task.finish().unwrap();
}

#[test]
fn a_panic_in_a_holder_reaches_the_task_and_frees_its_place() {
    let budget = budget(100);
    let lease = budget.lease("panics", 60).unwrap();
    let is_armed = AtomicBool::new(true);
    let answer = move |_| {
        assert!(!is_armed.swap(false, SeqCst), "a holder's bug");
        0
    };
    let _holder = holder(|it| lease.subscribe(it), answer);
    let unlucky = AssertUnwindSafe(|| start(budget.lease_async("unlucky", 50)).finish());
    let panic = catch_unwind(unlucky).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"a holder's bug"));
    let next = budget.lease_until("next", 40, Deadline::NOW);
    assert_eq!(next.unwrap().bytes(), 40);
}
