//! Room is made in proportion to the request, on every kind of tier.

use std::fs::File;
use std::io::Read;

use memory_core::StorageKind;
use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{ArenaAllocator, PinOptions, TieredBuffer, Tiers};

use crate::contents::{Draws, assert_holds, assert_intact, store, units};
use crate::device::Device;
use crate::kinds::Kind;
use crate::{AMPLE, KIB, MIB, UNIT, assert_empty, disk, on_demand};

fn entry(tiers: &Tiers, size: usize) -> TieredBuffer {
    let pin = tiers.alloc_with(size, Discardable, PinOptions::new());
    pin.unwrap().unpin()
}

/// Fills a cache, and uses its entries until their order of eviction is not that of their addresses.
pub(crate) fn warm(tiers: &Tiers, capacity: usize, size: usize) -> Vec<TieredBuffer> {
    let entries: Vec<_> = (0..capacity / size).map(|_| entry(tiers, size)).collect();
    let mut draws = Draws(7);
    for _ in 0..4 * entries.len() {
        let _ = entries[draws.below(entries.len())].read();
    }
    entries
}

#[test]
fn one_large_entry_costs_a_warm_cache_at_most_four_times_its_size() {
    for kind in Kind::ALL {
        let tiers = kind.single_tier(256 * MIB);
        let _entries = warm(&tiers, 256 * MIB, 64 * KIB);
        let before = tiers.stats().remove(0);
        assert!(before.buffers > 4000, "{kind:?}: {before:?}");
        let _large = entry(&tiers, MIB);
        let after = tiers.stats().remove(0);
        let lost = (after.discarded_buffers - before.discarded_buffers) as usize * 64 * KIB;
        assert!((MIB..=4 * MIB).contains(&lost), "{kind:?}: {lost}");
        // Chunks are emptied whole, so more than the request may move, into the gaps of what was lost.
        assert!(after.compacted_bytes <= lost as u64, "{kind:?}: {after:?}");
    }
}

#[test]
fn a_request_that_pins_keep_out_discards_nothing() {
    for kind in Kind::ALL {
        let tiers = kind.single_tier(64 * MIB);
        let entries: Vec<_> = (0..64).map(|_| entry(&tiers, MIB)).collect();
        let _pins = tiers.read_all(entries.iter().step_by(2), PinOptions::new());
        let errors = [
            tiers.alloc(40 * MIB).unwrap_err(),
            (tiers.alloc_all([MIB; 40], Kept, PinOptions::new())).unwrap_err(),
        ];
        assert_eq!(errors.map(|it| it.kind()), [ErrorKind::OutOfMemory; 2]);
        // Where the pins leave no run of pages or addresses, even a small request is refused.
        let small = tiers.alloc(3 * MIB).map(drop);
        let is_divided = matches!(kind, Kind::LargePages | Kind::Arena | Kind::DeviceArena);
        assert_eq!(small.is_err(), is_divided, "{kind:?}");
        let lost = tiers.stats()[0].discarded_buffers;
        assert_eq!(lost, if is_divided { 0 } else { 3 }, "{kind:?}");
    }
}

#[test]
fn a_request_that_kept_buffers_keep_out_discards_nothing() {
    let tiers = crate::host_and_disk(8, 8);
    let _kept = units(&tiers, 12, Kept);
    let passing = units(&tiers, 2, Discardable);
    for retention in [Kept, Discardable] {
        let refused = tiers.alloc_with(6 * UNIT, retention, PinOptions::new());
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert_intact(&passing);
}

#[test]
fn large_buffers_fill_the_room_that_small_ones_have_left() {
    for (kind, has_disk) in Kind::ALL
        .into_iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        let builder = Tiers::builder().tier(kind.backend(16 * MIB), 16 * MIB);
        let (builder, capacity) = match has_disk {
            true => (builder.tier(disk(), 16 * MIB), 32 * MIB),
            false => (builder, 16 * MIB),
        };
        let tiers = builder.build().unwrap();
        let small = (0..).map_while(|seed| Some((store(&tiers, seed, 16 * KIB, Kept).ok()?, seed)));
        let mut buffers: Vec<_> = small.collect();
        buffers.retain(|(_, seed)| seed % 10 == 0);
        let large = (0..).map_while(|seed| Some((store(&tiers, seed, MIB, Kept).ok()?, seed)));
        buffers.extend(large.collect::<Vec<_>>());
        let kept: usize = buffers.iter().map(|(buffer, _)| buffer.size()).sum();
        assert!(kept >= capacity * 9 / 10, "{kind:?}: {kept} of {capacity}");
        for (buffer, seed) in &buffers {
            assert_holds(&buffer.read().unwrap(), *seed);
        }
    }
}

