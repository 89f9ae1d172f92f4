//! Tiers on a budget that they share.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, Pool, Tiers};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource};

use crate::contents::{Draws, assert_holds, assert_intact, bytes, store, units};
use crate::device::{Device, Late};
use crate::kinds::Kind;
use crate::{AMPLE, KIB, MIB, UNIT, disk, on_demand, with_long_deadline};

fn budget(name: &str, units: usize) -> Budget {
    let resource = MemoryResource::adaptive_device(name, name).with_capacity(1 << 40, None);
    Budget::new(&resource, MemoryBudget::Bytes((units * UNIT) as u64)).unwrap()
}

fn over_disk(budget: &Budget, units: usize) -> Tiers {
    let top = budget.wrap("tiers", HostBackend::new());
    let builder = Tiers::builder().tier(top, units * UNIT);
    builder.tier(disk(), 1024 * UNIT).build().unwrap()
}

#[test]
fn a_tier_whose_budget_refuses_spills_instead_of_failing() {
    let budget = budget("refusing", 16);
    let tiers = over_disk(&budget, 128);
    assert_intact(&units(&tiers, 100, Kept));
    assert_eq!(budget.peak_bytes(), budget.limit_bytes());
    assert!(tiers.stats()[0].refusals > 0);
}

#[test]
fn kept_buffers_that_fill_budgets_all_come_back() {
    for (sizes, least) in [(&[16][..], 34), (&[16, 5, 27], 28)] {
        let top = budget("above", 192).wrap("tiers", HostBackend::new());
        let below = budget("below", 384).wrap("tiers", disk());
        let builder = Tiers::builder().tier(top, usize::MAX);
        let tiers = builder.tier(below, usize::MAX).build().unwrap();
        let mut buffers = Vec::new();
        // A caller that goes on after an error must not get the last bytes either.
        for size in sizes.iter().cycle().take(60) {
            match store(&tiers, buffers.len(), size * UNIT, Kept) {
                Ok(buffer) => buffers.push(buffer),
                Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
            }
        }
        assert!((least..60).contains(&buffers.len()), "{}", buffers.len());
        assert_intact(&buffers);
    }
}

#[test]
fn a_request_far_above_the_budget_discards_nothing_and_may_go_to_another_tier() {
    let top = budget("small", 128).wrap("tiers", HostBackend::new());
    let builder = Tiers::builder().tier(top, usize::MAX);
    let tiers = builder.tier(Device::new(), 512 * UNIT).build().unwrap();
    let buffers = units(&tiers, 8, Discardable);
    let error = tiers.alloc(256 * UNIT).unwrap_err();
    assert_eq!(error.limit().map(|(_, bytes)| bytes), Some(128 * UNIT));
    let below = tiers.alloc_with(256 * UNIT, Kept, with_long_deadline().with_tiers([0, 1]));
    assert_eq!(below.unwrap().tier(), 1);
    assert!(buffers.iter().all(|buffer| buffer.tier() == Some(0)));
}

#[test]
fn a_set_just_above_the_budget_fails_and_does_not_wait() {
    let tiers = over_disk(&budget("exceeded", 64), 1024);
    let buffers = units(&tiers, 72, Kept);
    let deadline = Deadline::from(AMPLE);
    let error = tiers.read_all(&buffers, PinOptions::new().with_deadline(deadline));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(!deadline.has_passed());
}

#[test]
fn a_set_that_waits_does_not_fetch_its_first_buffers_again_and_again() {
    for (capacity, leased, pinned) in [(1024, 160, 0), (256, 0, 160)] {
        let limited = budget("waited for", 256);
        let tiers = over_disk(&limited, capacity);
        let _lease = limited.lease("other", (leased * UNIT) as u64).unwrap();
        let buffers = units(&tiers, 512, Kept);
        let _pin = tiers.alloc(pinned * UNIT).unwrap();
        let soon = PinOptions::new().with_deadline(Duration::from_millis(500));
        assert!(tiers.read_all(&buffers[..128], soon).is_err());
        let read = tiers.stats()[1].bytes_out as usize / UNIT;
        assert!(read <= 2 * 128, "{read} buffers were read");
    }
}

