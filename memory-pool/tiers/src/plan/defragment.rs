//! Joining a tier's free bytes, by the cheapest means that will do.
//!
//! In order, those are: moving the buffers out of a run; a short slide; evicting a few more buffers
//! in the policy's order; evicting the buffers of a run; and a slide of any length.

use super::job::Job;
use super::jobs::JobQueue;
use crate::space::{Compaction, Occupant, Release, Run, Runs, Supply, Survey, Target};
use crate::state::{Id, MAX_BATCH_BYTES, State, Tier};

/// How many runs are compared at first, and then if none of those will do.
const FEW_RUNS: usize = 2;
const MANY_RUNS: usize = 12;
/// A slide of up to this many times the bytes wanted comes before any eviction. That is its usual
/// length in a tier that is 90% full.
const SHORT_SLIDE: usize = 10;
/// At most this many times the bytes wanted are evicted in the policy's order, beyond the shortfall.
const EXTRA_EVICTION: usize = 2;
/// A run may fail to empty, since its buffers can be pinned again or find no room below.
const MAX_DISPLACEMENTS: u8 = 3;

/// A tier, what is wanted in it, and the start of a run there that has no pin.
pub(super) type Goal = (usize, Target, Option<usize>);

/// Shows `look` a tier in which `is_fixed` says, of a buffer and its slot, that it stays in place.
pub(super) fn with_survey<T>(
    state: &State,
    tier: usize,
    is_fixed: impl Fn(&State, Id, usize) -> bool,
    look: impl FnOnce(Survey<'_>) -> T,
) -> T {
    let tier = &state.tiers[tier];
    let occupant = |slot| {
        let id = tier.owner(slot);
        Occupant {
            len: tier.footprint(state.entries[id].size),
            is_fixed: !tier.victims.is_duplicate(slot) && is_fixed(state, id, slot),
        }
    };
    look(Survey {
        map: &tier.map,
        occupant: &occupant,
    })
}

/// What is to be done with the buffers of a run.
#[derive(Clone, Copy)]
enum Means {
    /// Each moves to a free range elsewhere.
    Move,
    /// They slide, up to so many bytes of them.
    Slide(Option<usize>),
    Evict,
}

fn search<T>(state: &State, goal: Goal, means: Means, look: impl FnOnce(Runs<'_>) -> T) -> T {
    let (index, target, fallback) = goal;
    let tier = &state.tiers[index];
    let longest_free = tier.map.longest_free();
    let is_fixed = |state: &State, id: Id, slot| {
        let entry = &state.entries[id];
        !entry.is_at_rest()
            || match means {
                Means::Move => tier.closed || entry.size > longest_free,
                Means::Slide(_) => tier.closed,
                Means::Evict => !tier.victims.can_leave(slot),
            }
    };
    let most_bytes = match means {
        Means::Move => Some(tier.map.held() - tier.map.used()),
        Means::Slide(most) => most,
        Means::Evict => None,
    };
    with_survey(state, index, is_fixed, |survey| {
        look(Runs {
            survey,
            target,
            fallback,
            most_bytes,
        })
    })
}

/// What has been tried for one buffer, or for one request to give memory back.
#[derive(Default)]
pub(super) struct Defragmenter {
    /// The used bytes to which the tier is evicting, and those below which it will not.
    eviction: Option<(usize, usize)>,
    displacements: u8,
}

impl Defragmenter {
    /// The demand on the tier, if evictions are still under way.
    pub(super) fn pending_demand(&self, tier: &mut Tier) -> Option<usize> {
        let goal = self.eviction.map_or(usize::MAX, |(goal, _)| goal);
        let is_evicting = tier.map.used() > goal && tier.may_free_room();
        (is_evicting || tier.leaving > 0 || tier.victims.next_displaced().is_some())
            .then(|| tier.limit().saturating_sub(goal))
    }

    /// Starts moving the buffers of a run to free ranges elsewhere, if they all fit.
    pub(super) fn clear(&self, state: &mut State, jobs: &mut JobQueue, goal: Goal) -> bool {
        [FEW_RUNS, MANY_RUNS].into_iter().any(|count| {
            let runs = search(state, goal, Means::Move, |runs| runs.to_clear(count));
            (runs.iter()).any(|run| start_clearing(state, jobs, goal.0, run, false))
        })
    }

    /// Starts the cheapest of the other means, for `wanted` bytes. Returns the demand on the tier.
    pub(super) fn force(
        &mut self,
        state: &mut State,
        jobs: &mut JobQueue,
        goal: Goal,
        wanted: usize,
    ) -> Option<usize> {
        let credit = state.tiers[goal.0].compaction_credit;
        let short = credit.min(wanted.saturating_mul(SHORT_SLIDE));
        let slide = |state: &mut State, jobs: &mut JobQueue, most| {
            let run = search(state, goal, Means::Slide(most), |runs| runs.to_slide(None))?;
            start_sliding(state, jobs, goal.0, &run);
            Some(0)
        };
        slide(state, jobs, Some(short))
            .or_else(|| self.evict_more(state, goal, wanted))
            .or_else(|| self.displace(state, goal).then_some(0))
            .or_else(|| slide(state, jobs, None))
    }

    /// Takes a step towards giving `bytes` back to the backend. Returns the demand on the tier.
    pub(super) fn release(
        &mut self,
        state: &mut State,
        jobs: &mut JobQueue,
        index: usize,
        bytes: usize,
    ) -> Option<usize> {
        let map = &mut state.tiers[index].map;
        if let Some(release) = Release::of_idle(map, 1, bytes) {
            self.displacements = 0;
            jobs.push(Job::release(state, index, release));
            return Some(0);
        }
        let supply = map.supply;
        let is_pinned = |state: &State, id: Id, _| state.entries[id].pins > 0;
        let (_, fallback) = with_survey(state, index, is_pinned, |it| it.count_units(bytes));
        let goal = |len| (index, Target::Units(len), fallback);
        let many = bytes.min(MAX_BATCH_BYTES);
        let is_worth_a_run = matches!(supply, Supply::Pages(page) if many > page);
        if (is_worth_a_run && self.clear(state, jobs, goal(many)))
            || self.clear(state, jobs, goal(1))
        {
            return Some(0);
        }
        (self.force(state, jobs, goal(1), bytes)).or_else(|| drain_chunk(state, jobs, goal(1)))
    }

    fn evict_more(&mut self, state: &mut State, goal: Goal, wanted: usize) -> Option<usize> {
        // No page or chunk can be emptied until the rest of the tier has room for its buffers.
        let nearby = Means::Slide(Some(usize::MAX));
        let unit = match goal.1 {
            Target::Range(_) => None,
            Target::Units(_) => search(state, goal, nearby, |runs| {
                runs.to_clear(FEW_RUNS).first().map(Run::len)
            }),
        };
        let unit = unit.unwrap_or(0);
        let tier = &mut state.tiers[goal.0];
        let (used, most) = (tier.map.used(), tier.map.held().saturating_sub(unit));
        let extra = wanted.saturating_mul(EXTRA_EVICTION);
        let floor = (self.eviction).map_or(used.saturating_sub(extra).min(most), |(_, it)| it);
        if used <= floor || !tier.victims.has_any() {
            return None;
        }
        let next = used.saturating_sub(wanted.div_ceil(2)).min(most).max(floor);
        self.eviction = Some((next, floor));
        Some(tier.limit().saturating_sub(next))
    }

    fn displace(&mut self, state: &mut State, goal: Goal) -> bool {
        if self.displacements >= MAX_DISPLACEMENTS {
            return false;
        }
        let cheapest = search(state, goal, Means::Evict, |runs| {
            let chunk = matches!(goal.1, Target::Units(_)).then(|| runs.dedicated_chunk());
            let all = runs
                .to_clear(MANY_RUNS)
                .into_iter()
                .take(1)
                .chain(chunk.flatten());
            all.min_by_key(|run| run.bytes)
        });
        let Some(run) = cheapest else {
            return false;
        };
        self.displacements += 1;
        if !drop_duplicates(state, goal.0, &run) {
            (run.slots()).for_each(|slot| state.tiers[goal.0].victims.displace(slot));
            state.changed = true;
        }
        true
    }
}

/// Moves what fits out of the emptiest chunk, or else makes a place for its smallest buffer.
fn drain_chunk(state: &mut State, jobs: &mut JobQueue, goal: Goal) -> Option<usize> {
    let index = goal.0;
    if !matches!(state.tiers[index].map.supply, Supply::Chunks(_)) {
        return None;
    }
    let chunk = search(state, goal, Means::Slide(None), |runs| {
        runs.to_clear(MANY_RUNS).into_iter().next()
    })?;
    if !start_clearing(state, jobs, index, &chunk, true) {
        let goal = (index, Target::Range(chunk.smallest_buffer()?), None);
        let run = search(state, goal, Means::Slide(None), |runs| {
            runs.to_slide(Some(&chunk))
        })?;
        start_sliding(state, jobs, index, &run);
    }
    Some(0)
}

fn start_clearing(
    state: &mut State,
    jobs: &mut JobQueue,
    index: usize,
    run: &Run,
    partly: bool,
) -> bool {
    if drop_duplicates(state, index, run) {
        return true;
    }
    let Tier { map, layout, .. } = &mut state.tiers[index];
    let plan = Compaction::clear(map, run, partly, |len| layout.align(len));
    (plan.map(|plan| jobs.push(Job::compact(state, index, plan)))).is_some()
}

fn start_sliding(state: &mut State, jobs: &mut JobQueue, index: usize, run: &Run) {
    if !drop_duplicates(state, index, run) {
        let plan = Compaction::slide(&mut state.tiers[index].map, run);
        jobs.push(Job::compact(state, index, plan));
    }
}

/// A clean copy is not worth moving. Returns whether there were any, so that the search begins anew.
fn drop_duplicates(state: &mut State, index: usize, run: &Run) -> bool {
    let tier = &state.tiers[index];
    let duplicates = run.slots().filter(|&slot| tier.victims.is_duplicate(slot));
    let owners: Vec<_> = duplicates.map(|slot| tier.owner(slot)).collect();
    owners.iter().for_each(|&id| state.drop_backup(id));
    !owners.is_empty()
}
