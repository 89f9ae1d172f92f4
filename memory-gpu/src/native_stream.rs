//! A driver's stream.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memory_core_handles::Result;

use crate::abi::STREAM_PER_THREAD;
use crate::context::Context;

const NO_CAPTURE: u64 = u64::MAX;

/// A stream's handle, and whatever keeps it valid.
#[derive(Debug)]
pub(crate) struct NativeStream {
    pub(crate) context: &'static Context,
    pub(crate) handle: usize,
    /// For a stream of the application's, which is not destroyed here.
    owner: Option<Box<dyn Any + Send + Sync>>,
    /// The number of a capture whose memory the application itself keeps alive.
    unscoped_capture: AtomicU64,
}

impl NativeStream {
    pub(crate) fn create(context: &'static Context) -> Result<Arc<Self>> {
        let handle = context.run("create a stream", |driver| driver.create_stream())?;
        Ok(Arc::new(Self {
            context,
            handle,
            owner: None,
            unscoped_capture: NO_CAPTURE.into(),
        }))
    }

    /// # Safety
    ///
    /// `handle` is a stream of this driver for as long as `owner` lives.
    pub(crate) unsafe fn wrap(
        context: &'static Context,
        handle: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Arc<Self>> {
        const OPERATION: &str = "wrap a stream";
        let refuse = |detail| Err(context.invalid(OPERATION, detail));
        if handle == STREAM_PER_THREAD {
            return refuse("the per-thread stream is another stream on each thread");
        }
        // SAFETY: the caller vouches for the handle.
        if !context.run(OPERATION, |driver| unsafe {
            driver.belongs_to(handle, context.handle)
        })? {
            return refuse("the stream does not belong to this device's primary context");
        }
        Ok(Arc::new(Self {
            context,
            handle,
            owner: Some(owner),
            unscoped_capture: NO_CAPTURE.into(),
        }))
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.context
            .run_capture_safe("inspect a stream", |driver| unsafe {
                driver.is_capturing(self.handle)
            })
    }

    pub(crate) fn capture_id(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is alive.
        self.context
            .run_capture_safe("inspect a stream", |driver| unsafe {
                driver.capture_id(self.handle)
            })
    }

    pub(crate) fn set_unscoped_capture(&self, id: u64) {
        self.unscoped_capture.store(id, Relaxed);
    }

    pub(crate) fn is_unscoped_capture(&self, id: u64) -> bool {
        self.unscoped_capture.load(Relaxed) == id
    }

    /// If both streams are in one capture, makes this one's later work depend on what `other` has
    /// captured so far. Returns whether they are.
    pub(crate) fn follow_in_capture(&self, other: &Self) -> Result<bool> {
        if self.context != other.context {
            return Ok(false);
        }
        // SAFETY: both streams are alive and of this context, and the event is destroyed last.
        self.context
            .run_capture_safe("wait on a stream", |driver| unsafe {
                let capture = driver.capture_id(self.handle)?;
                if capture.is_none() || capture != driver.capture_id(other.handle)? {
                    return Ok(false);
                }
                let event = driver.create_event()?;
                let ordered = driver
                    .record_event(event, other.handle)
                    .and_then(|()| driver.wait_event(self.handle, event));
                let _ = self
                    .context
                    .runtime
                    .retry_once(|| driver.destroy_event(event));
                ordered.map(|()| true)
            })
    }
}

impl Drop for NativeStream {
    fn drop(&mut self) {
        let (context, handle) = (self.context, self.handle);
        if let Some(owner) = self.owner.take() {
            context.drop_owner(owner);
        } else {
            // SAFETY: the stream is ours, and nothing refers to it any more.
            context.clean_up(|driver| unsafe { driver.destroy_stream(handle) });
        }
    }
}
