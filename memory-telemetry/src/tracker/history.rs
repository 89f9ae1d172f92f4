//! The timeline of a tracker that lies above a pool.
//!
//! It hears only of the changes that leave the tracker's fast path: each new peak, and each move of
//! the live bytes by more than the slack.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memory_core_handles::internal::{Reserved, lock};
use nix::time::ClockId;

use super::gauge::LocalCounter;
use crate::report::{Snapshot, TimeUnit, Timeline};

/// A thread that has had this many readings within one sample's figures looks at the clock for only
/// one in `READINGS_A_LOOK` of the next, until it sees the tick change.
const BUSY_READINGS: i64 = 64;
const READINGS_A_LOOK: i64 = 16;

pub(super) struct History {
    reserved: Reserved,
    start: u64,
    /// The tick of the latest sample, and the figures that the timeline has for it. A reading
    /// within those needs no lock.
    tick: AtomicU64,
    least_live: AtomicU64,
    most_live: AtomicU64,
    most_reserved: AtomicU64,
    timeline: Mutex<Timeline>,
}

/// Milliseconds by the kernel's tick, which costs a fraction of an exact reading.
fn now() -> u64 {
    let time = ClockId::CLOCK_MONOTONIC_COARSE.now();
    time.map_or(0, |time| {
        (time.tv_sec() * 1000 + time.tv_nsec() / 1_000_000) as u64
    })
}

impl History {
    pub(super) fn new(reserved: Reserved) -> Self {
        let history = Self {
            reserved,
            start: now(),
            tick: AtomicU64::new(u64::MAX),
            least_live: AtomicU64::new(0),
            most_live: AtomicU64::new(0),
            most_reserved: AtomicU64::new(0),
            timeline: Mutex::new(Timeline::new(TimeUnit::Milliseconds)),
        };
        history.note(0, &LocalCounter::default());
        history
    }

    /// `repeats` is this thread's count of the readings that have added nothing to this sample.
    pub(super) fn note(&self, live: u64, repeats: &LocalCounter) {
        let reserved = self.reserved.bytes() as u64;
        let (least, most) = (self.least_live.load(Relaxed), self.most_live.load(Relaxed));
        let most_reserved = self.most_reserved.load(Relaxed);
        let is_within = (least..=most).contains(&live) && reserved <= most_reserved;
        repeats.add(is_within.into());
        if is_within && repeats.get() > BUSY_READINGS && repeats.get() % READINGS_A_LOOK != 0 {
            return;
        }
        let tick = now();
        let is_same_tick = self.tick.load(Relaxed) == tick;
        if !is_same_tick {
            repeats.set(0);
        } else if is_within {
            return;
        }
        // No allocation waits for a thread that is recording nearly the same reading, or for one
        // that a fork has left behind.
        let Ok(mut timeline) = self.timeline.try_lock() else {
            return;
        };
        timeline.record(tick.saturating_sub(self.start), live, Some(reserved));
        let figures = match is_same_tick {
            true => (least.min(live), most.max(live), most_reserved.max(reserved)),
            false => (live, live, reserved),
        };
        self.tick.store(tick, Relaxed);
        self.least_live.store(figures.0, Relaxed);
        self.most_live.store(figures.1, Relaxed);
        self.most_reserved.store(figures.2, Relaxed);
    }

    /// Adds the pool's figures, and the timeline up to now.
    pub(super) fn fill_in(&self, snapshot: &mut Snapshot) {
        self.note(snapshot.usage.live_bytes, &LocalCounter::default());
        snapshot.reserved_bytes = Some(self.reserved.bytes() as u64);
        snapshot.peak_reserved_bytes = Some(self.reserved.peak() as u64);
        snapshot.limit_bytes = self.reserved.limit.map(|limit| limit as u64);
        snapshot.timeline = lock(&self.timeline).clone();
    }
}
