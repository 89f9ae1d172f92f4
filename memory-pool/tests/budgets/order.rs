//! The order in which waiting requests are served, and when a later one may pass.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_core::{Allocation, BackendInfo};
use memory_host::HostBackend;
use memory_telemetry::MemoryBudget;

use crate::budget;
use crate::executor::{AGES, eventually, start};
use crate::stacks::{Held, Source, UNIT, UNITS, on_every_pair};

fn fill(source: &Source, units: usize) -> Vec<Held> {
    (0..units).map(|_| source.take(1, None).unwrap()).collect()
}

#[test]
fn a_small_request_that_would_fit_waits_behind_an_earlier_large_one() {
    on_every_pair("order", |small, large| {
        // Tiers reuse what they hold until a background thread has asked for it, which nothing shows.
        if matches!(small, Source::Tiers(..)) {
            return;
        }
        let held = fill(&small, UNITS - 1);
        let mut first = start(large.take_async(UNITS));
        eventually(|| small.has_waiter());
        let mut second = start(small.take_async(1));
        assert!(second.waits() && first.waits());

        drop(held);
        let all = first.finish().unwrap();
        assert!(second.waits());
        drop(all);
        second.finish().unwrap();
    });
}

#[test]
fn equal_requests_are_served_in_the_order_of_their_first_polls() {
    on_every_pair("equal", |source, _| {
        let mut all = source.take(UNITS, None).unwrap();
        let waiters: Vec<_> = (0..20).map(|_| start(source.take_async(UNITS))).collect();
        for waiter in waiters {
            drop(all);
            all = waiter.finish().unwrap();
        }
    });
}

#[test]
fn a_request_that_must_not_wait_is_told_that_others_do() {
    on_every_pair("told", |source, _| {
        let _held = fill(&source, 1);
        let _first = start(source.take_async(UNITS));
        let error = source.take(1, Some(Deadline::NOW)).map(drop).unwrap_err();
        let is_late = matches!(source, Source::Tiers(..)) && error.kind() == ErrorKind::TimedOut;
        assert!(is_late || error.kind() == ErrorKind::OutOfMemory, "{error}");
        assert!(error.to_string().contains("earlier requests"), "{error}");
        assert!(!error.to_string().contains("EiB"), "{error}");
    });
}

#[test]
fn the_next_request_goes_when_the_first_is_cancelled_or_times_out() {
    on_every_pair("leaves", |small, large| {
        let _held = fill(&small, 1);
        let first = start(large.take_async(UNITS));
        eventually(|| small.has_waiter());
        let mut second = start(small.take_async(1));
        assert!(second.waits());
        drop(first);
        second.finish().unwrap();

        thread::scope(|scope| {
            let soon = Some(Duration::from_millis(200).into());
            let first = scope.spawn(move || large.take(UNITS, soon).is_err());
            eventually(|| first.is_finished() || small.has_waiter());
            small.take(1, Some(AGES.into())).unwrap();
            assert!(first.join().unwrap());
        });
        small.take(1, Some(Deadline::NOW)).unwrap();
    });
}

#[test]
fn a_request_that_can_never_fit_fails_without_waiting_for_its_turn() {
    on_every_pair("never", |source, _| {
        let too_large = || {
            let deadline = Deadline::from(AGES);
            assert!(source.take(UNITS + 1, Some(deadline)).is_err() && !deadline.has_passed());
            assert!(start(source.take_async(UNITS + 1)).finish().is_err());
        };
        too_large();
        let _held = fill(&source, 1);
        let _first = start(source.take_async(UNITS));
        too_large();
    });
}

#[test]
fn a_holder_of_what_the_first_waiter_needs_still_gets_more() {
    for by in [None, Some(Deadline::NEVER)] {
        on_every_pair("holder", |small, large| {
            let held = fill(&small, 1);
            let mut first = start(large.take_async(UNITS));
            eventually(|| small.has_waiter());
            for _ in 0..100 {
                small.take(1, by).unwrap();
            }
            assert!(first.waits());
            drop(held);
            first.finish().unwrap();
        });
    }
}

