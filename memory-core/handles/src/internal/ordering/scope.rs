//! The public handle of a graph capture, and the steps of a capture that call a driver.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::{fmt, mem};

use crate::internal::{Backoff, GraphHold, queue_of, retain_stream};
use crate::{Deadline, Stream};

use super::{DEFAULT_WAIT, Fences, FreeLists, SetId, capture};
use crate::internal::spin::SpinLock;

/// A pool, as a capture sees it.
pub trait CaptureHost: Send + Sync + 'static {
    type Tables: FreeLists;

    /// `None` in a forked child, which must leave the pool alone.
    fn tables(&self) -> Option<&SpinLock<Self::Tables>>;

    /// From now until [`resume`](Self::resume), every request and free must reach the tables.
    fn suspend(&self) {}

    fn resume(&self) {}

    /// Whether another thread is in a driver call that could break a capture.
    fn is_busy(tables: &Self::Tables) -> bool;

    /// A scope has ended, and its blocks may have gone back.
    fn after_scope(&self) {}
}

/// The steps of a scope, on either kind of pool.
trait Steps: Send + Sync {
    fn begin(
        &self,
        stream: &Stream,
        hold: &Stream,
        shared: Option<SetId>,
    ) -> Option<(SetId, SetId)>;
    fn end_capture(&self, capture: SetId);
    fn end_scope(&self, set: SetId, hold: &Stream);
}

impl<H: CaptureHost> Steps for H {
    fn begin(
        &self,
        stream: &Stream,
        hold: &Stream,
        shared: Option<SetId>,
    ) -> Option<(SetId, SetId)> {
        let tables = self.tables()?;
        let deadline = Deadline::from(DEFAULT_WAIT);
        self.suspend();
        if let Some(set) = shared {
            tables.lock().pending().prepare_to_share(set);
        }
        // A graph may be launched on any stream, so it gets only idle memory. This is the last
        // chance to make more of it.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| Fences(tables).wait_all(deadline))) {
            self.resume();
            resume_unwind(panic);
        }
        let (capture, set, _streams) = capture::begin(&mut *tables.lock(), stream, hold, shared);
        let is_busy = || {
            let mut tables = tables.lock();
            H::is_busy(&tables) || tables.pending().is_asking_driver()
        };
        let mut backoff = Backoff::new();
        while is_busy() && backoff.pause(deadline) {}
        Some((capture, set))
    }

    fn end_capture(&self, capture: SetId) {
        if let Some(tables) = self.tables() {
            let _streams = capture::end_capture(&mut *tables.lock(), capture);
            self.resume();
        }
    }

    fn end_scope(&self, set: SetId, hold: &Stream) {
        if let Some(tables) = self.tables() {
            let _streams = capture::end_scope(&mut *tables.lock(), set, hold);
            self.after_scope();
        }
    }
}

/// Finds out which of `streams` have joined a running capture through an event.
#[cold]
pub(super) fn find_members<T: FreeLists>(tables: &SpinLock<T>, streams: &[Stream]) {
    for stream in streams {
        let origins: Vec<(SetId, Stream)> = {
            let mut tables = tables.lock();
            let pending = tables.pending();
            if pending.member(stream).is_some() {
                continue;
            }
            let origins = pending.captures.running.iter().filter(|it| it.is_origin);
            origins
                .map(|it| (it.capture, retain_stream(&it.stream)))
                .collect()
        };
        let own = queue_of(stream).capture_id();
        if matches!(own, Ok(None)) {
            continue;
        }
        for (capture, origin) in &origins {
            let is_certain = match (&own, queue_of(origin).capture_id()) {
                (Ok(own), Ok(theirs)) if *own != theirs => continue,
                (Ok(_), Ok(_)) => true,
                _ => false,
            };
            let mut tables = tables.lock();
            tables.pending().captures.join(*capture, stream, is_certain);
        }
    }
}

/// Holds the memory of a captured graph. It comes from a pool's `begin_capture`.
///
/// It holds the blocks that the pool hands out in the capture, and any memory at all that this
/// library's `copy_on`, `fill_on`, `prefetch` or views for cudarc put into the graph.
///
/// Keep it for as long as the graph can be launched. When it is dropped its blocks go back behind
/// the captured stream, so launches on any other stream must have finished by then.
#[must_use = "dropping the scope lets the pool reuse the graph's memory"]
pub struct CaptureScope {
    host: Arc<dyn Steps>,
    set: Option<SetId>,
    running: Option<SetId>,
    /// A [`GraphHold`].
    hold: Stream,
    /// The stream has been told of the capture, and not yet of its end.
    is_announced: bool,
}

impl CaptureScope {
    #[doc(hidden)]
    pub fn begin(host: Arc<impl CaptureHost>, stream: &Stream) -> Self {
        Self::begin_in(host, stream, None)
    }

    fn begin_in(host: Arc<dyn Steps>, stream: &Stream, shared: Option<SetId>) -> Self {
        let hold = queue_of(stream).begin_scope(GraphHold::for_capture(stream));
        let mut scope = Self {
            host,
            set: None,
            running: None,
            hold,
            is_announced: true,
        };
        scope.graph().add_scope();
        (scope.running, scope.set) = scope.host.begin(stream, &scope.hold, shared).unzip();
        scope
    }

    fn graph(&self) -> &GraphHold {
        let graph = self.hold.queue();
        graph.expect("a queue gives back a hold that it was given")
    }

    /// Prepares for the capture of another graph, which reuses the blocks that this one has freed.
    /// They all stay held until the last scope that shares them is dropped.
    ///
    /// One graph's temporaries can lie where another keeps its output. So launch such graphs one at
    /// a time, and read an output before launching a graph that was captured earlier.
    pub fn begin_shared(&self, stream: &Stream) -> Self {
        Self::begin_in(self.host.clone(), stream, self.set)
    }

    /// Says that the capture has ended, so the pool may poll and decommit again. The scope goes on
    /// holding its blocks, including those that are freed later.
    pub fn end_capture(&mut self) {
        if mem::take(&mut self.is_announced) {
            self.graph().end_capture();
            queue_of(self.graph().origin()).end_scoped_capture(&self.hold);
        }
        if let Some(capture) = self.running.take() {
            self.host.end_capture(capture);
        }
    }
}

impl Drop for CaptureScope {
    fn drop(&mut self) {
        self.end_capture();
        if let Some(set) = self.set {
            self.host.end_scope(set, &self.hold);
        }
        self.graph().end_scope();
    }
}

impl fmt::Debug for CaptureScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaptureScope")
            .field("set", &self.set)
            .field("is_capturing", &self.running.is_some())
            .finish_non_exhaustive()
    }
}
