//! Finding a range for one buffer in a tier, at a cost in proportion to its size.
//!
//! The tier first grows, and then evicts as many bytes as it is short of. If the free bytes are
//! then scattered, [`Defragmenter`] joins them. Nothing is evicted for a buffer that pins keep out.

use super::defragment::{Defragmenter, with_survey};
use super::job::Job;
use super::jobs::JobQueue;
use super::patience::Patience;
use crate::space::{Growth, Release, Supply, Target};
use crate::state::{State, Tier};

/// Moving pages leaves parts of pages unused, so it is the second choice only for buffers of at
/// least this many.
const LEAST_PAGES_TO_MOVE: usize = 16;
/// A new small page costs a fault, which takes longer than to copy it, so smaller buffers make do
/// with the pages that the tier has.
const LEAST_BYTES_TO_MOVE: usize = 32 << 20;

/// What a buffer needs of a tier.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    pub(super) tier: usize,
    pub(super) size: usize,
    /// The bytes, with this buffer's, that must all fit for it to be of any use.
    pub(super) total: usize,
    /// The tier must hold memory for all of those before this buffer takes any.
    pub(super) proves_total: bool,
    /// The bytes for which it is worth growing at once.
    pub(super) expected: usize,
    /// Bytes to leave free, unless only pins are in the way.
    pub(super) spare: usize,
    pub(super) patience: &'a Patience,
}

pub(super) enum Room {
    /// The range at this address has been taken.
    At(usize),
    /// It is being made, and so many bytes should be free for it.
    Pending(usize),
    /// Only a holder that unpins or frees something can make it.
    Unavailable,
}

/// The progress towards one range.
#[derive(Default)]
pub(super) struct RoomSearch {
    defragmenter: Defragmenter,
    /// It is giving idle memory back, so that the backend can give it again in one piece.
    is_exchanging: bool,
    /// It has begun to. A backend that then refuses the piece may still grant it in parts, so to try
    /// smaller growths again could go round for ever.
    has_exchanged: bool,
}

impl RoomSearch {
    pub(super) fn place(&mut self, state: &mut State, jobs: &mut JobQueue, need: Need<'_>) -> Room {
        let room = self.step(state, jobs, need);
        self.has_exchanged =
            matches!(room, Room::Pending(_)) && (self.has_exchanged || self.is_exchanging);
        room
    }

    fn step(&mut self, state: &mut State, jobs: &mut JobQueue, need: Need<'_>) -> Room {
        let tier = &mut state.tiers[need.tier];
        let len = tier.footprint(need.size);
        if len == 0 {
            return Room::At(tier.layout.alignment);
        } else if tier.is_reserved {
            // Two searches at once could each give back what the other has just got.
            return Room::Pending(0);
        }
        let keeps_spare = need.spare > 0 && (tier.may_free_room() || tier.victims.has_blocked());
        let spare = need.spare.min(tier.limit().saturating_sub(need.total));
        let spare = if keeps_spare { spare } else { 0 };
        let has_bytes = tier.room() >= len + spare;
        // A backend that has refused before may not grant the spare bytes, so they are taken now.
        let is_doubted = spare > 0 && tier.stats.refusals > 0 && !self.is_exchanging;
        let unproven = (tier.map.used() + len + spare).saturating_sub(tier.map.held());
        let mut unproven = if is_doubted && has_bytes { unproven } else { 0 };
        let least = tier.unevictable.saturating_add(need.total);
        if need.proves_total && !self.has_exchanged {
            unproven = unproven.max(least.saturating_sub(tier.map.held().min(tier.capacity())));
        }
        if has_bytes
            && unproven == 0
            && tier.shrink_target.is_none()
            && let Some(addr) = tier.map.take(len, tier.layout.align(len), tier.room())
        {
            *self = Self::default();
            tier.compaction_credit = (tier.compaction_credit + len).min(tier.map.held() / 4);
            return Room::At(addr);
        }
        let is_compacting = tier.is_compacting || tier.can_resume_move();
        let is_reshaping = tier.is_growing || is_compacting || tier.releasing > 0;
        if is_reshaping || tier.shrink_target.is_some() {
            return Room::Pending(0);
        }

        let headroom = tier.headroom();
        let growth = if least > tier.capacity() {
            return Room::Unavailable;
        } else if let beyond @ 1.. = least.saturating_sub(tier.limit()) {
            // The backend has refused more, but may grant the little that evictions could not make up.
            if beyond.next_multiple_of(tier.map.supply.unit()) >= tier.refused {
                return Room::Unavailable;
            }
            Some(Growth::by(&tier.map, beyond))
        } else if headroom < len
            && !self.has_exchanged
            && let Some(growth) = smaller_than_refused(tier, len)
        {
            Some(growth)
        } else if unproven > 0 {
            Some(Growth::by(&tier.map, unproven))
        } else {
            let direct = Growth::for_buffer(&tier.map, len, need.expected, headroom);
            // What is left of the capacity can be joined with free bytes later.
            let joins = headroom > 0 && !self.is_exchanging && is_joinable(tier.map.supply);
            (direct.filter(|_| has_bytes))
                .or_else(|| joins.then(|| Growth::by(&tier.map, headroom)))
        };
        match growth {
            Some(growth) => {
                jobs.push(Job::grow(state, need.tier, growth, need.patience.clone()));
                Room::Pending(0)
            }
            None => self.make(state, jobs, need, len, (!has_bytes).then_some(spare)),
        }
    }

