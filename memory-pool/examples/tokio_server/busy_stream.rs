//! Stands in for a GPU's stream that always has some work queued, so that this runs with no GPU.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use memory_core::{Fence, Progress, Queue, Result, Signal};

/// Each of its fences ends this long after it is recorded.
#[derive(Debug)]
pub(crate) struct BusyStream(pub(crate) Duration);

// SAFETY: it runs no work that touches memory, and its fences end in the order of their recording.
unsafe impl Queue for BusyStream {
    fn record(&self) -> Result<Fence> {
        Ok(Fence::new(Arc::new(EndsAt(Instant::now() + self.0))))
    }
}

#[derive(Debug)]
struct EndsAt(Instant);

// SAFETY: there is no work, and time does not go back.
unsafe impl Signal for EndsAt {
    fn poll(&self) -> Progress {
        match Instant::now() < self.0 {
            true => Progress::Running,
            false => Progress::Done,
        }
    }
}
