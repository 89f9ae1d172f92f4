//! Runs batches of reads and writes: aligned ones on a ring, the rest on threads.
#![allow(unsafe_code)]

mod job;
mod ring;
mod workers;

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::{io, mem};

use memory_core_handles::internal::{ForkStamp, when_ended};
use memory_core_handles::{Fence, Progress};

use crate::file::DiskFile;
use crate::plan::{Direction, Extent, Route};
use job::{Batch, Job, QueuedJob};
use ring::Ring;
pub(crate) use workers::Caller;
use workers::Workers;

#[derive(Debug)]
pub(crate) struct Engine {
    ring: Option<Arc<Ring>>,
    workers: Arc<Workers>,
    stamp: ForkStamp,
}

impl Engine {
    pub(crate) fn with_threads() -> Arc<Self> {
        Self::new(None, Arc::default())
    }

    pub(crate) fn with_ring() -> io::Result<Arc<Self>> {
        let workers = Arc::default();
        Ok(Self::new(Some(Ring::start(&workers)?), workers))
    }

    /// One ring for all the single files that a thread opens, which may be thousands. A ring
    /// costs a thread and two descriptors.
    pub(crate) fn with_shared_ring() -> io::Result<Arc<Self>> {
        thread_local!(static LAST: RefCell<Weak<Engine>> = const { RefCell::new(Weak::new()) });
        let last = LAST.try_with(|last| last.borrow().upgrade()).ok().flatten();
        if let Some(engine) = last.filter(|last| !last.stamp.is_inherited() && last.has_ring()) {
            return Ok(engine);
        }
        let engine = Self::with_ring()?;
        let _ = LAST.try_with(|last| last.replace(Arc::downgrade(&engine)));
        Ok(engine)
    }

    fn new(ring: Option<Arc<Ring>>, workers: Arc<Workers>) -> Arc<Self> {
        Arc::new(Self {
            ring,
            workers,
            stamp: ForkStamp::now(),
        })
    }

    pub(crate) fn has_ring(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| !ring.is_broken())
    }

    /// Starts the reads and the writes once every fence of `after` is done.
    ///
    /// # Safety
    ///
    /// Until the fence has stopped, the memory of `writes` must be readable, and that of `reads`
    /// writable and unaliased.
    pub(crate) unsafe fn submit(
        self: &Arc<Self>,
        file: &Arc<DiskFile>,
        reads: Vec<Extent>,
        writes: Vec<Extent>,
        after: &[Fence],
        caller: Caller,
    ) -> Fence {
        let batch = Batch::new(file);
        let mut jobs = Vec::with_capacity(reads.len() + writes.len());
        for (direction, extents) in [(Direction::Read, reads), (Direction::Write, writes)] {
            jobs.extend(file.geometry().plan(extents).into_iter().map(|operation| {
                // SAFETY: the segments are parts of the extents, and the fence follows the batch.
                unsafe { Job::new(&batch, direction, operation) }
            }));
        }
        let fence = Fence::new(batch.completion());
        let done = |fence: &Fence| matches!(fence.poll(), Progress::Done);
        if after.iter().all(done) {
            self.dispatch(jobs, caller);
            return fence;
        }
        let engine = Arc::clone(self);
        when_ended(
            Fence::all(after.iter().cloned()),
            move |outcome| match outcome {
                Ok(()) => engine.dispatch(jobs, Caller::MustNotBlock),
                Err(error) => batch.fail(error),
            },
        );
        fence
    }

    fn dispatch(&self, jobs: Vec<Job>, caller: Caller) {
        let to_queued = if jobs.len() == 1 {
            Job::share_with_waiter
        } else {
            QueuedJob::Owned
        };
        let mut aligned = Vec::with_capacity(jobs.len());
        for job in jobs {
            match job.operation().route {
                Route::Aligned => aligned.push(to_queued(job)),
                Route::Bounced | Route::Tail => self.workers.push(to_queued(job), caller),
            }
        }
        if let Some(ring) = &self.ring
            && !aligned.is_empty()
        {
            ring.push(&mut aligned);
        }
        for job in aligned {
            self.workers.push(job, caller);
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.stamp.is_inherited() {
            // The doorbell is the parent's, and the locks may have been held at the fork.
            mem::forget((self.ring.take(), Arc::clone(&self.workers)));
            return;
        }
        if let Some(ring) = &self.ring {
            ring.close();
        }
        self.workers.close();
    }
}
