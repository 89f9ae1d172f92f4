//! Waiting on the thread that asked.

use std::sync::{Arc, PoisonError};
use std::task::Wake;
use std::time::Duration;

use memory_core_contract::{Deadline, Result};

use super::primitives::{Condvar, Mutex};
use super::waiter::{self, Mode, Next, Waiter};

/// Repeats `attempt` for as long as it runs out of memory with a place in some queue, and sleeps in
/// between. Inside another attempt it makes only one, and leaves the waiting to the outer request.
pub fn in_turn<T>(deadline: Option<Deadline>, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    if waiter::is_reclaiming() {
        return attempt();
    }
    if waiter::at_any_depth(|waiter| waiter.attempt.depth += 1).is_some() {
        let outcome = attempt();
        waiter::at_any_depth(|waiter| waiter.attempt.depth -= 1);
        return outcome;
    }
    let parker = Parker::new();
    let mut waiter = Waiter::new(deadline, Mode::Blocking, parker.clone().into());
    loop {
        match waiter.advance(&mut attempt) {
            Next::Return(outcome) => return outcome,
            Next::Sleep(until) => parker.sleep(until),
        }
    }
}

/// A thread as a `Waker`. Unlike `thread::park` it works while the thread exits, and it cannot take
/// a wake-up that was meant for the caller's own executor.
pub struct Parker {
    is_woken: Mutex<bool>,
    woken: Condvar,
}

impl Parker {
    /// One that has not been woken.
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            is_woken: Mutex::new(false),
            woken: Condvar::new(),
        })
    }

    /// Returns at once if it has been woken since it last returned.
    pub fn sleep(&self, until: Deadline) {
        let mut is_woken = self.is_woken.lock().unwrap_or_else(PoisonError::into_inner);
        if !*is_woken {
            let timeout = until.remaining().unwrap_or(Duration::MAX);
            let woken = self.woken.wait_timeout(is_woken, timeout);
            is_woken = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        *is_woken = false;
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.woken.notify_one();
    }
}
