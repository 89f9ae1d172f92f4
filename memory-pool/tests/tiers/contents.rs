//! Buffers whose bytes can be told from any other's.

use std::sync::LazyLock;

use memory_core::Result;
use memory_core::prelude::*;
use memory_pool::{PinOptions, Retention, TieredBuffer, Tiers};

use crate::UNIT;

/// A seeded sequence of numbers.
pub(crate) struct Draws(pub(crate) u64);

impl Draws {
    /// A size from `least` to `most`, both powers of two, with as many in each doubling.
    pub(crate) fn size(&mut self, least: usize, most: usize) -> usize {
        let floor = least << self.below((most / least).ilog2() as usize);
        floor + self.below(floor + 1)
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }
}

/// Each seed is a different window on one run of noise, which is quick in a debug build.
pub(crate) fn bytes(seed: usize, size: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut draws = Draws(1);
        // Its period is no multiple of any alignment, so misplaced bytes still differ.
        let period: Vec<u8> = (0..(1 << 20) + 13)
            .map(|_| draws.below(256) as u8)
            .collect();
        period.repeat(18)
    });
    &NOISE[seed % (1 << 20)..][..size]
}

pub(crate) fn read(region: &impl Region) -> Result<Vec<u8>> {
    let mut found = vec![0u8; region.span().size()];
    region.read_at(0, &mut found).map(|()| found)
}

pub(crate) fn store(
    tiers: &Tiers,
    seed: usize,
    size: usize,
    retention: Retention,
) -> Result<TieredBuffer> {
    let mut pin = tiers.alloc_with(size, retention, PinOptions::new())?;
    pin.write_at(0, bytes(seed, size))?;
    Ok(pin.unpin())
}

/// Buffers of one unit, seeded by their position.
pub(crate) fn units(tiers: &Tiers, count: usize, retention: Retention) -> Vec<TieredBuffer> {
    let unit = |seed| store(tiers, seed, UNIT, retention).unwrap();
    (0..count).map(unit).collect()
}

#[track_caller]
pub(crate) fn assert_holds(region: &impl Region, seed: usize) {
    let found = read(region).unwrap();
    assert!(found == bytes(seed, found.len()), "not the bytes of {seed}");
}

/// Pins each in turn, and checks that it is seeded by its position.
#[track_caller]
pub(crate) fn assert_intact(buffers: &[TieredBuffer]) {
    for (seed, buffer) in buffers.iter().enumerate() {
        assert_holds(&buffer.read().unwrap(), seed);
    }
}

#[track_caller]
pub(crate) fn assert_copies_out(buffer: &TieredBuffer, seed: usize) {
    let mut found = vec![0u8; buffer.size()];
    buffer.copy_to(&mut found).unwrap();
    assert_holds(&found, seed);
}
