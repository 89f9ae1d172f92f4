//! A driver's stream behind a [`Stream`].
#![allow(unsafe_code)]

use std::sync::Arc;

use memory_core_handles::{Deadline, Fence, Queue, Result, Stream};

use crate::abi::ERROR_CAPTURE_ISOLATION;
use crate::context::Context;
use crate::event::Event;
use crate::native_stream::NativeStream;

#[derive(Debug)]
struct GpuQueue(Arc<NativeStream>);

// SAFETY: the per-thread handle is refused and every call is made in the stream's own context, so
// it is one queue on every thread. The driver orders its work, events and waits.
unsafe impl Queue for GpuQueue {
    fn record(&self) -> Result<Fence> {
        Event::record(&self.0, None)
    }

    fn wait_for(&self, fence: &Fence) -> Result<()> {
        wait_for(&self.0, fence)
    }

    fn try_wait_for(&self, fence: &Fence) -> Result<bool> {
        try_wait_for(&self.0, fence)
    }

    fn capture_id(&self) -> Result<Option<u64>> {
        self.0.capture_id()
    }

    fn follow_in_capture(&self, other: &Stream) -> Result<bool> {
        native_of(other).map_or(Ok(false), |other| self.0.follow_in_capture(other))
    }

    fn begin_scope(&self, new: Stream) -> Stream {
        let context = self.0.context;
        match context.runtime.is_usable() {
            true => context.captures.add(&new),
            false => new,
        }
    }

    fn end_scoped_capture(&self, hold: &Stream) {
        if self.0.context.runtime.is_usable() {
            self.0.context.captures.remove(hold);
        }
    }
}

pub(crate) fn into_stream(native: Arc<NativeStream>) -> Stream {
    Stream::new(GpuQueue(native))
}

/// The native stream behind `stream`, if it is one of a GPU's.
fn native_of(stream: &Stream) -> Option<&Arc<NativeStream>> {
    stream.queue::<GpuQueue>().map(|queue| &queue.0)
}

/// The native stream behind `stream`, if it belongs to `context`.
pub(crate) fn native_in<'a>(
    context: &Context,
    stream: &'a Stream,
) -> Option<&'a Arc<NativeStream>> {
    native_of(stream).filter(|native| native.context == context)
}

/// Makes later work on `stream` wait for `fence` if the device can do that, and says whether it did.
fn try_wait_for(stream: &NativeStream, fence: &Fence) -> Result<bool> {
    let context = stream.context;
    let is_same_driver = |event: &&Event| std::ptr::eq(event.context().runtime, context.runtime);
    let Some(event) = fence.signal::<Event>().filter(is_same_driver) else {
        return Ok(false);
    };
    if !event.is_pending() {
        return Ok(event.has_passed());
    }
    // SAFETY: the stream and the event are alive, and of one driver.
    let outcome = context.run_capture_safe("wait on a stream", |driver| unsafe {
        // A graph cannot depend on an event from outside its capture.
        if driver.is_capturing(stream.handle)? {
            return Ok(false);
        }
        driver.wait_event(stream.handle, event.handle())?;
        Ok(true)
    });
    match outcome {
        // HIP refuses an event whose own stream has entered a capture since.
        Err(error) if error.native_code() == Some(ERROR_CAPTURE_ISOLATION.into()) => Ok(false),
        outcome => outcome,
    }
}

/// Makes later work on `stream` wait for `fence`. If the device cannot do that, this thread waits.
pub(crate) fn wait_for(stream: &NativeStream, fence: &Fence) -> Result<()> {
    if try_wait_for(stream, fence)? {
        Ok(())
    } else {
        fence.wait(Deadline::NEVER)
    }
}
