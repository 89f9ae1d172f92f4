//! Queues of device work that run in order.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use crate::{Deadline, Fence, Result};

/// The capability to order work on streams. See [`Backend::ordering`](crate::Backend::ordering).
pub trait StreamOrder: Send + Sync {
    /// Makes a stream on the backend's device.
    fn create_stream(&self) -> Result<Stream>;
}

/// What a backend puts behind a [`Stream`].
///
/// # Safety
///
/// An implementation promises that it is the same queue on every thread, that its work runs in
/// order, that a recorded fence stops only after everything queued before it, and that work queued
/// after a successful [`wait_for`](Self::wait_for) starts only when that fence is done. It does not
/// panic, since an unwinding caller could free memory that the queue still uses.
pub unsafe trait Queue: Any + Debug + Send + Sync {
    /// A fence behind everything queued so far. Fails while the queue is being captured.
    fn record(&self) -> Result<Fence>;

    /// Makes later work wait for `fence`. By default the calling thread does the waiting, which
    /// is also the answer to a fence that the device does not know.
    fn wait_for(&self, fence: &Fence) -> Result<()> {
        fence.wait(Deadline::NEVER)
    }
}

/// A queue of device work that runs in order, such as a CUDA or HIP stream.
///
/// Clones are the same stream and compare equal. Two handles made separately for one native stream
/// count as different streams, which is safe but slower.
#[derive(Clone, Debug)]
pub struct Stream(Arc<dyn Queue>);

impl Stream {
    /// A stream that is `queue`.
    pub fn new(queue: impl Queue) -> Self {
        Self(Arc::new(queue))
    }

    /// The queue behind it, if that is a `Q`. This is how a backend recognises its own streams.
    pub fn queue<Q: Queue>(&self) -> Option<&Q> {
        (&*self.0 as &dyn Any).downcast_ref()
    }

    /// A fence behind everything queued so far.
    pub fn record(&self) -> Result<Fence> {
        self.0.record()
    }

    /// Makes later work on this stream wait for `fence`.
    pub fn wait_for(&self, fence: &Fence) -> Result<()> {
        self.0.wait_for(fence)
    }

    /// Waits for everything queued so far.
    pub fn synchronize(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.record()?.wait(deadline)
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}
