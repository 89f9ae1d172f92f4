//! Pools above, beneath and beside each other under one budget.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use memory_core::conformance::{self, Faults, Faulty};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{Growth, Pool};
use memory_telemetry::Budget;

use crate::{MIB, budget};

const AGES: Duration = Duration::from_secs(60);
const GROWTHS: [Growth; 2] = [Growth::Pages, Growth::Chunks];

/// `faults` counts what really reaches the host, whatever the budget believes.
fn pool(budget: &Budget, name: &str, growth: Growth, faults: &Faults) -> Memory<Pool> {
    let upstream = budget.wrap(name, Faulty::new(HostBackend::new(), faults));
    let builder = Pool::builder(upstream).growth(growth).step(MIB);
    Memory::new(builder.build().unwrap())
}

#[test]
fn a_pool_that_sits_on_idle_memory_gives_way_to_anothers_large_request() {
    for growth in GROWTHS {
        let (budget, faults) = (budget(64 * MIB), Faults::new());
        let [sitter, other] = ["sitter", "other"].map(|name| pool(&budget, name, growth, &faults));
        let mut kept = sitter.alloc(MIB).unwrap();
        kept.fill_bytes(7).unwrap();
        let small: Vec<_> = (0..1000).map(|_| sitter.alloc(8 << 10).unwrap()).collect();
        let large: Vec<_> = (0..50).map(|_| sitter.alloc(MIB).unwrap()).collect();
        drop((small, large));
        assert!(budget.holders()[0].idle_bytes >= 57 << 20);

        let _block = other.alloc(63 * MIB).unwrap();
        assert_eq!(sitter.stats().reserved_bytes, MIB);
        assert_eq!(
            (faults.held_bytes(), budget.peak_bytes()),
            (64 * MIB, 64 << 20)
        );
        assert!(kept.as_bytes().unwrap().iter().all(|&byte| byte == 7));
    }
}

#[test]
fn the_error_that_comes_through_a_pool_names_the_neighbour() {
    let (budget, faults) = (budget(8 * MIB), Faults::new());
    let [weights, cache] = ["weights", "cache"].map(|n| pool(&budget, n, Growth::Pages, &faults));
    let _live = weights.alloc(6 * MIB).unwrap();
    let error = cache.alloc(3 * MIB).unwrap_err();
    assert_eq!(error.limit(), Some((r#"the budget "test""#, 8 * MIB)));
    assert!(
        error
            .to_string()
            .contains(r#""weights" holds 6 MiB (0 B idle)"#),
        "{error}"
    );
}

#[test]
fn a_waiting_request_gets_what_is_freed_into_either_pool() {
    for is_own in [true, false] {
        let (budget, faults) = (budget(8 * MIB), Faults::new());
        let pools = ["first", "second"].map(|name| pool(&budget, name, Growth::Pages, &faults));
        let blocker = pools[usize::from(is_own)].alloc(8 * MIB).unwrap();
        let request = Request::new(5 * MIB).with_deadline(AGES);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| pools[1].alloc_with(request));
            thread::sleep(Duration::from_millis(20));
            assert!(!waiter.is_finished());
            drop(blocker);
            waiter.join().unwrap().unwrap();
        });
    }
}

#[test]
fn many_threads_on_two_pools_never_exceed_the_budget() {
    const LIMIT: usize = 16 * MIB;
    for growth in GROWTHS {
        let (budget, faults) = (budget(LIMIT), Faults::new());
        let pools = ["first", "second"].map(|name| pool(&budget, name, growth, &faults));
        let most_seen = AtomicUsize::new(0);
        let work = |seed: usize| {
            for turn in 0..150 {
                let size = 1 + ((seed * 7919 + turn * 104_729) * 4099) % ((8 * MIB) >> (turn % 12));
                let request = Request::new(size).with_deadline(AGES);
                let mut block = pools[(seed + turn / 9) % 2].alloc_with(request).unwrap();
                block.as_bytes_mut().unwrap()[size - 1] = seed as u8;
                most_seen.fetch_max(faults.held_bytes(), SeqCst);
                if turn % 12 == 0 {
                    thread::yield_now();
                }
                assert_eq!(block.as_bytes().unwrap()[size - 1], seed as u8);
            }
        };
        thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert!((LIMIT / 2..=LIMIT).contains(&most_seen.load(SeqCst)));
        assert!(budget.peak_bytes() <= LIMIT as u64);
        drop(pools);
        assert!(faults.is_clean() && budget.held_bytes() == 0);
    }
}

#[test]
fn a_fault_at_any_call_leaves_the_ledger_equal_to_what_is_held() {
    for (growth, nth) in GROWTHS
        .into_iter()
        .flat_map(|g| (1..=12).map(move |n| (g, n)))
    {
        let (budget, faults) = (budget(8 * MIB), Faults::new());
        let pools = ["first", "second"].map(|name| pool(&budget, name, growth, &faults));
        faults.fail_nth(nth);
        for turn in 0..14 {
            if let Err(error) = pools[turn % 2].alloc((5 + turn % 4) * MIB) {
                assert!(error.to_string().contains("injected"), "{error}");
            }
            assert_eq!(budget.held_bytes(), faults.held_bytes() as u64);
        }
        assert_eq!(faults.injected(), 1);
        pools[0].alloc(8 * MIB).unwrap();
    }
}

#[test]
fn a_budget_and_a_pool_conform_in_either_order() {
    let budget = budget(256 * MIB);
    let above = budget.wrap("above", Pool::new(HostBackend::new()).unwrap());
    conformance::check(above).unwrap();
    conformance::check(Pool::new(budget.wrap("beneath", HostBackend::new())).unwrap()).unwrap();
    assert_eq!(budget.held_bytes(), 0);
}

#[test]
fn requests_that_fit_beside_all_live_bytes_need_no_deadline_even_on_many_threads() {
    for growth in GROWTHS {
        let (budget, faults) = (budget(40 * MIB), Faults::new());
        let pools = ["a", "b", "c", "d"].map(|name| pool(&budget, name, growth, &faults));
        let work = |seed: usize| {
            for turn in 0..400 {
                let size = (1 + (seed + turn) % 4) * MIB;
                let mut block = pools[(seed / 4 + turn / 8) % 4].alloc(size).unwrap();
                block.as_bytes_mut().unwrap()[size - 1] = 1;
                thread::yield_now();
            }
        };
        // On a busy machine the threads of one round may hardly overlap, and then do not compete.
        crate::executor::eventually(|| {
            thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || work(seed)))));
            budget.peak_bytes() == 40 << 20
        });
    }
}

#[test]
fn a_request_with_no_deadline_does_not_keep_retrying_behind_one_that_waits() {
    let watched = Memory::new(memory_telemetry::Tracker::new(
        budget(8 * MIB).wrap("pool", HostBackend::new()),
    ));
    let pool = Memory::new(Pool::new(watched.clone()).unwrap());
    let held = pool.alloc(8 * MIB).unwrap();
    let request = |label: &str| Request::new(4 * MIB).with_label(label);
    let refusals = |label: &str| watched.usage_of(label).failed_allocations;
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.alloc_with(request("patient").with_deadline(AGES)));
        while refusals("patient") < 3 {
            thread::yield_now();
        }
        assert!(pool.alloc_with(request("hasty")).is_err());
        drop(held);
        waiter.join().unwrap().unwrap();
    });
    assert_eq!(refusals("hasty"), 2);
}
