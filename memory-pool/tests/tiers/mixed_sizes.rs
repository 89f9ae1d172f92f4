//! A seeded model with sizes from 4 KiB to 16 MiB, pins, cancelled futures and failed copies.
//!
//! `MEMORY_MODEL_SEEDS` runs more seeds than the first.

use std::pin::pin;
use std::task::{Context, Waker};

use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, ReadPin, TieredBuffer, Tiers};

use crate::contents::{Draws, assert_holds, bytes};
use crate::kinds::Kind;
use crate::{AMPLE, KIB, MIB, assert_empty, disk};

const STEPS: usize = 400;

struct Expected {
    buffer: TieredBuffer,
    seed: usize,
    kept: bool,
}

struct Model {
    tiers: Tiers,
    capacity: usize,
    faults: Faults,
    is_faulty: bool,
    draws: Draws,
    live: Vec<Expected>,
    /// With the seed and the address that each must keep.
    pins: Vec<(ReadPin, usize, usize)>,
    /// The highest share of the capacity that kept buffers have reached.
    fullest: f64,
}

impl Model {
    fn kept_bytes(&self) -> usize {
        let kept = self.live.iter().filter(|it| it.kept);
        kept.map(|it| it.buffer.size().next_multiple_of(4096)).sum()
    }

    /// The value, or `None` after an error that pins, faults or an eviction account for.
    fn excuse<T>(&self, result: Result<T, Error>, involved: &[usize]) -> Option<T> {
        let is_gone = |it: &Expected| !it.kept && it.buffer.tier().is_none();
        let excused = |error: &Error| match error.kind() {
            ErrorKind::Discarded => is_gone(&self.live[involved[error.index().unwrap_or(0)]]),
            ErrorKind::Io => self.is_faulty,
            ErrorKind::OutOfMemory => self.is_faulty || !self.pins.is_empty(),
            ErrorKind::TimedOut => !self.pins.is_empty(),
            _ => false,
        };
        let checked = |error: Error| assert!(excused(&error), "{error}\n{:#?}", self.tiers);
        result.map_err(checked).ok()
    }

    /// The test's own copies to and from a device must not fail.
    fn without_faults(&self, copy: impl FnOnce()) {
        self.faults.fail_every(0);
        copy();
        self.faults.fail_every(if self.is_faulty { 7 } else { 0 });
    }

    fn allocate(&mut self, seed: usize) {
        let (size, kept) = (self.draws.size(4 * KIB, 16 * MIB), self.draws.below(4) > 0);
        while self.kept_bytes() + size > self.capacity / 10 * 9 {
            self.live.swap_remove(self.draws.below(self.live.len()));
        }
        let retention = if kept { Kept } else { Discardable };
        if let Some(mut pin) = self.excuse(
            self.tiers.alloc_with(size, retention, PinOptions::new()),
            &[],
        ) {
            self.without_faults(|| pin.write_at(0, bytes(seed, size)).unwrap());
            let buffer = pin.unpin();
            self.live.push(Expected { buffer, seed, kept });
            self.fullest = self
                .fullest
                .max(self.kept_bytes() as f64 / self.capacity as f64);
        }
    }

    fn step(&mut self, seed: usize) {
        let action = if self.live.len() < 60 {
            0
        } else {
            self.draws.below(20)
        };
        let picks = [(); 2].map(|()| self.draws.below(self.live.len().max(1)));
        let (how, mut context) = (PinOptions::new(), Context::from_waker(Waker::noop()));
        let set = || picks.map(|index| &self.live[index].buffer);
        match action {
            0..10 => self.allocate(seed),
            10..12 => {
                if let Some(mut pin) = self.excuse(set()[0].write(), &picks) {
                    let old = std::mem::replace(&mut self.live[picks[0]].seed, seed);
                    self.without_faults(|| {
                        assert_holds(&pin, old);
                        pin.write_at(0, bytes(seed, pin.size())).unwrap();
                    });
                }
            }
            12..15 => {
                let pins = self.excuse(self.tiers.read_all(set(), how), &picks);
                for (pin, index) in pins.into_iter().flatten().zip(picks) {
                    let (seed, addr) = (self.live[index].seed, pin.addr());
                    self.without_faults(|| assert_holds(&pin, seed));
                    self.pins
                        .extend((action == 12).then_some((pin, seed, addr)));
                }
            }
            15 => {
                let size = self.draws.size(4 * KIB, 16 * MIB);
                let mut pinning = pin!(self.tiers.write_all_async(set(), how));
                let mut allocating = pin!(self.tiers.alloc_async(size, Discardable, how));
                for _ in 0..self.draws.below(200) {
                    let has_pinned = pinning.as_mut().poll(&mut context).is_ready();
                    if has_pinned || allocating.as_mut().poll(&mut context).is_ready() {
                        break;
                    }
                }
            }
            16 => _ = self.tiers.prefetch(set(), how).unwrap(),
            17 if self.faults.injected() > 0 => {
                self.set_faulty(!self.is_faulty && seed.is_multiple_of(3))
            }
            _ => self.unpin(),
        }
    }

