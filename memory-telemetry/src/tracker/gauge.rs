//! A quantity that many threads raise and lower, and its peak, with little shared traffic.
//!
//! Each thread keeps its own [`LocalGauge`] and publishes the change to the [`Gauge`] once it
//! exceeds the slack. The true quantity is thus within one slack for each thread of the published
//! one, which bounds the error of the peak.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

const MIN_SLACK: i64 = 1 << 20;
/// Slack grows with the peak, so that a workload of large blocks also publishes rarely.
const PEAK_PER_SLACK: i64 = 128;

/// A number that one thread writes and any may read, with plain loads and stores. A thread that
/// only allocates or only frees counts without end, so sums wrap.
#[derive(Default)]
pub(super) struct LocalCounter(AtomicI64);

impl LocalCounter {
    #[inline]
    pub(super) fn get(&self) -> i64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(super) fn set(&self, value: i64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub(super) fn add(&self, change: i64) {
        self.set(self.get().wrapping_add(change));
    }
}

/// What the threads have published.
#[derive(Default)]
pub(super) struct Gauge {
    published: AtomicI64,
    peak: AtomicI64,
}

impl Gauge {
    pub(super) fn peak(&self) -> u64 {
        self.peak.load(Relaxed).cast_unsigned()
    }

    /// The most that one thread may have left unpublished.
    pub(super) fn slack(&self) -> i64 {
        (self.peak.load(Relaxed) / PEAK_PER_SLACK).max(MIN_SLACK)
    }
}

/// One thread's part of a gauge.
#[derive(Default)]
pub(super) struct LocalGauge {
    /// Everything that the thread has added, less what it has taken away.
    net: LocalCounter,
    /// Between these, `net` needs no publishing and makes no new peak.
    ceiling: LocalCounter,
    floor: LocalCounter,
    published: LocalCounter,
}

impl LocalGauge {
    #[inline]
    pub(super) fn net(&self) -> &LocalCounter {
        &self.net
    }

    /// What `net` would be, unless that calls for [`publish`](Self::publish).
    #[inline(always)]
    pub(super) fn try_add(&self, bytes: i64) -> Option<i64> {
        Some(self.net.get().wrapping_add(bytes))
            .filter(|&net| self.ceiling.get().wrapping_sub(net) >= 0)
    }

    /// What `net` would be, unless that calls for [`publish`](Self::publish).
    #[inline(always)]
    pub(super) fn try_sub(&self, bytes: i64) -> Option<i64> {
        Some(self.net.get().wrapping_sub(bytes))
            .filter(|&net| net.wrapping_sub(self.floor.get()) >= 0)
    }

    /// Makes it as new. Everything must have been published.
    pub(super) fn clear(&self) {
        for counter in [&self.net, &self.ceiling, &self.floor, &self.published] {
            counter.set(0);
        }
    }

    /// Publishes a change of more than `slack`, notes a new peak, and sets the next bounds. Returns
    /// the whole quantity as far as this thread knows it.
    pub(super) fn publish(&self, gauge: &Gauge, slack: i64) -> u64 {
        let net = self.net.get();
        let mut drift = net.wrapping_sub(self.published.get());
        let estimate = if drift.saturating_abs() > slack {
            self.published.set(net);
            gauge
                .published
                .fetch_add(drift, Relaxed)
                .wrapping_add(std::mem::take(&mut drift))
        } else {
            gauge.published.load(Relaxed).wrapping_add(drift)
        };
        let peak = gauge.peak.load(Relaxed);
        if estimate > peak {
            gauge.peak.fetch_max(estimate, Relaxed);
        }
        let below_peak = peak.saturating_sub(estimate).max(0);
        self.ceiling
            .set(net.wrapping_add(below_peak.min(slack - drift)));
        self.floor.set(self.published.get().wrapping_sub(slack));
        estimate.max(0).cast_unsigned()
    }
}
