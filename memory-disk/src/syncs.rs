//! Remembering that a sync has failed.

use std::sync::{Condvar, Mutex, PoisonError};

use memory_core_handles::internal::lock;
use memory_core_handles::{Error, Result};

/// The syncs of one file.
///
/// Linux reports a failed write-back to one `fsync` and marks the pages clean, so the next `fsync`
/// succeeds although the data is lost.
#[derive(Debug, Default)]
pub(crate) struct Syncs {
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// The numbers of the syncs that are running, in rising order.
    running: Vec<u64>,
    started: u64,
    first_error: Option<Error>,
}

impl Syncs {
    /// Calls `sync`, and fails if it, an earlier one or one at the same time has failed.
    pub(crate) fn run(&self, sync: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        state.started += 1;
        let number = state.started;
        state.running.push(number);
        drop(state);
        let outcome = sync();
        let mut state = lock(&self.state);
        state.running.retain(|&other| other != number);
        state.first_error = state.first_error.take().or(outcome.err());
        self.ended.notify_all();
        // Another thread may have been given the error, and not have recorded it yet.
        let last = state.started;
        let overlaps =
            |state: &mut State| state.running.first().is_some_and(|&other| other <= last);
        let state =
            (self.ended.wait_while(state, overlaps)).unwrap_or_else(PoisonError::into_inner);
        state.first_error.clone().map_or(Ok(()), Err)
    }
}
