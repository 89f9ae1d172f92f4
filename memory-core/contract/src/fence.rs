//! The point at which asynchronous work ends.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;
use std::task::Waker;

use crate::internal::Backoff;
use crate::{Deadline, Error, ErrorKind, Result};

/// How far asynchronous work has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Progress {
    /// It is queued or running.
    Running,
    /// It has succeeded.
    Done,
    /// It has failed, and touches no memory any more.
    Failed(Error),
    /// It has failed but is not known to have stopped, so its memory must be held back.
    Failing(Error),
}

impl Progress {
    /// Whether the work is known to touch no memory any more.
    pub fn has_stopped(&self) -> bool {
        matches!(self, Self::Done | Self::Failed(_))
    }

    /// The outcome of a wait that ended here.
    #[doc(hidden)]
    pub fn into_result(self) -> Result<()> {
        match self {
            Self::Done => Ok(()),
            Self::Failed(error) | Self::Failing(error) => Err(error),
            Self::Running => Err(Error::new(
                ErrorKind::TimedOut,
                "wait",
                "the work is still running",
            )),
        }
    }
}

/// What a backend puts behind a [`Fence`]: a GPU event, an I/O batch, a network transfer.
///
/// # Safety
///
/// An implementation promises to report [`Progress::Done`] or [`Progress::Failed`] only when the
/// work has stopped and its writes are visible to the calling thread, to give the same answer from
/// then on, and not to panic. Any thread may ask, and may drop the signal while the work runs.
pub unsafe trait Signal: Any + Debug + Send + Sync {
    /// Looks without waiting.
    fn poll(&self) -> Progress;

    /// Waits until the work is no longer [`Progress::Running`], or until `deadline`. By default it
    /// polls, with growing pauses.
    fn wait(&self, deadline: Deadline) -> Progress {
        let mut backoff = Backoff::new();
        loop {
            match self.poll() {
                Progress::Running if backoff.pause(deadline) => {}
                progress => return progress,
            }
        }
    }

    /// Arranges for `waker` to be woken when the work is no longer [`Progress::Running`], and
    /// returns `true`. By default it returns `false`, and the signal is then polled instead.
    ///
    /// Each call adds a waker. Work that has already ended need not wake it, so the caller polls
    /// afterwards. The waker may run on the thread that does the work: it must not block, and is
    /// woken with no lock held.
    fn wake_when_ended(&self, _waker: &Waker) -> bool {
        false
    }
}

/// The end of some asynchronous work. It owns no memory; an `Operation` does.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fence(State);

#[derive(Clone, Debug)]
enum State {
    Done,
    Failed(Error),
    One(Arc<dyn Signal>),
    All(Arc<[Fence]>),
}

impl Fence {
    /// A fence that follows `signal`.
    pub fn new(signal: Arc<dyn Signal>) -> Self {
        Self(State::One(signal))
    }

    /// The fence of work that has already succeeded.
    #[inline]
    pub const fn done() -> Self {
        Self(State::Done)
    }

    /// The fence of work that has failed and stopped.
    pub const fn failed(error: Error) -> Self {
        Self(State::Failed(error))
    }

    /// A fence that stops when all of `fences` have, and fails if any does.
    pub fn all(fences: impl IntoIterator<Item = Self>) -> Self {
        let mut open = Vec::new();
        for fence in fences {
            match &fence.0 {
                State::Done => {}
                // Flattened, or a fence that is extended in a loop would overflow the stack.
                State::All(parts) => open.extend_from_slice(parts),
                State::Failed(_) | State::One(_) => open.push(fence),
            }
        }
        if open.len() > 1 {
            Self(State::All(open.into()))
        } else {
            open.pop().unwrap_or(Self::done())
        }
    }

    /// The signal behind it, if that is an `S`. This is how a backend recognises its own events.
    pub fn signal<S: Signal>(&self) -> Option<&S> {
        match &self.0 {
            State::One(signal) => (&**signal as &dyn Any).downcast_ref(),
            _ => None,
        }
    }

    /// Looks without waiting.
    pub fn poll(&self) -> Progress {
        self.ask(&|signal| signal.poll())
    }

    /// [`Signal::wake_when_ended`], for each signal behind it, so `waker` may be woken before the
    /// last one has ended. Returns `false` if a signal that is still running has to be polled.
    #[must_use]
    pub fn wake_when_ended(&self, waker: &Waker) -> bool {
        match &self.0 {
            State::Done | State::Failed(_) => true,
            State::One(signal) => signal.wake_when_ended(waker) || signal.poll().has_stopped(),
            State::All(fences) => fences.iter().all(|fence| fence.wake_when_ended(waker)),
        }
    }

    /// Waits for success. After an error, [`poll`](Self::poll) says whether the work has stopped.
    pub fn wait(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.progress_by(deadline.into()).into_result()
    }

    /// Waits until the work has stopped, however it ends. It is only for work on borrowed memory:
    /// failing work may never be known to have stopped, and an owner can leak its memory instead.
    pub fn wait_until_stopped(&self) -> Result<()> {
        let mut backoff = Backoff::new();
        loop {
            let progress = self.progress_by(Deadline::NEVER);
            if progress.has_stopped() {
                return progress.into_result();
            }
            backoff.pause(Deadline::NEVER);
        }
    }

    #[doc(hidden)]
    pub fn progress_by(&self, deadline: Deadline) -> Progress {
        self.ask(&|signal| signal.wait(deadline))
    }

    fn ask(&self, question: &dyn Fn(&dyn Signal) -> Progress) -> Progress {
        match &self.0 {
            State::Done => Progress::Done,
            State::Failed(error) => Progress::Failed(error.clone()),
            State::One(signal) => question(&**signal),
            State::All(fences) => {
                let (mut stopped, mut failure) = (true, None);
                for progress in fences.iter().map(|fence| fence.ask(question)) {
                    stopped &= progress.has_stopped();
                    match progress {
                        Progress::Failing(error) => return Progress::Failing(error),
                        Progress::Failed(error) => failure = failure.or(Some(error)),
                        Progress::Running | Progress::Done => {}
                    }
                }
                match (stopped, failure) {
                    (false, _) => Progress::Running,
                    (true, None) => Progress::Done,
                    (true, Some(error)) => Progress::Failed(error),
                }
            }
        }
    }
}
