//! The tracker, and the figures that it reports.

use std::fmt;

use memory_core_handles::internal::find_layer;
use memory_core_handles::{Backend, Label, Result};

use super::counters::{Counters, Mode};
use super::leaks;
use super::live_ranges::LiveRanges;
use crate::report::{Snapshot, Usage};

/// A backend that counts live, peak and total bytes by label, for any upstream.
///
/// Above a pool it sees the program's requests; beneath one, the pool's chunks and pages.
///
/// ```
/// use memory_core::prelude::*;
/// use memory_telemetry::Tracker;
///
/// let memory = Memory::new(Tracker::new(memory_host::HostBackend::new()));
/// let weights = memory.alloc_with(Request::new(4096).with_label("weights"))?;
/// drop(memory.alloc_with(Request::new(1000).with_label("scratch"))?);
///
/// assert_eq!(memory.usage().live_bytes, 4096);
/// assert_eq!(memory.usage().peak_bytes, 5096);
/// assert_eq!(memory.usage_of("scratch").total_bytes, 1000);
/// # Ok::<(), Error>(())
/// ```
///
/// # Accuracy
///
/// Each thread counts on cache lines of its own, and adds to the shared total only when it has
/// drifted from it by 1 MiB or by 1/128 of the peak, whichever is more. A peak is therefore exact
/// while one thread uses the tracker, and otherwise off by at most that much for each thread:
/// [`Snapshot::peak_error_bytes`] gives the bound, and
/// [`exact_peaks`](crate::TrackerBuilder::exact_peaks) makes it zero.
/// Every other figure is exact whenever no call is in progress.
pub struct Tracker<B> {
    pub(super) upstream: B,
    pub(super) counters: Counters,
    /// Committed pages go here in every mode, because a decommit does not say whose they were.
    pub(super) live_ranges: Box<LiveRanges>,
}

impl<B: Backend> Tracker<B> {
    /// A tracker that only counts, which is cheap enough to leave on.
    pub fn new(upstream: B) -> Self {
        Self {
            counters: Counters::new(Mode::Sharded, find_layer(&upstream)),
            upstream,
            live_ranges: Box::default(),
        }
    }

    /// The backend beneath.
    pub fn upstream(&self) -> &B {
        &self.upstream
    }

    /// All labels together.
    pub fn usage(&self) -> Usage {
        self.own_counters().map(Counters::usage).unwrap_or_default()
    }

    /// One label.
    pub fn usage_of(&self, label: impl Into<Label>) -> Usage {
        let usage = self.own_counters().map(|it| it.usage_of(label.into()));
        usage.unwrap_or_default()
    }

    /// Every label's figures, and the live blocks if they are
    /// [tracked](crate::TrackerBuilder::blocks). Above a pool, it also has the pool's reserved
    /// bytes and limit, and a timeline in milliseconds since the tracker was made.
    pub fn snapshot(&self) -> Snapshot {
        if self.own_counters().is_none() {
            return Snapshot::default();
        }
        let labels = self
            .counters
            .labels()
            .into_iter()
            .map(|label| (label.to_string(), self.usage_of(label)));
        let mut snapshot = Snapshot {
            title: self.upstream.info().name().to_owned(),
            usage: self.usage(),
            peak_error_bytes: self.counters.peak_error_bytes(),
            labels: labels.collect(),
            blocks: if self.counters.mode() == Mode::PerBlock {
                self.live_ranges.blocks()
            } else {
                Vec::new()
            },
            ..Snapshot::default()
        };
        if let Some(history) = self.counters.history() {
            history.fill_in(&mut snapshot);
        }
        snapshot
    }

    /// What is still live, largest first, as text for a person; `None` if nothing is. Call it
    /// where everything should have been freed: a leaked block keeps its tracker alive, so no
    /// destructor could report it.
    pub fn leak_report(&self) -> Option<String> {
        leaks::report(&self.snapshot())
    }

    /// Writes out what is buffered for the [recording](crate::TrackerBuilder::record_to), as
    /// dropping the tracker does.
    ///
    /// # Errors
    ///
    /// The first write that failed, now or earlier. The recording ends there; allocation goes on.
    pub fn flush(&self) -> Result<()> {
        self.counters.process.check("record")?;
        self.live_ranges.flush()
    }

    /// `None` in a forked child.
    pub(super) fn own_counters(&self) -> Option<&Counters> {
        (!self.counters.process.is_inherited()).then_some(&self.counters)
    }
}

impl<B: Backend> fmt::Debug for Tracker<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracker")
            .field("usage", &self.usage())
            .field("upstream", &self.upstream)
            .finish()
    }
}
