//! The library's own streams, for work that names none.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use memory_core_handles::{Fence, Result};

use crate::context::Context;
use crate::driver::Driver;
use crate::event::Event;
use crate::function_table::CallResult;
use crate::load_guard::LoadGuard;
use crate::native_stream::NativeStream;
use crate::once::get_or_try_init;
use crate::stream::wait_for;
use crate::unfenced_work::UnfencedWork;

#[derive(Debug, Default)]
struct CopyStream {
    stream: OnceLock<Arc<NativeStream>>,
    load: AtomicUsize,
}

/// Work takes the least loaded stream, so that uploads overlap downloads and a copy that waits for
/// a long kernel delays no other. Each stream is made when it is first needed.
pub(crate) struct CopyStreams {
    context: &'static Context,
    streams: [CopyStream; 8],
}

impl CopyStreams {
    pub(crate) fn new(context: &'static Context) -> Self {
        let streams = Default::default();
        Self { context, streams }
    }

    pub(crate) fn least_loaded(&'static self) -> Result<(&'static Arc<NativeStream>, LoadGuard)> {
        let load_of = |slot: &&CopyStream| slot.load.load(Ordering::Relaxed);
        let slot = self.streams.iter().min_by_key(load_of);
        let slot = slot.unwrap_or(&self.streams[0]);
        let load = LoadGuard::new(&slot.load);
        let stream = get_or_try_init(&slot.stream, || NativeStream::create(self.context))?;
        Ok((stream, load))
    }

    /// Lets `enqueue` put work on a stream, behind `after`. If this fails, that work has stopped.
    pub(crate) fn submit(
        &'static self,
        operation: &'static str,
        after: &[Fence],
        enqueue: impl FnOnce(&dyn Driver, usize) -> CallResult,
    ) -> Result<Fence> {
        let (stream, load) = self.least_loaded()?;
        after.iter().try_for_each(|fence| wait_for(stream, fence))?;
        // A failure to enter the context has queued nothing, so nothing is waited for.
        let queued = self.context.run(operation, |driver| {
            Ok((self.context.runtime).if_usable(|| enqueue(driver, stream.handle)))
        })?;
        let fence = queued
            .map_err(|fault| self.context.explain(operation, fault))
            .and_then(|()| Event::record(stream, Some(load)))
            .or_else(|error| UnfencedWork::wait_or_fence(stream, error))?;
        // A failure in this context fails the fence by itself; one in another context does not.
        let is_elsewhere = |event: &Event| event.context() != self.context;
        let elsewhere = (after.iter()).filter(|fence| fence.signal().is_some_and(is_elsewhere));
        Ok(Fence::all(elsewhere.cloned().chain([fence])))
    }
}
