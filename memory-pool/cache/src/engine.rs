//! The lock around the planner, and the jobs that run with it released.
#![allow(unsafe_code)]

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use memory_core_handles::internal::wait::{Task, WaitQueue, Workers};
use memory_core_handles::internal::{ForkStamp, lock, log_safely};
use memory_core_handles::{Error, ErrorKind, Result};

use crate::state::{Job, Planner, Purpose};
use crate::storage::Storage;

/// The queue of waiters has one line.
pub(crate) const LINE: usize = 0;

pub(crate) struct Engine {
    planner: Mutex<Planner>,
    /// The requests that wait for leases to end.
    pub(crate) waiters: WaitQueue,
    /// Weak, so that the memory goes back with the cache and not with a worker.
    storage: Weak<Storage>,
    /// The slots of the top tier.
    pub(crate) capacity: usize,
    fork: ForkStamp,
}

impl Engine {
    pub(crate) fn new(planner: Planner, storage: &Arc<Storage>, capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            planner: Mutex::new(planner),
            waiters: WaitQueue::new(),
            storage: Arc::downgrade(storage),
            capacity,
            fork: ForkStamp::now(),
        })
    }

    pub(crate) fn check_owner(&self) -> Result<()> {
        self.fork.check("use a prefix cache")
    }

    /// The planner, for a look or for a change from which nothing has to follow yet.
    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, Planner>> {
        self.check_owner().map(|()| lock(&self.planner))
    }

    /// Makes a change, and then starts the jobs and wakes the callers that follow from it.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Planner) -> T) -> Result<T> {
        let mut planner = self.lock()?;
        let outcome = change(&mut planner);
        let effects = planner.take_effects();
        drop(planner);
        for job in effects.jobs {
            let (engine, job) = (self.clone(), Mutex::new(Some(job)));
            // Essential, since callers wait for it. The planner limits how many there are.
            Workers::get().start(Arc::new(QueuedJob { engine, job }), true);
        }
        if effects.has_more_room {
            self.waiters.wake(LINE);
        }
        for waker in effects.wakers {
            // A panic in one task's waker must not leave the others asleep.
            catch_unwind(AssertUnwindSafe(|| waker.wake())).unwrap_or_else(mem::forget);
        }
        Ok(outcome)
    }

    /// Runs a job that the planner has started, and ends it.
    pub(crate) fn run(self: &Arc<Self>, mut job: Job) {
        let copied = catch_unwind(AssertUnwindSafe(|| self.copy(&mut job)));
        let copied = copied.unwrap_or_else(|payload| {
            mem::forget(payload);
            Err(Error::new(
                ErrorKind::Device,
                "copy blocks",
                "a backend panicked",
            ))
        });
        self.end(job, copied);
    }

    fn copy(self: &Arc<Self>, job: &mut Job) -> Result<()> {
        let storage = self.storage.upgrade().expect("a cache outlives its jobs");
        let Purpose::Fetch(ticket, Some(stream)) = &job.purpose else {
            // SAFETY: the job has not ended.
            return unsafe { storage.copy(&mut job.copies) };
        };
        // SAFETY: the planner gives a stream only such copies, and the job ends after the wait
        // below, which no panic skips.
        let fences = unsafe { storage.copy_on(stream, &job.copies) }?;
        let Some(last) = fences.last().cloned() else {
            return Ok(());
        };
        let hand_over = || drop(self.update(|planner| planner.set_fences(*ticket, fences)));
        catch_unwind(AssertUnwindSafe(hand_over)).unwrap_or_else(mem::forget);
        last.wait_until_stopped()
    }

    fn end(self: &Arc<Self>, mut job: Job, copied: Result<()>) {
        if let Err(error) = copied {
            (job.copies.iter_mut()).for_each(|copy| copy.outcome = Err(error.clone()));
        }
        let mut errors = job.copies.iter().filter_map(|it| it.outcome.as_ref().err());
        if let Some(error) = errors.next() {
            let blocks = 1 + errors.count();
            log_safely(|| tracing::warn!(blocks, %error, "a prefix cache could not copy blocks"));
        }
        let _ = self.update(|planner| planner.end_job(&job));
    }
}

struct QueuedJob {
    engine: Arc<Engine>,
    job: Mutex<Option<Job>>,
}

impl QueuedJob {
    fn take(&self) -> Option<Job> {
        lock(&self.job).take()
    }
}

impl Task for QueuedJob {
    fn run(self: Arc<Self>) {
        self.take().into_iter().for_each(|job| self.engine.run(job));
    }

    /// The thread that could start no other does the work, or the blocks would be lost.
    fn fail(&self, _: Error) {
        self.take().into_iter().for_each(|job| self.engine.run(job));
    }
}
