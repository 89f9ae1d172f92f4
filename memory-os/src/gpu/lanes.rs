//! The library's own streams, for work that names none.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use memory_core::internal::Backoff;
use memory_core::{Deadline, Fence, Result};

use super::context::Context;
use super::event::{Event, GRACE};
use super::stream::NativeStream;

#[derive(Debug, Default)]
struct Lane {
    stream: OnceLock<Arc<NativeStream>>,
    load: AtomicUsize,
}

/// Work takes the least loaded lane, so that uploads overlap downloads and a copy that waits for a
/// long kernel holds no other up. A lane's stream is made when it is first needed.
#[derive(Debug, Default)]
pub(super) struct Lanes([Lane; 8]);

/// Counts as load on a lane until it ends.
#[derive(Debug)]
pub(super) struct Lease {
    lane: &'static Lane,
    ended: AtomicBool,
}

impl Lease {
    pub(super) fn end(&self) {
        if !self.ended.swap(true, Ordering::Relaxed) {
            self.lane.load.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.end();
    }
}

impl Context {
    /// The least loaded lane.
    pub(super) fn lane(&'static self) -> Result<(&'static Arc<NativeStream>, Lease)> {
        let lanes = &self.lanes.0;
        let lane = lanes
            .iter()
            .min_by_key(|lane| lane.load.load(Ordering::Relaxed));
        let lane = lane.unwrap_or(&lanes[0]);
        lane.load.fetch_add(1, Ordering::Relaxed);
        let lease = Lease {
            lane,
            ended: AtomicBool::new(false),
        };
        let stream = match lane.stream.get() {
            Some(stream) => stream,
            None => {
                let stream = NativeStream::create(self)?;
                lane.stream.get_or_init(|| stream)
            }
        };
        Ok((stream, lease))
    }

    /// Lets `enqueue` put work on a lane, behind `after`. If this fails, that work has stopped.
    pub(super) fn on_lane(
        &'static self,
        after: &[Fence],
        enqueue: impl FnOnce(&NativeStream) -> Result<()>,
    ) -> Result<Fence> {
        let (stream, lease) = self.lane()?;
        after.iter().try_for_each(|fence| stream.wait_for(fence))?;
        let fence = enqueue(stream)
            .and_then(|()| Event::record(stream, Some(lease)))
            .inspect_err(|_| self.outwait(stream))?;
        // A failure in this context fails the fence by itself; one in another context does not.
        let elsewhere = after.iter().filter(|fence| {
            fence
                .signal::<Event>()
                .is_some_and(|event| event.context() != self)
        });
        Ok(Fence::all(elsewhere.cloned().chain([fence])))
    }

    /// Waits for every lane. Only this lets the driver's pool see the frees that were queued there.
    pub(super) fn synchronize_lanes(&self) -> Result<()> {
        self.lanes
            .0
            .iter()
            .filter_map(|lane| lane.stream.get())
            .try_for_each(|stream| {
                // SAFETY: the stream is alive.
                self.run("wait", |driver| unsafe {
                    driver.synchronize_stream(stream.handle)
                })
            })
    }

    /// Returns when the work on a lane has stopped, however it ends.
    fn outwait(&self, stream: &NativeStream) {
        let (since, mut backoff) = (Instant::now(), Backoff::new());
        while let Err(fault) =
            // SAFETY: the stream is alive.
            self.call(|driver| unsafe { driver.synchronize_stream(stream.handle) })
        {
            if self.platform.is_final(fault) || since.elapsed() > GRACE {
                break;
            }
            backoff.pause(Deadline::NEVER);
        }
    }
}
