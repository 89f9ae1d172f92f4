//! The planner behind its lock, and the work that follows from a change.
//!
//! Dropping the guard makes the decisions, calls policies, wakes waiters and starts workers, so no
//! code that changes the state can forget to. Workers and wakers hold the engine and take that
//! lock, which is why the engine and its guard share a file.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, PoisonError, Weak};
#[cfg(not(all(test, loom)))]
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

#[cfg(all(test, loom))]
use loom::sync::{Mutex, MutexGuard};
#[cfg(all(test, loom))]
use loom::thread_local;
use memory_core_handles::internal::wait::{Task, Timer, Workers};
use memory_core_handles::internal::{ForkStamp, contain_panic, wait_for_streams};
use memory_core_handles::{Error, ErrorKind, Result};
use memory_pool_staging::Copier;

use super::execute::execute;
use super::fences::poll_fences;
use super::memory::TierMemory;
use super::transfer::Backends;
use super::unwind::catch_panic;
use crate::plan::{Job, Planner, Work};
use crate::space::Release;
use crate::state::State;

thread_local! {
    /// How many calls of `unlocked`, for any stack of tiers, this thread is inside.
    #[allow(clippy::missing_const_for_thread_local)] // loom's macro takes no `const`.
    static WORKING: Cell<usize> = Cell::new(0);
}

/// Whether this thread is in a callback of some tiers' own work: a `Reclaim`, a policy, a waker or
/// a log subscriber. What it waits for there may be the very work that called it.
pub(crate) fn is_in_callback() -> bool {
    WORKING.try_with(Cell::get).is_ok_and(|depth| depth > 0)
}

struct Shared {
    planner: Planner,
    /// The workers that have been started for it, and those of them that are inside a job.
    workers: usize,
    busy_workers: usize,
    is_checking_fences: bool,
    timer: Option<(Instant, Option<Timer>)>,
    is_stopping: bool,
}

impl Shared {
    /// Whether it needs a worker even if other tiers have all the usual threads. One that is growing
    /// a tier does not count, since it may be waiting for a spill.
    fn lacks_a_worker(&self) -> bool {
        let tiers = self.planner.state.tiers.iter();
        self.workers <= tiers.filter(|tier| tier.is_growing).count()
    }
}

pub(crate) struct Engine {
    shared: Mutex<Shared>,
    pub(crate) backends: Backends,
    this: Weak<Self>,
    fork_stamp: ForkStamp,
}

impl Engine {
    pub(crate) fn new(state: State, memories: Vec<TierMemory>, copier: Copier) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            shared: Mutex::new(Shared {
                planner: Planner::new(state),
                workers: 0,
                busy_workers: 0,
                is_checking_fences: false,
                timer: None,
                is_stopping: false,
            }),
            backends: Backends { memories, copier },
            this: this.clone(),
            fork_stamp: ForkStamp::now(),
        })
    }

    /// Fails in a forked child, which has no workers and must leave its parent's files alone.
    pub(crate) fn lock(&self) -> Result<Guard<'_>> {
        if self.is_inherited() {
            let detail = "they belong to the process from which this one was forked";
            return Err(Error::new(ErrorKind::Unavailable, "use tiers", detail));
        }
        let mut guard = Guard {
            engine: self,
            shared: None,
        };
        guard.acquire();
        Ok(guard)
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.fork_stamp.is_inherited()
    }

    #[cfg(not(all(test, loom)))]
    fn start_worker(self: Arc<Self>, is_essential: bool) -> bool {
        Workers::get().start(self, is_essential)
    }

    #[cfg(all(test, loom))]
    fn start_worker(self: Arc<Self>, is_essential: bool) -> bool {
        if is_essential {
            crate::model::spawn(|| self.run());
        }
        is_essential
    }

    fn waker(&self, cause: Cause) -> Waker {
        let engine = self.this.clone();
        Arc::new(Alarm { engine, cause }).into()
    }

    fn work(&self) {
        let Ok(mut guard) = self.lock() else {
            return;
        };
        guard.advance();
        while let Some(job) = guard.next_job(|_, _| true) {
            guard.shared().busy_workers += 1;
            let outcome = guard.execute(job);
            guard.shared().busy_workers -= 1;
            guard.finish(outcome);
            guard.advance();
        }
        guard.shared().workers -= 1;
    }
}

