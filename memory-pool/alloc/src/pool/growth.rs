//! One attempt to serve a request, by growing within the limit and the bound on waste.
#![allow(unsafe_code)]

use std::ops::Range;

use memory_core_handles::{Deadline, Error, ErrorKind, Result};

use super::addresses::reserve_range;
use super::heap::Heap;
use super::paging::{Plan, fuse};
use super::request::{Attempt, Effort, Miss, OwnBin, Shortage, ask_upstream};
use super::state::State;
use super::supply::Supply;
use super::victims::{Scan, Victims};
use crate::placement::{IDLE, Window};
use memory_core_handles::internal::spin::Guard;

/// The bounds of a chunk whose size follows the pool's.
const CHUNK_SIZES: Range<usize> = 2 << 20..256 << 20;

/// The settings that decide where a request may be placed, and how far the pool may grow.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// Every block's address and size is a multiple of this.
    pub(super) granule: usize,
    /// The CPU cannot touch the memory, so a stream may reuse its own blocks before their fence.
    pub(super) is_opaque: bool,
    pub(super) limit: usize,
    pub(super) max_waste: f64,
}

/// One attempt at one request.
pub(super) struct Grower<'a> {
    pub(super) heap: &'a Heap,
    pub(super) limits: Limits,
    pub(super) miss: &'a Miss<'a>,
    pub(super) effort: &'a Effort,
}

