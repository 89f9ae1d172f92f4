//! Waiting for an owner that makes the attempts in its own time.

use std::task::Waker;

use memory_core_contract::{Deadline, Result};

use super::waiter::{Mode, Next, Waiter};

/// A request's places in the queues, which it keeps from one attempt to the next until it is
/// dropped. Drop it with no lock held.
pub struct Turn(Waiter);

impl Turn {
    /// `waker` is woken when there may be room. Its owner must also try again every few
    /// milliseconds, since some layers wake nobody.
    pub fn new(waker: Waker) -> Self {
        Self(Waiter::new(Some(Deadline::NEVER), Mode::Owned, waker))
    }

    /// Makes an attempt, and returns its error where another waiter would sleep.
    pub fn attempt<T>(&mut self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut refusal = None;
        let mut noting = || attempt().inspect_err(|error| refusal = Some(error.clone()));
        match self.0.advance(&mut noting) {
            Next::Return(outcome) => outcome,
            Next::Sleep(_) => Err(refusal.expect("a waiter sleeps only after a refusal")),
        }
    }
}
