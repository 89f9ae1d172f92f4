//! Recording and waiting for the fences of the lanes, outside the lock.

use std::time::Duration;

use memory_core::internal::Backoff;
use memory_core::{Deadline, Error, Progress, Result};

use super::engine::Engine;

/// How long one stream is waited for before the others get their turn.
const TURN: Duration = Duration::from_millis(1);

/// What came of looking at the lanes.
pub(super) enum Harvest {
    /// A fence had stopped.
    Ripened,
    /// Work is still running.
    Pending,
    /// Nothing waits on a stream, or a capture forbids looking.
    Nothing,
}

impl Engine {
    /// Seals the open lanes and makes idle what has finished, waiting up to `turn` for each fence
    /// until one has stopped. Fails if all that is left waits on streams that are in error.
    pub(super) fn harvest(&self, turn: Duration) -> Result<Harvest> {
        let mut tickets = {
            let mut state = self.state.lock();
            if state.lanes.is_empty() || state.captures.is_capturing() {
                return Ok(Harvest::Nothing);
            }
            state.lanes.tickets()
        };
        let mut trouble: Option<Error> = None;
        for ticket in tickets.iter_mut().filter(|ticket| ticket.fence.is_none()) {
            ticket.fence = ticket
                .stream
                .record()
                .map_err(|error| trouble = Some(error))
                .ok();
            self.state.lock().lanes.seal(ticket);
        }
        let (mut ripened, mut running) = (false, false);
        for (ticket, fence) in tickets
            .iter()
            .filter_map(|ticket| Some((ticket, ticket.fence.as_ref()?)))
        {
            if !ripened && !turn.is_zero() {
                // The poll below tells how the wait ended.
                let _ = fence.wait(turn);
            }
            match fence.poll() {
                Progress::Done | Progress::Failed(_) => {
                    let state = &mut *self.state.lock();
                    state.lanes.ripen(ticket, &mut state.placement);
                    state.progress += 1;
                    ripened = true;
                }
                Progress::Failing(error) => trouble = Some(error),
                _ => running = true,
            }
        }
        match trouble {
            _ if ripened => Ok(Harvest::Ripened),
            Some(error) if !running => Err(error),
            _ => Ok(Harvest::Pending),
        }
    }

    /// Harvests until a fence has stopped, nothing is left to wait for, or `deadline` passes.
    pub(super) fn harvest_by(&self, deadline: Deadline) -> Result<Harvest> {
        let mut backoff = Backoff::new();
        loop {
            match self.harvest(deadline.remaining().map_or(TURN, |left| left.min(TURN)))? {
                Harvest::Pending if backoff.pause(deadline) => {}
                harvest => return Ok(harvest),
            }
        }
    }

    /// Waits for everything that has been freed so far.
    pub(super) fn harvest_all(&self, deadline: Deadline) {
        // A lane needs two fences: one recorded earlier, and one for what came after it. The third
        // round is a second chance for a driver call that failed.
        let rounds = 3 * self.state.lock().lanes.count();
        for _ in 0..rounds {
            if matches!(
                self.harvest_by(deadline),
                Ok(Harvest::Pending | Harvest::Nothing)
            ) {
                break;
            }
        }
    }
}
