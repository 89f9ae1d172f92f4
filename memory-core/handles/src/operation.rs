//! Work in flight, with the buffers that it uses.

use std::future::Future;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, mem};

use crate::watcher::{self, WakeUp};
use crate::{Deadline, Error, Fence, Progress};

/// Work in flight that owns its buffers `B`. [`wait`](Self::wait) for it, or `.await` it on any
/// executor.
///
/// If it is dropped, times out or fails while the work may still be running, a background thread
/// holds the buffers until the work has stopped. `mem::forget` leaks them.
#[must_use = "dropping an operation drops its buffers once it has ended"]
pub struct Operation<B: Send + 'static> {
    fence: Fence,
    /// One element until the end. A vector, unlike a box, lets pointers into it survive a move.
    buffers: Vec<B>,
    wake_up: Option<WakeUp>,
}

impl<B: Send + 'static> Operation<B> {
    /// Moves `buffers` to the heap, lets `begin` start work on them, and holds them there until
    /// the fence that it returns has stopped. If `begin` panics they are leaked.
    pub fn start(buffers: B, begin: impl FnOnce(&mut B) -> Fence) -> Self {
        let mut buffers = ManuallyDrop::new(vec![buffers]);
        let fence = begin(&mut buffers[0]);
        Self {
            fence,
            buffers: ManuallyDrop::into_inner(buffers),
            wake_up: None,
        }
    }

    /// The end of the work: poll it, wait for it without giving the operation up, or make a
    /// stream wait for it.
    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Waits for the work and gives the buffers back.
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> Result<B, Failed<B>> {
        let progress = self.fence.progress_by(deadline.into());
        self.finish(progress)
    }

    fn finish(&mut self, progress: Progress) -> Result<B, Failed<B>> {
        let buffers = if progress.has_stopped() {
            self.buffers.pop()
        } else {
            None
        };
        self.wake_up = None;
        self.hold_back();
        match (progress.into_result(), buffers) {
            (Ok(()), Some(buffers)) => Ok(buffers),
            (Ok(()), None) => {
                let error = Error::invalid("wait", "the operation has already given its result");
                Err(Failed {
                    error,
                    buffers: None,
                })
            }
            (Err(error), buffers) => Err(Failed { error, buffers }),
        }
    }

    fn hold_back(&mut self) {
        if self.buffers.is_empty() {
            return;
        }
        let buffers = ManuallyDrop::new(mem::take(&mut self.buffers));
        if self.fence.poll().has_stopped() {
            drop(ManuallyDrop::into_inner(buffers));
        } else {
            watcher::when_stopped(self.fence.clone(), move || {
                drop(ManuallyDrop::into_inner(buffers))
            });
        }
    }
}

// The buffers are on the heap, so the operation itself may move.
impl<B: Send + 'static> Unpin for Operation<B> {}

impl<B: Send + 'static> Future for Operation<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = &mut *self;
        let mut progress = this.fence.poll();
        if matches!(progress, Progress::Running) {
            let wake_up = this.wake_up.get_or_insert_default();
            wake_up.arrange(&this.fence, context.waker());
            // The work may have ended before the waker was in place.
            progress = this.fence.poll();
        }
        match progress {
            Progress::Running => Poll::Pending,
            progress => Poll::Ready(this.finish(progress)),
        }
    }
}

impl<B: Send + 'static> Drop for Operation<B> {
    fn drop(&mut self) {
        self.hold_back();
    }
}

impl<B: Send + 'static> fmt::Debug for Operation<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("fence", &self.fence)
            .finish_non_exhaustive()
    }
}

/// The failure of a call that was given buffers to own. `?` turns it into an [`Error`].
pub struct Failed<B> {
    error: Error,
    buffers: Option<B>,
}

impl<B> Failed<B> {
    /// A failure that gives `buffers` back, or holds them back.
    pub fn new(error: Error, buffers: Option<B>) -> Self {
        Self { error, buffers }
    }

    /// The cause.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffers, unless work may still be touching them. A destination may be partly written.
    pub fn into_buffers(self) -> Option<B> {
        self.buffers
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}
