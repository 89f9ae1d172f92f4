//! Eight threads on one pool and one stack of tiers, with faults injected beneath both.
//!
//! It runs for two seconds, or for `MEMORY_STRESS_SECONDS`, and prints its counts.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Mutex;
use std::task::{Context, Waker};
use std::time::Duration;
use std::{env, thread};

use memory_core::Result;
use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, Pool, TieredBuffer, Tiers};

use crate::contents::{Draws, assert_copies_out, assert_holds, bytes, read};
use crate::device::Device;
use crate::{AMPLE, KIB, assert_empty, disk};

const THREADS: u64 = 8;
const SLOTS: usize = 400;

/// The first bytes of a buffer hold the seed of the rest, so any thread can check any buffer.
const HEADER: usize = size_of::<usize>();

struct Stored {
    buffer: TieredBuffer,
    kept: bool,
    seed: usize,
}

struct Arena {
    pool: Memory<Pool>,
    tiers: Tiers,
    blocks: Vec<Mutex<Option<(Block, usize)>>>,
    buffers: Vec<Mutex<Option<Stored>>>,
}

fn image(seed: usize, size: usize) -> Vec<u8> {
    [&seed.to_le_bytes(), bytes(seed, size - HEADER)].concat()
}

/// Checks that `found` is some whole image, and returns its seed.
fn seed_of(found: &[u8]) -> usize {
    let seed = usize::from_le_bytes(*found.first_chunk().unwrap());
    assert_holds(&&found[HEADER..], seed);
    seed
}

/// A fault in the test's own copy to or from the device says nothing about the tiers.
fn insist<T>(mut copy: impl FnMut() -> Result<T>) -> T {
    (0..100).find_map(|_| copy().ok()).expect("faults are rare")
}

impl Arena {
    fn step(&self, draws: &mut Draws) -> Result<&'static str> {
        let (slot, seed) = (draws.below(SLOTS), draws.below(1 << 20));
        let largest = 16 << draws.below(14);
        let size = HEADER + draws.below(largest);
        let tiers = [&[0][..], &[0], &[1], &[0, 1]][draws.below(4)];
        let how = PinOptions::new().with_tiers(tiers.iter().copied());
        let how = match draws.below(4) {
            0 => how.with_deadline(Duration::from_micros(draws.below(5000) as u64)),
            _ => how,
        };
        match draws.below(12) {
            0..3 => self.replace_block(slot, seed, size),
            3..5 => {
                let kept = draws.below(3) == 0;
                let retention = if kept { Kept } else { Discardable };
                let mut pin = self.tiers.alloc_with(size, retention, how)?;
                insist(|| pin.write_at(0, &image(seed, size)));
                let buffer = pin.unpin();
                *self.buffers[slot].lock().unwrap() = Some(Stored { buffer, kept, seed });
                Ok("tiered buffers allocated")
            }
            5..7 => self.rewrite(slot, seed, how),
            10 => {
                let sizes = [size, draws.size(4 * KIB, 256 * KIB)];
                let pins = self.tiers.alloc_all(sizes, Discardable, how)?;
                assert!(pins.iter().map(|pin| pin.size()).eq(sizes));
                Ok("sets allocated")
            }
            action => {
                let handle = |_| {
                    let stored = self.buffers[draws.below(SLOTS)].lock().unwrap();
                    stored.as_ref().map(|stored| stored.buffer.clone())
                };
                let set: Vec<_> = (0..3).filter_map(handle).collect();
                if action == 7 {
                    return self.tiers.prefetch(&set, how).map(|_| "prefetches");
                }
                if action == 11 {
                    let mut pinning = pin!(self.tiers.write_all_async(set.first(), how));
                    let _ = pinning
                        .as_mut()
                        .poll(&mut Context::from_waker(Waker::noop()));
                    thread::yield_now();
                    return Ok("futures dropped");
                }
                for pin in self.tiers.read_all(&set, how)? {
                    seed_of(&insist(|| read(&pin)));
                }
                Ok("sets read and checked")
            }
        }
    }

    fn replace_block(&self, slot: usize, seed: usize, size: usize) -> Result<&'static str> {
        let mut block = self.pool.alloc(size)?;
        block.write_at(0, bytes(seed, size))?;
        let old = self.blocks[slot].lock().unwrap().replace((block, seed));
        if let Some((block, seed)) = old {
            assert_holds(&block, seed);
        }
        if seed.is_multiple_of(64) {
            self.pool.trim();
        }
        Ok("pool blocks allocated and checked")
    }

    fn rewrite(&self, slot: usize, seed: usize, how: PinOptions) -> Result<&'static str> {
        let Some(stored) = &mut *self.buffers[slot].lock().unwrap() else {
            return Ok("empty slots");
        };
        let mut pin = stored.buffer.write_with(how).inspect_err(|error| {
            assert!(!stored.kept || error.kind() != ErrorKind::Discarded);
        })?;
        assert_eq!(seed_of(&insist(|| read(&pin))), stored.seed);
        insist(|| pin.write_at(0, &image(seed, stored.buffer.size())));
        stored.seed = seed;
        Ok("buffers checked and rewritten")
    }

    fn work(&self, seed: u64, end: Deadline) -> BTreeMap<String, u64> {
        let (mut draws, mut counts) = (Draws(seed), BTreeMap::new());
        // However slow the machine, enough is done to reach the disk.
        for _ in (0..).take_while(|&done| done < 500 || !end.has_passed()) {
            let outcome = self.step(&mut draws).map_or_else(
                |error| {
                    use ErrorKind::{Discarded, Io, OutOfMemory, TimedOut};
                    let kind = error.kind();
                    assert!(
                        matches!(kind, Discarded | Io | OutOfMemory | TimedOut),
                        "{error}"
                    );
                    format!("errors: {kind:?}")
                },
                str::to_owned,
            );
            *counts.entry(outcome).or_default() += 1;
        }
        counts
    }
}

