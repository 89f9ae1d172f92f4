//! The queue of one pool or one tree of budgets.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::line::{Entry, Line, Ticket};
use super::lines::{Lines, WaitStats};
use super::passing::SHORT_HOLD;
use super::waiter::{self, UPSTREAM_POLL, Waiter};

/// The requests that wait for one owner's memory. It has a line for each `key`, which names one of
/// the owner's limits. Amounts are in any unit that the owner likes.
///
/// Call none of its methods with a lock held, except [`is_empty`](Self::is_empty).
pub struct WaitQueue(Arc<Lines>);

impl WaitQueue {
    pub fn new() -> Self {
        Self(Arc::new(Lines::new()))
    }

    /// One relaxed load.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.0.has_waiters.load(Relaxed)
    }

    /// Whether the current attempt may take `wanted` of the `room` that is free. If not, it has a
    /// place in the line unless its deadline has passed, and must fail as out of memory.
    pub fn admits(&self, key: usize, wanted: u64, room: u64) -> bool {
        let is_held = |waiter: &mut Waiter| {
            let hold = |line: &mut Line| self.hold(waiter, line, key, wanted, room);
            (self.0).update(|state, _| state.by_key.get_mut(&key).is_some_and(hold))
        };
        self.is_empty() || waiter::at_depth(0, is_held).flatten() != Some(true)
    }

    fn hold(
        &self,
        waiter: &mut Waiter,
        line: &mut Line,
        key: usize,
        wanted: u64,
        room: u64,
    ) -> bool {
        let ticket = waiter.arrival.map_or(Ticket::MAX, |(ticket, _)| ticket);
        if !line.has_earlier_than(ticket) || line.has_room_for_all(wanted, room) {
            return false;
        }
        let (now, (ticket, since)) = (Instant::now(), waiter.arrive());
        let until = match waiter.deadline {
            Some(_) => line.passing.holds(now),
            None => (line.passing.holds_briefly(now)).map(|until| until.min(since + SHORT_HOLD)),
        };
        let Some(until) = until.filter(|&until| until > now) else {
            return false;
        };
        let waker = waiter.waker.clone();
        if waiter.deadline.is_none() {
            line.yielding.insert(ticket, waker);
        } else if waiter.attempt.can_wait {
            let entry = Entry {
                waker,
                wanted,
                is_short: false,
            };
            line.insert(ticket, entry);
        } else {
            return true;
        }
        waiter.renew(&self.0, key, wanted);
        waiter.retry_by(until);
        waiter.attempt.is_held = true;
        true
    }

    /// Notes that the current attempt lacks `wanted`, which is not zero. If its request can wait,
    /// later ones now queue behind it, and it is attempted again after a release.
    pub fn join(&self, key: usize, wanted: u64) {
        self.join_at(0, key, wanted);
    }

    /// Like [`join`](Self::join), from a `Reclaim` that gave too little. The request that asked
    /// then hears when memory falls idle here, and later requests do not take that memory first.
    pub fn join_from_reclaim(&self, key: usize) {
        self.join_at(1, key, 0);
    }

    fn join_at(&self, reclaims: u32, key: usize, wanted: u64) {
        let join = |waiter: &mut Waiter| {
            if !waiter.attempt.can_wait {
                return;
            }
            self.0.update(|state, to_wake| {
                let now = Instant::now();
                let waker = waiter.waker.clone();
                let place = waiter.renew(&self.0, key, wanted);
                let (ticket, wanted) = (place.ticket, place.wanted);
                let line = state.by_key.entry(key).or_insert_with(|| Line::new(now));
                let entry = Entry {
                    waker,
                    wanted,
                    is_short: true,
                };
                to_wake.extend(line.insert(ticket, entry));
                if line.has_earlier_than(ticket) {
                    waiter.retry_by(now + line.passing.retry_pause());
                }
            });
        };
        waiter::at_depth(reclaims, join);
    }

    /// Keeps the result of `make` for as long as the current waiter stays in this line, if it has
    /// joined it and has no such guard yet.
    pub fn guard_place<G: Send + 'static>(&self, key: usize, make: impl FnOnce() -> G) {
        let lacks_guard = |waiter: &mut Waiter| {
            (waiter.place(&self.0, key)).is_some_and(|place| place.guard.is_none())
        };
        if waiter::at_any_depth(lacks_guard) == Some(true) {
            let mut guard = Some(Box::new(make()) as Box<dyn Send>);
            waiter::at_any_depth(|waiter| {
                waiter.attempt.must_repeat = true;
                (waiter.place(&self.0, key)).map(|it| std::mem::swap(&mut it.guard, &mut guard))
            });
        }
    }

    /// Wakes the first waiter of a line, because there may be more room.
    #[inline(always)]
    pub fn wake(&self, key: usize) {
        if !self.is_empty() {
            self.wake_lines(&[key]);
        }
    }

    /// Like [`wake`](Self::wake), for several lines.
    #[cold]
    #[inline(never)]
    pub fn wake_lines(&self, keys: &[usize]) {
        let own = waiter::at_any_depth(|waiter| waiter.arrival).flatten();
        let mut is_own_turn = false;
        self.0.update(|state, to_wake| {
            for key in keys {
                let Some(line) = state.by_key.get_mut(key) else {
                    continue;
                };
                match line.first() {
                    Some((first, _)) if own.is_some_and(|(own, _)| own == first) => {
                        is_own_turn = true;
                        continue;
                    }
                    first => to_wake.extend(first.map(|(_, waker)| waker.clone())),
                }
                line.passing.note_release(Instant::now());
            }
        });
        // An attempt that undoes its own work would wake itself without end. But what a holder
        // releases for it may lie in a layer that it has already searched.
        if is_own_turn && waiter::is_reclaiming() {
            waiter::poll_again(UPSTREAM_POLL);
        }
    }

    /// The keys of the lines that have waiters.
    pub fn keys(&self) -> Vec<usize> {
        let keys = self
            .0
            .update(|state, _| state.by_key.keys().copied().collect());
        keys.unwrap_or_default()
    }

    /// Runs `wait`, and counts its time unless a place in this queue does.
    pub fn timed<R>(&self, wait: impl FnOnce() -> R) -> R {
        let since = Instant::now();
        let result = wait();
        if !waiter::can_wait() {
            let waited = since.elapsed();
            self.0.update(|state, _| state.waited += waited);
        }
        result
    }

    pub fn stats(&self) -> WaitStats {
        let stats = self.0.update(|state, _| WaitStats {
            waiting: state.by_key.values().map(Line::len).sum(),
            waited: state.waited,
        });
        stats.unwrap_or_default()
    }
}

impl fmt::Debug for WaitQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stats().fmt(f)
    }
}
