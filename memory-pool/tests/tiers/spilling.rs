use std::sync::atomic::Ordering::SeqCst;

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, TieredBuffer, Tiers};

use crate::contents::{Draws, assert_holds, assert_intact, bytes, store, units};
use crate::device::Device;
use crate::{AMPLE, KIB, UNIT, assert_empty, disk, host_and_disk, on_demand, with_long_deadline};

fn places(buffers: &[TieredBuffer]) -> Vec<Option<usize>> {
    buffers.iter().map(TieredBuffer::tier).collect()
}

#[test]
fn the_least_recently_used_spill_and_the_last_tier_discards() {
    let tiers = host_and_disk(2, 2);
    let mut buffers = units(&tiers, 2, Discardable);
    drop(buffers[0].read().unwrap());
    buffers.extend((2..5).map(|seed| store(&tiers, seed, UNIT, Discardable).unwrap()));
    assert_eq!(places(&buffers), [Some(1), None, Some(1), Some(0), Some(0)]);
    assert_eq!(buffers[1].read().unwrap_err().kind(), ErrorKind::Discarded);
    assert_eq!(tiers.stats()[1].discarded_buffers, 1);
    drop(buffers);
    assert_empty(&tiers);
}

#[test]
fn spilling_runs_ahead_in_batches_from_the_high_watermark_to_the_low_one() {
    let below = Memory::new(Device::new());
    let builder = Tiers::builder().tier(HostBackend::new(), 256 * UNIT);
    let builder = builder
        .tier(below.clone(), 256 * UNIT)
        .watermarks(0.25, 0.5);
    let tiers = builder.build().unwrap();
    let mut buffers = units(&tiers, 128, Kept);
    tiers.settle(AMPLE).unwrap();
    assert_eq!(tiers.stats()[1].bytes_in, 0);

    buffers.push(store(&tiers, 128, UNIT, Kept).unwrap());
    // No call helps: the background threads do it alone.
    let deadline = Deadline::from(AMPLE);
    while tiers.stats()[0].used_bytes > 64 * UNIT {
        assert!(!deadline.has_passed(), "{tiers:?}");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    tiers.settle(AMPLE).unwrap();
    assert_eq!(tiers.stats()[0].used_bytes, 64 * UNIT);
    // A batch starts at eight units, and shrinks to two as the backlog does.
    assert!(below.controls.batches.load(SeqCst) <= 65 / 3);
    assert_intact(&buffers);
}

#[test]
fn a_clean_copy_is_not_written_again_until_a_write_pin() {
    let three = on_demand().tier(Device::new(), 2 * UNIT);
    let three = three
        .tier(HostBackend::new(), 2 * UNIT)
        .tier(disk(), 64 * UNIT);
    for tiers in [host_and_disk(4, 64), three.build().unwrap()] {
        let written = || tiers.stats().last().unwrap().bytes_in as usize / UNIT;
        let buffers = units(&tiers, 12, Kept);
        for _ in 0..3 {
            assert_intact(&buffers);
            assert_eq!(written(), 12);
        }
        drop(buffers[0].write().unwrap());
        assert_intact(&buffers);
        assert_eq!(written(), 13);
    }
}

#[test]
fn kept_buffers_fill_every_tier_and_all_come_back() {
    let tiers = host_and_disk(4, 8);
    let buffers = units(&tiers, 11, Kept);
    let error = tiers.alloc(UNIT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(
        error.to_string().contains("352 KiB that is kept"),
        "{error}"
    );
    for round in 1..4 {
        for (index, buffer) in buffers.iter().enumerate() {
            let mut pin = buffer.write().unwrap();
            assert_holds(&pin, index + (round - 1) * 100);
            pin.write_at(0, bytes(index + round * 100, UNIT)).unwrap();
        }
    }
}

#[test]
fn full_tiers_of_mixed_sizes_still_bring_each_buffer_back() {
    for seed in 0..8 {
        let (tiers, mut draws) = (host_and_disk(16, 32), Draws(seed));
        let next = |seed| store(&tiers, seed, 1 + draws.below(UNIT), Kept).ok();
        let buffers: Vec<_> = (0..).map_while(next).collect();
        let kept: usize = buffers.iter().map(TieredBuffer::size).sum();
        assert!(kept > 39 * UNIT, "only {kept} bytes fit");
        assert_intact(&buffers);
    }
}

#[test]
fn discardable_buffers_give_way_when_kept_ones_fill_the_tiers_below() {
    let tiers = host_and_disk(3, 4);
    let kept = units(&tiers, 4, Kept);
    let passing = units(&tiers, 20, Discardable);
    assert_eq!(passing.iter().filter_map(TieredBuffer::tier).count(), 3);
    assert_intact(&kept);
}

#[test]
fn a_buffer_passes_over_a_tier_that_is_too_small_for_it() {
    let builder = on_demand().tier(Device::new(), 2 * UNIT);
    let builder = builder.tier(HostBackend::new(), 4 * KIB);
    let tiers = builder.tier(disk(), 16 * UNIT).build().unwrap();
    assert_intact(&units(&tiers, 6, Kept));
    assert_eq!(tiers.stats()[1].bytes_in, 0);
}

#[test]
fn buffers_of_any_size_survive_every_order_of_tiers() {
    let sizes = [0, 1, 63, 4096, 5000, UNIT + 1, 300_001];
    let backend = |letter| -> Box<dyn Backend> {
        match letter {
            'h' => Box::new(HostBackend::new()),
            'g' => Box::new(Device::new()),
            _ => Box::new(disk()),
        }
    };
    for order in ["hd", "gd", "ghd", "gg", "hdd", "dh", "dd", "hdg"] {
        let mut builder = Tiers::builder();
        for (index, letter) in order.chars().enumerate() {
            let is_last = index + 1 == order.len();
            builder = builder.tier(backend(letter), if is_last { 4096 } else { 400 } * KIB);
        }
        let tiers = builder.build().unwrap();
        let sized = |seed| store(&tiers, seed, sizes[seed % sizes.len()], Kept).unwrap();
        let buffers: Vec<_> = (0..4 * sizes.len()).map(sized).collect();
        assert_intact(&buffers);
        assert!(tiers.stats().last().unwrap().bytes_out > 0, "{order}");
        drop(buffers);
        assert_empty(&tiers);
    }
}

#[test]
fn a_prefetch_brings_many_buffers_in_one_batch_and_their_hits_count_below() {
    let below = Memory::new(Device::new());
    let builder = on_demand().tier(HostBackend::new(), 8 * UNIT);
    let tiers = builder.tier(below.clone(), 64 * UNIT).build().unwrap();
    let mut buffers = units(&tiers, 24, Kept);
    buffers.truncate(12);
    let before = below.controls.batches.load(SeqCst);
    assert_eq!(tiers.prefetch(&buffers, PinOptions::new()).unwrap(), 8);
    tiers.settle(AMPLE).unwrap();
    assert_eq!(places(&buffers[6..10]), [0, 0, 1, 1].map(Some));
    assert_intact(&buffers[..8]);
    assert_eq!(below.controls.batches.load(SeqCst), before + 1);
    assert_intact(&buffers[..3]);
    let hits: Vec<_> = tiers.stats().iter().map(|tier| tier.hits).collect();
    assert_eq!(hits, [3, 8]);
}

#[test]
fn a_stalled_tier_slows_the_caller_until_its_deadline_and_drops_nothing() {
    let below = Memory::new(Device::new());
    let builder = on_demand().tier(HostBackend::new(), 2 * UNIT);
    let tiers = builder.tier(below.clone(), 8 * UNIT).build().unwrap();
    let buffers = units(&tiers, 3, Discardable);
    below.controls.stalled.store(true, SeqCst);
    let soon = || PinOptions::new().with_deadline(std::time::Duration::from_millis(20));
    let errors = [
        tiers.alloc_with(UNIT, Discardable, soon()).unwrap_err(),
        buffers[0].read_with(soon()).unwrap_err(),
    ];
    below.controls.stalled.store(false, SeqCst);
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::TimedOut; 2]);
    assert_intact(&buffers);
}

