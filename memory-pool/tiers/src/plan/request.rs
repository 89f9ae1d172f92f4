//! One call's way from its turn for room to its pins.

use memory_core_handles::{Error, ErrorKind};

use super::copy::Place;
use super::jobs::JobQueue;
use super::patience::Patience;
use super::refusal;
use super::room::{Need, Room, RoomSearch};
use crate::Retention;
use crate::options::TierSet;
use crate::state::{Grant, Id, Mode, Motion, State};

/// How many times a request that gets no room retries at once the backends that refused or failed.
const RETRIES: u8 = 2;

pub(crate) enum Subject {
    /// Distinct buffers, to be pinned.
    Existing(Vec<Id>, Mode),
    /// The sizes of buffers to be made.
    New(Vec<usize>, Retention),
}

pub(super) enum Step {
    Done,
    /// Jobs are under way. The tier should have so many bytes free for it.
    Pending(usize),
    /// Only another holder can help.
    Blocked(Error),
    Failed(Error),
}

/// An allocation or a pin, of one buffer or of a set.
pub(crate) struct Request {
    /// For new buffers, empty until it is its turn.
    pub(super) ids: Vec<Id>,
    pub(super) mode: Mode,
    new: Option<(Vec<usize>, Retention)>,
    pub(super) accepted: TierSet,
    pub(super) patience: Patience,
    /// It has pinned its buffers.
    pub(super) is_active: bool,
    /// The buffers that still need room, with the next one last, and their bytes in `tier`.
    missing: Vec<Id>,
    missing_bytes: usize,
    pub(super) tier: usize,
    search: RoomSearch,
    retries: u8,
    has_lacked_room: bool,
}

impl Request {
    pub(crate) fn new(subject: Subject, accepted: TierSet, patience: Patience) -> Self {
        let (ids, mode, new) = match subject {
            Subject::Existing(ids, mode) => (ids, mode, None),
            Subject::New(sizes, retention) => (Vec::new(), Mode::Write, Some((sizes, retention))),
        };
        Self {
            ids,
            mode,
            new,
            accepted,
            patience,
            is_active: false,
            missing: Vec::new(),
            missing_bytes: 0,
            tier: accepted.first(),
            search: RoomSearch::default(),
            retries: 0,
            has_lacked_room: false,
        }
    }

    pub(super) fn is_new(&self) -> bool {
        self.new.is_some()
    }

