//! The thread that looks after an agent's unfinished work.
//!
//! NIXL has no callbacks. It also goes on with a file transfer, and sends a transfer's
//! notification, only when it is asked for the status, which the owner may not do for a while.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::{mem, thread};

use memory_core::internal::{Backoff, lock};
use memory_core::{Deadline, Error, Result};

/// Returns `true` when there is no more to do.
type Look = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
pub(super) struct Poller(Mutex<State>);

#[derive(Default)]
struct State {
    arrivals: Vec<Look>,
    running: bool,
}

impl Poller {
    /// Calls `look` again and again until it returns `true`.
    pub(super) fn watch(
        self: &Arc<Self>,
        look: impl FnMut() -> bool + Send + 'static,
    ) -> Result<()> {
        let mut state = lock(&self.0);
        if !state.running {
            let poller = Arc::clone(self);
            thread::Builder::new()
                .name("memory-nixl".into())
                .spawn(move || poller.run())
                .map_err(|cause| Error::from_io("start a thread", "nixl", &cause))?;
            state.running = true;
        }
        state.arrivals.push(Box::new(look));
        Ok(())
    }

    fn run(&self) {
        let (mut looks, mut backoff) = (Vec::<Look>::new(), Backoff::new());
        loop {
            let mut state = lock(&self.0);
            if !state.arrivals.is_empty() {
                looks.extend(mem::take(&mut state.arrivals));
                backoff = Backoff::new();
            } else if looks.is_empty() {
                state.running = false;
                return;
            }
            drop(state);
            // A waker that panics must not strand the transfers.
            looks.retain_mut(|look| !catch_unwind(AssertUnwindSafe(look)).unwrap_or(true));
            backoff.pause(Deadline::NEVER);
        }
    }
}
