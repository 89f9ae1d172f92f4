//! Room in the queue that NIXL's file plugin shares between all of an agent's requests.
//!
//! The queue has 65,536 slots, one for each range. A request that does not fit is refused, but keeps
//! the slots that it has taken, so no request may ever find the queue full.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The other half is left for failed requests, and for the application that made an adopted agent.
const SLOTS: usize = 32_768;
/// A long batch leaves room for others.
const SLOTS_PER_REQUEST: usize = SLOTS / 4;

#[derive(Default)]
pub(super) struct FileQueue {
    taken: AtomicUsize,
}

/// Gives its slots back when it is dropped.
pub(super) struct Slots {
    queue: Arc<FileQueue>,
    pub(super) count: usize,
}

impl FileQueue {
    /// At least one slot and at most `wanted`, unless the queue is full.
    pub(super) fn try_take(self: &Arc<Self>, wanted: usize) -> Option<Slots> {
        let mut count = 0;
        let take = |taken| {
            count = wanted.min(SLOTS_PER_REQUEST).min(SLOTS - taken);
            (count > 0).then_some(taken + count)
        };
        self.taken.fetch_update(Relaxed, Relaxed, take).ok()?;
        let queue = Arc::clone(self);
        Some(Slots { queue, count })
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.queue.taken.fetch_sub(self.count, Relaxed);
    }
}