#[test]
fn no_write_pin_is_refused_in_tiers_that_are_nearly_full_of_mixed_sizes() {
    for kind in Kind::ALL {
        let builder = Tiers::builder().tier(kind.backend(16 * MIB), 16 * MIB);
        let tiers = builder.tier(disk(), 48 * MIB).build().unwrap();
        let (mut buffers, mut draws, mut left) = (Vec::new(), Draws(3), 64 * MIB * 95 / 100);
        while let Some(size) = Some(draws.size(4 * KIB, MIB) / 4096 * 4096).filter(|&it| it <= left)
        {
            buffers.push(store(&tiers, buffers.len(), size, Kept).unwrap());
            left -= size;
        }
        for _ in 0..600 {
            let seed = draws.below(buffers.len());
            let pin = buffers[seed].write();
            assert_holds(
                &pin.unwrap_or_else(|error| panic!("{kind:?}: {error}")),
                seed,
            );
        }
    }
}

#[test]
fn a_large_pin_finds_room_among_scattered_small_ones() {
    let builder = Tiers::builder().tier(HostBackend::new(), 64 * MIB);
    let tiers = builder.tier(disk(), 256 * MIB).build().unwrap();
    let large = store(&tiers, 1, 8 * MIB, Kept).unwrap();
    let mut pins = Vec::new();
    let small = |index| {
        let pin = tiers.alloc(5000).unwrap();
        let buffer = pin.buffer();
        pins.extend((index % 16 == 0).then_some(pin));
        buffer
    };
    let _small: Vec<_> = (0..64 * MIB / 5000).map(small).collect();
    tiers.settle(AMPLE).unwrap();
    let before = tiers.stats().remove(0);
    assert!(large.tier() == Some(1) && before.pinned_bytes > 4_000_000);
    assert_holds(&large.read().unwrap(), 1);
    let spilled = tiers.stats()[0].bytes_out - before.bytes_out;
    assert!(spilled <= 32 * MIB as u64, "{spilled}");
}

#[test]
fn an_arena_with_pages_of_an_odd_size_is_filled_and_spills_to_a_disk() {
    const BLOCK: usize = 1_124_352;
    let storage = Memory::new(HostBackend::new()).alloc(4 * BLOCK).unwrap();
    let arena = ArenaAllocator::new(storage, BLOCK).unwrap();
    let builder = Tiers::builder().tier(arena.memory(), arena.capacity_bytes());
    let tiers = builder.tier(disk(), 32 * MIB).build().unwrap();
    let block = |seed| store(&tiers, seed, BLOCK, Kept).unwrap();
    let buffers: Vec<_> = (0..12).map(block).collect();
    assert_intact(&buffers);
    assert_eq!(
        tiers
            .read_all(&buffers[..4], PinOptions::new())
            .unwrap()
            .len(),
        4
    );
    drop((buffers, tiers));
    assert_eq!(arena.free_bytes(), arena.capacity_bytes());
}

#[test]
fn reading_from_the_disk_of_a_full_cache_drops_clean_copies_and_not_other_entries() {
    for in_one_set in [false, true] {
        let builder = Tiers::builder().tier(HostBackend::new(), 512 * UNIT);
        let tiers = builder.tier(disk(), 1024 * UNIT).build().unwrap();
        let buffers = units(&tiers, 2000, Discardable);
        tiers.settle(AMPLE).unwrap();
        let alive = || buffers.iter().filter_map(TieredBuffer::tier).count();
        let on_disk = buffers.iter().rev().filter(|it| it.tier() == Some(1));
        let (wanted, before): (Vec<_>, _) = (on_disk.take(200).collect(), alive());
        for set in wanted.chunks(if in_one_set { 200 } else { 1 }) {
            tiers
                .read_all(set.iter().copied(), PinOptions::new())
                .unwrap();
        }
        tiers.settle(AMPLE).unwrap();
        assert_eq!(alive(), before);
    }
}

