//! The pool's shared parts, and the paths that most requests take.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Weak;

use memory_core_handles::internal::{ForkStamp, Holders, Reserved, wait};
use memory_core_handles::{
    Allocation, BackendInfo, Deadline, Error, ErrorKind, Reclaim, Request, Result, Stream,
};

use super::PoolStats;
use super::caches::Caches;
use super::growth::Limits;
use super::heap::{Heap, LINE};
use super::request::Miss;
use super::size_classes::Class;
use super::slow_path::SlowPath;
use super::state::{Phase, State};
use super::taken_node::TakenNode;
use super::thread_exit::{self, ExitHook};
use crate::placement::NodeId;
use memory_core_handles::internal::ordering::{
    CaptureHost, FreeLists, PendingFrees, SetId, lock_for,
};
use memory_core_handles::internal::spin::{Guard, SpinLock};

/// A token's low half is a node. With this bit, which node ids leave free, the high half is a
/// packed [`Class`]; without it, a [`SetId`] or zero.
pub(super) const CACHEABLE: u64 = 1 << 31;
/// A cacheable block came from the lists of a stream. No other block goes to such lists, since
/// nothing would take it from them.
const FOR_STREAM: u64 = 1 << 63;

pub(super) struct Engine {
    pub(super) heap: Heap,
    pub(super) limits: Limits,
    pub(super) fork: ForkStamp,
    pub(super) info: BackendInfo,
    pub(super) holders: Holders,
    pub(super) this: Weak<Self>,
}

/// Keeps the thread caches off while a request waits, so that every free reaches the tables and
/// wakes it, and no later request is served from a cache.
struct CachesOff(Weak<Engine>);

impl Drop for CachesOff {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|it| it.heap.caches.resume());
    }
}

impl Engine {
    #[inline]
    pub(super) fn rounded(&self, size: usize) -> usize {
        (size + self.limits.granule - 1) & !(self.limits.granule - 1)
    }

