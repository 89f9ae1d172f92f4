//! Work that was queued on a stream before a call failed.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use memory_core_handles::{Deadline, Error, Fence, Progress, Result, Signal};

use crate::event::{Event, warn_of_held_memory};
use crate::native_stream::NativeStream;
use crate::once::get_or_try_init;

/// What was queued on a stream before a failure, with no event behind it.
#[derive(Debug)]
pub(crate) struct UnfencedWork {
    stream: Arc<NativeStream>,
    error: Error,
    /// A fence behind it, once the driver gives one again.
    later: OnceLock<Fence>,
    stopped: AtomicBool,
}

impl UnfencedWork {
    /// Waits for the stream and returns `error`. If that wait fails too, it returns a fence that
    /// reports `error`, and stops only once a later wait or fence succeeds.
    pub(crate) fn wait_or_fence(stream: &Arc<NativeStream>, error: Error) -> Result<Fence> {
        let work = Self {
            stream: stream.clone(),
            error,
            later: OnceLock::new(),
            stopped: AtomicBool::new(false),
        };
        if work.wait(Deadline::NEVER).has_stopped() {
            return Err(work.error);
        }
        warn_of_held_memory(&work.error);
        Ok(Fence::new(Arc::new(work)))
    }
}

// SAFETY: it stops only when the stream has passed the work or its context is dead, and stays so.
unsafe impl Signal for UnfencedWork {
    fn poll(&self) -> Progress {
        let later = || get_or_try_init(&self.later, || Event::record(&self.stream, None));
        if self.stopped.load(Ordering::Acquire) || later().is_ok_and(|it| it.poll().has_stopped()) {
            Progress::Failed(self.error.clone())
        } else {
            Progress::Failing(self.error.clone())
        }
    }

    fn wait(&self, deadline: Deadline) -> Progress {
        if deadline == Deadline::NEVER && !self.stopped.load(Ordering::Acquire) {
            let (context, handle) = (self.stream.context, self.stream.handle);
            // SAFETY: the stream is alive.
            let wait = || context.call(|driver| unsafe { driver.synchronize_stream(handle) });
            let fault = context.runtime.retry_once(wait).err();
            if fault.is_none_or(|fault| context.runtime.has_stopped(fault)) {
                self.stopped.store(true, Ordering::Release);
            }
        }
        self.poll()
    }
}
