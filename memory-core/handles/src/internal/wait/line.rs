//! The requests that wait under one limit.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Instant;

use super::passing::Passing;

/// A place in the order of arrival.
pub(super) type Ticket = u64;

pub(super) struct Entry {
    pub(super) waker: Waker,
    pub(super) wanted: u64,
    /// It has tried and found too little, and is not just waiting for its turn.
    pub(super) is_short: bool,
}

pub(super) struct Line {
    waiters: BTreeMap<Ticket, Entry>,
    /// Requests with no deadline, which give way to the waiters and hold back nobody.
    pub(super) yielding: BTreeMap<Ticket, Waker>,
    /// The sums over `waiters`.
    wanted: u128,
    short: usize,
    pub(super) passing: Passing,
}

impl Line {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            waiters: BTreeMap::new(),
            yielding: BTreeMap::new(),
            wanted: 0,
            short: 0,
            passing: Passing::new(now),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn first(&self) -> Option<(Ticket, &Waker)> {
        let (&ticket, entry) = self.waiters.first_key_value()?;
        Some((ticket, &entry.waker))
    }

    pub(super) fn has_earlier_than(&self, ticket: Ticket) -> bool {
        self.first().is_some_and(|(first, _)| first < ticket)
    }

    /// Whether `room` serves all the waiters and `wanted` more. Without this rule, threads that ask
    /// in quick succession would keep each other in line long after a shortage had ended.
    pub(super) fn has_room_for_all(&self, wanted: u64, room: u64) -> bool {
        self.short == 0 && self.wanted + u128::from(wanted) <= room.into()
    }

    /// Adds or replaces an entry. Returns the waiter that it has displaced from the front, which
    /// sleeps with no timer and so must be woken.
    pub(super) fn insert(&mut self, ticket: Ticket, entry: Entry) -> Option<Waker> {
        let displaced = self.first().filter(|&(first, _)| ticket < first);
        let displaced = displaced.map(|(_, waker)| waker.clone());
        self.take(ticket);
        self.wanted += u128::from(entry.wanted);
        self.short += usize::from(entry.is_short);
        self.waiters.insert(ticket, entry);
        displaced
    }

    /// Removes a request, and returns those whose turn has come.
    pub(super) fn remove(&mut self, ticket: Ticket, now: Instant) -> Vec<Waker> {
        self.yielding.remove(&ticket);
        let was_first = self.first().is_some_and(|(first, _)| first == ticket);
        self.take(ticket);
        if !was_first {
            return Vec::new();
        }
        self.passing.restart(now);
        let (next, waker) = self.first().unzip();
        let released = self.yielding.range(..next.unwrap_or(Ticket::MAX));
        (released.map(|(_, waker)| waker).chain(waker))
            .cloned()
            .collect()
    }

    fn take(&mut self, ticket: Ticket) {
        if let Some(entry) = self.waiters.remove(&ticket) {
            self.wanted -= u128::from(entry.wanted);
            self.short -= usize::from(entry.is_short);
        }
    }
}
