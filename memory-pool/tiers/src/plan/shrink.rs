//! Giving a tier's memory back to its backend.

use super::defragment::{Defragmenter, with_survey};
use super::job::Job;
use super::jobs::JobQueue;
use crate::space::Release;
use crate::state::{Id, State};

/// Starts giving back up to `bytes` of what is idle in tier `index`.
pub(super) fn release_idle(state: &mut State, jobs: &mut JobQueue, index: usize, bytes: usize) {
    if let Some(release) = Release::of_idle(&mut state.tiers[index].map, 1, bytes.max(1)) {
        jobs.push(Job::release(state, index, release));
    }
}

/// The progress of one tier towards its `shrink_target`.
#[derive(Default)]
pub(super) struct Shrink {
    defragmenter: Defragmenter,
    /// While this is not zero, the tier gives back what is unpinned. To use it again would pass the
    /// requests that wait for it.
    pub(super) owed: usize,
    /// The tier's pinned bytes when it last looked.
    pinned: usize,
}

impl Shrink {
    pub(super) fn begin(&mut self, state: &mut State, index: usize, bytes: usize) {
        let tier = &mut state.tiers[index];
        let unit = tier.map.supply.unit();
        let target = (tier.map.held() - tier.releasing).saturating_sub(bytes) / unit * unit;
        tier.shrink_target = Some(tier.shrink_target.map_or(target, |old| old.min(target)));
        state.changed = true;
    }

    pub(super) fn advance(&mut self, state: &mut State, jobs: &mut JobQueue, index: usize) {
        let pinned = state.tiers[index].pinned;
        let unpinned = std::mem::replace(&mut self.pinned, pinned).saturating_sub(pinned);
        if let due @ 1.. = unpinned.min(self.owed) {
            self.begin(state, index, due);
        }
        let Some(target) = state.tiers[index].shrink_target else {
            return;
        };
        match self.step(state, jobs, index, target) {
            Some(demand) => state.tiers[index].demand = demand,
            None => {
                // It does not ask for the memory again at once.
                let tier = &mut state.tiers[index];
                (tier.shrink_target, tier.refused) = (None, 0);
                tier.temporary_limit = tier.temporary_limit.min(tier.map.held());
                self.defragmenter = Defragmenter::default();
                state.note_release();
            }
        }
    }

    /// Returns the demand on the tier, or `None` if it has shrunk as far as it can.
    fn step(
        &mut self,
        state: &mut State,
        jobs: &mut JobQueue,
        index: usize,
        target: usize,
    ) -> Option<usize> {
        let tier = &state.tiers[index];
        let held = tier.map.held() - tier.releasing;
        let excess = held.saturating_sub(target);
        if excess == 0 {
            return (tier.releasing > 0).then_some(0);
        }
        // Nothing is evicted for the pages that pins hold.
        let is_pinned = |state: &State, id: Id, _| state.entries[id].pins > 0;
        let excess =
            excess.min(with_survey(state, index, is_pinned, |it| it.count_units(excess)).0);
        state.tiers[index].shrink_target = Some(held - excess);
        if excess > 0 {
            release_idle(state, jobs, index, excess);
        }
        let tier = &mut state.tiers[index];
        if tier.releasing > 0 || (tier.map.used() > tier.limit() && tier.may_free_room()) {
            return Some(0);
        } else if excess == 0 {
            return None;
        } else if tier.is_compacting {
            return Some(0);
        }
        (self.defragmenter.pending_demand(tier))
            .or_else(|| self.defragmenter.release(state, jobs, index, excess))
    }
}
