//! Putting pages under a block, new ones and moved ones, with the lock released.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;

use memory_core_handles::{Granted, Request, Result, VirtualMemory};

use super::heap::Heap;
use super::request::{Attempt, Effort, Failure, Miss, OwnBin, Shortage, ask_upstream};
use super::state::State;
use super::taken_node::TakenNode;
use super::victims::Victims;
use crate::placement::{HOLES, IDLE, Mark, Segment, Window};
use memory_core_handles::internal::ordering::PendingFrees;
use memory_core_handles::internal::spin::Guard;

/// A place for a block, and the idle pages that will fill some of its holes.
pub(super) struct Plan {
    pub(super) window: Window,
    pub(super) victims: Victims,
    pub(super) page: usize,
}

impl Plan {
    pub(super) fn execute(
        mut self,
        heap: &Heap,
        mut state: Guard<'_, State>,
        paging: &dyn VirtualMemory,
        miss: &Miss<'_>,
        effort: &Effort,
    ) -> Result<Attempt> {
        let Plan {
            window,
            victims,
            page,
        } = &mut self;
        let (fresh, own) = (window.cost - victims.bytes, miss.own_bin(&mut state));
        let shortage = Shortage::new(&state, window.cost, window.block.clone());
        victims.claim(&mut state.placement);
        // Claiming the whole window keeps it from other threads, and from a reclaim that the
        // upstream may start while we wait for it.
        let segments = state.placement.claim_window(window);
        if window.cost == 0 {
            return Ok(Attempt::Got(fuse(&mut state, &segments, window, miss)));
        }
        state.begin_growth(fresh, effort.exact_size);
        state.moving += victims.bytes;
        drop(state);

        let mut pager = Pager {
            paging,
            request: &|size| miss.upstream_request(size, effort).with_step(*page),
            holes: ranges(
                segments
                    .iter()
                    .filter(|it| it.bin == HOLES)
                    .map(|it| &it.range),
            ),
            sources: ranges(victims.pieces.iter().map(|(_, range)| range)),
            filled: Vec::new(),
            granted: None,
            has_moved: false,
        };
        let outcome = pager.fill(fresh);

        let mut state = heap.state.lock();
        state.end_growth(fresh, effort.exact_size);
        state.moving -= victims.bytes;
        let vacated = if pager.has_moved { HOLES } else { IDLE };
        for &(node, _) in &victims.pieces {
            state.placement.free(node, vacated);
        }
        if let Err(failure) = outcome {
            if pager.has_moved {
                state.note_released(victims.bytes);
            }
            restore(&mut state, segments, own, miss);
            drop(state);
            return shortage.refused(failure);
        }
        state.note_reserved(fresh, pager.granted.unwrap_or_default());
        state.counts.moved_bytes += victims.bytes as u64;
        let piece = fuse(&mut state, &segments, window, miss);
        heap.note_growth(state, fresh);
        Ok(Attempt::Got(piece))
    }
}

/// Makes one block of the segments of `window`, all of which have pages.
pub(super) fn fuse(
    state: &mut State,
    segments: &[Segment],
    window: &Window,
    miss: &Miss<'_>,
) -> TakenNode {
    // What is left of the new pages stays idle, but the stream finds it as if it had freed it.
    let own = miss.own_bin(state).filter(|own| own.in_flight.is_some());
    let bin = own.map_or(IDLE, |own| own.bin);
    let rest = segments[1..].iter().map(|segment| segment.node);
    let node = (state.placement).fuse(segments[0].node, rest, &window.block, bin);
    state.hand_out((node, window.block.start), window.block.len())
}

/// Frees the segments of a window that could not be filled. `own` is as it was when they were
/// claimed, and may have gone to another stream since.
fn restore(state: &mut State, segments: Vec<Segment>, own: Option<OwnBin>, miss: &Miss<'_>) {
    let streams = miss.reuses.map(slice::from_ref).unwrap_or_default();
    for Segment { node, bin, .. } in segments {
        let mut in_use = Vec::new();
        match own.filter(|own| own.bin == bin).map(|own| own.in_flight) {
            None => _ = state.placement.free(node, bin),
            Some(None) => in_use.push(node),
            Some(Some(in_flight)) => state.placement.redistribute(node, |part, stamp| {
                in_use.extend(in_flight.contains(stamp).then_some(part));
                (!in_flight.contains(stamp)).then_some((IDLE, Mark::IDLE))
            }),
        }
        for node in in_use {
            miss.set.inspect(|&set| state.pending.note_allocated(set));
            PendingFrees::free(state, node, miss.set, streams, true);
        }
    }
}

/// As a stack whose top is the first.
fn ranges<'a>(all: impl DoubleEndedIterator<Item = &'a Range<usize>>) -> Vec<Range<usize>> {
    all.rev().cloned().collect()
}

/// Cuts up to `most` bytes from the top of a stack of ranges.
fn cut(ranges: &mut Vec<Range<usize>>, most: usize) -> Option<Range<usize>> {
    let top = ranges.last_mut().filter(|_| most > 0)?;
    let front = top.start..top.start + top.len().min(most);
    top.start = front.end;
    ranges.pop_if(|top| top.start == top.end);
    Some(front)
}

/// Fills claimed holes, all or none. Every range in it is whole pages of a live reservation.
struct Pager<'a> {
    paging: &'a dyn VirtualMemory,
    request: &'a dyn Fn(usize) -> Request<'static>,
    /// Uncommitted.
    holes: Vec<Range<usize>>,
    /// Committed, and used by nothing.
    sources: Vec<Range<usize>>,
    /// Committed here, and not yet seen by anything.
    filled: Vec<Range<usize>>,
    granted: Option<Granted>,
    /// If so, no source is committed at the end, whatever the outcome.
    has_moved: bool,
}

impl Pager<'_> {
    fn fill(&mut self, fresh: usize) -> Result<(), Failure> {
        let outcome = self.commit(fresh).and_then(|()| self.move_sources());
        if outcome.is_err() {
            let sources = self.sources.iter().filter(|_| self.has_moved);
            for range in self.filled.iter().chain(sources) {
                // SAFETY: these are committed, claimed, and used by nothing.
                unsafe { self.paging.decommit(range.start, range.len()) }
            }
        }
        outcome
    }

    /// New pages come first, since they are the likelier to be refused.
    fn commit(&mut self, mut bytes: usize) -> Result<(), Failure> {
        while let Some(hole) = cut(&mut self.holes, bytes) {
            let request = (self.request)(hole.len());
            // SAFETY: the hole is uncommitted and claimed, and its ends are multiples of the step.
            let granted = ask_upstream(|| unsafe { self.paging.commit(hole.start, &request) })?;
            bytes -= hole.len();
            self.note_filled(hole, granted);
        }
        Ok(())
    }

    fn move_sources(&mut self) -> Result<(), Failure> {
        while let Some(room) = self.holes.last().map(Range::len) {
            let from = cut(&mut self.sources, room).expect("the victims cover the holes");
            let to = cut(&mut self.holes, from.len()).expect("there is a hole");
            let request = (self.request)(to.len());
            self.has_moved = true;
            // SAFETY: nothing uses the source, which was committed with this step. The hole is as
            // for a commit.
            let remap = || unsafe { self.paging.remap(from.start, to.start, &request) };
            let granted = ask_upstream(remap)?;
            self.note_filled(to, granted);
        }
        Ok(())
    }

    fn note_filled(&mut self, range: Range<usize>, granted: Granted) {
        self.filled.push(range);
        self.granted = Some(self.granted.map_or(granted, |all| all.intersect(granted)));
    }
}