impl Grower<'_> {
    /// Searches once more, and then grows or moves pages if it may.
    pub(super) fn attempt(&self) -> Result<Attempt> {
        loop {
            let mut state = self.heap.state.lock();
            state.check_awake()?;
            if let Some(piece) = self.miss.search(&mut state, self.effort.tries()) {
                return Ok(Attempt::Got(piece));
            }
            let own = self.miss.own_bin(&mut state);
            let window =
                |state: &State, unit| self.miss.window(state, unit, own, self.effort.tries());
            if self.miss.extends.is_some() && window(&state, 1).is_none() {
                let detail = "the addresses after the block are in use";
                return Err(Error::new(ErrorKind::Unsupported, "resize", detail));
            }
            let (Some((paging, page)), Supply::Pages { stride, .. }) =
                (self.heap.paging(), self.heap.supply)
            else {
                // The stream's own memory and idle memory beside it may be enough together.
                let Some(window) = own.and_then(|_| window(&state, 1)) else {
                    return self.add_chunk(state);
                };
                let segments = state.placement.claim_window(&window);
                return Ok(Attempt::Got(fuse(
                    &mut state, &segments, &window, self.miss,
                )));
            };
            let room = self.headroom(&state).min(self.allowance(&mut state));
            let with_spare =
                (stride > page && !self.effort.exact_size).then(|| window(&state, stride));
            let with_spare = with_spare.flatten().filter(|window| window.cost <= room);
            let Some(window) = with_spare.or_else(|| window(&state, page)) else {
                drop(state);
                let Self {
                    heap, limits, miss, ..
                } = *self;
                let release_idle = || _ = heap.reclaim(usize::MAX, Deadline::NOW);
                reserve_range(
                    &heap.state,
                    paging,
                    (page, stride),
                    limits.limit,
                    miss,
                    release_idle,
                )?;
                continue;
            };
            return match self.choose_moves(&mut state, &window, own) {
                Ok(victims) => {
                    let plan = Plan {
                        window,
                        victims,
                        page,
                    };
                    plan.execute(self.heap, state, paging, self.miss, self.effort)
                }
                Err(attempt) => Ok(attempt),
            };
        }
    }

    fn headroom(&self, state: &State) -> usize {
        self.limits.limit - state.reserved - state.growing
    }

    /// How much the pool can grow for `miss` within its bound on waste.
    fn allowance(&self, state: &mut State) -> usize {
        // A capture forbids moving pages.
        if state.pending.is_capturing() || self.limits.max_waste.is_infinite() {
            return usize::MAX;
        }
        let unusable = state.pending.waiting_bytes() + state.pending.held_bytes();
        let needed = (state.used + state.growing + unusable).saturating_add(self.miss.size);
        let peak = state.peak_needed.max(needed);
        // Any pool wastes parts of a few pages, which in a small one is a large share.
        let least = match self.heap.supply {
            Supply::Pages { stride, .. } => 2 * stride,
            Supply::Chunks { .. } => 2 * CHUNK_SIZES.start,
        };
        let waste = ((peak as f64 * self.limits.max_waste) as usize).max(least);
        (peak.saturating_add(waste)).saturating_sub(state.reserved + state.growing)
    }

    /// The idle pages to move into `window`, or why it cannot be filled now.
    fn choose_moves(
        &self,
        state: &mut State,
        window: &Window,
        own: Option<OwnBin>,
    ) -> Result<Victims, Attempt> {
        let beyond_limit = window.cost.saturating_sub(self.headroom(state));
        let beyond_bound = window.cost.saturating_sub(self.allowance(state));
        let scan = Scan {
            keep: window.block.clone(),
            own,
            ..Scan::of_idle(self.effort.tries())
        };
        let find = |bytes: usize| match bytes == 0 || state.pending.is_capturing() {
            true => Victims::default(),
            false => self
                .heap
                .supply
                .find_victims(&state.placement, bytes, &scan),
        };
        let all = self.effort.was_refused.then(|| find(window.cost));
        let all = all.filter(|victims| victims.bytes == window.cost);
        let victims = all.unwrap_or_else(|| find(beyond_limit.max(beyond_bound)));
        if victims.bytes < beyond_limit {
            Err(Attempt::Short(Shortage::new(
                state,
                beyond_limit,
                scan.keep,
            )))
        } else if victims.bytes < beyond_bound && !self.effort.may_waste {
            Err(Attempt::Wasteful(beyond_bound - victims.bytes))
        } else {
            Ok(victims)
        }
    }

    /// The size of the next chunk.
    fn chunk_size(&self, state: &State) -> usize {
        let headroom = self.headroom(state);
        let usual = match self.heap.supply {
            _ if self.effort.exact_size => 0,
            Supply::Chunks { size: Some(size) } => size,
            _ => (state.reserved / 4).clamp(CHUNK_SIZES.start, CHUNK_SIZES.end),
        };
        // A whole number of such blocks leaves no unusable tail when the size repeats.
        let size = (usual.min(headroom) / self.miss.size).max(1) * self.miss.size;
        let unit = self.heap.upstream.info().granularity();
        let padded = size.next_multiple_of(unit.next_multiple_of(self.limits.granule));
        if padded <= headroom { padded } else { size }
    }

    fn add_chunk<'a>(&'a self, mut state: Guard<'a, State>) -> Result<Attempt> {
        // Idle chunks are all too small for this request, so at the bound they go.
        let excess = self.miss.size.saturating_sub(self.allowance(&mut state));
        if excess > 0 {
            let scan = Scan {
                own: self.miss.own_bin(&mut state),
                ..Scan::of_idle(self.effort.tries())
            };
            let released = self.heap.release_victims(state, excess, &scan);
            if released < excess && !self.effort.may_waste {
                return Ok(Attempt::Wasteful(excess - released));
            }
            state = self.heap.state.lock();
        }
        let mut shortage = Shortage::new(&state, self.miss.size, 0..0);
        let headroom = self.headroom(&state);
        if self.miss.size > headroom {
            shortage.bytes -= headroom;
            return Ok(Attempt::Short(shortage));
        }
        let size = self.chunk_size(&state);
        let request = self
            .miss
            .upstream_request(size, self.effort)
            .with_align(self.miss.align);
        request.check()?;
        state.begin_growth(size, self.effort.exact_size);
        drop(state);

        // SAFETY: the request is checked, and not empty.
        let outcome = ask_upstream(|| unsafe { self.heap.upstream.allocate(&request) });

        let mut state = self.heap.state.lock();
        state.end_growth(size, self.effort.exact_size);
        let chunk = match outcome {
            Ok(chunk) => chunk,
            Err(failure) => {
                drop(state);
                return shortage.refused(failure);
            }
        };
        let addr = chunk.addr();
        state.extents.insert(addr, chunk);
        state.note_reserved(chunk.size(), chunk.granted());
        let node = state.placement.add_extent(addr..addr + chunk.size());
        let block = addr..addr + self.miss.size;
        let node = state.placement.fuse(node, [].into_iter(), &block, IDLE);
        let piece = state.hand_out((node, addr), self.miss.size);
        self.heap.note_growth(state, chunk.size());
        Ok(Attempt::Got(piece))
    }
}