    pub(super) fn operation(&self) -> &'static str {
        if self.is_new() { "allocate" } else { "pin" }
    }

    /// The sizes of all its buffers, or only of those that are in no accepted tier.
    fn sizes(&self, state: &State, only_missing: bool) -> impl Iterator<Item = usize> {
        let existing = self.ids.iter().filter(|_| !self.is_new());
        let existing = existing.map(|&id| &state.entries[id]);
        let counted = existing.filter(move |it| !(only_missing && it.is_bound_for(self.accepted)));
        let new = self.new.iter().flat_map(|(sizes, _)| sizes).copied();
        counted.map(|entry| entry.size).chain(new)
    }

    /// The bytes that it would take in `tier`, in all or beyond those that are there.
    pub(super) fn bytes(&self, state: &State, tier: usize, only_missing: bool) -> usize {
        let sizes = self.sizes(state, only_missing);
        (sizes.map(|size| state.tiers[tier].footprint(size))).fold(0, usize::saturating_add)
    }

    pub(super) fn no_room(&self, state: &State) -> Error {
        let bytes = self.bytes(state, self.accepted.first(), false);
        refusal::no_room(state, self.operation(), self.accepted.first(), bytes)
    }

    /// The error for the first of its buffers that has been discarded.
    pub(super) fn find_discarded(&self, state: &mut State) -> Option<Error> {
        let index = self
            .ids
            .iter()
            .position(|&id| state.tier_of(id).is_none())?;
        state.tiers[self.accepted.first()].stats.misses += 1;
        let detail = "the buffer was dropped to make room";
        Some(Error::new(ErrorKind::Discarded, "pin", detail).with_index(index))
    }

    /// Pins its buffers if none of them needs room, and returns whether it did.
    pub(super) fn pin_in_place(&mut self, state: &mut State) -> bool {
        let is_there = |&id: &Id| state.entries[id].is_bound_for(self.accepted);
        self.is_active = !self.is_new() && self.ids.iter().all(is_there);
        (self.ids.iter().filter(|_| self.is_active)).for_each(|&id| state.pin(id));
        self.is_active
    }

    /// Hands out its buffers, which are usable.
    pub(super) fn grants(&self, state: &mut State) -> Vec<Grant> {
        let grant = |&id: &Id| {
            let grant = state.grant(id, self.mode);
            if !self.is_new() {
                state.count_hit(&grant);
            }
            grant
        };
        self.ids.iter().map(grant).collect()
    }

    /// For new buffers, a request for the same room, to be served in the background.
    pub(super) fn placeholder(&self) -> Option<Self> {
        let (sizes, retention) = self.new.clone()?;
        Some(Self::new(
            Subject::New(sizes, retention),
            self.accepted,
            Patience::GivesWay,
        ))
    }

    /// Takes room for every buffer that needs some, and starts fetching it.
    pub(super) fn make_room(&mut self, state: &mut State, jobs: &mut JobQueue) -> Step {
        loop {
            match self
                .activate(state)
                .unwrap_or_else(|| self.place(state, jobs))
            {
                Some(step @ (Step::Done | Step::Pending(_))) => return step,
                Some(step) => {
                    self.deactivate(state);
                    return step;
                }
                None => {}
            }
            if let Some(tier) = self.next_tier().filter(|_| self.is_active) {
                self.search = RoomSearch::default();
                self.aim_at(state, tier);
                continue;
            }
            self.deactivate(state);
            self.has_lacked_room = true;
            if self.retries < RETRIES && state.is_restricted() {
                self.retries += 1;
                state.lift_restrictions();
                continue;
            }
            let could_fit = |tier| refusal::could_hold(state, tier, self.bytes(state, tier, false));
            return match self.accepted.iter().any(could_fit) {
                true => Step::Blocked(self.no_room(state)),
                false => Step::Failed(self.no_room(state)),
            };
        }
    }

    fn next_tier(&self) -> Option<usize> {
        self.accepted.iter().find(|&tier| tier > self.tier)
    }

    /// Pins its buffers, unless it has. Otherwise the result is that of [`place`](Self::place).
    fn activate(&mut self, state: &mut State) -> Option<Option<Step>> {
        if self.is_active {
            return None;
        }
        if let Some((sizes, retention)) = &self.new {
            if !state.can_admit(sizes, *retention) {
                return Some(None);
            }
            (self.ids).extend(sizes.iter().map(|&size| state.create(size, *retention)));
        } else if let Some(error) = self.find_discarded(state) {
            return Some(Some(Step::Failed(error)));
        } else {
            self.ids.iter().for_each(|&id| state.pin(id));
        }
        self.is_active = true;
        let is_missing = |&&id: &&Id| !state.entries[id].is_bound_for(self.accepted);
        self.missing
            .extend(self.ids.iter().rev().filter(is_missing));
        // The largest is placed first, before the others can divide the free ranges.
        self.missing.sort_by_key(|&id| state.entries[id].size);
        self.aim_at(state, self.accepted.first());
        None
    }

    fn aim_at(&mut self, state: &State, tier: usize) {
        let lens = self
            .missing
            .iter()
            .map(|&id| state.tiers[tier].footprint(state.entries[id].size));
        (self.tier, self.missing_bytes) = (tier, lens.fold(0, usize::saturating_add));
    }

    /// Returns `None` if the tier has no room.
    fn place(&mut self, state: &mut State, jobs: &mut JobQueue) -> Option<Step> {
        while let Some(&id) = self.missing.last() {
            let entry = &state.entries[id];
            let (size, tier) = (entry.size, self.tier);
            if !entry.is_bound_for(self.accepted) {
                if entry.pins > 1 {
                    return Some(Step::Blocked(self.held(id, "in another tier")));
                } else if entry.motion != Motion::None {
                    return Some(self.wait_for_copy(state, id));
                } else if entry
                    .backup
                    .is_some_and(|at| self.accepted.contains(at.tier()))
                {
                    state.drop_primary(id);
                } else {
                    let need = Need {
                        tier,
                        size,
                        total: self.missing_bytes,
                        // Otherwise a set that waits would fetch its first buffers at every retry.
                        proves_total: self.has_lacked_room
                            && self.missing.len() > 1
                            && self.next_tier().is_none(),
                        expected: self.missing_bytes,
                        spare: self.spare(state, id),
                        patience: &self.patience,
                    };
                    match self.search.place(state, jobs, need) {
                        Room::At(addr) if self.new.is_some() => {
                            let replica = state.add_replica(id, tier, addr);
                            state.edit(id, |entry| entry.primary = Some(replica));
                            state.tiers[tier].was_filled_by_fetch = false;
                        }
                        Room::At(addr) => jobs.fetch(state, id, Place { tier, addr }),
                        Room::Pending(demand) => return Some(Step::Pending(demand)),
                        Room::Unavailable => return None,
                    }
                }
            }
            self.missing.pop();
            self.missing_bytes -= state.tiers[tier].footprint(size);
        }
        Some(Step::Done)
    }

    /// The bytes that a new kept buffer leaves free, so that kept buffers can be swapped back in. A
    /// disk may fill up before its capacity is reached, so this applies once anything has spilled.
    fn spare(&self, state: &State, id: Id) -> usize {
        let (entry, tier) = (&state.entries[id], &state.tiers[self.tier]);
        let has_spilled = || state.tiers[1..].iter().any(|tier| tier.map.used() > 0);
        if !(self.is_new() && entry.kept && has_spilled()) {
            return 0;
        }
        let limit = match tier.stats.refusals {
            0 => tier.limit(),
            _ => tier.map.held(),
        };
        let headroom = state.kept.swap_headroom(std::iter::empty());
        headroom.min(tier.footprint(entry.size).max(limit / 4))
    }

    /// Whether its buffers, which all have room, can be used yet.
    pub(super) fn check_copies(&mut self, state: &mut State) -> Step {
        for position in 0..self.ids.len() {
            let id = self.ids[position];
            let entry = &state.entries[id];
            if !entry.is_bound_for(self.accepted) {
                let failure = state.failures.get(&id).cloned();
                let failure = failure.unwrap_or_else(|| self.held(id, "in another tier"));
                return Step::Failed(failure.with_index(position));
            } else if !entry.is_usable(self.mode) {
                return self.wait_for_copy(state, id);
            }
        }
        Step::Done
    }

    fn wait_for_copy(&mut self, state: &mut State, id: Id) -> Step {
        let entry = &state.entries[id];
        let tier = entry.destination().map(|tier| &state.tiers[tier]);
        let tier = tier.filter(|tier| tier.closed && entry.motion == Motion::Interrupted);
        match tier.and_then(|tier| tier.last_error.clone()) {
            Some(error) if self.retries >= RETRIES => {
                Step::Failed(error.with_index(self.index(id)))
            }
            Some(_) => {
                self.retries += 1;
                state.lift_restrictions();
                Step::Pending(0)
            }
            None => Step::Pending(0),
        }
    }

    fn index(&self, id: Id) -> usize {
        self.ids.iter().position(|&it| it == id).unwrap_or(0)
    }

    /// The error for a buffer that another holder has pinned, `how`.
    pub(super) fn held(&self, id: Id, how: &str) -> Error {
        let detail = format!("the buffer is pinned {how}");
        Error::new(ErrorKind::TimedOut, "pin", detail).with_index(self.index(id))
    }

    /// Gives up its pins, and any new buffers. Fetches that have begun go on.
    pub(super) fn deactivate(&mut self, state: &mut State) {
        if !std::mem::take(&mut self.is_active) {
            return;
        }
        self.missing.clear();
        self.ids.iter().for_each(|&id| state.unpin(id));
        if self.is_new() {
            self.ids.drain(..).for_each(|id| state.unlock(id));
        }
        state.note_release();
    }
}
