//! The calls that wait, on the caller's thread or as futures.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

#[cfg(not(all(test, loom)))]
use memory_core_handles::internal::wait::Parker;
use memory_core_handles::internal::wait::{Timer, Workers};
use memory_core_handles::{Deadline, Error, ErrorKind, Result};

use super::execute::growing_tier;
use super::monitor::{Engine, Guard, is_in_callback};
#[cfg(all(test, loom))]
use crate::model::Parker;
use crate::options::TierSet;
use crate::plan::{Job, Patience, Planner, Request, Subject, Ticket, Work};
use crate::state::{Grant, State};

/// The longest that a call from inside a callback waits.
const MAX_WAIT_IN_CALLBACK: Duration = Duration::from_secs(1);
/// About the longest that another thread takes to get or give back pages. A call waits this long
/// for that even if it has no time, or it could fail in a tier that has room.
const RESIZE_TIME: Duration = Duration::from_millis(10);
/// The quick jobs that a caller still does after its deadline.
const MAX_LATE_JOBS: usize = 64;

/// Something to wait for.
trait Wait {
    type Output;

    /// The outcome, if there is one. The planner has made its decisions.
    fn outcome(&mut self, guard: &mut Guard<'_>) -> Option<Self::Output>;

    /// Returns the waker that was set before.
    fn set_waker(&mut self, planner: &mut Planner, waker: Waker) -> Option<Waker>;

    /// Ends the wait, because its time has passed or because nobody is waiting any more.
    fn give_up(&mut self, planner: &mut Planner, has_expired: bool) -> Self::Output;

    /// Whether the caller is waiting for a fetch.
    fn is_fetching(&self, _: &Planner) -> bool {
        false
    }
}

/// A request that the planner has.
struct Submitted {
    ticket: Ticket,
    tier: usize,
    /// When it was first found to have no outcome.
    since: Option<Instant>,
}

impl Wait for Submitted {
    type Output = Result<Vec<Grant>>;

    fn outcome(&mut self, guard: &mut Guard<'_>) -> Option<Self::Output> {
        let outcome = guard.take(self.ticket);
        match outcome {
            Some(_) => self.count_wait(guard),
            None => _ = self.since.get_or_insert_with(Instant::now),
        }
        outcome
    }

    fn set_waker(&mut self, planner: &mut Planner, waker: Waker) -> Option<Waker> {
        planner.set_waker(self.ticket, waker)
    }

    fn give_up(&mut self, planner: &mut Planner, has_expired: bool) -> Self::Output {
        match has_expired {
            true => planner.expire(self.ticket),
            false => planner.cancel(self.ticket),
        }
        self.count_wait(planner);
        planner.take(self.ticket).expect("the request has failed")
    }

    fn is_fetching(&self, planner: &Planner) -> bool {
        planner.is_copying(self.ticket)
    }
}

impl Submitted {
    fn new(
        guard: &mut Guard<'_>,
        subject: Subject,
        accepted: TierSet,
        waits_for_holders: bool,
        may_wait: bool,
    ) -> Self {
        let patience = match (may_wait, waits_for_holders) {
            (false, _) => Patience::None,
            (true, false) => Patience::Passes,
            (true, true) => Patience::GivesWay,
        };
        let request = Request::new(subject, accepted, patience);
        Self {
            ticket: guard.submit(request, waits_for_holders),
            tier: accepted.first(),
            since: None,
        }
    }

    fn count_wait(&self, planner: &mut Planner) {
        if let Some(since) = self.since {
            let stats = &mut planner.state.tiers[self.tier].stats;
            stats.waits += 1;
            stats.waiting_time += since.elapsed();
        }
    }
}

/// A wait until `condition` holds. Its outcome is whether it did.
struct Watch<F> {
    key: usize,
    condition: F,
}

impl<F: FnMut(&Planner) -> bool> Watch<F> {
    fn new(planner: &mut Planner, condition: F) -> Self {
        let key = planner.watchers.insert(None);
        Self { key, condition }
    }
}

impl<F: FnMut(&Planner) -> bool> Wait for Watch<F> {
    type Output = bool;

    fn outcome(&mut self, guard: &mut Guard<'_>) -> Option<bool> {
        ((self.condition)(guard) || guard.is_stopping()).then(|| !self.give_up(guard, false))
    }

    fn set_waker(&mut self, planner: &mut Planner, waker: Waker) -> Option<Waker> {
        planner.watchers[self.key].replace(waker)
    }

    fn give_up(&mut self, planner: &mut Planner, _: bool) -> bool {
        planner.remove_watcher(self.key);
        false
    }
}

/// Waits on this thread. It does the quick jobs itself, and with no deadline also its fetch, which
/// saves two thread switches.
fn block_on<W: Wait>(guard: &mut Guard<'_>, mut wait: W, deadline: Deadline) -> W::Output {
    let (mut parker, mut late_jobs, mut last_chance) = (None, 0, None);
    loop {
        guard.advance();
        if let Some(outcome) = wait.outcome(guard) {
            return outcome;
        }
        let (is_late, is_fetching) = (deadline.has_passed(), wait.is_fetching(guard));
        let suits = |job: &Job, state: &State| match job.work {
            Work::Copy { is_spill, .. } => !is_spill && is_fetching && deadline == Deadline::NEVER,
            _ => late_jobs < MAX_LATE_JOBS && (job.is_quick(state) || deadline == Deadline::NEVER),
        };
        if let Some(job) = guard.next_job(suits) {
            late_jobs += usize::from(is_late);
            let outcome = guard.execute(job);
            guard.finish(outcome);
            continue;
        }
        let until = match is_late && guard.state.is_resizing() {
            true => *last_chance.get_or_insert_with(|| RESIZE_TIME.into()),
            false => deadline,
        };
        if until.has_passed() {
            return wait.give_up(guard, true);
        }
        let parker = parker.get_or_insert_with(Parker::new);
        wait.set_waker(guard, parker.clone().into());
        guard.unlocked(|| parker.sleep(until));
    }
}

/// A wait as a future, which gives up when it is dropped.
struct Awaited<'a, W: Wait> {
    engine: &'a Engine,
    wait: Option<W>,
    deadline: Deadline,
    timer: Option<(Waker, Option<Timer>)>,
}

