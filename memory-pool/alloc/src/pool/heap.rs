//! The memory that a pool holds, and giving it back to the upstream.
#![allow(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use memory_core_handles::internal::contain_panic;
use memory_core_handles::internal::ordering::{DEFAULT_WAIT, Fences, FreeLists};
use memory_core_handles::internal::spin::{Guard, SpinLock};
use memory_core_handles::internal::wait::WaitQueue;
use memory_core_handles::{Backend, Deadline, VirtualMemory};

use super::addresses::release_empty_ranges;
use super::caches::Caches;
use super::request::USUAL_TRIES;
use super::state::{Phase, State};
use super::stats::PoolStats;
use super::supply::Supply;
use super::thread_exit::may_trace;
use super::victims::Scan;
use crate::placement::{HOLES, NodeId, bin_of};

/// A pool has one limit, so its queue has one line.
pub(super) const LINE: usize = 0;

/// All of a pool's memory: in the central tables, and in the caches of threads.
pub(super) struct Heap {
    pub(super) state: SpinLock<State>,
    pub(super) caches: Caches,
    pub(super) upstream: Arc<dyn Backend>,
    pub(super) supply: Supply,
    pub(super) idle_threshold: usize,
    pub(super) waiters: WaitQueue,
}

impl Heap {
    pub(super) fn fences(&self) -> Fences<'_, State> {
        Fences(&self.state)
    }

    /// The upstream's virtual memory, if the pool grows by pages.
    pub(super) fn paging(&self) -> Option<(&dyn VirtualMemory, usize)> {
        self.upstream.virtual_memory().zip(self.supply.page())
    }

    pub(super) fn stats(&self) -> PoolStats {
        let cached = self.caches.bytes();
        let state = self.state.lock();
        let in_captures: usize = (state.pending.capture_lists())
            .flat_map(|list| state.placement.free_nodes(bin_of(list), 0))
            .map(|node| state.size_of(node))
            .sum();
        let held = state.pending.held_bytes() + in_captures;
        let live_bytes = state.used.saturating_sub(cached) + held;
        PoolStats {
            reserved_bytes: state.committed(),
            peak_reserved_bytes: state.published.peak(),
            live_bytes,
            idle_bytes: state.committed().saturating_sub(live_bytes),
        }
    }

    /// Unlocks first, since a subscriber is the user's code.
    pub(super) fn note_growth(&self, state: Guard<'_, State>, bytes: usize) {
        let reserved = state.reserved;
        drop(state);
        if bytes > 0 {
            let backend = self.upstream.info().name();
            contain_panic(|| tracing::debug!(backend, bytes, reserved, "pool grew"));
        }
    }

    /// Gives memory back, down to half the idle threshold, so that the next few frees need not. The
    /// node `last` has just been freed, and is found however many others there are.
    #[cold]
    pub(super) fn release_excess(&self, state: Guard<'_, State>, last: Option<NodeId>) {
        let idle = state.idle().saturating_sub(state.releasing + state.moving);
        let scan = Scan {
            last,
            ..Scan::of_idle(USUAL_TRIES)
        };
        self.release_victims(state, idle.saturating_sub(self.idle_threshold / 2), &scan);
    }

    /// Like [`release_excess`](Self::release_excess), for memory that was freed on streams.
    #[cold]
    pub(super) fn poll_and_release_excess(&self) {
        // A stream in error keeps its memory, and the request that misses it will say so.
        let _ = self.fences().poll(None);
        let mut state = self.state.lock();
        state.excess_in_flight = state.pending.has_running_fences();
        state.placement.release_idle_parts(None);
        self.release_excess(state, None);
    }

    /// Gives back idle memory until `bytes` have gone, but none in `keep`. Returns how much went.
    pub(super) fn release_idle(&self, bytes: usize, keep: Range<usize>) -> usize {
        let mut state = self.state.lock();
        state.placement.release_idle_parts(None);
        let scan = Scan {
            keep,
            ..Scan::of_idle(usize::MAX)
        };
        self.release_victims(state, bytes, &scan)
    }

    /// Gives back up to `bytes` of what `scan` finds, and returns how much went.
    pub(super) fn release_victims<'a>(
        &'a self,
        mut state: Guard<'a, State>,
        bytes: usize,
        scan: &Scan,
    ) -> usize {
        if state.pending.is_capturing() || state.phase == Phase::Changing {
            return 0;
        }
        let mut victims = self.supply.find_victims(&state.placement, bytes, scan);
        let bytes = victims.bytes;
        if bytes == 0 {
            return 0;
        }
        if state.phase == Phase::Asleep {
            // The pages have gone already, and now the pool will wake without them.
            victims.claim(&mut state.placement);
            for &(node, _) in &victims.pieces {
                state.placement.free(node, HOLES);
            }
            state.reserved -= bytes;
            return 0;
        }
        state.releasing += bytes;
        // What an upstream does not take back because it panics is leaked, and no longer counted.
        let mut panic = None;
        let mut give_back = |call: &dyn Fn()| {
            let outcome = catch_unwind(AssertUnwindSafe(call));
            outcome.map_err(|payload| panic = Some(payload)).is_ok()
        };
        if let Some((paging, _)) = self.paging() {
            victims.claim(&mut state.placement);
            drop(state);
            victims.pieces.retain(|(_, range)| {
                // SAFETY: these are whole committed pages that no stream uses, and are claimed.
                give_back(&|| unsafe { paging.decommit(range.start, range.len()) })
            });
            state = self.state.lock();
            for &(node, _) in &victims.pieces {
                state.placement.free(node, HOLES);
            }
        } else {
            let chunks = state.remove_extents(victims.pieces.iter().map(|it| it.0).collect());
            drop(state);
            for chunk in chunks {
                // SAFETY: it is a live chunk of the upstream that nothing uses, and is forgotten.
                give_back(&|| unsafe { self.upstream.release(chunk, &[]) });
            }
            state = self.state.lock();
        }
        state.releasing -= bytes;
        state.note_released(bytes);
        let reserved = state.reserved;
        drop(state);
        self.waiters.wake(LINE);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
        if may_trace() {
            let backend = self.upstream.info().name();
            contain_panic(|| tracing::debug!(backend, bytes, reserved, "pool trimmed"));
        }
        bytes
    }

    /// Gives back `bytes` if it can, from the caches and from streams too. Returns how much went.
    pub(super) fn reclaim(&self, bytes: usize, deadline: Deadline) -> usize {
        let mut released = self.release_idle(bytes, 0..0);
        if released < bytes {
            let _drained = self.caches.drain(&self.state);
            // The work behind freed blocks has usually ended, so even a caller in a hurry waits
            // for the fences to be recorded and come back.
            let deadline = deadline.max(Duration::from_millis(10).into());
            self.fences().wait_all(deadline);
            released += self.release_idle(bytes - released, 0..0);
        }
        released
    }

    /// Gives back everything that is not live, addresses too, and returns the bytes.
    pub(super) fn trim(&self) -> usize {
        let _drained = self.caches.drain(&self.state);
        self.fences().wait_all(DEFAULT_WAIT.into());
        let bytes = self.release_idle(usize::MAX, 0..0);
        if let Some((paging, _)) = self.paging() {
            release_empty_ranges(&self.state, paging);
        }
        let state = &mut *self.state.lock();
        state.peak_needed = state.used;
        bytes
    }

    /// The addresses that have memory behind them, or will when the pool wakes, in order.
    pub(super) fn committed_ranges(&self) -> Vec<Range<usize>> {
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
        // Holes lie inside extents, so in sorted order their edges alternately open and close a
        // range.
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
