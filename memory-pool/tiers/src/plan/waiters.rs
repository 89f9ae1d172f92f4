//! Serving requests in order of arrival: first their locks, then their room, then their copies.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;
use std::time::Instant;

use memory_core_handles::{Error, ErrorKind, Result};
use slab::Slab;

use super::jobs::JobQueue;
use super::patience::SharedTurn;
use super::request::{Request, Step};
use super::waiter::{Holds, Phase, Ticket, Waiter};
use crate::state::{Grant, Id, Mode, State};

/// Room is made for this many requests behind the first, so that their spills overlap.
const LOOKAHEAD: usize = 64;

/// The requests that wait for room in one tier.
#[derive(Default)]
struct Line {
    tickets: VecDeque<Ticket>,
    /// How many of them do not wait for holders.
    impatient: usize,
    /// The first has needed pins to end, so even requests that need no room must queue.
    is_closed: bool,
    /// The one that has the line's turn at a budget or a pool beneath.
    queueing: Option<Ticket>,
}

pub(super) struct Waiters {
    all: Slab<Waiter>,
    locking: Vec<Ticket>,
    lines: Vec<Line>,
    copying: Vec<Ticket>,
    /// The wakers of requests that have their outcome, to be woken with no lock held.
    pub(super) woken: Vec<Waker>,
    /// The turns that no request needs any more, to be dropped with no lock held.
    pub(super) ended_turns: Vec<SharedTurn>,
    /// When to look at the waiters again, though nothing else happens.
    pub(super) alarm: Option<Instant>,
}

impl Waiters {
    pub(super) fn new(tiers: usize) -> Self {
        Self {
            all: Slab::new(),
            locking: Vec::new(),
            lines: (0..tiers).map(|_| Line::default()).collect(),
            copying: Vec::new(),
            woken: Vec::new(),
            ended_turns: Vec::new(),
            alarm: None,
        }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.lines.iter().any(|line| line.is_closed)
    }

    /// Whether a new pin in `tier` would pass no waiter.
    pub(super) fn admits_pin(&self, tier: usize) -> bool {
        !self.lines[tier].is_closed
    }

    pub(super) fn submit(
        &mut self,
        state: &mut State,
        request: Request,
        waits_for_holders: bool,
    ) -> Ticket {
        let is_free = |&id: &Id| {
            let entry = &state.entries[id];
            !entry.is_contended && entry.conflict(request.mode).is_none()
        };
        let can_lock = request.ids.iter().all(is_free);
        request.ids.iter().for_each(|&id| state.add_handle(id));
        let ticket = self.all.insert(Waiter::new(request, waits_for_holders));
        if let Some(error) = self.all[ticket].request.find_discarded(state) {
            self.fail(state, ticket, error);
        } else if can_lock {
            self.lock(state, ticket);
        } else {
            self.locking.push(ticket);
            state.has_unlocked = true;
        }
        state.changed = true;
        ticket
    }

    /// Takes a request's locks, and puts it in line unless it needs no room.
    fn lock(&mut self, state: &mut State, ticket: Ticket) {
        let waiter = &mut self.all[ticket];
        let request = &mut waiter.request;
        for &id in &request.ids {
            state.lock(id, request.mode);
            state.drop_handle(id);
        }
        let tier = request.accepted.first();
        (waiter.obstacle, waiter.bytes) = (None, request.bytes(state, tier, true));
        let line = &mut self.lines[tier];
        if !line.is_closed && request.pin_in_place(state) {
            waiter.phase = Phase::Copying;
            self.copying.push(ticket);
        } else {
            waiter.phase = Phase::Queued;
            line.tickets.push_back(ticket);
            line.impatient += usize::from(!waiter.waits_for_holders);
        }
    }

    pub(super) fn advance(&mut self, state: &mut State, jobs: &mut JobQueue) {
        if self.all.is_empty() {
            return;
        }
        if std::mem::take(&mut state.has_unlocked) {
            self.serve_locks(state);
        }
        (0..self.lines.len()).for_each(|tier| self.serve_line(state, jobs, tier));
        let mut copying = std::mem::take(&mut self.copying);
        copying.retain(|&ticket| {
            match self.all[ticket].request.check_copies(state) {
                Step::Done => self.end(ticket, Phase::Ready),
                Step::Failed(error) | Step::Blocked(error) => self.fail(state, ticket, error),
                Step::Pending(_) => return true,
            }
            false
        });
        self.copying = copying;
    }

