//! The pool's shared parts, and the paths that most requests take.

use std::sync::Arc;
use std::time::Duration;

use memory_core::internal::Holders;
use memory_core::{Allocation, Backend, BackendInfo, Request, Result, Stream};
use memory_os::ForkStamp;

use super::PoolStats;
use super::caches::Caches;
use super::capture::ScopeId;
use super::shelves::Class;
use super::state::{Piece, State};
use crate::placement::NodeId;
use crate::spin::SpinLock;

/// How long the pool waits for a device, or for another thread's driver call, when the caller has
/// given no deadline.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// A token's low half is a node. With this bit, which node ids leave free, the high half is a
/// packed [`Class`]; without it, a [`ScopeId`].
const CACHEABLE: u64 = 1 << 31;

/// How memory is got from the upstream.
#[derive(Clone, Copy)]
pub(super) enum Supply {
    /// Pages, committed `stride` bytes at a time while there is room.
    Pages { page: usize, stride: usize },
    /// Chunks of a fixed size, or of one that follows the pool's.
    Chunks { size: Option<usize> },
}

pub(super) struct Engine {
    /// Every block's address and size is a multiple of this.
    pub(super) granule: usize,
    pub(super) fork: ForkStamp,
    pub(super) idle_threshold: usize,
    pub(super) limit: usize,
    pub(super) supply: Supply,
    pub(super) caches: Caches,
    pub(super) state: SpinLock<State>,
    pub(super) info: BackendInfo,
    pub(super) upstream: Arc<dyn Backend>,
    pub(super) holders: Holders,
}

impl Engine {
    #[inline]
    fn rounded(&self, size: usize) -> usize {
        (size + self.granule - 1) & !(self.granule - 1)
    }

    #[inline(always)]
    pub(super) fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        let mut size = self.rounded(request.size());
        let mut tag = 0;
        if request.stream().is_none()
            && request.align() <= self.granule
            && !self.fork.is_inherited()
        {
            let piece = if size <= self.caches.largest() {
                let class = Class::of(size);
                (size, tag) = (class.size(), CACHEABLE | u64::from(class.to_bits()) << 32);
                self.caches.take(class, &self.state)
            } else {
                self.take_large(size)
            };
            if let Some(piece) = piece {
                return Ok(receipt(piece, tag, request));
            }
        }
        // Only a request on a stream has a scope, and such a request has no class.
        let (piece, scope) = self.obtain(size, *request)?;
        Ok(receipt(piece, tag | u64::from(scope) << 32, request))
    }

    #[inline(never)]
    fn take_large(&self, size: usize) -> Option<Piece> {
        self.state.lock().take_idle(size)
    }

    #[inline(always)]
    pub(super) fn release(&self, allocation: Allocation, streams: &[Stream]) {
        // A thread of the parent may have held the lock at the fork, and the memory is the parent's.
        if self.fork.is_inherited() {
            return;
        }
        let token = allocation.token();
        let (node, high) = ((token % CACHEABLE) as NodeId, (token >> 32) as u32);
        if token & CACHEABLE == 0 {
            if streams.is_empty() && high == 0 {
                self.free_central(node);
            } else {
                self.free_ordered(node, high, streams);
            }
        } else if streams.is_empty() {
            let piece = Piece::new(allocation.addr(), node, allocation.granted());
            if !self.caches.put(Class::from_bits(high), piece) {
                self.free_uncached(Class::from_bits(high), piece);
            }
        } else {
            self.free_ordered(node, 0, streams);
        }
    }

    #[cold]
    #[inline(never)]
    fn free_uncached(&self, class: Class, piece: Piece) {
        if !self.caches.flush_and_put(class, piece, &self.state) {
            self.free_central(piece.node());
        }
    }

    #[inline(never)]
    fn free_central(&self, node: NodeId) {
        let mut state = self.state.lock();
        let merged = state.free_idle(node);
        if state.reserved - state.used > self.idle_threshold {
            let worth_trying = self.can_shed(&state.placement, merged);
            drop(state);
            if worth_trying {
                self.shed_excess();
            }
        }
    }

    /// Frees a block that streams use, or that a capture scope may want to hold.
    #[inline(never)]
    pub(super) fn free_ordered(&self, node: NodeId, scope: ScopeId, streams: &[Stream]) {
        let excess = {
            let state = &mut *self.state.lock();
            if state.captures.hold(node, scope, streams) {
                return;
            }
            if streams.is_empty() {
                state.free_idle(node);
            } else {
                state.used -= state.placement.range(node).len();
                // The next owner of memory that the CPU can address may touch it at once.
                let reusable = !self.info.access().is_addressable();
                state
                    .lanes
                    .free(node, streams, reusable, &mut state.placement);
            }
            state.reserved - state.used > self.idle_threshold
        };
        if excess {
            // A stream in error keeps its memory, and the request that misses it will say so.
            let _ = self.harvest(Duration::ZERO);
            self.shed_excess();
        }
    }

    pub(super) fn stats(&self) -> PoolStats {
        if self.fork.is_inherited() {
            return PoolStats::default();
        }
        let cached = self.caches.bytes();
        let state = self.state.lock();
        let live_bytes = state.used.saturating_sub(cached);
        PoolStats {
            reserved_bytes: state.reserved,
            peak_reserved_bytes: state.peak_reserved,
            live_bytes,
            idle_bytes: state.reserved - live_bytes,
        }
    }
}

#[inline(always)]
fn receipt(piece: Piece, tag: u64, request: &Request<'_>) -> Allocation {
    Allocation::new(piece.addr(), request)
        .with_token(u64::from(piece.node()) | tag)
        .with_granted(piece.granted())
}
