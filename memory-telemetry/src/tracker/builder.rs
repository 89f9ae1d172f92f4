//! The options of a tracker.

use std::path::PathBuf;

use memory_core_handles::internal::find_layer;
use memory_core_handles::{Backend, Result};

use super::counters::{Counters, Mode};
use super::handle::Tracker;
use super::live_ranges::LiveRanges;
use super::recording::Recording;

/// Makes a [`Tracker`] that keeps more than counts. Each option costs time on every call.
///
/// ```
/// use memory_core::prelude::*;
/// use memory_telemetry::Tracker;
///
/// let memory = Memory::new(Tracker::builder(memory_host::HostBackend::new()).blocks().build()?);
/// let block = memory.alloc_with(Request::new(4096).with_label("cache"))?;
/// assert_eq!(memory.snapshot().blocks[0].address, block.addr() as u64);
///
/// drop(block);
/// assert_eq!(memory.leak_report(), None);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct TrackerBuilder<B> {
    upstream: B,
    mode: Mode,
    backtraces: bool,
    recording: Option<PathBuf>,
}

impl<B: Backend> Tracker<B> {
    /// For exact peaks, a list of live blocks, backtraces or a recording.
    pub fn builder(upstream: B) -> TrackerBuilder<B> {
        TrackerBuilder {
            upstream,
            mode: Mode::Sharded,
            backtraces: false,
            recording: None,
        }
    }
}

impl<B: Backend> TrackerBuilder<B> {
    /// Keeps peaks exact with any number of threads, through atomic counters that they all share.
    pub fn exact_peaks(self) -> Self {
        Self {
            mode: self.mode.max(Mode::Exact),
            ..self
        }
    }

    /// Keeps every live block with its address and age, under a lock. Peaks are exact.
    pub fn blocks(self) -> Self {
        Self {
            mode: Mode::PerBlock,
            ..self
        }
    }

    /// As [`blocks`](Self::blocks), and captures the calls that made each, whatever
    /// `RUST_BACKTRACE` says. That takes microseconds.
    pub fn backtraces(self) -> Self {
        Self {
            backtraces: true,
            ..self.blocks()
        }
    }

    /// As [`blocks`](Self::blocks), and writes every allocation and free, with its stream, to a CSV
    /// file that `memory-replay alloc` reads. A file that is already there is replaced.
    pub fn record_to(self, path: impl Into<PathBuf>) -> Self {
        Self {
            recording: Some(path.into()),
            ..self.blocks()
        }
    }

    /// Fails only if the recording's file cannot be made.
    pub fn build(self) -> Result<Tracker<B>> {
        let recording = self.recording.map(Recording::create).transpose()?;
        Ok(Tracker {
            counters: Counters::new(self.mode, find_layer(&self.upstream)),
            upstream: self.upstream,
            live_ranges: Box::new(LiveRanges::new(self.backtraces, recording)),
        })
    }
}