#[test]
fn a_waiter_under_its_own_limit_holds_back_nobody_outside_it() {
    let outer = budget(100);
    let [busy, other] = ["busy", "other"].map(|name| outer.nested(name, MemoryBudget::Bytes(40)));
    let held = busy.lease("held", 30).unwrap();
    let first = start(busy.lease_async("first", 40));
    assert!(busy.lease_until("later", 1, Deadline::NOW).is_err());
    let _beside = other.lease_until("beside", 40, Deadline::NOW).unwrap();
    let above = outer.lease_until("above", 30, Deadline::NOW).unwrap();

    // Now the outer limit is what stops it, and so everybody.
    drop(held);
    eventually(|| outer.lease_until("later", 1, Deadline::NOW).is_err());
    drop(above);
    assert_eq!(first.finish().unwrap().bytes(), 40);
}

#[test]
fn threads_and_futures_that_come_and_go_leave_nobody_waiting_and_nothing_held() {
    on_every_pair("mixed", |first, second| {
        let work = |seed: usize| {
            for turn in 0..60 {
                let source = [&first, &second][(seed + turn / 3) % 2];
                let units = 1 + (seed * 7 + turn * 5) % UNITS;
                match (seed + turn) % 4 {
                    0 => drop(source.take(units, Some(AGES.into())).unwrap()),
                    1 => drop(start(source.take_async(units)).finish().unwrap()),
                    2 => drop(source.take(units, Some(Duration::from_micros(200).into()))),
                    _ => drop((start(source.take_async(units)), thread::yield_now())),
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        first.take(UNITS, Some(AGES.into())).unwrap();
    });
}

#[test]
fn a_pool_waits_for_an_upstream_whose_limit_is_only_what_is_free_now() {
    #[derive(Debug)]
    struct FullAtFirst(HostBackend, AtomicUsize);

    // SAFETY: a call is refused, or reaches the host unchanged.
    unsafe impl Backend for FullAtFirst {
        fn info(&self) -> &BackendInfo {
            self.0.info()
        }

        unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation, Error> {
            if self.1.fetch_add(1, SeqCst) < 20 {
                let error = Error::new(ErrorKind::OutOfMemory, "allocate", "");
                return Err(error.with_limit("the free disk space", 0));
            }
            // SAFETY: the caller's duties are the same.
            unsafe { self.0.allocate(request) }
        }

        unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
            // SAFETY: the caller's duties are the same.
            unsafe { self.0.release(allocation, streams) }
        }
    }

    let upstream = || FullAtFirst(HostBackend::new(), 0.into());
    for source in [
        Source::pool(upstream(), usize::MAX),
        Source::blocks(upstream()),
    ] {
        source.take(1, Some(Deadline::NEVER)).unwrap();
    }
}

#[test]
fn a_block_pool_gives_up_the_idle_part_of_a_batch_that_it_is_growing_for() {
    /// Takes its time to refuse a second chunk.
    #[derive(Debug)]
    struct OneChunk(HostBackend, AtomicUsize);

    // SAFETY: it passes each call on, or fails.
    unsafe impl Backend for OneChunk {
        fn info(&self) -> &BackendInfo {
            self.0.info()
        }

        unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation, Error> {
            if self.1.fetch_add(1, SeqCst) > 0 {
                thread::sleep(Duration::from_millis(40));
                return Err(Error::new(ErrorKind::OutOfMemory, "allocate", ""));
            }
            // SAFETY: the caller's duties are the same.
            unsafe { self.0.allocate(request) }
        }

        unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
            // SAFETY: the caller's duties are the same.
            unsafe { self.0.release(allocation, streams) }
        }
    }

    let is_served = |_| {
        let budget = budget(2 * UNIT);
        let upstream = Arc::new(OneChunk(HostBackend::new(), 0.into()));
        let blocks = Source::blocks(budget.wrap("blocks", upstream.clone()));
        thread::scope(|scope| {
            scope.spawn(|| assert!(blocks.take(2, None).is_err()));
            eventually(|| upstream.1.load(SeqCst) > 1);
            budget.lease("lease", 2 * UNIT as u64).is_ok()
        })
    };
    // The wait is short, so a busy machine may need another try.
    assert!((0..5).any(is_served));
}
