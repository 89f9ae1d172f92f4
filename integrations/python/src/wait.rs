//! Waiting without the GIL, and letting Python's signal handlers run meanwhile.

use std::ops::{Deref, DerefMut};
use std::panic::resume_unwind;
use std::pin::pin;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use memory_core::Deadline;
use memory_core::internal::wait::Parker;
use pyo3::prelude::*;

/// The longest that a signal goes unnoticed.
pub(crate) const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Repeats `step`, which must return by the deadline that it is given, until it has an outcome.
pub(crate) fn in_steps<T: Send>(
    py: Python<'_>,
    end: Deadline,
    mut step: impl FnMut(Deadline) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    loop {
        // One step begins after the end, so what was ready in time is never missed.
        let is_last = end.has_passed();
        let outcome = py.detach(|| step(end.min(SIGNAL_CHECK.into())));
        if outcome.is_some() || is_last {
            return Ok(outcome);
        }
        py.check_signals()?;
    }
}

/// Runs `future` until `end`. It keeps its place in a queue throughout, and an interrupt cancels it.
pub(crate) fn until<T: Send>(
    py: Python<'_>,
    end: Deadline,
    future: impl Future<Output = T> + Send,
) -> PyResult<Option<T>> {
    let (mut future, parker) = (pin!(future), Parker::new());
    let waker = Waker::from(parker.clone());
    in_steps(py, end, |pause| {
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(outcome) => return Some(outcome),
                Poll::Pending if pause.has_passed() => return None,
                Poll::Pending => parker.sleep(pause),
            }
        }
    })
}

/// Runs `future` to its end. An interrupt cancels it.
pub(crate) fn block_on<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = T> + Send,
) -> PyResult<T> {
    Ok(until(py, Deadline::NEVER, future)?.expect("the wait has no end"))
}

/// Makes a call that cannot be cancelled on a thread of its own. After an interrupt that thread
/// finishes the call and drops the result.
pub(crate) fn on_thread<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().name("hetmem-wait".into());
    let worker = worker.spawn(move || drop(sender.send(call())))?;
    let outcome = in_steps(py, Deadline::NEVER, move |_| {
        Some(receiver.recv_timeout(SIGNAL_CHECK))
            .filter(|it| !matches!(it, Err(RecvTimeoutError::Timeout)))
    })?;
    match outcome {
        Some(Ok(outcome)) => Ok(outcome),
        _ => resume_unwind(worker.join().expect_err("it ended with no result")),
    }
}

/// A value that is dropped without the GIL because that may wait for a GPU or a disk.
pub(crate) struct DropDetached<T: Send>(Option<T>);

impl<T: Send> DropDetached<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for DropDetached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` empties it")
    }
}

impl<T: Send> DerefMut for DropDetached<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` empties it")
    }
}

impl<T: Send> Drop for DropDetached<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}