#[test]
fn stress_with_faults_keeps_every_byte_and_leaks_nothing() {
    let seconds = env::var("MEMORY_STRESS_SECONDS").map_or(2, |text| text.parse().unwrap());
    let faults = Faults::new();
    let host = || Faulty::new(HostBackend::new(), &faults);
    let tiers = Tiers::builder()
        .tier(Faulty::new(Device::new(), &faults), 768 * KIB)
        .tier(host(), 768 * KIB)
        .tier(Faulty::new(disk(), &faults), 2048 * KIB);
    let arena = Arena {
        pool: Memory::new(Pool::builder(host()).limit(5 << 20).build().unwrap()),
        tiers: tiers.build().unwrap(),
        blocks: (0..SLOTS).map(|_| Mutex::default()).collect(),
        buffers: (0..SLOTS).map(|_| Mutex::default()).collect(),
    };
    faults.fail_every(97);
    let end = Duration::from_secs(seconds).into();
    let mut counts = BTreeMap::<_, u64>::new();
    thread::scope(|scope| {
        let arena = &arena;
        let start = |seed| scope.spawn(move || arena.work(seed, end));
        for thread in (0..THREADS).map(start).collect::<Vec<_>>() {
            for (outcome, count) in thread.join().unwrap() {
                *counts.entry(outcome).or_default() += count;
            }
        }
    });
    faults.fail_every(0);
    arena.tiers.settle(AMPLE).unwrap();

    let (stats, injected) = (arena.tiers.stats(), faults.injected());
    println!("{seconds} s, {THREADS} threads, {injected} faults injected\n{counts:#?}\n{stats:#?}");
    assert!(injected > 0 && stats.iter().all(|tier| tier.bytes_out > 0));
    let stored = arena
        .buffers
        .into_iter()
        .filter_map(|it| it.into_inner().unwrap());
    for Stored { buffer, seed, .. } in stored.filter(|stored| stored.kept) {
        let mut found = vec![0u8; buffer.size()];
        buffer.copy_to(&mut found).unwrap();
        assert_eq!(seed_of(&found), seed);
    }
    assert_empty(&arena.tiers);
    let after = crate::contents::store(&arena.tiers, 1, KIB, Kept).unwrap();
    assert_copies_out(&after, 1);
    drop(arena.blocks);
    assert_eq!(arena.pool.stats().live_bytes, 0);
    drop((after, arena.pool, arena.tiers));
    assert!(faults.is_clean());
}