/// A pool may grant many small chunks and yet refuse one of their sum.
#[test]
fn mixed_sizes_pass_through_a_tier_of_chunks_that_only_its_backend_limits() {
    for seed in 0..6 {
        let limited = budget("chunks", 16 * MIB / UNIT);
        let top: Box<dyn Backend> = match seed % 3 {
            0 => Box::new(Pool::new(limited.wrap("pool", HostBackend::new())).unwrap()),
            1 => Box::new(
                Pool::builder(HostBackend::new())
                    .limit(16 * MIB)
                    .build()
                    .unwrap(),
            ),
            _ => Box::new(limited.wrap("tiers", Kind::DeviceChunks.backend(0))),
        };
        let builder = Tiers::builder().tier(top, usize::MAX);
        let (tiers, mut draws) = (builder.tier(disk(), 1 << 30).build().unwrap(), Draws(seed));
        let store = |seed| {
            let size = draws.size(4, 4 * MIB);
            let mut pin = tiers.alloc_with(size, Kept, with_long_deadline()).unwrap();
            pin.write_at(0, bytes(seed, size)).unwrap();
            pin.unpin()
        };
        for (seed, buffer) in (0..200).map(store).collect::<Vec<_>>().iter().enumerate() {
            assert_holds(&buffer.read_with(with_long_deadline()).unwrap(), seed);
        }
    }
}

#[test]
fn tiers_spill_when_a_neighbour_needs_the_budget_and_never_what_is_pinned() {
    let budget = budget("shared", 64);
    let tiers = over_disk(&budget, 64);
    let buffers = units(&tiers, 56, Kept);
    let pin = buffers[0].read().unwrap();
    let neighbour = Memory::new(budget.wrap("neighbour", HostBackend::new()));
    let block = neighbour.alloc(48 * UNIT).unwrap();
    assert!(tiers.stats()[0].used_bytes <= 16 * UNIT);
    assert_intact(&buffers);
    let error = neighbour.alloc(16 * UNIT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_holds(&pin, 0);
    drop((block, pin, buffers, tiers));
    assert_eq!(budget.held_bytes(), 0);
}

#[test]
fn two_tiers_of_one_stack_can_share_a_budget() {
    let budget = budget("stacked", 24);
    let tiers = Tiers::builder()
        .tier(budget.wrap("device", Device::new()), 16 * UNIT)
        .tier(budget.wrap("host", HostBackend::new()), 64 * UNIT)
        .tier(disk(), 1024 * UNIT);
    assert_intact(&units(&tiers.build().unwrap(), 100, Kept));
}

#[test]
fn two_stacks_that_ask_each_other_for_memory_both_finish() {
    let budget = budget("contested", 16);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let tiers = over_disk(&budget, 64);
                let store = |seed| {
                    let mut pin = tiers.alloc_with(UNIT, Kept, with_long_deadline()).unwrap();
                    pin.write_at(0, bytes(seed, UNIT)).unwrap();
                    pin.unpin()
                };
                let buffers: Vec<_> = (0..100).map(store).collect();
                for (seed, buffer) in buffers.iter().enumerate() {
                    assert_holds(&buffer.read_with(with_long_deadline()).unwrap(), seed);
                }
            });
        }
    });
}

fn in_bytes(name: &str, bytes: usize) -> Budget {
    budget(name, bytes / UNIT)
}

#[test]
fn a_neighbours_lease_costs_a_cache_at_most_four_times_its_size() {
    for kind in Kind::ALL {
        let budget = in_bytes(&format!("cache on {kind:?}"), 128 * MIB);
        let top = budget.wrap("cache", kind.backend(128 * MIB));
        let tiers = Tiers::builder().tier(top, usize::MAX).build().unwrap();
        let _entries = crate::proportion::warm(&tiers, 128 * MIB, 64 * KIB);
        let before = tiers.stats()[0].buffers;
        assert!(before > 2000, "{kind:?}: {before}");
        let _lease = budget.lease("neighbour", 2 * MIB as u64).unwrap();
        let lost = (before - tiers.stats()[0].buffers) * 64 * KIB;
        assert!(lost <= 8 * MIB, "{kind:?}: {lost}");
    }
}

#[test]
fn a_lease_that_pins_keep_out_evicts_nothing_from_their_pages() {
    let budget = in_bytes("pinned pages", 8 * MIB);
    let top = budget.wrap("cache", Kind::LargePages.backend(8 * MIB));
    let tiers = Tiers::builder().tier(top, usize::MAX).build().unwrap();
    let buffers = units(&tiers, 256, Discardable);
    let _pins = tiers.read_all(buffers.iter().step_by(32), PinOptions::new());
    assert!(budget.lease("neighbour", 2 * MIB as u64).is_err());
    assert_intact(&buffers);
}

