//! A driver's event behind a [`Fence`].
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};

use memory_core_handles::internal::{Backoff, contain_panic};
use memory_core_handles::{Deadline, Error, ErrorKind, Fence, Progress, Result, Signal};

use crate::abi::STREAM_PER_THREAD;
use crate::context::Context;
use crate::driver::Driver;
use crate::function_table::CallResult;
use crate::load_guard::LoadGuard;
use crate::native_stream::NativeStream;

#[derive(Debug)]
pub(crate) struct Event {
    /// HIP looks at an event's stream when it is queried, so the stream must outlive it.
    stream: Arc<NativeStream>,
    handle: usize,
    load: Option<LoadGuard>,
    outcome: OnceLock<Result<()>>,
    /// The first error that did not say whether the work goes on.
    first_error: OnceLock<Error>,
}

impl Event {
    /// A fence behind everything on `stream`. It holds `load` until it is seen to stop.
    pub(crate) fn record(stream: &Arc<NativeStream>, load: Option<LoadGuard>) -> Result<Fence> {
        const OPERATION: &str = "record a fence";
        let context = stream.context;
        // SAFETY: the stream is alive, and the event is unused and of the same context.
        let handle = context.run_capture_safe(OPERATION, |driver| unsafe {
            // Nobody else has the handle of a copy stream, so it is never captured.
            let is_capturing = || Ok(load.is_none() && driver.is_capturing(stream.handle)?);
            if is_capturing()? {
                return Ok(None);
            }
            let handle = (context.events.take()).map_or_else(|| driver.create_event(), Ok)?;
            // Another thread may begin a capture meanwhile. The event would be part of that, and
            // would draw into it any stream that waits for it.
            let is_captured =
                (driver.record_event(handle, stream.handle)).and_then(|()| is_capturing());
            if is_captured != Ok(false) {
                let _ = driver.destroy_event(handle);
            }
            Ok((!is_captured?).then_some(handle))
        })?;
        let handle = handle.ok_or_else(|| being_captured(context, OPERATION))?;
        Ok(Self::fence(stream, handle, load))
    }

    /// Lets `enqueue` queue each of `steps` on `stream`, and records a fence behind each, entering
    /// the context only once. A stream that is being captured gets nothing and gives `None`. After
    /// an error, work may have been queued.
    pub(crate) fn record_after_each(
        stream: &Arc<NativeStream>,
        steps: usize,
        enqueue: impl Fn(usize, &dyn Driver) -> CallResult,
    ) -> Result<Option<Vec<Fence>>> {
        const OPERATION: &str = "copy";
        let (context, mut handles) = (stream.context, Vec::new());
        // SAFETY: the stream is alive, and the events are unused and of the same context.
        let is_captured = context.run(OPERATION, |driver| unsafe {
            if driver.is_capturing(stream.handle)? {
                return Ok(None);
            }
            let mut queue = || {
                for step in 0..steps {
                    enqueue(step, driver)?;
                    let event =
                        (context.events.take()).map_or_else(|| driver.create_event(), Ok)?;
                    handles.push(event);
                    driver.record_event(event, stream.handle)?;
                }
                // Another thread may have begun a capture meanwhile.
                driver.is_capturing(stream.handle)
            };
            let is_captured = queue();
            if is_captured != Ok(false) {
                (handles.iter()).for_each(|&event| _ = driver.destroy_event(event));
            }
            is_captured.map(Some)
        })?;
        let fence = |handle| Self::fence(stream, handle, None);
        match is_captured {
            Some(true) => Err(being_captured(context, OPERATION)),
            Some(false) => Ok(Some(handles.into_iter().map(fence).collect())),
            None => Ok(None),
        }
    }

    fn fence(stream: &Arc<NativeStream>, handle: usize, load: Option<LoadGuard>) -> Fence {
        Fence::new(Arc::new(Self {
            stream: stream.clone(),
            handle,
            load,
            outcome: OnceLock::new(),
            first_error: OnceLock::new(),
        }))
    }

