//! When a later request may pass those that wait.
//!
//! Strict order can deadlock, since a later request may come from a thread that holds what the
//! first one needs. Nothing tells the library who holds what, so it lets later requests pass at
//! certain times, which still leave the first one long enough to be served.

use std::time::{Duration, Instant};

/// A request with no deadline is held back during the first part of each period.
pub const SHORT_HOLD: Duration = Duration::from_millis(50);
const SHORT_HOLD_PERIOD: Duration = Duration::from_millis(500);
/// Requests with a deadline may pass once nothing has been released for this long, and then for as
/// long again. It doubles each time, so the first waiter outlasts holders of any duration.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// However much is released, they may pass after this many times the patience.
const MOST_PATIENCES: u32 = 8;

/// The clock of one line of waiters.
pub struct Passing {
    formed: Instant,
    last_release: Instant,
    /// When passing ends or ended, or when the first waiter became first.
    closes: Instant,
    patience: Duration,
}

impl Passing {
    /// For a line that forms now.
    pub fn new(now: Instant) -> Self {
        Self {
            formed: now,
            last_release: now,
            closes: now,
            patience: FIRST_PATIENCE,
        }
    }

    /// Another waiter has become the first.
    pub(super) fn restart(&mut self, now: Instant) {
        (self.closes, self.patience) = (now, FIRST_PATIENCE);
    }

    /// Until when a later request with no deadline is held back, if it is.
    pub fn holds_briefly(&self, now: Instant) -> Option<Instant> {
        let phase = (now - self.formed).as_nanos() % SHORT_HOLD_PERIOD.as_nanos();
        let left = SHORT_HOLD.checked_sub(Duration::from_nanos(phase as u64))?;
        Some(now + left)
    }

    /// Until when, at least, a later request with a deadline is held back, if it is.
    pub fn holds(&mut self, now: Instant) -> Option<Instant> {
        if now < self.closes {
            return None;
        }
        let stalled = self.last_release.max(self.closes) + self.patience;
        let opens = stalled.min(self.closes + self.patience * MOST_PATIENCES);
        if now < opens {
            return Some(opens);
        }
        self.closes = now + self.patience;
        self.patience *= 2;
        None
    }

    /// How soon a waiter that is not first tries again. Releases wake only the first.
    pub(super) fn retry_pause(&self) -> Duration {
        self.patience / 16
    }

    /// Memory has been released, so the first waiter may be on its way.
    pub fn note_release(&mut self, now: Instant) {
        self.last_release = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: f64) -> Duration {
        Duration::from_secs_f64(count)
    }

    #[test]
    fn a_stalled_line_opens_for_as_long_as_it_was_closed_and_then_twice_as_long() {
        let start = Instant::now();
        let mut line = Passing::new(start);
        let times = [0.5, 1.0, 1.9, 2.1, 3.9, 4.0, 5.9, 6.1, 9.9, 10.0];
        let open = times
            .into_iter()
            .filter(|&at| line.holds(start + seconds(at)).is_none());
        assert_eq!(open.collect::<Vec<_>>(), [1.0, 1.9, 4.0, 5.9, 10.0]);
    }

    #[test]
    fn releases_keep_a_line_closed_but_not_for_ever() {
        let start = Instant::now();
        let mut line = Passing::new(start);
        let opened = (0..100).map(|half| f64::from(half) / 2.0).find(|&at| {
            line.note_release(start + seconds(at));
            line.holds(start + seconds(at)).is_none()
        });
        assert_eq!(opened, Some(8.0));
    }

    #[test]
    fn requests_with_no_deadline_are_held_for_a_tenth_of_the_time() {
        let start = Instant::now();
        let line = Passing::new(start);
        let is_held = |&at: &u64| {
            let now = start + Duration::from_millis(at);
            line.holds_briefly(now).is_some_and(|until| until > now)
        };
        assert_eq!((0..10_000).filter(is_held).count(), 1000);
    }
}