impl Task for Engine {
    fn run(self: Arc<Self>) {
        self.work();
    }

    /// With no thread to be had, the caller does the work.
    fn fail(&self, _: Error) {
        self.work();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let shared = self
            .shared
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        let Planner { state, jobs, .. } = &mut shared.planner;
        let mut releases: Vec<_> = (state.tiers.iter().enumerate())
            .map(|(index, tier)| (index, Release::of_all(&tier.map)))
            .collect();
        let frees = state.frees.drain(..).chain(state.stuck_frees.drain(..));
        let mut streams: Vec<_> = frees.flat_map(|free| free.streams).collect();
        for job in jobs.drain() {
            streams.extend(job.streams);
            if let Work::Release { tier, release } = job.work {
                releases.insert(0, (tier, release));
            }
        }
        for tier in &mut state.tiers {
            streams.extend(
                tier.replicas
                    .iter_mut()
                    .flat_map(|(_, it)| it.streams.take()),
            );
        }
        if !wait_for_streams(&streams) {
            // The memory may still be in use, so it and its backends must stay.
            return std::mem::forget(std::mem::take(&mut self.backends.memories));
        }
        for (tier, release) in releases {
            // SAFETY: every pin and every running job holds the engine, and the streams have
            // finished. The maps are not used again.
            unsafe { self.backends.memories[tier].release(&release) };
        }
    }
}

#[derive(Clone, Copy)]
enum Cause {
    /// A waiter's time has come.
    Timer,
    /// A fence has stopped.
    Fence,
    /// A backend may have room.
    Room,
}

/// Wakes an engine.
struct Alarm {
    engine: Weak<Engine>,
    cause: Cause,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let Some(engine) = self.engine.upgrade() else {
            return;
        };
        let Ok(mut guard) = engine.lock() else {
            return;
        };
        match self.cause {
            Cause::Timer => {
                guard.shared().timer = None;
                guard.ring();
            }
            Cause::Fence => guard.jobs.has_fences_to_check = true,
            Cause::Room => guard.retry_backends(),
        }
    }
}

pub(crate) struct Guard<'a> {
    engine: &'a Engine,
    shared: Option<MutexGuard<'a, Shared>>,
}