    #[inline(always)]
    pub(super) fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        let mut size = self.rounded(request.size());
        let mut tag = 0;
        if request.align() <= self.limits.granule && !self.fork.is_inherited() {
            let piece = if size <= self.heap.caches.largest() {
                let stream = request.stream().filter(|_| self.limits.is_opaque);
                let class = Class::of(size);
                size = class.size();
                tag = CACHEABLE | u64::from(class.to_bits()) << 32;
                tag |= if stream.is_some() { FOR_STREAM } else { 0 };
                let cached = self.heap.caches.take(class, stream);
                cached.or_else(|| self.take_uncached(class, request.stream()))
            } else {
                match request.stream() {
                    None => self.take_idle(size),
                    Some(stream) => self.take_on_stream(size, stream),
                }
            };
            if let Some(piece) = piece {
                return Ok(allocation_of(piece, tag, request));
            }
        }
        let (piece, set) = self.obtain(size, *request)?;
        let tag = set.map_or(tag, |set| u64::from(set.get()) << 32);
        Ok(allocation_of(piece, tag, request))
    }

    /// Finds `size` bytes for a request that has missed, and says which capture set they belong to.
    #[inline(never)]
    pub(super) fn obtain(
        &self,
        size: usize,
        request: Request<'_>,
    ) -> Result<(TakenNode, Option<SetId>)> {
        self.serve(self.miss(size, request))
    }

    pub(super) fn miss<'a>(&self, size: usize, request: Request<'a>) -> Miss<'a> {
        Miss {
            size,
            align: request.align().max(self.limits.granule),
            request,
            reuses: request.stream().filter(|_| self.limits.is_opaque),
            set: None,
            extends: None,
        }
    }

    pub(super) fn serve(&self, miss: Miss<'_>) -> Result<(TakenNode, Option<SetId>)> {
        if self.fork.is_inherited() {
            let detail = "the pool belongs to the process from which this one was forked";
            return Err(Error::new(ErrorKind::Unavailable, "allocate", detail)
                .with_backend(self.info.name()));
        }
        let slow_path = SlowPath {
            heap: &self.heap,
            limits: self.limits,
            holders: &self.holders,
            after_join: &|| self.turn_caches_off(),
        };
        slow_path.obtain(miss)
    }

    fn turn_caches_off(&self) {
        self.heap.waiters.guard_place(LINE, || {
            self.heap.caches.suspend(&self.heap.state);
            CachesOff(self.this.clone())
        });
    }

    /// The pool's memory, unless it is that of the process from which this one was forked.
    pub(super) fn own_heap(&self) -> Option<&Heap> {
        (!self.fork.is_inherited()).then_some(&self.heap)
    }

    pub(super) fn stats(&self) -> PoolStats {
        self.own_heap().map(Heap::stats).unwrap_or_default()
    }

    #[inline(never)]
    fn take_idle(&self, size: usize) -> Option<TakenNode> {
        self.take_unless_queued(|state| state.take_idle(size))
    }

    #[inline(never)]
    fn take_on_stream(&self, size: usize, stream: &Stream) -> Option<TakenNode> {
        self.take_unless_queued(|state| state.take_on_stream(size, stream))
    }

    #[inline(always)]
    fn take_unless_queued(
        &self,
        take: impl FnOnce(&mut State) -> Option<TakenNode>,
    ) -> Option<TakenNode> {
        self.heap.waiters.is_empty().then_some(())?;
        let mut state = self.heap.state.lock();
        (state.phase == Phase::Awake).then_some(())?;
        let piece = take(&mut state)?;
        state.counts.hits += 1;
        Some(piece)
    }

    #[cold]
    #[inline(never)]
    fn take_uncached(&self, class: Class, stream: Option<&Stream>) -> Option<TakenNode> {
        self.heap.waiters.is_empty().then_some(())?;
        let owner = stream.filter(|_| self.limits.is_opaque);
        let piece = self
            .heap
            .caches
            .refill_and_take(class, owner, &self.heap.state);
        self.watch_thread();
        piece.or_else(|| self.take_on_stream(class.size(), stream?))
    }

    /// Makes sure that the pool hears when this thread exits, if it has an idle threshold.
    fn watch_thread(&self) {
        if self.heap.idle_threshold != usize::MAX {
            thread_exit::register(&self.this);
        }
    }

    #[inline(always)]
    pub(super) fn release(&self, allocation: Allocation, streams: &[Stream]) {
        // A thread of the parent may have held the lock at the fork, and the memory is the
        // parent's.
        if self.fork.is_inherited() {
            return;
        }
        let token = allocation.token();
        let node = (token % CACHEABLE) as NodeId;
        match streams {
            [stream] if token & FOR_STREAM != 0 => self.cache(&allocation, Some(stream)),
            [] if token < CACHEABLE => self.free_idle(node),
            [] if token & CACHEABLE != 0 => self.cache(&allocation, None),
            [stream] if token < CACHEABLE && self.limits.is_opaque => {
                self.free_on_stream(node, stream)
            }
            _ => {
                let born_in = SetId::new((token >> 32) as u32).filter(|_| token & CACHEABLE == 0);
                self.free_ordered(node, born_in, streams);
            }
        }
    }

    #[inline(always)]
    fn cache(&self, allocation: &Allocation, stream: Option<&Stream>) {
        let (class, piece) = cacheable(allocation);
        if !self.heap.caches.put(class, piece, stream) {
            self.free_uncached(allocation, stream);
        }
    }

    #[cold]
    #[inline(never)]
    fn free_uncached(&self, allocation: &Allocation, stream: Option<&Stream>) {
        let (class, piece) = cacheable(allocation);
        if self
            .heap
            .caches
            .flush_and_put(class, piece, stream, &self.heap.state)
        {
            return self.watch_thread();
        }
        match stream {
            None => self.free_idle(piece.node()),
            Some(stream) => self.free_on_stream(piece.node(), stream),
        }
    }

    #[inline(never)]
    fn free_idle(&self, node: NodeId) {
        let mut state = self.heap.state.lock();
        let merged = state.free_idle(node);
        if state.idle() > self.heap.idle_threshold
            && self.heap.supply.can_release(&state.placement, merged)
        {
            self.heap.release_excess(state, Some(merged));
        } else {
            drop(state);
        }
        self.heap.waiters.wake(LINE);
    }

    #[inline(never)]
    fn free_on_stream(&self, node: NodeId, stream: &Stream) {
        let mut state = self.heap.state.lock();
        let Some(merged) = state.free_on_stream(node, stream) else {
            drop(state);
            return self.free_ordered(node, None, std::slice::from_ref(stream));
        };
        let has_excess = state.idle() > self.heap.idle_threshold
            && (state.excess_in_flight || self.heap.supply.can_release(&state.placement, merged));
        if has_excess || state.pending.is_due() || !self.heap.waiters.is_empty() {
            self.after_free(state, has_excess);
        }
    }

    /// Frees a block that must wait for streams, or that a graph may need to hold.
    #[inline(never)]
    pub(super) fn free_ordered(&self, node: NodeId, born_in: Option<SetId>, streams: &[Stream]) {
        let mut state = lock_for(&self.heap.state, streams);
        state.used -= state.size_of(node);
        PendingFrees::free(&mut *state, node, born_in, streams, self.limits.is_opaque);
        let has_excess = state.idle() > self.heap.idle_threshold;
        self.after_free(state, has_excess);
    }

    /// Wakes a waiter, and makes the driver calls that a free has made necessary, if any.
    #[inline(never)]
    fn after_free(&self, state: Guard<'_, State>, has_excess: bool) {
        let is_due = state.pending.is_due();
        drop(state);
        self.heap.waiters.wake(LINE);
        if is_due {
            self.heap.fences().record_due();
        }
        if has_excess {
            self.heap.poll_and_release_excess();
        }
    }
}

