//! The work that is done with no lock held, and what its end does to the state.

use std::ops::Range;

use memory_core_handles::internal::stream_id;
use memory_core_handles::{Allocation, Error, ErrorKind, Operation, Result, Stream};

use super::copy::{BufferCopy, take_streams};
use super::patience::Patience;
use crate::space::{Compaction, Growth, GrowthKind, Release};
use crate::state::{Id, Motion, PendingFree, State};

pub(crate) enum Work {
    Copy {
        copies: Vec<BufferCopy>,
        is_spill: bool,
    },
    Grow {
        tier: usize,
        growth: Growth,
        patience: Patience,
        granted: Option<(Range<usize>, Option<Allocation>)>,
    },
    Release {
        tier: usize,
        release: Release,
    },
    Compact {
        tier: usize,
        plan: Compaction,
        /// For each move, those of the job's streams that came from its buffer.
        stream_ids: Vec<Vec<usize>>,
    },
    /// Nothing but the wait for the job's streams.
    Free(Vec<(usize, Range<usize>)>),
}

pub(crate) struct Job {
    pub(crate) work: Work,
    /// The streams whose queued work must end before the job starts.
    pub(crate) streams: Vec<Stream>,
    /// The fences on those streams, once they have been recorded.
    pub(crate) fences: Option<Operation<()>>,
}

impl Job {
    pub(super) fn new(work: Work, streams: Vec<Stream>) -> Self {
        let fences = None;
        Self {
            work,
            streams,
            fences,
        }
    }

    pub(super) fn grow(state: &mut State, tier: usize, growth: Growth, patience: Patience) -> Self {
        state.tiers[tier].is_growing = true;
        let granted = None;
        let work = Work::Grow {
            tier,
            growth,
            patience,
            granted,
        };
        Self::new(work, Vec::new())
    }

    pub(super) fn release(state: &mut State, tier: usize, release: Release) -> Self {
        state.tiers[tier].releasing += release.bytes;
        Self::new(Work::Release { tier, release }, Vec::new())
    }

    pub(super) fn compact(state: &mut State, tier: usize, plan: Compaction) -> Self {
        let (of, mut streams) = (&mut state.tiers[tier], Vec::new());
        let mut stream_ids = Vec::new();
        of.is_compacting = true;
        for step in &plan.moves {
            state.entries[of.owner(step.slot)].motion = Motion::Relocating;
            let set = &mut of.replicas[step.slot].streams;
            stream_ids.push(take_streams(&mut streams, set));
        }
        let work = Work::Compact {
            tier,
            plan,
            stream_ids,
        };
        Self::new(work, streams)
    }

    /// Whether it waits for no disk, device or other holder of memory.
    pub(crate) fn is_quick(&self, state: &State) -> bool {
        match self.work {
            Work::Grow { ref patience, .. } => !patience.may_wait(),
            Work::Compact { tier, .. } => state.tiers[tier].layout.is_addressable,
            Work::Copy { .. } => false,
            Work::Release { .. } | Work::Free(_) => true,
        }
    }

    /// Ends the job. If it still has streams, they could not be waited for and nothing was done.
    pub(super) fn finish(self, state: &mut State, outcome: Result<()>) {
        let Self { work, streams, .. } = self;
        let failure = outcome.err();
        // Growing and compacting free no buffer, so they help nobody who is waiting for holders.
        state.releases += u64::from(matches!(work, Work::Copy { .. }));
        state.changed = true;
        match work {
            Work::Copy { copies, is_spill } => {
                for copy in &copies {
                    restore_streams(state, copy.id, &copy.stream_ids, &streams);
                }
                (copies.into_iter())
                    .for_each(|copy| copy.finish(state, failure.as_ref(), is_spill));
            }
            Work::Grow {
                tier,
                growth,
                granted,
                ..
            } => finish_growth(state, tier, growth, granted, failure),
            Work::Release { tier, release } => {
                let tier = &mut state.tiers[tier];
                tier.releasing -= release.bytes;
                tier.released = tier.released.wrapping_add(release.bytes);
                release.finish(&mut tier.map);
            }
            Work::Compact {
                tier,
                plan,
                stream_ids,
            } => {
                for (step, ids) in plan.moves.iter().zip(&stream_ids) {
                    restore_streams(state, state.tiers[tier].owner(step.slot), ids, &streams);
                }
                finish_compaction(state, tier, plan, failure);
            }
            Work::Free(ranges) => {
                for (tier, range) in ranges {
                    state.tiers[tier].leaving -= range.len();
                    match streams.clone() {
                        streams if streams.is_empty() => state.give_back(tier, range),
                        streams => state.stuck_frees.push(PendingFree {
                            tier,
                            range,
                            streams,
                        }),
                    }
                }
            }
        }
    }
}

/// Gives a buffer back only its own streams, since one that is broken makes it unusable.
fn restore_streams(state: &State, id: Id, own: &[usize], streams: &[Stream]) {
    let at = state.entries[id]
        .primary
        .expect("a job's buffer has a place");
    let set = &state.tiers[at.tier()].replicas[at.slot()].streams;
    let own = streams.iter().filter(|it| own.contains(&stream_id(it)));
    own.for_each(|stream| set.insert(stream));
}

fn finish_growth(
    state: &mut State,
    index: usize,
    growth: Growth,
    granted: Option<(Range<usize>, Option<Allocation>)>,
    failure: Option<Error>,
) {
    let tier = &mut state.tiers[index];
    tier.is_growing = false;
    if let Some((range, allocation)) = granted {
        growth.finish(&mut tier.map, range, allocation);
        if growth.kind != GrowthKind::Reserve {
            let beyond = tier.map.held().saturating_sub(tier.temporary_limit);
            tier.temporary_limit += beyond;
            tier.refused = tier.refused.saturating_sub(beyond);
        }
    } else if let Some(error) = failure {
        tier.note_refusal(growth.least, error.clone());
        if error.kind() != ErrorKind::OutOfMemory {
            tier.close(error);
        }
    }
    state.rescan_above(index);
}

fn finish_compaction(state: &mut State, index: usize, plan: Compaction, failure: Option<Error>) {
    let tier = &state.tiers[index];
    let moved = plan.moves.iter().map(|it| (it.slot, tier.owner(it.slot)));
    let moved: Vec<_> = moved.collect();
    let tier = &mut state.tiers[index];
    tier.is_compacting = false;
    for step in plan.moves.iter().filter(|step| step.done == step.len) {
        tier.replicas[step.slot].addr = step.to;
        tier.stats.compacted_bytes += step.len as u64;
        tier.compaction_credit = tier.compaction_credit.saturating_sub(step.len);
    }
    if let Some(rest) = plan.finish(&mut tier.map) {
        tier.interrupted.insert(rest.moves[0].slot, rest);
    }
    if let Some(error) = failure {
        tier.stats.failed_copies += 1;
        tier.close(error);
    }
    for (slot, id) in moved {
        let tier = &state.tiers[index];
        state.entries[id].motion = match tier.interrupted.contains_key(&slot) {
            true => Motion::Interrupted,
            false => Motion::None,
        };
        // A move is no use, so a candidate keeps its place in the order of eviction.
        let was_passed_over = tier.victims.is_ineligible(slot);
        if !state.free_if_unused(id) && was_passed_over {
            state.touch(id);
        }
    }
    state.rescan_above(index);
}