impl Guard<'_> {
    fn shared(&mut self) -> &mut Shared {
        self.shared.as_mut().expect("the lock is held")
    }

    fn acquire(&mut self) {
        let shared = self.engine.shared.lock();
        self.shared = Some(shared.unwrap_or_else(PoisonError::into_inner));
    }

    /// Releases the lock, and starts a worker if a job has none. That worker starts the next.
    fn release(&mut self) {
        let shared = self.shared();
        let ready = shared.planner.jobs.ready_count();
        let wants_worker =
            ready > 0 && shared.workers == shared.busy_workers && !shared.is_stopping;
        let is_essential = wants_worker && shared.lacks_a_worker();
        shared.workers += usize::from(wants_worker);
        self.shared = None;
        if wants_worker
            && let Some(engine) = self.engine.this.upgrade()
            && !engine.start_worker(is_essential)
        {
            self.acquire();
            let shared = self.shared();
            shared.workers -= 1;
            // Others counted on this worker meanwhile, and the rest may have ended.
            if shared.lacks_a_worker() {
                return self.release();
            }
            self.shared = None;
        }
    }

    pub(super) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.release();
        let _ = WORKING.try_with(|depth| depth.set(depth.get() + 1));
        let result = work();
        let _ = WORKING.try_with(|depth| depth.set(depth.get() - 1));
        self.acquire();
        result
    }

    /// Makes every decision, and does the short work that needs the lock released. When it returns,
    /// nothing has changed since the last decision.
    pub(super) fn advance(&mut self) {
        loop {
            self.shared().planner.advance();
            let mut tiers = self.state.tiers.iter_mut().enumerate();
            if let Some(mut call) = tiers.find_map(|(at, tier)| tier.victims.start_policy_call(at))
            {
                self.unlocked(|| call.run());
                self.state.tiers[call.tier].victims.end_policy_call(call);
                self.state.changed = true;
            } else if let Some(turns) = self.take_ended_turns() {
                self.unlocked(|| contain_panic(|| drop(turns)));
            } else if let Some(wakers) = self.take_woken() {
                let wake = |waker: Waker| contain_panic(|| waker.wake());
                self.unlocked(|| wakers.into_iter().for_each(wake));
            } else if self.jobs.has_fences_to_check && !self.shared().is_checking_fences {
                self.check_fences();
            } else if let Some(time) = self.alarm()
                && (self.shared().timer.as_ref()).is_none_or(|&(set, _)| time < set)
            {
                let (old, alarm) = (
                    self.shared().timer.replace((time, None)),
                    self.engine.waker(Cause::Timer),
                );
                let timer = self.unlocked(|| {
                    drop(old);
                    Workers::get().wake_at(time.into(), alarm)
                });
                if let Some((_, slot)) = self.shared().timer.as_mut().filter(|it| it.0 == time) {
                    *slot = timer;
                }
            } else {
                return;
            }
        }
    }

    /// Records fences for new jobs that wait for streams, and passes on those that need wait no more.
    fn check_fences(&mut self) {
        (
            self.jobs.has_fences_to_check,
            self.shared().is_checking_fences,
        ) = (false, true);
        let (mut fenced, waker) = (
            std::mem::take(&mut self.jobs.fenced),
            self.engine.waker(Cause::Fence),
        );
        let poll = |job: &mut Job| {
            let poll = catch_panic(|| Ok(poll_fences(job, &mut Context::from_waker(&waker))));
            poll.unwrap_or_else(|error| {
                // Dropping the fences would poll them again.
                std::mem::forget(job.fences.take());
                Poll::Ready(Err(error))
            })
        };
        let polls: Vec<_> = self.unlocked(|| fenced.iter_mut().map(poll).collect());
        self.shared().is_checking_fences = false;
        let Planner { state, jobs, .. } = &mut **self;
        for (job, poll) in fenced.into_iter().zip(polls) {
            match poll {
                Poll::Pending => jobs.fenced.push(job),
                Poll::Ready(Ok(())) if !matches!(job.work, Work::Free(_)) => jobs.make_ready(job),
                Poll::Ready(outcome) => jobs.finish(state, job, false, outcome),
            }
        }
    }

    /// A ready job that `suits` this thread.
    pub(super) fn next_job(&mut self, suits: impl Fn(&Job, &State) -> bool) -> Option<Job> {
        let shared = self.shared();
        let Planner { state, jobs, .. } = &mut shared.planner;
        jobs.take(|job| !shared.is_stopping && suits(job, state))
    }

    pub(super) fn execute(&mut self, mut job: Job) -> (Job, Result<()>) {
        let engine = self.engine;
        let (backends, waker) = (&engine.backends, || engine.waker(Cause::Room));
        // SAFETY: a job comes only from this engine's ready queue, and is consumed.
        let outcome = self.unlocked(|| unsafe { execute(backends, &mut job.work, waker) });
        (job, outcome)
    }

    pub(super) fn finish(&mut self, (job, outcome): (Job, Result<()>)) {
        let Planner { state, jobs, .. } = &mut **self;
        jobs.finish(state, job, true, outcome);
    }

    /// No more jobs start, and whoever is watching is woken.
    pub(crate) fn stop(&mut self) {
        self.shared().is_stopping = true;
        self.state.changed = true;
    }

    pub(super) fn is_stopping(&mut self) -> bool {
        self.shared().is_stopping
    }
}

impl Deref for Guard<'_> {
    type Target = Planner;

    fn deref(&self) -> &Planner {
        &self.shared.as_ref().expect("the lock is held").planner
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut Planner {
        &mut self.shared().planner
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if self.shared.is_some() {
            self.advance();
            self.release();
        }
    }
}
