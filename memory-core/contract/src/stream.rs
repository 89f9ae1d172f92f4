//! Queues of device work that run in order.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt::{self, Debug};
use std::ptr;

use crate::internal::{ShardedArc, ShardedRef};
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
/// after a successful [`wait_for`](Self::wait_for) or [`try_wait_for`](Self::try_wait_for) starts
/// only when that fence is done. It does not panic, since an unwinding caller could free memory
/// that the queue still uses.
pub unsafe trait Queue: Any + Debug + Send + Sync {
    /// A fence behind everything queued so far. Fails while the queue is being captured.
    fn record(&self) -> Result<Fence>;

    /// Makes later work wait for `fence`. By default the calling thread does the waiting, which
    /// is also the answer to a fence that the device does not know.
    fn wait_for(&self, fence: &Fence) -> Result<()> {
        fence.wait(Deadline::NEVER)
    }

    /// Makes later work wait for `fence` if the device can do the waiting, and returns whether it
    /// did. It never blocks the calling thread. By default the device cannot.
    fn try_wait_for(&self, _fence: &Fence) -> Result<bool> {
        Ok(false)
    }

    /// Identifies the graph capture that the queue is part of, if any. Queues in the same capture
    /// give the same number, and no other capture of their device has it.
    fn capture_id(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// If this queue and `other` are in one graph capture, makes this one's later work depend on
    /// what `other` has captured so far. Returns whether they are.
    #[doc(hidden)]
    fn follow_in_capture(&self, _other: &Stream) -> Result<bool> {
        Ok(false)
    }

    /// Says that a scope has been made for a capture that will begin on this queue. Returns the
    /// hold to put on the memory that it uses: `new`, unless the capture has one already.
    #[doc(hidden)]
    fn begin_scope(&self, new: Stream) -> Stream {
        new
    }

    /// Says that the capture has ended for one of the scopes that were given `hold`.
    #[doc(hidden)]
    fn end_scoped_capture(&self, _hold: &Stream) {}
}

/// A queue of device work that runs in order, such as a CUDA or HIP stream.
///
/// Clones are the same stream and compare equal. Two handles made separately for one native stream
/// count as different streams, which is safe but slower.
pub struct Stream {
    /// Counted by each thread, so that threads which share a stream share no cache line.
    queue: ShardedRef<BoxedQueue>,
    /// Keeps those counts open. The program's handles have it, and those of blocks and pools do
    /// not.
    program: Option<ShardedArc<BoxedQueue>>,
}

pub(crate) type BoxedQueue = Box<dyn Queue>;

impl Stream {
    /// A stream that is `queue`.
    pub fn new(queue: impl Queue) -> Self {
        let program: ShardedArc<BoxedQueue> = ShardedArc::new(Box::new(queue));
        Self {
            queue: program.to_ref(),
            program: Some(program),
        }
    }

    #[inline]
    pub(crate) fn from_ref(queue: ShardedRef<BoxedQueue>) -> Self {
        Self {
            queue,
            program: None,
        }
    }

    #[inline(always)]
    pub(crate) fn to_ref(&self) -> ShardedRef<BoxedQueue> {
        match &self.program {
            Some(program) => program.to_ref(),
            None => self.queue.clone(),
        }
    }

    #[inline]
    pub(crate) fn boxed(&self) -> &BoxedQueue {
        &self.queue
    }

    /// The queue behind it, if that is a `Q`. This is how a backend recognises its own streams.
    pub fn queue<Q: Queue>(&self) -> Option<&Q> {
        (&**self.boxed() as &dyn Any).downcast_ref()
    }

    /// A fence behind everything queued so far.
    pub fn record(&self) -> Result<Fence> {
        self.boxed().record()
    }

    /// Makes later work on this stream wait for `fence`.
    pub fn wait_for(&self, fence: &Fence) -> Result<()> {
        self.boxed().wait_for(fence)
    }

    /// Waits for everything queued so far.
    pub fn synchronize(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.record()?.wait(deadline)
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        Self {
            queue: self.to_ref(),
            program: self.program.clone(),
        }
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.boxed(), other.boxed())
    }
}

impl Eq for Stream {}

impl Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(self.boxed()).finish()
    }
}

/// A fence on each of `streams`.
pub fn record_all(streams: &[Stream]) -> Result<Vec<Fence>> {
    streams.iter().map(Stream::record).collect()
}

/// A number that no other stream has while this one lives. It is never zero.
#[inline]
pub fn stream_id(stream: &Stream) -> usize {
    std::ptr::from_ref(stream.boxed()).addr()
}

/// The queue behind `stream`, for the methods that only an allocator needs.
pub fn queue_of(stream: &Stream) -> &dyn Queue {
    &**stream.boxed()
}

/// A handle to `stream` that keeps it alive but does not count as one of the program's.
pub fn retain_stream(stream: &Stream) -> Stream {
    Stream::from_ref(stream.to_ref())
}

/// Drops a handle that is not one of the program's. Unlike `drop`, it is always inlined.
#[inline(always)]
pub fn drop_retained(stream: Stream) {
    let Stream { queue, program } = stream;
    debug_assert!(program.is_none());
    std::mem::forget(program);
    drop(queue);
}

/// Whether the program has dropped its last handle to `stream`.
pub fn is_abandoned(stream: &Stream) -> bool {
    stream.queue.has_no_arc()
}