/// The tier below has the bytes for the large buffer, but cannot empty the chunk of the tiny one.
#[test]
fn a_victim_that_finds_no_room_below_does_not_keep_taking_that_of_the_next() {
    let tiers = on_demand().tier(HostBackend::new(), 256 * KIB);
    let tiers = tiers.tier(Device::new(), 128 * KIB).build().unwrap();
    let below = PinOptions::new().with_tiers([1]);
    let _tiny = tiers.alloc_with(KIB, Kept, below).unwrap().unpin();
    let sized = |(seed, size)| store(&tiers, seed, size * KIB, Kept).unwrap();
    let buffers = [(0, 100), (1, 16)].map(sized);
    let pin = tiers.alloc_with(150 * KIB, Discardable, with_long_deadline());
    drop(pin.unwrap());
    assert_eq!(places(&buffers), [Some(0), Some(1)]);
    assert_intact(&buffers);
}

#[test]
fn a_victim_that_finds_no_room_below_leaves_that_of_another_tiers_victim_alone() {
    let tiers = Tiers::builder()
        .watermarks(0.0, 0.0)
        .tier(HostBackend::new(), 256 * KIB);
    let tiers = tiers
        .tier(HostBackend::new(), 32 * KIB)
        .tier(Device::new(), 128 * KIB);
    let tiers = tiers.build().unwrap();
    let buffers = [(2, 1), (0, 100), (1, 16)].map(|(tier, size)| {
        let how = PinOptions::new().with_tiers([tier]);
        let buffer = tiers.alloc_with(size * KIB, Kept, how).unwrap().unpin();
        tiers.settle(AMPLE).unwrap();
        buffer
    });
    assert_eq!(places(&buffers), [Some(2), Some(0), Some(2)]);
}
