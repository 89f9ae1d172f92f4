//! The state with everything that decides on it, and the order in which they do.

use std::task::Waker;
use std::time::{Duration, Instant};

use memory_core_handles::Result;
use slab::Slab;

use super::eviction::Evictor;
use super::job::Job;
use super::jobs::JobQueue;
use super::patience::SharedTurn;
use super::prefetch::Prefetches;
use super::request::Request;
use super::shrink::{self, Shrink};
use super::waiter::Ticket;
use super::waiters::Waiters;
use crate::options::TierSet;
use crate::state::{Grant, Id, Mode, State};

/// How long a backend that refused or failed is not asked, unless a caller has no other option.
const RESTRICTION_TIME: Duration = Duration::from_millis(250);
/// The pause between the retries of such a caller. A backend does not report when it has recovered.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Planner {
    pub(crate) state: State,
    pub(crate) jobs: JobQueue,
    waiters: Waiters,
    prefetches: Vec<Prefetches>,
    shrinks: Vec<Shrink>,
    evictor: Evictor,
    /// An allocation that timed out, which is served and then dropped, so that the next one fits.
    placeholder: Option<Ticket>,
    /// Those who wait for a condition of the whole, and are woken by every change.
    pub(crate) watchers: Slab<Option<Waker>>,
    /// When a backend was first seen to have refused or failed.
    restricted_since: Option<Instant>,
}

impl Planner {
    pub(crate) fn new(state: State) -> Self {
        let tiers = state.tiers.len();
        Self {
            state,
            jobs: JobQueue::default(),
            waiters: Waiters::new(tiers),
            prefetches: (0..tiers).map(|_| Prefetches::default()).collect(),
            shrinks: (0..tiers).map(|_| Shrink::default()).collect(),
            evictor: Evictor::new(tiers),
            placeholder: None,
            watchers: Slab::new(),
            restricted_since: None,
        }
    }

    /// Makes every decision that the changes since the last call allow.
    pub(crate) fn advance(&mut self) {
        if !self.state.changed {
            return;
        }
        let (state, jobs) = (&mut self.state, &mut self.jobs);
        while std::mem::take(&mut state.changed) {
            for index in 0..state.tiers.len() {
                let tier = &mut state.tiers[index];
                (tier.demand, tier.is_reserved) = (0, false);
                if tier.can_resume_move() {
                    let plan = tier.interrupted.extract_if(|_, _| true).next();
                    plan.into_iter()
                        .for_each(|(_, plan)| jobs.push(Job::compact(state, index, plan)));
                }
                self.shrinks[index].advance(state, jobs, index);
            }
            self.waiters.advance(state, jobs);
            if let Some(outcome) = self.placeholder.and_then(|it| self.waiters.take(state, it)) {
                self.placeholder = None;
                outcome
                    .iter()
                    .flatten()
                    .for_each(|grant| state.release(grant));
            }
            for (index, prefetches) in self.prefetches.iter_mut().enumerate() {
                prefetches.advance(state, jobs, index);
            }
            self.evictor.advance(state, jobs);
        }
        jobs.form_batches(state);
        if self.waiters.is_blocked() && state.is_restricted() {
            let since = *self.restricted_since.get_or_insert_with(Instant::now);
            self.waiters.set_alarm(Some(since + RETRY_PAUSE));
        }
        let watchers = self.watchers.iter_mut().filter_map(|(_, it)| it.take());
        self.waiters.woken.extend(watchers);
    }

    /// The time at which [`ring`](Self::ring) should be called.
    pub(crate) fn alarm(&self) -> Option<Instant> {
        self.waiters.alarm
    }

    pub(crate) fn ring(&mut self) {
        self.waiters.alarm = None;
        (self.state.has_unlocked, self.state.changed) = (true, true);
        if self.waiters.is_blocked() {
            self.review_restrictions(RETRY_PAUSE);
        }
    }

    /// A budget or a pool in which a request waits may have room now.
    pub(crate) fn retry_backends(&mut self) {
        // Otherwise the room may be this tier's own doing, and it would wake itself for ever.
        if self.waiters.is_blocked() && !self.state.is_resizing() {
            self.review_restrictions(Duration::ZERO);
        }
    }

    /// Lifts the restrictions on backends once they have lasted for `time`.
    fn review_restrictions(&mut self, time: Duration) {
        if !self.state.is_restricted() {
            self.restricted_since = None;
        } else if self
            .restricted_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            >= time
        {
            self.restricted_since = None;
            self.state.lift_restrictions();
        }
    }