impl CaptureHost for Engine {
    type Tables = State;

    fn tables(&self) -> Option<&SpinLock<State>> {
        self.own_heap().map(|heap| &heap.state)
    }

    fn suspend(&self) {
        self.heap.caches.suspend(&self.heap.state);
    }

    fn resume(&self) {
        self.heap.caches.resume();
        self.heap.waiters.wake(LINE);
    }

    fn is_busy(state: &State) -> bool {
        state.releasing + state.moving != 0 || state.phase == Phase::Changing
    }

    fn after_scope(&self) {
        let state = self.heap.state.lock();
        let has_excess = state.idle() > self.heap.idle_threshold;
        self.after_free(state, has_excess);
    }
}

impl ExitHook for Engine {
    fn thread_exits(&self) {
        if !self.fork.is_inherited() && self.heap.caches.bytes() > self.heap.idle_threshold / 2 {
            drop(self.heap.caches.drain(&self.heap.state));
            if self.heap.state.lock().idle() > self.heap.idle_threshold {
                self.heap.poll_and_release_excess();
            }
        }
    }
}

impl Reclaim for Engine {
    fn reclaim(&self, bytes: usize, deadline: Deadline) -> usize {
        let Some(heap) = self.own_heap() else {
            return 0;
        };
        let released = heap.reclaim(bytes, deadline);
        if released < bytes {
            heap.waiters.join_from_reclaim(LINE);
            self.turn_caches_off();
            if heap.state.lock().pending.streams().next().is_some() {
                wait::poll_again(wait::UPSTREAM_POLL);
            }
        }
        released
    }

    fn idle_bytes(&self) -> usize {
        self.stats().idle_bytes
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let trimmed = catch_unwind(AssertUnwindSafe(|| self.own_heap().map(Heap::trim)));
        // What is left is the parent's, or may be in use by a stream that never answered. Then the
        // upstream must not free it either, and a child must not walk tables caught half changed.
        if self.fork.is_inherited() || !self.heap.state.lock().extents.is_empty() {
            let caches = mem::replace(&mut self.heap.caches, Caches::new(0));
            let empty = SpinLock::new(State::new(Reserved::new(None)));
            let state = mem::replace(&mut self.heap.state, empty);
            mem::forget((self.heap.upstream.clone(), caches, state));
        }
        if let Err(panic) = trimmed {
            resume_unwind(panic);
        }
    }
}

/// Undoes [`allocation_of`] for a cacheable block.
#[inline(always)]
pub(super) fn cacheable(allocation: &Allocation) -> (Class, TakenNode) {
    let token = allocation.token() & !FOR_STREAM;
    let node = (token % CACHEABLE) as NodeId;
    let piece = TakenNode::new(allocation.addr(), node, allocation.granted());
    (Class::from_bits((token >> 32) as u32), piece)
}

#[inline(always)]
fn allocation_of(piece: TakenNode, tag: u64, request: &Request<'_>) -> Allocation {
    Allocation::new(piece.addr(), request)
        .with_token(u64::from(piece.node()) | tag)
        .with_granted(piece.granted())
}
