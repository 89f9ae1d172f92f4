//! Streams, and the implicit order between the legacy default stream and the others.

use std::collections::VecDeque;

use super::schedule::{Operation, merge};
use super::{Clock, Driver, Handle, Ordinal};
use crate::call::Call;
use crate::error::{Error, Result};
use crate::report::refuse;

/// Both vendors give the default streams these handles, and take 0 for the first.
#[doc(alias = "CU_STREAM_LEGACY")]
const LEGACY: Handle = 1;
#[doc(alias = "CU_STREAM_PER_THREAD", alias = "hipStreamPerThread")]
const PER_THREAD: Handle = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Legacy,
    PerThread,
    Blocking,
    NonBlocking,
}

pub(super) struct Stream {
    pub(super) context: Handle,
    pub(super) role: Role,
    pub(super) queue: VecDeque<Operation>,
    /// How many operations have run.
    pub(super) done: u64,
    /// All that the next operation comes after.
    pub(super) clock: Clock,
    pub(super) polls: u64,
    pub(super) capture: Option<Handle>,
    /// Its handle is dead, but its queue still runs.
    destroyed: bool,
}

impl Stream {
    pub(super) fn is_callers(&self) -> bool {
        !self.destroyed && matches!(self.role, Role::Blocking | Role::NonBlocking)
    }
}

impl Driver {
    pub(super) fn add_stream(&mut self, context: Handle, role: Role) -> Handle {
        let handle = self.new_handle();
        let (queue, clock) = Default::default();
        let stream = Stream {
            context,
            role,
            queue,
            done: 0,
            clock,
            polls: 0,
            capture: None,
            destroyed: false,
        };
        self.streams.insert(handle, stream);
        handle
    }

    pub(crate) fn create_stream(&mut self, non_blocking: bool) -> Result<Handle> {
        let role = if non_blocking {
            Role::NonBlocking
        } else {
            Role::Blocking
        };
        Ok(self.add_stream(self.current()?, role))
    }

    /// The stream that a caller's handle means on this thread.
    pub(crate) fn stream(&mut self, handle: Handle) -> Result<Handle> {
        match handle {
            0 | LEGACY => Ok(self.contexts[&self.current()?].legacy_stream),
            PER_THREAD => {
                let context = self.current()?;
                if !self.thread().streams.contains_key(&context) {
                    let stream = self.add_stream(context, Role::PerThread);
                    self.thread().streams.insert(context, stream);
                }
                Ok(self.thread().streams[&context])
            }
            _ if self.streams.get(&handle).is_some_and(Stream::is_callers) => Ok(handle),
            _ => Err(refuse(
                Error::InvalidHandle,
                "the stream is destroyed or unknown",
            )),
        }
    }

    /// As `stream`, for the calls that are documented to need a current context.
    pub(crate) fn stream_in_context(&mut self, handle: Handle) -> Result<Handle> {
        self.current()?;
        self.stream(handle)
    }

    pub(super) fn stream_mut(&mut self, stream: Handle) -> &mut Stream {
        self.streams
            .get_mut(&stream)
            .expect("the handle was checked")
    }

    pub(crate) fn stream_context(&self, stream: Handle) -> Handle {
        self.streams[&stream].context
    }

    pub(crate) fn stream_device(&self, stream: Handle) -> Ordinal {
        self.contexts[&self.stream_context(stream)].device
    }

    pub(crate) fn is_non_blocking(&self, stream: Handle) -> bool {
        self.streams[&stream].role == Role::NonBlocking
    }

    pub(crate) fn destroy_stream(&mut self, handle: Handle) -> Result {
        if self.stream_in_context(handle)? != handle {
            return Err(refuse(
                Error::InvalidHandle,
                "a default stream cannot be destroyed",
            ));
        }
        self.forbid_on_captured(handle)?;
        self.stream_mut(handle).destroyed = true;
        self.streams
            .retain(|_, stream| !(stream.destroyed && stream.queue.is_empty()));
        Ok(())
    }

    /// Takes the oldest operation off a stream as done.
    pub(super) fn retire(&mut self, handle: Handle) -> Option<Operation> {
        let stream = self.streams.get_mut(&handle)?;
        let operation = stream.queue.pop_front()?;
        stream.done += 1;
        if stream.destroyed && stream.queue.is_empty() {
            self.streams.remove(&handle);
        }
        Some(operation)
    }

    /// The streams that take turns with this one without being asked to.
    pub(super) fn implicit_partners(&self, handle: Handle) -> impl Iterator<Item = &Stream> {
        let own = &self.streams[&handle];
        self.streams.values().filter(move |other| {
            let roles = [own.role, other.role];
            other.context == own.context
                && roles.contains(&Role::Legacy)
                && !roles.contains(&Role::NonBlocking)
        })
    }

    /// The unfinished work that anything now put on the stream comes after.
    pub(super) fn order_for_new_work(&mut self, handle: Handle) -> Result<Clock> {
        let captured = self
            .implicit_partners(handle)
            .find_map(|other| other.capture);
        if let Some(capture) = captured {
            return Err(self.spoil(capture, Error::CaptureImplicit, "the legacy stream is used"));
        }
        let mut clock = self.streams[&handle].clock.clone();
        self.implicit_partners(handle)
            .for_each(|other| merge(&mut clock, &other.clock));
        clock.retain(|&stream, count| !self.has_run(stream, *count));
        Ok(clock)
    }

    pub(super) fn context_clock(&self, context: Handle) -> Clock {
        let mut clock = Clock::new();
        let streams = self
            .streams
            .values()
            .filter(|stream| stream.context == context);
        streams.for_each(|stream| merge(&mut clock, &stream.clock));
        clock
    }

    /// What the host sees when it asks about a stream or waits for it.
    fn observe_stream(&mut self, handle: Handle) -> Result<Clock> {
        let stream = self.stream_in_context(handle)?;
        self.forbid_on_captured(stream)?;
        self.forbid_during_capture()?;
        match self.streams[&stream].role {
            Role::Legacy => self.order_for_new_work(stream),
            _ => Ok(self.streams[&stream].clock.clone()),
        }
    }

    pub(crate) fn query_stream(&mut self, handle: Handle) -> Result {
        let clock = self.observe_stream(handle)?;
        if self.poll(&clock) {
            Ok(())
        } else {
            Err(Error::NotReady)
        }
    }
}

impl Call {
    pub(super) fn synchronize(&mut self, clock: &Clock) {
        self.wait(clock);
        self.trim_pools_to_thresholds();
    }

    /// The wait that is part of another call, which has capture rules of its own.
    pub(crate) fn wait_for_device(&mut self) -> Result {
        let clock = self.context_clock(self.current()?);
        self.wait(&clock);
        Ok(())
    }

    pub(crate) fn synchronize_stream(&mut self, handle: Handle) -> Result {
        let clock = self.observe_stream(handle)?;
        self.synchronize(&clock);
        Ok(())
    }

    pub(crate) fn synchronize_context(&mut self, context: Handle) -> Result {
        let mut streams = self
            .streams
            .values()
            .filter(|stream| stream.context == context);
        if let Some(capture) = streams.find_map(|stream| stream.capture) {
            return Err(self.spoil(
                capture,
                Error::CaptureUnsupported,
                "the device is synchronised",
            ));
        }
        let clock = self.context_clock(context);
        self.synchronize(&clock);
        Ok(())
    }
}
