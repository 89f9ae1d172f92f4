//! The lines of one queue under their lock, and a waiter's place in one of them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use memory_core_contract::internal::ForkStamp;

use super::line::{Line, Ticket};
use super::primitives::{AtomicBool, Mutex};

/// How much waiting a queue has seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitStats {
    /// The requests with a deadline that are in it now.
    pub waiting: usize,
    /// The sum of the waits that have ended.
    pub waited: Duration,
}

#[derive(Default)]
pub(super) struct State {
    /// Only lines that have a waiter.
    pub(super) by_key: BTreeMap<usize, Line>,
    pub(super) waited: Duration,
}

/// On cache lines of its own, since every fast path reads the flag.
#[repr(align(128))]
pub(super) struct Lines {
    pub(super) has_waiters: AtomicBool,
    state: Mutex<State>,
    stamp: ForkStamp,
}

impl Lines {
    pub(super) fn new() -> Self {
        Self {
            has_waiters: AtomicBool::new(false),
            state: Mutex::new(State::default()),
            stamp: ForkStamp::now(),
        }
    }

    /// Runs `change` under the lock, and then wakes what it has put in the list. It does nothing in
    /// a forked child, which has none of the waiters and may have inherited the lock.
    pub(super) fn update<R>(
        &self,
        change: impl FnOnce(&mut State, &mut Vec<Waker>) -> R,
    ) -> Option<R> {
        if self.stamp.is_inherited() {
            return None;
        }
        let mut to_wake = Vec::new();
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let had_waiters = !state.by_key.is_empty();
        let result = change(&mut state, &mut to_wake);
        if had_waiters == state.by_key.is_empty() {
            self.has_waiters.store(!had_waiters, Relaxed);
        }
        drop(state);
        to_wake.into_iter().for_each(Waker::wake);
        Some(result)
    }
}

/// A waiter's place in one line, which it leaves on drop.
pub(super) struct Place {
    pub(super) lines: Arc<Lines>,
    pub(super) key: usize,
    pub(super) ticket: Ticket,
    pub(super) since: Instant,
    /// Zero if it waits for memory that it will get elsewhere.
    pub(super) wanted: u64,
    /// The latest attempt has asked for it. Otherwise the waiter now waits for something else.
    pub(super) is_renewed: bool,
    /// Whatever the queue's owner keeps in force while the waiter is here.
    pub(super) guard: Option<Box<dyn Send>>,
}

impl Place {
    pub(super) fn is_in(&self, lines: &Arc<Lines>, key: usize) -> bool {
        Arc::ptr_eq(&self.lines, lines) && self.key == key
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let now = Instant::now();
        self.lines.update(|state, to_wake| {
            if self.wanted > 0 {
                state.waited += now - self.since;
            }
            if let Some(line) = state.by_key.get_mut(&self.key) {
                *to_wake = line.remove(self.ticket, now);
                if line.len() == 0 {
                    state.by_key.remove(&self.key);
                }
            }
        });
    }
}
