//! Deciding what leaves each tier, and where it goes.

use super::copy::{BufferCopy, Place};
use super::job::{Job, Work};
use super::jobs::JobQueue;
use super::patience::Patience;
use super::room::{Need, Room, RoomSearch};
use crate::state::{Id, MAX_BATCH_LEN, State, Tier};

enum Action {
    /// It is in use, and becomes a candidate again when that ends.
    Stay,
    /// With no backup, this discards the buffer.
    Drop,
    SpillTo(Place),
    /// A tier below is making room for it, or enough spills are running.
    Wait,
    NoRoom,
}

/// The spill that is being put together.
#[derive(Clone, Copy)]
struct Batch {
    tier: usize,
    /// The bytes that it should still take.
    goal: usize,
    is_empty: bool,
    /// Someone is waiting for the room.
    is_urgent: bool,
}

pub(super) struct Evictor {
    /// For each tier, the search for room for the next spill into it, and whether it is under way.
    searches: Vec<(RoomSearch, bool)>,
    /// For each tier, the slot of the victim that is waiting for such a search.
    waiting: Vec<Option<usize>>,
}

impl Evictor {
    pub(super) fn new(tiers: usize) -> Self {
        let searches = (0..tiers).map(|_| Default::default()).collect();
        let waiting = vec![None; tiers];
        Self { searches, waiting }
    }

    /// Evicts from every tier that should shrink. Each may add to the demand on those below it.
    pub(super) fn advance(&mut self, state: &mut State, jobs: &mut JobQueue) {
        for index in 0..state.tiers.len() {
            let tier = &mut state.tiers[index];
            let has_begun = !jobs.open_spills[index].0.is_empty();
            if has_begun || tier.excess() > 0 || tier.victims.next_displaced().is_some() {
                self.evict_from(state, jobs, index);
            }
        }
    }

    fn evict_from(&mut self, state: &mut State, jobs: &mut JobQueue, index: usize) {
        let (mut copies, mut streams) = std::mem::take(&mut jobs.open_spills[index]);
        let mut taken: usize = copies.iter().map(|copy| copy.size).sum();
        let mut stays_open = false;
        let mut oldest_has_no_room = false;
        while taken < state.tiers[index].next_batch() && copies.len() < MAX_BATCH_LEN {
            let tier = &mut state.tiers[index];
            let (excess, displaced) = (tier.excess(), tier.victims.next_displaced());
            let batch = Batch {
                tier: index,
                goal: excess.min(tier.next_batch()),
                is_empty: copies.is_empty(),
                is_urgent: tier.shortfall() > 0 || displaced.is_some(),
            };
            if displaced.is_none() {
                if excess == 0 {
                    break;
                } else if let Some(slot) = tier.victims.next_duplicate() {
                    let id = tier.owner(slot);
                    state.drop_backup(id);
                    continue;
                }
                // Victims are gathered before a batch begins, so that it is not cut short.
                if batch.is_empty && want_victims(tier, batch.goal) {
                    break;
                }
            }
            let blocked = tier.victims.next_blocked();
            // The victim for which room is being made below is not passed by one that has none.
            let begun = self.waiting[index]
                .take()
                .filter(|&it| tier.victims.is_victim(it));
            let first = displaced.or(begun);
            let first_look = blocked.filter(|_| !oldest_has_no_room && first.is_none());
            let chosen = first.or(first_look).or_else(|| tier.victims.next_chosen());
            let Some(slot) = chosen.or_else(|| {
                let more_to_come = want_victims(tier, batch.goal);
                blocked.filter(|_| batch.is_urgent && !more_to_come)
            }) else {
                break;
            };
            let id = tier.owner(slot);
            match self.action_for(state, jobs, id, batch) {
                Action::Stay => state.tiers[index].victims.remove(slot),
                Action::Drop => {
                    let is_lost = state.entries[id].backup.is_none();
                    state.tiers[index].stats.discarded_buffers += u64::from(is_lost);
                    state.drop_primary(id);
                }
                Action::SpillTo(place) => {
                    copies.push(BufferCopy::begin(state, id, place, true, &mut streams));
                    taken += state.entries[id].size;
                }
                Action::Wait => {
                    self.waiting[index] = Some(slot);
                    // A spill never waits long for a tier to grow, so the batch is not cut short.
                    let below = &state.tiers[index + 1..];
                    stays_open = below
                        .iter()
                        .any(|tier| tier.is_growing && !tier.is_reserved);
                    break;
                }
                Action::NoRoom if first_look.is_some() => {
                    oldest_has_no_room = true;
                    continue;
                }
                Action::NoRoom => {
                    let victims = &mut state.tiers[index].victims;
                    victims.mark_blocked(slot);
                    if !batch.is_urgent {
                        // It may still be discarded once a caller needs the room.
                        victims.rescan_blocked();
                        oldest_has_no_room = true;
                    }
                }
            }
            state.changed = true;
        }
        if stays_open {
            jobs.open_spills[index] = (copies, streams);
        } else if !copies.is_empty() {
            let is_spill = true;
            jobs.push(Job::new(Work::Copy { copies, is_spill }, streams));
        }
    }