    fn set_faulty(&mut self, is_faulty: bool) {
        self.is_faulty = is_faulty;
        self.without_faults(|| self.tiers.settle(AMPLE).unwrap());
    }

    fn unpin(&mut self) {
        for (pin, seed, addr) in std::mem::take(&mut self.pins) {
            assert_eq!(pin.buffer().read().unwrap().addr(), addr);
            self.without_faults(|| assert_holds(&pin, seed));
        }
    }
}

fn run(top: Kind, below: Option<Kind>, seed: u64) {
    let faults = Faults::new();
    let tier = |kind: Kind, bytes| Faulty::new(kind.backend(bytes), &faults);
    // With sizes that differ, kept buffers leave twice the largest free, which must be under 10%.
    let (builder, capacity) = match below {
        None => (
            Tiers::builder().tier(tier(top, 128 * MIB), 128 * MIB),
            128 * MIB,
        ),
        Some(below) => {
            let builder = Tiers::builder().tier(tier(top, 64 * MIB), 64 * MIB);
            let builder = builder.tier(tier(below, 128 * MIB), 128 * MIB);
            (
                builder.tier(Faulty::new(disk(), &faults), 160 * MIB),
                352 * MIB,
            )
        }
    };
    let mut model = Model {
        tiers: builder.build().unwrap(),
        capacity,
        faults: faults.clone(),
        is_faulty: false,
        draws: Draws(seed),
        live: Vec::new(),
        pins: Vec::new(),
        fullest: 0.0,
    };
    println!("{top:?} over {below:?}, seed {seed}");
    for step in 0..4 * STEPS {
        if step >= STEPS && model.fullest > 0.88 {
            break;
        }
        // Every seed has faults while the tiers grow and when they are full.
        if step == 10 || step == STEPS / 2 {
            model.set_faulty(true);
        }
        model.step(step);
        for tier in model.tiers.stats() {
            assert!(
                tier.used_bytes.max(tier.reserved_bytes) <= tier.capacity_bytes,
                "{tier:?}"
            );
        }
    }
    model.unpin();
    model.set_faulty(false);
    for it in model.live.drain(..).filter(|it| it.kept) {
        assert_holds(&it.buffer.read().unwrap(), it.seed);
    }
    assert!(model.fullest > 0.88, "{}", model.fullest);
    assert!(faults.injected() > 0);
    assert_empty(&model.tiers);
    drop(model);
    assert!(faults.is_clean());
}

fn seeds() -> impl Iterator<Item = u64> {
    1..=std::env::var("MEMORY_MODEL_SEEDS").map_or(1, |count| count.parse().unwrap())
}

#[test]
fn one_tier_of_any_kind_refuses_nothing_up_to_nine_tenths_and_loses_no_kept_byte() {
    for seed in seeds() {
        Kind::ALL.into_iter().for_each(|kind| run(kind, None, seed));
    }
}

#[test]
fn three_tiers_refuse_nothing_up_to_nine_tenths_and_lose_no_kept_byte() {
    use Kind::{Arena, Chunks, DeviceArena, DeviceChunks, LargePages, Pages};
    for seed in seeds() {
        for (top, below) in [
            (LargePages, Chunks),
            (DeviceChunks, Arena),
            (DeviceArena, Pages),
        ] {
            run(top, Some(below), seed);
        }
    }
}
