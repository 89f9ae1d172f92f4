//! The figures of one label: a thread's part, and what all threads share.

use std::iter::Sum;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use super::gauge::{Gauge, LocalCounter, LocalGauge};
use crate::report::Usage;

/// One thread's counts.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct LabelCounts {
    pub(super) live: LocalGauge,
    pub(super) total_bytes: LocalCounter,
    pub(super) allocations: LocalCounter,
    pub(super) frees: LocalCounter,
}

#[derive(Default)]
pub(super) struct LabelTotals {
    pub(super) gauge: Gauge,
    pub(super) failures: AtomicU64,
    /// The counts that threads have handed in, in the order of [`Sums`].
    handed_in: [AtomicI64; 4],
}

/// Live bytes, total bytes, allocations and frees.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums([i64; 4]);

impl LabelCounts {
    pub(super) fn sums(&self) -> Sums {
        let counters = [
            self.live.net(),
            &self.total_bytes,
            &self.allocations,
            &self.frees,
        ];
        Sums(counters.map(LocalCounter::get))
    }
}

impl LabelTotals {
    /// Takes over the counts of a thread that stops keeping its own, and clears them.
    pub(super) fn take_over(&self, counts: &LabelCounts) {
        counts.live.publish(&self.gauge, 0);
        for (total, count) in self.handed_in.iter().zip(counts.sums().0) {
            total.fetch_add(count, Relaxed);
        }
        counts.live.clear();
        for counter in [&counts.total_bytes, &counts.allocations, &counts.frees] {
            counter.set(0);
        }
    }

    pub(super) fn sums(&self) -> Sums {
        Sums(self.handed_in.each_ref().map(|total| total.load(Relaxed)))
    }
}

impl Sum for Sums {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sums, part| {
            Self(std::array::from_fn(|i| sums.0[i].wrapping_add(part.0[i])))
        })
    }
}

impl Sums {
    pub(super) fn usage(self, gauge: &Gauge, failed_allocations: u64) -> Usage {
        let [live, total_bytes, allocations, frees] = self.0;
        // A free may be read before its allocation on another thread is.
        let live_bytes = live.max(0).cast_unsigned();
        Usage {
            live_bytes,
            peak_bytes: gauge.peak().max(live_bytes),
            total_bytes: total_bytes.cast_unsigned(),
            live_blocks: allocations.wrapping_sub(frees).max(0).cast_unsigned(),
            allocations: allocations.cast_unsigned(),
            failed_allocations,
        }
    }
}