    fn serve_locks(&mut self, state: &mut State) {
        let now = Instant::now();
        // For each buffer, the first waiter that keeps out a reader, and the first of all.
        let mut first: HashMap<(Id, bool), (usize, Holds)> = HashMap::new();
        let tickets = std::mem::take(&mut self.locking);
        let ids = |ticket: &Ticket| self.all[*ticket].request.ids.iter();
        (tickets.iter().flat_map(ids)).for_each(|&id| state.entries[id].is_contended = false);
        for (position, ticket) in tickets.into_iter().enumerate() {
            let waiter = &mut self.all[ticket];
            let (request, is_writer) = (&waiter.request, waiter.request.mode == Mode::Write);
            let conflict = |&id: &Id| Some((id, state.entries[id].conflict(request.mode)?));
            let earlier = request
                .ids
                .iter()
                .filter_map(|&id| first.get(&(id, is_writer)));
            let holds = earlier.min_by_key(|it| it.0).map(|it| it.1);
            let wait = match request.ids.iter().find_map(conflict) {
                Some((id, how)) => waiter.block(request.held(id, how), 0, now),
                None => match holds.and_then(|holds| waiter.held_until(holds, now)) {
                    Some(until) => Ok(Some(until)),
                    None => {
                        self.lock(state, ticket);
                        continue;
                    }
                },
            };
            let until = match wait {
                Ok(until) => until,
                Err(error) => {
                    self.fail(state, ticket, error);
                    continue;
                }
            };
            let holds = holds.unwrap_or_else(|| waiter.holds(now));
            for &id in &waiter.request.ids {
                state.entries[id].is_contended = true;
                first.entry((id, true)).or_insert((position, holds));
                if is_writer {
                    first.entry((id, false)).or_insert((position, holds));
                }
            }
            self.locking.push(ticket);
            self.set_alarm(until);
        }
    }

    fn serve_line(&mut self, state: &mut State, jobs: &mut JobQueue, tier: usize) {
        // The holds of the first waiter, once that is found to be blocked.
        let mut holds: Option<(Holds, Instant)> = None;
        let mut position = 0;
        while let Some(&ticket) = self.lines[tier].tickets.get(position) {
            let waiter = &mut self.all[ticket];
            if let Some(until) = holds.and_then(|(holds, now)| waiter.held_until(holds, now)) {
                self.set_alarm(Some(until));
                position += 1;
                if self.lines[tier].impatient == 0 {
                    break;
                }
                continue;
            }
            let error = match waiter.make_room(state, jobs) {
                Step::Pending(demand) => {
                    // One that has passed others stays in front, since it holds pins now.
                    self.lines[tier].tickets.remove(position);
                    self.lines[tier].tickets.push_front(ticket);
                    self.note_demand(state, tier, demand);
                    break;
                }
                Step::Done => {
                    waiter.phase = Phase::Copying;
                    self.copying.push(ticket);
                    self.leave_line(ticket);
                    continue;
                }
                Step::Failed(error) => error,
                Step::Blocked(error) => {
                    let now = Instant::now();
                    match waiter.block(error, state.releases, now) {
                        Ok(until) => {
                            if holds.is_none() {
                                holds = Some((waiter.holds(now), now));
                                self.pass_turn(state, tier, ticket);
                            }
                            self.set_alarm(until);
                            position += 1;
                            continue;
                        }
                        Err(error) => error,
                    }
                }
            };
            self.leave_line(ticket);
            self.fail(state, ticket, error);
        }
        let line = &mut self.lines[tier];
        line.is_closed = (line.tickets.front()).is_some_and(|&it| self.all[it].obstacle.is_some());
    }

    /// Gives the line's turn to its first waiter, which is blocked, if a backend is in its way. A
    /// waiter behind it makes no attempts, so its place would only hold up others, the first included.
    fn pass_turn(&mut self, state: &State, line: usize, first: Ticket) {
        let turn = self.take_turn(line);
        let Waiter {
            request,
            waits_for_holders,
            ..
        } = &mut self.all[first];
        let is_refused = |tier: usize| state.tiers[tier].last_error.is_some();
        if *waits_for_holders && request.accepted.iter().any(is_refused) {
            request.patience.start_queueing(turn.unwrap_or_default());
            self.lines[line].queueing = Some(first);
        } else {
            self.ended_turns.extend(turn);
        }
    }

    fn take_turn(&mut self, line: usize) -> Option<SharedTurn> {
        let ticket = self.lines[line].queueing.take()?;
        self.all[ticket].request.patience.stop_queueing()
    }