    pub(crate) fn remove_watcher(&mut self, key: usize) {
        self.waiters.woken.extend(self.watchers.remove(key));
    }

    pub(crate) fn take_woken(&mut self) -> Option<Vec<Waker>> {
        (!self.waiters.woken.is_empty()).then(|| std::mem::take(&mut self.waiters.woken))
    }

    pub(crate) fn take_ended_turns(&mut self) -> Option<Vec<SharedTurn>> {
        let turns = &mut self.waiters.ended_turns;
        (!turns.is_empty()).then(|| std::mem::take(turns))
    }

    /// Pins a buffer that is in place, if that needs no waiting and passes nobody.
    pub(crate) fn try_pin(&mut self, id: Id, mode: Mode, accepted: TierSet) -> Option<Grant> {
        let (state, entry) = (&self.state, &self.state.entries[id]);
        let is_free = !entry.is_contended && entry.conflict(mode).is_none();
        let is_ready = entry.is_bound_for(accepted) && entry.is_usable(mode);
        if !(is_free && is_ready && self.waiters.admits_pin(state.tier_of(id)?)) {
            return None;
        }
        self.state.lock(id, mode);
        self.state.pin(id);
        let grant = self.state.grant(id, mode);
        self.state.count_hit(&grant);
        Some(grant)
    }

    pub(crate) fn submit(&mut self, request: Request, waits_for_holders: bool) -> Ticket {
        self.review_restrictions(RESTRICTION_TIME);
        (self.waiters).submit(&mut self.state, request, waits_for_holders)
    }

    /// Whether the request only waits for copies into room that it has.
    pub(crate) fn is_copying(&self, ticket: Ticket) -> bool {
        self.waiters.is_copying(ticket)
    }

    pub(crate) fn set_waker(&mut self, ticket: Ticket, waker: Waker) -> Option<Waker> {
        self.waiters.set_waker(ticket, waker)
    }

    /// Removes a request that has its outcome.
    pub(crate) fn take(&mut self, ticket: Ticket) -> Option<Result<Vec<Grant>>> {
        self.waiters.take(&mut self.state, ticket)
    }

    /// Fails a request.
    pub(crate) fn cancel(&mut self, ticket: Ticket) {
        self.waiters.give_up(&mut self.state, ticket);
    }

    /// Fails a request whose deadline has passed. The room that it was waiting for is still made,
    /// so that a caller who polls with short deadlines gets there.
    pub(crate) fn expire(&mut self, ticket: Ticket) {
        let Some(request) = self.waiters.making_room(ticket) else {
            return self.cancel(ticket);
        };
        let (placeholder, accepted) = (request.placeholder(), request.accepted);
        let ids = if request.is_new() {
            Vec::new()
        } else {
            request.ids.clone()
        };
        ids.iter().for_each(|&id| self.state.add_handle(id));
        self.cancel(ticket);
        self.prefetch(&ids, accepted);
        ids.iter().for_each(|&id| self.state.drop_handle(id));
        if self.placeholder.is_none() {
            self.placeholder = placeholder.map(|request| self.submit(request, false));
        }
    }

    /// Starts fetching the distinct buffers `ids`, and returns how many.
    pub(crate) fn prefetch(&mut self, ids: &[Id], accepted: TierSet) -> usize {
        self.review_restrictions(RESTRICTION_TIME);
        let tier = accepted.first();
        self.prefetches[tier].add(&mut self.state, tier, ids, accepted)
    }

    /// Starts giving `bytes` of `tier` back to its backend: any bytes, or only idle ones.
    pub(crate) fn shrink(&mut self, tier: usize, bytes: usize, only_idle: bool) {
        match only_idle {
            true => shrink::release_idle(&mut self.state, &mut self.jobs, tier, bytes),
            false => self.shrinks[tier].begin(&mut self.state, tier, bytes),
        }
    }

    /// The bytes that other holders' requests are waiting for, and that pins in `tier` withhold.
    pub(crate) fn owed(&mut self, tier: usize) -> &mut usize {
        &mut self.shrinks[tier].owed
    }

    /// Whether nothing is left to do in the background.
    pub(crate) fn is_idle(&self) -> bool {
        self.jobs.is_empty()
            && self.prefetches.iter().all(Prefetches::is_empty)
            && !(self.state.tiers.iter()).any(|tier| tier.victims.is_choosing())
    }
}
