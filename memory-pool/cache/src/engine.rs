//! The lock around the planner, and the jobs that run with it released.
#![allow(unsafe_code)]

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use memory_core_handles::internal::wait::{Task, WaitQueue, Workers};
use memory_core_handles::internal::{ForkStamp, contain_panic, lock, when_ended};
use memory_core_handles::{Error, ErrorKind, Fence, Operation, Progress, Result};

use crate::state::{Held, Job, Planner, Purpose};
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
            let engine = self.clone();
            // Essential, since callers wait for it. The planner limits how many there are.
            Workers::get().start(Work::new(move || engine.run(job)), true);
        }
        if effects.has_more_room {
            self.waiters.wake(LINE);
        }
        for waker in effects.wakers {
            // A panic in one task's waker must not leave the others asleep.
            contain_panic(|| waker.wake());
        }
        Ok(outcome)
    }

    /// Runs a job that the planner has started. It ends here, or when its stream has passed it.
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
        match copied {
            Ok(fences) if !fences.is_empty() => self.leave_to_stream(job, fences),
            copied => {
                note_outcome(&mut job, copied.map(drop));
                let _ = self.update(|planner| planner.end_job(&job));
            }
        }
    }

    /// Returns a fence for each layer if the copies are only queued.
    fn copy(&self, job: &mut Job) -> Result<Vec<Fence>> {
        let storage = self.storage.upgrade().expect("a cache outlives its jobs");
        match &job.purpose {
            // SAFETY: the planner gives a stream only such copies, and `run` ends the job only when
            // the last fence has stopped. The cache waits for that before it frees its memory.
            Purpose::Fetch(_, Some(stream)) => unsafe { storage.copy_on(stream, &job.copies) },
            // SAFETY: the job has not ended.
            _ => unsafe { storage.copy(&mut job.copies) }.map(|()| Vec::new()),
        }
    }

    fn leave_to_stream(self: &Arc<Self>, job: Job, mut fences: Vec<Fence>) {
        let last = fences[fences.len() - 1].clone();
        let progress = last.poll();
        // Copies may be missing from the stream, and a kernel behind them would never know.
        if !matches!(progress, Progress::Running | Progress::Done) {
            fences.clear();
        }
        let _unused = self.lock().map(|mut it| it.leave_to_stream(&job, fences));
        self.watch(last, &progress, Deferred::Fetch(job));
        let _ = self.update(|_| ());
    }

    /// Makes a lease's `change` once `fence` has stopped. No thread waits for that.
    pub(crate) fn defer(self: &Arc<Self>, fence: Fence, change: Deferred) {
        let _ = self.lock().map(|mut planner| planner.deferrals.0 += 1);
        let progress = fence.poll();
        self.watch(fence, &progress, change);
    }

    fn watch(self: &Arc<Self>, fence: Fence, progress: &Progress, change: Deferred) {
        let (engine, watched) = (self.clone(), fence.clone());
        let end = move || engine.stop_waiting(fence, change);
        if !matches!(progress, Progress::Running) {
            return end();
        }
        when_ended(watched, |_| {
            // It may free a tier, which the thread that polls all fences should not have to do.
            let work = Work::new(end);
            if !Workers::get().start(work.clone(), false) {
                work.call();
            }
        });
    }

    /// Work that has failed may never stop. It then keeps its slots, but no request waiting.
    fn stop_waiting(self: Arc<Self>, fence: Fence, change: Deferred) {
        if !fence.poll().has_stopped() {
            let _ = self.update(|planner| match &change {
                Deferred::Fetch(job) => planner.abandon_fetch(job),
                Deferred::Publication(ids) => planner.abandon_publication(ids),
                Deferred::Release { .. } => {}
            });
        }
        let is_of_a_lease = !matches!(change, Deferred::Fetch(_));
        let after = AfterFence {
            engine: self.clone(),
            fence: fence.clone(),
            change,
        };
        drop(Operation::start(after, |_| fence));
        if is_of_a_lease {
            let _ = self.update(Planner::end_deferral);
        }
    }
}

/// Gives an error to each copy, and logs those that have one.
fn note_outcome(job: &mut Job, copied: Result<()>) {
    if let Err(error) = copied {
        (job.copies.iter_mut()).for_each(|copy| copy.outcome = Err(error.clone()));
    }
    let mut errors = job.copies.iter().filter_map(|it| it.outcome.as_ref().err());
    if let Some(error) = errors.next() {
        let blocks = 1 + errors.count();
        contain_panic(|| tracing::warn!(blocks, %error, "a prefix cache could not copy blocks"));
    }
}

/// A change that has to wait for a stream.
pub(crate) enum Deferred {
    Fetch(Job),
    Publication(Vec<u32>),
    Release {
        blocks: Vec<Held>,
        /// The stream may outlast the cache.
        _memory: Arc<Storage>,
    },
}

/// Makes its change when it is dropped, which is after its fence has stopped.
struct AfterFence {
    engine: Arc<Engine>,
    fence: Fence,
    change: Deferred,
}

impl Drop for AfterFence {
    fn drop(&mut self) {
        let (engine, outcome) = (&self.engine, self.fence.poll().into_result());
        let _ = match &mut self.change {
            Deferred::Fetch(job) => {
                note_outcome(job, outcome);
                engine.update(|planner| planner.end_job_on_stream(job))
            }
            Deferred::Publication(ids) => engine.update(|it| it.confirm(ids, outcome.is_ok())),
            Deferred::Release { blocks, .. } => engine.update(|it| it.release(blocks)),
        };
    }
}

/// A closure for the workers.
struct Work<F>(Mutex<Option<F>>);

impl<F: FnOnce()> Work<F> {
    fn new(work: F) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(work))))
    }

    fn call(&self) {
        let work = lock(&self.0).take();
        work.into_iter().for_each(|work| work());
    }
}

impl<F: FnOnce() + Send> Task for Work<F> {
    fn run(self: Arc<Self>) {
        self.call();
    }

    /// The thread that could start no other does the work, or the blocks would be lost.
    fn fail(&self, _: Error) {
        self.call();
    }
}
