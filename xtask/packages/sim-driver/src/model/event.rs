//! Events: a remembered set of work.

use super::schedule::merge;
use super::{Clock, Driver, Handle};
use crate::call::Call;
use crate::cards::Vendor;
use crate::error::{Error, Result};
use crate::pose::POSE;
use crate::report::{refuse, violation};

pub(super) struct Event {
    pub(super) context: Handle,
    /// `None` until it is first recorded.
    work: Option<Clock>,
    /// The capture that it was last recorded in. `work` then counts captured operations.
    capture: Option<Handle>,
    /// The stream that it was last recorded on.
    stream: Option<Handle>,
}

impl Driver {
    pub(crate) fn create_event(&mut self) -> Result<Handle> {
        let (context, handle) = (self.current()?, self.new_handle());
        self.events.insert(
            handle,
            Event {
                context,
                work: None,
                capture: None,
                stream: None,
            },
        );
        Ok(handle)
    }

    fn event(&self, handle: Handle) -> Result<&Event> {
        self.events
            .get(&handle)
            .ok_or_else(|| refuse(Error::InvalidHandle, "the event is destroyed or unknown"))
    }

    pub(crate) fn destroy_event(&mut self, handle: Handle) -> Result {
        self.current()?;
        self.event(handle)?;
        self.events.remove(&handle);
        Ok(())
    }

    fn is_unfinished(&self, event: &Event) -> bool {
        let mut work = event.work.iter().flatten();
        event.capture.is_none() && work.any(|(&stream, &count)| !self.has_run(stream, count))
    }

    pub(crate) fn record(&mut self, handle: Handle, stream: Handle) -> Result {
        let stream = self.stream_in_context(stream)?;
        let context = self.event(handle)?.context;
        if context != self.stream_context(stream) {
            return Err(refuse(
                Error::InvalidHandle,
                "the event and the stream are of different contexts",
            ));
        }
        if self.vendor == Vendor::Amd && self.is_unfinished(self.event(handle)?) {
            violation("an event is recorded again before it has passed");
        }
        let capture = self.streams[&stream].capture;
        let work = match capture {
            Some(capture) => self.captured_clock(capture, stream)?.clone(),
            None => self.order_for_new_work(stream)?,
        };
        self.events.insert(
            handle,
            Event {
                context,
                work: Some(work),
                capture,
                stream: Some(stream),
            },
        );
        Ok(())
    }

    /// HIP judges an event by what its stream is doing now. This is the capture that the stream has
    /// entered since the event was recorded.
    fn later_capture(&self, event: &Event) -> Option<Handle> {
        let stream = self.streams.get(&event.stream?)?;
        (stream.capture).filter(|_| self.vendor == Vendor::Amd && event.capture.is_none())
    }

    /// An `external` wait is the one way for a capture to name work outside itself.
    pub(crate) fn wait_event(&mut self, stream: Handle, event: Handle, external: bool) -> Result {
        let stream = self.stream_in_context(stream)?;
        let event = self.event(event)?;
        let Some(work) = event.work.clone() else {
            return Ok(());
        };
        match (event.capture, self.streams[&stream].capture) {
            (Some(capture), _) => self.join_capture(capture, stream, &work),
            (None, Some(_)) if external => Ok(()),
            (None, Some(capture)) => Err(self.spoil(
                capture,
                Error::CaptureIsolation,
                "an outside event is awaited",
            )),
            (None, None) if self.later_capture(event).is_some() => Err(Error::CaptureIsolation),
            (None, None) if external => Err(Error::InvalidValue),
            (None, None) => {
                merge(&mut self.stream_mut(stream).clock, &work);
                Ok(())
            }
        }
    }

    fn observe_event(&mut self, handle: Handle) -> Result<Clock> {
        let event = self.event(handle)?;
        // The fix, github.com/ROCm/rocm-systems/pull/3176, is from February 2026.
        let later = self
            .later_capture(event)
            .filter(|_| POSE.hip_release() < (7, 12));
        if let Some(capture) = event.capture.or(later) {
            return Err(self.spoil(
                capture,
                Error::CapturedEvent,
                "the host asks about an event recorded",
            ));
        }
        self.forbid_during_capture()?;
        Ok(self.event(handle)?.work.clone().unwrap_or_default())
    }

    pub(crate) fn query_event(&mut self, handle: Handle) -> Result {
        let work = self.observe_event(handle)?;
        if self.poll(&work) {
            Ok(())
        } else {
            Err(Error::NotReady)
        }
    }
}

impl Call {
    pub(crate) fn synchronize_event(&mut self, handle: Handle) -> Result {
        self.current()?;
        let work = self.observe_event(handle)?;
        self.synchronize(&work);
        Ok(())
    }
}