    pub(crate) fn context(&self) -> &'static Context {
        self.stream.context
    }

    pub(crate) fn handle(&self) -> usize {
        self.handle
    }

    /// Whether no query has yet reported completion or an error.
    pub(crate) fn is_pending(&self) -> bool {
        self.outcome.get().is_none() && self.first_error.get().is_none()
    }

    /// Whether it has been seen to pass.
    pub(crate) fn has_passed(&self) -> bool {
        self.outcome.get().is_some_and(Result::is_ok)
    }

    /// Asks the driver whether the event has passed, unless that is known. `None` if the question
    /// would invalidate a capture that its stream has entered since.
    fn query(&self, query: impl Fn(&dyn Driver) -> CallResult<bool>) -> Option<Progress> {
        if let Some(outcome) = self.outcome.get() {
            return Some(stopped(outcome));
        }
        let (context, stream) = (self.context(), self.stream.handle);
        let runtime = context.runtime;
        // A thread of the parent may have been storing the outcome.
        if let Err(inherited) = runtime.fork_stamp.check("wait") {
            return Some(Progress::Failed(inherited));
        }
        // Neither a copy stream nor the default stream is ever captured.
        let must_check = !context.capabilities.queries_in_capture
            && self.load.is_none()
            && stream > STREAM_PER_THREAD;
        let ask = |driver: &dyn Driver| {
            // SAFETY: the stream is alive.
            let is_captured = must_check && unsafe { driver.is_capturing(stream) }?;
            (!is_captured).then(|| query(driver)).transpose()
        };
        let answer = runtime.retry_once(|| context.call(ask)).transpose()?;
        let outcome = match (answer, self.first_error.get()) {
            (Ok(true), None) => Ok(()),
            (Ok(false), None) => return Some(Progress::Running),
            (Ok(true), Some(error)) => Err(error.clone()),
            (Ok(false), Some(error)) => return Some(Progress::Failing(error.clone())),
            (Err(fault), _) if runtime.has_stopped(fault) => Err(context.explain("wait", fault)),
            (Err(fault), _) => {
                let error = context.explain("wait", fault);
                if self.first_error.set(error.clone()).is_ok() {
                    warn_of_held_memory(&error);
                }
                return Some(Progress::Failing(error));
            }
        };
        if let Some(load) = &self.load {
            load.end();
        }
        Some(stopped(self.outcome.get_or_init(|| outcome)))
    }
}

fn being_captured(context: &Context, operation: &'static str) -> Error {
    let detail = "the stream is being captured into a graph";
    context.error(ErrorKind::Unsupported, operation, detail)
}

/// A caller that lent its memory now waits for as long as the driver fails, so it should know why.
pub(crate) fn warn_of_held_memory(error: &Error) {
    // A subscriber's panic would end that caller's borrow.
    contain_panic(|| {
        tracing::warn!(%error, "GPU work may still be running; its memory is held until it has stopped");
    });
}

fn stopped(outcome: &Result<()>) -> Progress {
    outcome
        .clone()
        .map_or_else(Progress::Failed, |()| Progress::Done)
}

// SAFETY: it stops only when the event has passed or its context is dead, and keeps that answer.
unsafe impl Signal for Event {
    fn poll(&self) -> Progress {
        // SAFETY: the event is alive, and was recorded outside any capture.
        self.query(|driver| unsafe { driver.query_event(self.handle) })
            .unwrap_or(Progress::Running)
    }

    fn wait(&self, deadline: Deadline) -> Progress {
        if deadline == Deadline::NEVER && self.first_error.get().is_none() {
            // SAFETY: as in `poll`.
            let wait = |driver: &dyn Driver| unsafe { driver.synchronize_event(self.handle) };
            // The capture may be this thread's, so waiting for its end could be a hang.
            let refusal = || Progress::Failing(being_captured(self.context(), "wait"));
            return (self.query(|driver| wait(driver).map(|()| true))).unwrap_or_else(refusal);
        }
        // No driver has a wait with a time limit.
        let mut backoff = Backoff::new();
        loop {
            match self.poll() {
                Progress::Running if backoff.pause(deadline) => {}
                progress => return progress,
            }
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let (context, runtime) = (self.context(), self.context().runtime);
        let is_reusable =
            self.has_passed() || (self.is_pending() && runtime.vendor.rerecords_events);
        if !(is_reusable && runtime.is_usable() && context.events.put(self.handle)) {
            // SAFETY: the event is ours, and the driver keeps it for the waits that are queued.
            context.clean_up(|driver| unsafe { driver.destroy_event(self.handle) });
        }
    }
}