#[test]
fn a_full_cache_that_keeps_clean_copies_writes_no_buffer_twice() {
    let builder = on_demand()
        .keep_clean_copies()
        .tier(HostBackend::new(), 8 * UNIT);
    let tiers = builder.tier(disk(), 16 * UNIT).build().unwrap();
    let buffers = units(&tiers, 24, Discardable);
    for buffer in buffers[12..].iter().cycle().take(60) {
        buffer.read().unwrap();
    }
    assert_eq!(tiers.stats()[1].bytes_in, 24 * UNIT as u64);
    assert_eq!(units(&tiers, 23, Kept).len(), 23);
}

#[test]
fn padding_reaches_a_disk_as_zeros() {
    let tops: [Box<dyn Backend>; 2] = [Box::new(HostBackend::new()), Box::new(Device::new())];
    for top in tops {
        let below = disk();
        let StorageKind::Disk(descriptor) = below.info().kind() else {
            panic!("a disk has a descriptor");
        };
        let tiers = on_demand().tier(top, 2 * UNIT).tier(below, 16 * UNIT);
        let tiers = tiers.build().unwrap();
        tiers.alloc(2 * UNIT).unwrap().fill_bytes(0xEE).unwrap();
        let padded = |_| {
            let mut pin = tiers.alloc(2 * UNIT - 100).unwrap();
            pin.fill_bytes(1).unwrap();
            pin.unpin()
        };
        let _buffers: Vec<_> = (0..3).map(padded).collect();
        let mut stored = Vec::new();
        let mut file = File::open(format!("/proc/self/fd/{descriptor}")).unwrap();
        file.read_to_end(&mut stored).unwrap();
        assert!(stored.contains(&1) && !stored.contains(&0xEE));
    }
}

#[test]
fn a_buffer_whose_slide_is_interrupted_by_any_failed_copy_stays_whole() {
    for n in 1.. {
        let faults = Faults::new();
        let top = Faulty::new(Kind::DeviceArena.backend(8 * MIB), &faults);
        let tiers = Tiers::builder().tier(top, 8 * MIB).build().unwrap();
        drop(tiers.alloc(8 * MIB).unwrap());
        let sizes = [MIB / 2, 3 * MIB, MIB / 2, 3 * MIB, MIB];
        let mut buffers: Vec<_> = (0..5)
            .map(|it| store(&tiers, it, sizes[it], Kept).ok())
            .collect();
        [0, 2, 4].into_iter().for_each(|gap| buffers[gap] = None);
        faults.fail_nth(n);
        let joined = tiers.alloc(2 * MIB).unwrap();
        if faults.injected() == 0 {
            assert!(n > 12, "only {n} copies were made");
            break;
        }
        drop(joined);
        for seed in [1, 3] {
            assert_holds(&buffers[seed].take().unwrap().read().unwrap(), seed);
        }
        assert_empty(&tiers);
    }
}

#[test]
fn a_buffer_that_a_failing_device_left_half_moved_gives_errors_until_it_recovers() {
    let faults = Faults::new();
    let top = Faulty::new(Kind::DeviceArena.backend(4 * MIB), &faults);
    let tiers = Tiers::builder().tier(top, 4 * MIB).build().unwrap();
    drop(tiers.alloc(4 * MIB).unwrap());
    let gap = tiers.alloc(MIB / 2).unwrap();
    let buffer = store(&tiers, 9, 3 * MIB, Kept).unwrap();
    drop(gap);
    // Every write fails, or the read that follows one which did not.
    faults.fail_every(2);
    let errors: Vec<_> = (0..2).filter_map(|_| tiers.alloc(MIB).err()).collect();
    faults.fail_every(1);
    assert_eq!(errors[0].kind(), ErrorKind::Io, "{errors:?}");
    faults.fail_every(0);
    assert_holds(&buffer.read().unwrap(), 9);
    assert_eq!(tiers.alloc(MIB).unwrap().size(), MIB);
}
