//! A request while it waits, and the rule by which others may pass it.

use std::task::Waker;
use std::time::Instant;

use memory_core_handles::Error;
use memory_core_handles::internal::wait::{Passing, SHORT_HOLD};

use super::jobs::JobQueue;
use super::request::{Request, Step};
use crate::state::State;

/// The number of a waiter.
pub(crate) type Ticket = usize;

pub(super) enum Phase {
    /// It has a handle to each of its buffers, and waits for their locks.
    Locking,
    /// It has the locks, and is in the line for room.
    Queued,
    /// It has room, and waits for copies.
    Copying,
    Ready,
    /// It holds nothing any more.
    Failed(Error),
}

/// Why a waiter cannot go on until another holder does something.
pub(super) struct Obstacle {
    /// `None` once evictions for it have begun.
    pub(super) error: Option<Error>,
    /// The state's count of releases when it last tried.
    pub(super) releases: u64,
    pub(super) passing: Passing,
}

pub(super) struct Waiter {
    pub(super) request: Request,
    pub(super) phase: Phase,
    pub(super) waker: Option<Waker>,
    /// It has a deadline, or is a future.
    pub(super) waits_for_holders: bool,
    /// When an earlier waiter first held it back.
    held_since: Option<Instant>,
    pub(super) obstacle: Option<Obstacle>,
    /// The bytes that it lacked when it joined the line for room.
    pub(super) bytes: usize,
}

impl Waiter {
    pub(super) fn new(request: Request, waits_for_holders: bool) -> Self {
        Self {
            request,
            phase: Phase::Locking,
            waker: None,
            waits_for_holders,
            held_since: None,
            obstacle: None,
            bytes: 0,
        }
    }

    /// Tries again to get room, unless nothing has happened that could help.
    pub(super) fn make_room(&mut self, state: &mut State, jobs: &mut JobQueue) -> Step {
        let (releases, was_active) = (state.releases, self.request.is_active);
        let current = self.obstacle.as_ref().filter(|it| it.releases == releases);
        if let Some(error) = current.and_then(|it| it.error.clone()) {
            return Step::Blocked(error);
        }
        let step = self.request.make_room(state, jobs);
        match (&step, &mut self.obstacle) {
            // It gave back only what it had just taken. Two such waiters must not wake each other.
            (Step::Blocked(_), _) if !was_active => state.releases = releases,
            // It has to be called again when its jobs end, though they release nothing.
            (Step::Pending(_), Some(obstacle)) => obstacle.releases = releases.wrapping_sub(1),
            _ => {}
        }
        step
    }

    /// Until when, at least, the holds of an earlier waiter keep it back, if they do.
    pub(super) fn held_until(&mut self, holds: Holds, now: Instant) -> Option<Instant> {
        if self.waits_for_holders {
            return holds.long;
        }
        let until = holds.brief?;
        let since = *self.held_since.get_or_insert(now);
        Some(until.min(since + SHORT_HOLD)).filter(|&until| until > now)
    }

    /// Notes that it needs another holder to act. `Ok` has the time at which that changes, if any.
    ///
    /// A call with no deadline fails at once, unless it gave way to an earlier waiter, which may be
    /// the very holder that is in its way now.
    pub(super) fn block(
        &mut self,
        error: Error,
        releases: u64,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let grace = self.held_since.map(|since| since + 2 * SHORT_HOLD);
        if !self.waits_for_holders && grace.is_none_or(|end| end <= now) {
            return Err(error);
        }
        let before = self.obstacle.take();
        let has_retried = before.as_ref().is_some_and(|it| it.releases != releases);
        let mut passing = before.map_or(Passing::new(now), |it| it.passing);
        if has_retried {
            passing.note_release(now);
        }
        self.obstacle = Some(Obstacle {
            error: Some(error),
            releases,
            passing,
        });
        Ok(grace)
    }

    /// How it holds back those behind it.
    pub(super) fn holds(&mut self, now: Instant) -> Holds {
        match self.obstacle.as_mut().filter(|_| self.waits_for_holders) {
            Some(Obstacle { passing, .. }) => Holds {
                long: passing.holds(now),
                brief: passing.holds_briefly(now),
            },
            None => Holds::default(),
        }
    }
}

/// Until when later requests are held back: those that wait for holders, and those that do not.
#[derive(Clone, Copy, Default)]
pub(super) struct Holds {
    pub(super) long: Option<Instant>,
    pub(super) brief: Option<Instant>,
}