#[test]
fn a_request_that_pins_keep_out_of_a_budget_discards_nothing() {
    for kind in [Kind::Pages, Kind::Chunks] {
        let top = in_bytes(&format!("half pinned {kind:?}"), 64 * MIB);
        let top = top.wrap("cache", kind.backend(64 * MIB));
        let tiers = Tiers::builder().tier(top, usize::MAX).build().unwrap();
        let entry = |_| {
            tiers
                .alloc_with(MIB, Discardable, PinOptions::new())
                .unwrap()
        };
        let mut pins: Vec<_> = (0..48).map(entry).collect();
        let _unpinned: Vec<_> = pins.drain(32..).map(|pin| pin.unpin()).collect();
        let error = tiers.alloc(40 * MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!(tiers.stats()[0].discarded_buffers, 0, "{kind:?}");
        drop(tiers.alloc(24 * MIB).unwrap());
        assert!(
            tiers.stats()[0].discarded_buffers <= 12,
            "{kind:?} {tiers:?}"
        );
    }
}

#[test]
fn a_tier_with_no_capacity_of_its_own_fills_a_small_budget() {
    for kind in [Kind::Pages, Kind::Chunks] {
        let budget = in_bytes(&format!("small {kind:?}"), MIB);
        let top = budget.wrap("query", kind.backend(MIB));
        let tiers = Tiers::builder().tier(top, usize::MAX).build().unwrap();
        let pins: Vec<_> = (0..).map_while(|_| tiers.alloc(4 * KIB).ok()).collect();
        assert_eq!(pins.len(), 256, "{kind:?}");
    }
}

#[test]
fn tiers_for_each_query_share_a_budgeted_pool_and_are_charged_once() {
    let process = in_bytes("process", 16 * MIB);
    let pool = Memory::new(Pool::new(process.wrap("pool", HostBackend::new())).unwrap());
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let query = process.nested("query", MemoryBudget::Bytes(4 * MIB as u64));
                let top = query.wrap("tiers", pool.clone());
                let builder = Tiers::builder().tier(top, usize::MAX);
                let tiers = builder.tier(disk(), 64 * MIB).build().unwrap();
                assert_intact(&units(&tiers, 400, Kept));
                assert!(query.peak_bytes() > 3 * MIB as u64);
            });
        }
    });
    assert_eq!(process.held_bytes(), pool.stats().reserved_bytes as u64);
    assert_eq!(pool.stats().live_bytes, 0);
}

#[test]
fn metrics_show_each_tiers_hits_misses_moves_and_waits() {
    let tiers = crate::host_and_disk(2, 8);
    let buffers = units(&tiers, 4, Kept);
    assert_intact(&buffers[..1]);
    assert_intact(&buffers[..1]);
    let text = memory_telemetry::Metrics::new()
        .source("kv", &tiers)
        .to_string();
    let value = |name: &str, tier: usize| -> f64 {
        let is_it =
            |line: &&str| line.starts_with(name) && line.contains(&format!("tier=\"{tier}\""));
        let line = text
            .lines()
            .find(is_it)
            .unwrap_or_else(|| panic!("{name} in {text}"));
        line.rsplit(' ').next().unwrap().parse().unwrap()
    };
    assert_eq!(
        [value("memory_tier_hits", 0), value("memory_tier_hits", 1)],
        [1.0; 2]
    );
    assert_eq!(value("memory_tier_misses", 0), 1.0);
    assert_eq!(value("memory_tier_out_bytes", 1), UNIT as f64);
    assert!(value("memory_tier_waits", 0) > 0.0 && value("memory_tier_wait_seconds", 0) > 0.0);
}

#[test]
fn a_prefetch_that_waits_for_a_tier_to_shrink_does_not_stop_it() {
    let budget = budget("prefetching", 8);
    let tiers = on_demand().tier(budget.wrap("tiers", Device::new()), 8 * UNIT);
    let tiers = tiers.tier(HostBackend::new(), 64 * UNIT).build().unwrap();
    let small = |seed| store(&tiers, seed, 4 * KIB, Kept).unwrap();
    let buffers: Vec<_> = (0..65).map(small).collect();
    let (stream, controls) = Late::stalled_stream();
    for buffer in &buffers[1..] {
        buffer.read().unwrap().use_on(&stream).unwrap();
    }
    assert_eq!(tiers.prefetch(&buffers[..1], PinOptions::new()).unwrap(), 1);
    let neighbour = Memory::new(budget.wrap("neighbour", HostBackend::new()));
    let request = Request::new(4 * KIB).with_deadline(Duration::from_millis(50));
    assert!(neighbour.alloc_with(request).is_err());

    controls.stalled.store(false, SeqCst);
    tiers.settle(AMPLE).unwrap();
    assert_intact(&buffers);
}
