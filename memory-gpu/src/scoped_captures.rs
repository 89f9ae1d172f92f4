//! The graph captures of one device for which a pool has made a scope.

use std::sync::Mutex;

use memory_core_handles::Stream;
use memory_core_handles::internal::{GraphHold, is_live_hold, lock};

/// The [`GraphHold`] of each scope whose capture has not ended. Only a caller that has a usable
/// driver may use it, so a forked child never takes the lock.
#[derive(Default)]
pub(crate) struct ScopedCaptures(Mutex<Vec<Stream>>);

fn graph(hold: &Stream) -> Option<&GraphHold> {
    hold.queue()
}

impl ScopedCaptures {
    /// Adds a scope, and returns its hold: `new`, unless another pool has a scope for the capture.
    pub(crate) fn add(&self, new: &Stream) -> Stream {
        let origin = |hold| graph(hold).map(GraphHold::origin);
        let mut holds = lock(&self.0);
        let shared = holds.iter().find(|hold| origin(hold) == origin(new));
        let hold = shared.unwrap_or(new).clone();
        holds.push(hold.clone());
        hold
    }

    pub(crate) fn remove(&self, hold: &Stream) {
        let mut holds = lock(&self.0);
        if let Some(at) = holds.iter().position(|it| it == hold) {
            holds.remove(at);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// The hold of the capture that the driver numbers `id`.
    pub(crate) fn find(&self, id: u64) -> Option<Stream> {
        let holds = lock(&self.0).clone();
        let is_it = |hold: &Stream| graph(hold).is_some_and(|graph| graph.is_for_capture(id));
        holds.into_iter().filter(is_live_hold).find(is_it)
    }
}