    /// Makes room in a tier that cannot grow. `short` is the spare bytes, if it lacks free bytes.
    fn make(
        &mut self,
        state: &mut State,
        jobs: &mut JobQueue,
        need: Need<'_>,
        len: usize,
        short: Option<usize>,
    ) -> Room {
        let tier = &state.tiers[need.tier];
        let (supply, headroom) = (tier.map.supply, tier.headroom());
        let missing = len.next_multiple_of(supply.unit()).saturating_sub(headroom);
        let wanted = Growth::cost(&tier.map, len).saturating_sub(headroom).max(1);
        let is_pinned = |state: &State, id, _| state.entries[id].pins > 0;
        let run = with_survey(state, need.tier, is_pinned, |survey| {
            (!tier.map.is_dedicated(len)).then(|| survey.find_run(len, tier.unpinned_hint))?
        });
        let can_exchange = |state: &State| {
            !matches!(supply, Supply::Arena(_))
                && with_survey(state, need.tier, is_pinned, |it| it.count_units(missing)).0
                    >= missing
        };
        if run.is_none() && !can_exchange(state) {
            return Room::Unavailable;
        }
        let tier = &mut state.tiers[need.tier];
        tier.unpinned_hint = run.unwrap_or(0);
        if let Some(spare) = short {
            return match tier.may_free_room() {
                true => Room::Pending(need.total + spare),
                false => Room::Unavailable,
            };
        }
        if let Some(demand) = self.defragmenter.pending_demand(tier) {
            return Room::Pending(demand.max(need.total));
        }

        // Where every buffer is whole pages, as on a disk, moving pages loses nothing.
        let has_partial_pages = supply != Supply::Pages(tier.layout.alignment);
        let can_move_idle = match supply {
            Supply::Pages(page) => len / page >= LEAST_PAGES_TO_MOVE && len >= LEAST_BYTES_TO_MOVE,
            Supply::Chunks(_) => true,
            Supply::Arena(_) => false,
        };
        let goal = (need.tier, Target::Range(len), run);
        if run.is_some() && has_partial_pages && !self.is_exchanging {
            if self.defragmenter.clear(state, jobs, goal) {
                return Room::Pending(need.total);
            }
            let map = &mut state.tiers[need.tier].map;
            if can_move_idle && let Some(release) = Release::of_idle(map, missing, wanted) {
                self.is_exchanging = true;
                jobs.push(Job::release(state, need.tier, release));
                return Room::Pending(need.total);
            }
            if let Some(demand) = self.defragmenter.force(state, jobs, goal, len) {
                return Room::Pending(demand.max(need.total));
            }
        }
        self.is_exchanging = can_exchange(state);
        let demand = (self.is_exchanging)
            .then(|| self.defragmenter.release(state, jobs, need.tier, wanted))
            .flatten();
        match demand {
            Some(demand) => Room::Pending(demand.max(need.total)),
            // Buffers that are being copied could not be moved.
            None if state.tiers[need.tier].in_flight > 0 => Room::Pending(need.total),
            None => {
                self.is_exchanging = false;
                Room::Unavailable
            }
        }
    }
}

/// A backend that refused a large growth may well grant a smaller one, which saves evictions.
fn smaller_than_refused(tier: &Tier, len: usize) -> Option<Growth> {
    let unit = tier.map.supply.unit();
    let allowed = tier.capacity().saturating_sub(tier.map.held());
    let bytes = (tier.untried() / 2).min(allowed) / unit * unit;
    let part = || (bytes > 0).then(|| Growth::by(&tier.map, bytes));
    Growth::for_buffer(&tier.map, len, len, bytes).or_else(part)
}

fn is_joinable(supply: Supply) -> bool {
    !matches!(supply, Supply::Chunks(_))
}
