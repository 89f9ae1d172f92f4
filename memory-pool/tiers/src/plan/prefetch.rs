//! Buffers to fetch as soon as no caller needs the room.

use std::collections::VecDeque;

use super::copy::Place;
use super::jobs::JobQueue;
use super::patience::Patience;
use super::room::{Need, Room, RoomSearch};
use crate::options::TierSet;
use crate::state::{Id, State};

/// The prefetches to one tier. Each keeps its buffer's id from being reused.
#[derive(Default)]
pub(super) struct Prefetches {
    queue: VecDeque<(Id, TierSet)>,
    bytes: usize,
    search: RoomSearch,
}

impl Prefetches {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Queues as many of `ids` for `tier` as it can hold at once, and returns how many.
    pub(super) fn add(
        &mut self,
        state: &mut State,
        tier: usize,
        ids: &[Id],
        accepted: TierSet,
    ) -> usize {
        // Those that are already there must not be evicted to make room for the rest.
        ids.iter().for_each(|&id| state.touch(id));
        let taken = state.tiers[tier].unevictable.saturating_add(self.bytes);
        let mut allowance = state.tiers[tier].watermark_bytes().0.saturating_sub(taken);
        let before = self.queue.len();
        for &id in ids {
            if state.entries[id].awaits_prefetch {
                continue;
            }
            let len = state.tiers[tier].footprint(state.entries[id].size);
            let Some(left) = allowance.checked_sub(len) else {
                break;
            };
            allowance = left;
            if is_wanted(state, id, accepted) {
                state.entries[id].awaits_prefetch = true;
                self.queue.push_back((id, accepted));
                self.bytes += len;
                state.changed = true;
            }
        }
        self.queue.len() - before
    }

    pub(super) fn advance(&mut self, state: &mut State, jobs: &mut JobQueue, tier: usize) {
        while let Some(&(id, accepted)) = self.queue.front() {
            let size = state.entries[id].size;
            let len = state.tiers[tier].footprint(size);
            if is_wanted(state, id, accepted) {
                let need = Need {
                    tier,
                    size,
                    total: len,
                    proves_total: false,
                    expected: self.bytes,
                    spare: 0,
                    patience: &Patience::GivesWay,
                };
                match self.search.place(state, jobs, need) {
                    Room::At(addr) => jobs.fetch(state, id, Place { tier, addr }),
                    Room::Pending(demand) => {
                        let tier = &mut state.tiers[tier];
                        let all = self
                            .bytes
                            .min(tier.limit().saturating_sub(tier.unevictable));
                        if demand > 0 || tier.demand > 0 {
                            tier.demand = tier.demand.max(demand).max(all);
                        }
                        tier.is_reserved = true;
                        return;
                    }
                    Room::Unavailable => {}
                }
            }
            self.queue.pop_front();
            self.bytes -= len;
            state.entries[id].awaits_prefetch = false;
            state.free_if_unused(id);
        }
    }
}

/// Whether the buffer is unused and in none of the `accepted` tiers.
fn is_wanted(state: &State, id: Id, accepted: TierSet) -> bool {
    let entry = &state.entries[id];
    let has_copy = entry.backup.is_some_and(|at| accepted.contains(at.tier()));
    entry.is_at_rest() && entry.primary.is_some() && !entry.is_bound_for(accepted) && !has_copy
}
