//! Giving idle memory back to the upstream.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::time::Duration;

use memory_core::{Allocation, Deadline, Reclaim};

use super::caches::Caches;
use super::engine::{Engine, PATIENCE, Supply};
use super::state::State;
use crate::placement::{BinId, HOLES, IDLE, NodeId, Placement};
use crate::spin::SpinLock;

impl Engine {
    /// What of the idle `node` could go back: its whole pages, or itself if it is a whole chunk.
    fn sheddable(&self, placement: &Placement, node: NodeId) -> Range<usize> {
        let range = placement.range(node);
        match self.supply {
            Supply::Pages { page, .. } => {
                range.start.next_multiple_of(page)..range.end / page * page
            }
            Supply::Chunks { .. } if placement.is_whole_extent(node) => range,
            Supply::Chunks { .. } => 0..0,
        }
    }

    pub(super) fn can_shed(&self, placement: &Placement, node: NodeId) -> bool {
        !self.sheddable(placement, node).is_empty()
    }

    /// Sheds down to half the idle threshold, so that the next few frees need not.
    #[cold]
    pub(super) fn shed_excess(&self) {
        let idle = {
            let state = self.state.lock();
            (state.reserved - state.used).saturating_sub(state.leaving)
        };
        self.shed(idle.saturating_sub(self.idle_threshold / 2), &(0..0));
    }

    /// Gives back idle memory until `bytes` have gone, but no node that overlaps `keep`. Small
    /// nodes go first, as the least likely to be of use. Returns how much went.
    pub(super) fn shed(&self, bytes: usize, keep: &Range<usize>) -> usize {
        let paging = self.paging();
        let mut state = self.state.lock();
        if state.captures.is_capturing() {
            return 0;
        }
        let mut total = 0;
        let mut victims: Vec<(NodeId, Range<usize>)> = Vec::new();
        for node in state
            .placement
            .free_nodes(IDLE, paging.map_or(0, |(_, page)| page))
        {
            if total >= bytes {
                break;
            }
            let mut range = self.sheddable(&state.placement, node);
            if !range.is_empty() && (range.end <= keep.start || range.start >= keep.end) {
                if let Some((_, page)) = paging {
                    range.start = range.end - range.len().min(bytes - total).next_multiple_of(page);
                }
                total += range.len();
                victims.push((node, range));
            }
        }
        if total == 0 {
            return 0;
        }
        state.leaving += total;

        if let Some((paging, _)) = paging {
            victims
                .iter_mut()
                .for_each(|(node, range)| *node = state.placement.claim(*node, range.clone()));
            drop(state);
            // SAFETY: these are whole committed pages. They were idle, so no stream uses them,
            // and we have claimed them.
            victims
                .iter()
                .for_each(|(_, range)| unsafe { paging.decommit(range.start, range.len()) });
            state = self.state.lock();
            victims
                .iter()
                .for_each(|&(node, _)| _ = state.placement.free(node, HOLES, 0));
        } else {
            let chunks = remove_extents(&mut state, victims.iter().map(|&(node, _)| node));
            drop(state);
            // SAFETY: each is a live chunk of the upstream that was idle and is now forgotten.
            chunks
                .into_iter()
                .for_each(|chunk| unsafe { self.upstream.release(chunk, &[]) });
            state = self.state.lock();
        }
        state.leaving -= total;
        state.reserved -= total;
        state.progress += 1;
        let reserved = state.reserved;
        drop(state);
        tracing::debug!(
            backend = self.info.name(),
            bytes = total,
            reserved,
            "pool trimmed"
        );
        total
    }

    /// Gives back everything that is not live, addresses too, and returns the bytes.
    pub(super) fn trim(&self) -> usize {
        if self.fork.is_inherited() {
            return 0;
        }
        let _drained = self.caches.drain(&self.state);
        self.harvest_all(PATIENCE.into());
        let bytes = self.shed(usize::MAX, &(0..0));
        if let Some((paging, _)) = self.paging() {
            let empty = {
                let mut state = self.state.lock();
                let whole = if state.captures.is_capturing() {
                    Vec::new()
                } else {
                    whole_extents(&state, HOLES)
                };
                remove_extents(&mut state, whole.into_iter())
            };
            // SAFETY: each is a live reservation that was one hole and is now forgotten.
            empty
                .into_iter()
                .for_each(|reservation| unsafe { paging.unreserve(reservation) });
        }
        bytes
    }

    /// The addresses that have memory behind them, in order.
    pub(super) fn committed_ranges(&self) -> Vec<Range<usize>> {
        if self.fork.is_inherited() {
            return Vec::new();
        }
        let page = self.paging().map_or(1, |(_, page)| page);
        let state = self.state.lock();
        let holes = state
            .placement
            .free_nodes(HOLES, 0)
            .map(|node| state.placement.range(node));
        let extents = state
            .extents
            .iter()
            .map(|(&start, extent)| start..(extent.addr() + extent.size()) / page * page);
        // Holes lie inside extents, so in sorted order their edges alternately open and close a range.
        let mut edges: Vec<usize> = holes
            .chain(extents)
            .flat_map(|range| [range.start, range.end])
            .collect();
        drop(state);
        edges.sort_unstable();
        edges
            .chunks_exact(2)
            .map(|pair| pair[0]..pair[1])
            .filter(|range| !range.is_empty())
            .collect()
    }
}

fn whole_extents(state: &State, bin: BinId) -> Vec<NodeId> {
    state
        .placement
        .free_nodes(bin, 0)
        .filter(|&node| state.placement.is_whole_extent(node))
        .collect()
}

/// Forgets extents that are each one free node, and returns their receipts.
fn remove_extents(state: &mut State, nodes: impl Iterator<Item = NodeId>) -> Vec<Allocation> {
    let remove = |node: NodeId| {
        let start = state.placement.range(node).start;
        state.placement.remove_extent(node);
        state.extents.remove(&start)
    };
    nodes.filter_map(remove).collect()
}

impl Reclaim for Engine {
    fn reclaim(&self, bytes: usize, deadline: Deadline) -> usize {
        if self.fork.is_inherited() {
            return 0;
        }
        let mut released = self.shed(bytes, &(0..0));
        if released < bytes {
            let _drained = self.caches.drain(&self.state);
            // The work behind freed blocks has usually ended, so even a caller in a hurry waits
            // for the fences to be recorded and come back.
            self.harvest_all(deadline.max(Duration::from_millis(10).into()));
            released += self.shed(bytes - released, &(0..0));
        }
        released
    }

    fn idle_bytes(&self) -> usize {
        self.stats().idle_bytes
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.trim();
        // What is left is the parent's, or may be in use by a stream that never answered. Then the
        // upstream must not free it either, and a child must not walk tables caught half changed.
        if self.fork.is_inherited() || !self.state.lock().extents.is_empty() {
            let caches = mem::replace(&mut self.caches, Caches::new(0));
            let state = mem::replace(&mut self.state, SpinLock::new(State::new()));
            mem::forget((self.upstream.clone(), caches, state));
        }
    }
}