    fn action_for(
        &mut self,
        state: &mut State,
        jobs: &mut JobQueue,
        id: Id,
        batch: Batch,
    ) -> Action {
        let entry = &state.entries[id];
        if !entry.is_at_rest() {
            return Action::Stay;
        }
        let (size, kept, backup) = (entry.size, entry.kept, entry.backup);
        let mut has_failed_tier = false;
        for below in batch.tier + 1..backup.map_or(state.tiers.len(), |it| it.tier()) {
            let tier = &state.tiers[below];
            has_failed_tier |= tier.closed;
            // A clean buffer may move to a tier above its backup, but is not written to disk again.
            if tier.closed || (backup.is_some() && tier.is_storage) {
                continue;
            }
            if tier.is_reserved || !jobs.can_spill(batch.is_urgent) {
                return Action::Wait;
            }
            match self.place_below(state, jobs, below, size, batch) {
                Room::At(addr) => return Action::SpillTo(Place { tier: below, addr }),
                Room::Pending(demand) => {
                    let tier = &mut state.tiers[below];
                    tier.demand = tier.demand.max(demand);
                    return Action::Wait;
                }
                Room::Unavailable => {}
            }
        }
        if state.entries[id].backup.is_some() || (!kept && batch.is_urgent && !has_failed_tier) {
            Action::Drop
        } else {
            Action::NoRoom
        }
    }

    fn place_below(
        &mut self,
        state: &mut State,
        jobs: &mut JobQueue,
        index: usize,
        size: usize,
        batch: Batch,
    ) -> Room {
        // A fetch frees as much below as it takes above, so it discards only to get started.
        let above = &state.tiers[batch.tier];
        let may_discard = !above.was_filled_by_fetch || (batch.is_urgent && above.leaving == 0);
        let tier = &mut state.tiers[index];
        let len = tier.footprint(size);
        // Searching again would only give back the memory that was taken for a smaller victim.
        if len >= tier.unplaceable {
            return Room::Unavailable;
        }
        let share = batch.goal.min(tier.batch()).max(len);
        if tier.is_last() && tier.unevictable.saturating_add(len) <= tier.limit() {
            // The last tier has no watermarks, so it clears room for the whole batch now.
            let wanted = if batch.is_empty { share } else { len };
            while state.tiers[index].room() < wanted
                && let Some(slot) = state.tiers[index].victims.next_duplicate()
            {
                state.drop_backup(state.tiers[index].owner(slot));
            }
            let tier = &mut state.tiers[index];
            let spares_clean = tier.victims.spares_duplicates;
            let to_discard = wanted.saturating_sub(if spares_clean { 0 } else { tier.outgoing });
            let is_short = (may_discard || spares_clean) && tier.room() < to_discard;
            if is_short && wanted > len && tier.victims.has_any() {
                return Room::Pending(to_discard);
            } else if !is_short && tier.room() < len {
                return Room::Pending(0);
            }
        }
        let need = Need {
            tier: index,
            size,
            total: len,
            proves_total: false,
            expected: share,
            spare: 0,
            patience: &Patience::None,
        };
        let (search, is_under_way) = &mut self.searches[index];
        let room = search.place(state, jobs, need);
        let was_under_way = std::mem::replace(is_under_way, matches!(room, Room::Pending(_)));
        if was_under_way && matches!(room, Room::Unavailable) {
            state.tiers[index].unplaceable = len;
        }
        match room {
            Room::Pending(demand) if demand > 0 => Room::Pending(demand.max(share)),
            room => room,
        }
    }
}

/// Asks that the policy choose victims for about `bytes`. Returns whether it has any.
fn want_victims(tier: &mut Tier, bytes: usize) -> bool {
    let mean_size = (tier.map.used() / tier.replicas.len().max(1)).max(1);
    (tier.victims).want(bytes.div_ceil(mean_size).clamp(1, MAX_BATCH_LEN))
}