impl<W: Wait> Awaited<'_, W> {
    /// Takes the lock only to make decisions. All jobs are left to the workers.
    fn poll(&mut self, waker: &Waker) -> Poll<Result<W::Output>> {
        // Wakers are the user's code, so they are cloned and dropped with no lock held.
        let mut spare = Some(waker.clone());
        let mut guard = self.engine.lock()?;
        let wait = self.wait.as_mut().expect("the future has not ended");
        guard.advance();
        let outcome = wait.outcome(&mut guard);
        let outcome = outcome.or_else(|| {
            self.deadline
                .has_passed()
                .then(|| wait.give_up(&mut guard, true))
        });
        if let Some(outcome) = outcome {
            self.wait = None;
            return Poll::Ready(Ok(outcome));
        }
        spare = spare.and_then(|waker| wait.set_waker(&mut guard, waker));
        drop((guard, spare));
        if !(self.timer.as_ref()).is_some_and(|(known, _)| known.will_wake(waker)) {
            let timer = Workers::get().wake_at(self.deadline, waker.clone());
            self.timer = Some((waker.clone(), timer));
        }
        Poll::Pending
    }
}

impl<W: Wait> Drop for Awaited<'_, W> {
    fn drop(&mut self) {
        if let Some(mut wait) = self.wait.take()
            && let Ok(mut guard) = self.engine.lock()
        {
            wait.give_up(&mut guard, false);
        }
    }
}

async fn awaited<W: Wait>(engine: &Engine, wait: W, deadline: Deadline) -> Result<W::Output> {
    let mut awaited = Awaited {
        engine,
        wait: Some(wait),
        deadline,
        timer: None,
    };
    poll_fn(|context| awaited.poll(context.waker())).await
}

fn cap_in_callback(deadline: Deadline) -> Deadline {
    match is_in_callback() {
        true => deadline.min(MAX_WAIT_IN_CALLBACK.into()),
        false => deadline,
    }
}

/// Allocates or pins. With no deadline it fails where only another holder could help.
pub(crate) fn acquire(
    guard: &mut Guard<'_>,
    subject: Subject,
    accepted: TierSet,
    deadline: Option<Deadline>,
) -> Result<Vec<Grant>> {
    let limit = cap_in_callback(deadline.unwrap_or(Deadline::NEVER));
    let may_wait = limit == Deadline::NEVER;
    let wait = Submitted::new(guard, subject, accepted, deadline.is_some(), may_wait);
    block_on(guard, wait, limit)
}

pub(crate) async fn acquire_async(
    engine: &Engine,
    subject: Subject,
    accepted: TierSet,
    deadline: Deadline,
) -> Result<Vec<Grant>> {
    let wait = Submitted::new(&mut engine.lock()?, subject, accepted, true, true);
    awaited(engine, wait, deadline).await?
}

pub(crate) fn settle(engine: &Engine, deadline: Deadline) -> Result<()> {
    let mut guard = engine.lock()?;
    let wait = Watch::new(&mut guard, Planner::is_idle);
    block_on(&mut guard, wait, cap_in_callback(deadline))
        .then_some(())
        .ok_or_else(|| {
            let detail = "copies between the tiers are still running";
            Error::new(ErrorKind::TimedOut, "settle", detail)
        })
}

pub(crate) async fn settle_async(engine: &Engine) -> Result<()> {
    let wait = Watch::new(&mut *engine.lock()?, Planner::is_idle);
    awaited(engine, wait, Deadline::NEVER).await.map(drop)
}

/// Gives `bytes` of `tier` back to its backend, as far as that is possible by `deadline`, and
/// returns how many. It never waits for a holder to unpin anything.
pub(crate) fn shrink(engine: &Engine, tier: usize, bytes: usize, deadline: Deadline) -> usize {
    // A spill from above the tier that this thread is growing would wait for that growth.
    let growing = growing_tier(&engine.backends);
    let Some(mut guard) = engine.lock().ok().filter(|_| growing != Some(tier)) else {
        return 0;
    };
    let before = guard.state.tiers[tier].released;
    let released = move |planner: &Planner| planner.state.tiers[tier].released.wrapping_sub(before);
    let only_idle = growing.is_some_and(|at| tier < at);
    guard.shrink(tier, bytes, only_idle);
    let has_ended = |planner: &Planner| {
        let tier = &planner.state.tiers[tier];
        tier.releasing == 0 && (only_idle || tier.shrink_target.is_none())
    };
    let wait = Watch::new(&mut guard, has_ended);
    block_on(&mut guard, wait, deadline);
    released(&guard)
}