    /// Asks for the room of the first waiter in a line, and of those behind it that fit with it.
    fn note_demand(&mut self, state: &mut State, line: usize, demand: usize) {
        let tickets = &self.lines[line].tickets;
        let first = &mut self.all[tickets[0]];
        let tier = &mut state.tiers[first.request.tier];
        tier.is_reserved = true;
        if demand == 0 {
            return;
        }
        first.obstacle.iter_mut().for_each(|it| it.error = None);
        let (most, mut sum) = (tier.limit().saturating_sub(tier.unevictable), first.bytes);
        let lookahead = if first.request.tier == line {
            LOOKAHEAD
        } else {
            0
        };
        let behind = tickets.iter().skip(1).take(lookahead);
        let mut more = 0;
        for bytes in behind.map(|&ticket| self.all[ticket].bytes) {
            sum = sum.saturating_add(bytes);
            more += if sum <= most { bytes } else { 0 };
        }
        tier.demand = tier.demand.saturating_add(demand).saturating_add(more);
    }

    fn leave_line(&mut self, ticket: Ticket) {
        let tier = self.all[ticket].request.accepted.first();
        if self.lines[tier].queueing == Some(ticket) {
            let turn = self.take_turn(tier);
            self.ended_turns.extend(turn);
        }
        let (waiter, line) = (&self.all[ticket], &mut self.lines[tier]);
        let position = line.tickets.iter().position(|&it| it == ticket);
        line.tickets
            .remove(position.expect("a queued request is in its line"));
        line.impatient -= usize::from(!waiter.waits_for_holders);
        line.is_closed &= !line.tickets.is_empty();
    }

    pub(super) fn set_alarm(&mut self, time: Option<Instant>) {
        self.alarm = self.alarm.into_iter().chain(time).min();
    }

    fn end(&mut self, ticket: Ticket, phase: Phase) {
        let waiter = &mut self.all[ticket];
        waiter.phase = phase;
        self.woken.extend(waiter.waker.take());
    }

    /// Fails a request that is in no list.
    fn fail(&mut self, state: &mut State, ticket: Ticket, error: Error) {
        let Waiter { request, phase, .. } = &mut self.all[ticket];
        request.deactivate(state);
        for id in request.ids.drain(..) {
            match phase {
                Phase::Locking => state.drop_handle(id),
                _ => state.unlock(id),
            }
        }
        state.changed = true;
        self.end(ticket, Phase::Failed(error));
    }

    pub(super) fn is_copying(&self, ticket: Ticket) -> bool {
        matches!(self.all[ticket].phase, Phase::Copying)
    }

    /// Sets the waker of a request that has no outcome yet, and returns the old one.
    pub(super) fn set_waker(&mut self, ticket: Ticket, waker: Waker) -> Option<Waker> {
        self.all[ticket].waker.replace(waker)
    }

    /// Removes a request that has its outcome.
    pub(super) fn take(&mut self, state: &mut State, ticket: Ticket) -> Option<Result<Vec<Grant>>> {
        let outcome = match &self.all[ticket] {
            Waiter {
                phase: Phase::Failed(error),
                ..
            } => Err(error.clone()),
            Waiter {
                phase: Phase::Ready,
                request,
                ..
            } => Ok(request.grants(state)),
            _ => return None,
        };
        self.all.remove(ticket);
        Some(outcome)
    }

    /// Fails a request, whatever it has got so far.
    pub(super) fn give_up(&mut self, state: &mut State, ticket: Ticket) {
        let waiter = &self.all[ticket];
        let operation = waiter.request.operation();
        let late = |detail: &str| Error::new(ErrorKind::TimedOut, operation, detail);
        let copying = || late("copies between the tiers are still running");
        let known = waiter.obstacle.as_ref().and_then(|it| it.error.clone());
        let error = match waiter.phase {
            Phase::Failed(_) => return,
            Phase::Locking => {
                self.locking.retain(|&it| it != ticket);
                let ids = waiter.request.ids.iter();
                ids.for_each(|&id| state.entries[id].is_contended = false);
                state.has_unlocked = true;
                known.unwrap_or_else(|| late("an earlier request is waiting for the buffer"))
            }
            Phase::Queued => {
                let cause = waiter.request.no_room(state);
                let error = match waiter.request.is_active {
                    true => copying().with_context(format_args!("waiting for room ({cause})")),
                    false => late(&format!("earlier requests are waiting for room ({cause})")),
                };
                self.leave_line(ticket);
                known.unwrap_or(error)
            }
            Phase::Copying | Phase::Ready => {
                self.copying.retain(|&it| it != ticket);
                copying()
            }
        };
        self.fail(state, ticket, error);
    }

    /// A request for which room is being made.
    pub(super) fn making_room(&self, ticket: Ticket) -> Option<&Request> {
        let waiter = &self.all[ticket];
        let is_blocked = waiter
            .obstacle
            .as_ref()
            .is_some_and(|it| it.error.is_some());
        (matches!(waiter.phase, Phase::Queued) && !is_blocked).then_some(&waiter.request)
    }
}
