//! The general-purpose pool.
#![allow(unsafe_code)]

mod addresses;
mod builder;
mod caches;
mod engine;
mod growth;
mod heap;
mod offload;
mod paging;
mod request;
mod resize;
mod size_classes;
mod sleep;
mod slow_path;
mod state;
mod stats;
mod supply;
mod taken_node;
mod thread_exit;
mod victims;
mod waste;

use std::any::{Any, TypeId};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::{fmt, ptr};

use memory_core_handles::internal::{
    HeedsMayBlock, Reserved, find_layer, offer, owned_allocations,
};
use memory_core_handles::{
    Allocation, Backend, BackendInfo, Block, Error, Failed, Measure, Memory, Metric, Reclaim,
    Registration, Request, Result, Stream, StreamOrder, Transfer, VirtualMemory, delegate,
};

pub use builder::{Growth, PoolBuilder};
use engine::Engine;
use heap::Heap;
pub use sleep::SleepingPool;
pub use stats::PoolStats;

use memory_core_handles::internal::ordering::CaptureScope;

/// Serves blocks of any size from memory that it keeps, on any backend.
///
/// Allocating and freeing take constant time and call no driver once the pool is warm. Memory
/// freed on a stream is reused at once on that stream, and elsewhere only after its fence.
///
/// ```
/// use memory_host::HostBackend;
/// use memory_pool::Pool;
/// use memory_pool::prelude::*;
///
/// let pool = Memory::new(Pool::builder(HostBackend::new()).limit(64 << 20).build()?);
/// let block = pool.alloc(48 << 20)?;
/// assert_eq!(pool.alloc(32 << 20).unwrap_err().kind(), ErrorKind::OutOfMemory);
///
/// drop(block);
/// assert_eq!(pool.trim(), 48 << 20);
/// # Ok::<(), Error>(())
/// ```
pub struct Pool {
    engine: Arc<Engine>,
    reserved: Reserved,
}

impl Pool {
    /// Gives back every page or chunk that holds no live block, and returns the bytes. It first
    /// empties the thread caches, and waits up to 30 s for streams that may use freed blocks.
    pub fn trim(&self) -> usize {
        self.engine.own_heap().map_or(0, Heap::trim)
    }

    /// The current figures.
    pub fn stats(&self) -> PoolStats {
        self.engine.stats()
    }

    /// The address ranges that have memory behind them, in order.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        self.engine
            .own_heap()
            .filter(|heap| !heap.state.lock().has_no_pages)
            .map(Heap::committed_ranges)
            .unwrap_or_default()
    }

    /// Prepares for a CUDA or HIP graph capture on `stream`. Call it before the capture begins.
    ///
    /// Until [`CaptureScope::end_capture`] the pool records no fence, polls none and gives no
    /// memory back, any of which could break the capture. Blocks that are allocated on `stream`
    /// meanwhile, or on a stream that joins the capture, are reused only within the capture. They
    /// stay held until the scope is dropped, as do other blocks that are freed after use there.
    pub fn begin_capture(&self, stream: &Stream) -> CaptureScope {
        CaptureScope::begin(self.engine.clone(), stream)
    }

    /// Gives all of the pool's memory back to the upstream but keeps its addresses, until
    /// [`SleepingPool::wake`]. The contents are first copied to `offload`, or with `None` they are
    /// discarded. Requests fail with `Unavailable` meanwhile.
    ///
    /// `blocks` must be every live block of the pool, with all the pieces of those that were split,
    /// so that nothing can touch the memory. It waits up to 30 s for the streams that use freed
    /// blocks, and as long again for the rest. The pool must grow by [pages](Growth::Pages). On
    /// failure it is awake, and the error has the blocks, unchanged.
    ///
    /// ```
    /// use memory_host::HostBackend;
    /// use memory_pool::{Pool, prelude::*};
    ///
    /// let pool = Memory::new(Pool::new(HostBackend::new())?);
    /// let block = pool.alloc(1 << 20)?;
    /// let addr = block.addr();
    ///
    /// let asleep = pool.sleep(vec![block], None)?;
    /// assert_eq!(pool.stats().reserved_bytes, 0);
    /// assert_eq!(asleep.wake(Deadline::NOW)?[0].addr(), addr);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn sleep(
        &self,
        blocks: Vec<Block>,
        offload: Option<&Memory>,
    ) -> Result<SleepingPool, Failed<Vec<Block>>> {
        let sleep = || {
            self.engine.fork.check("sleep")?;
            let owned = owned_allocations(&blocks, "sleep")?;
            for allocation in &owned {
                self.check_own(allocation.backend, allocation.range.start)?;
            }
            // SAFETY: they come from this pool, and the result keeps their only owners.
            unsafe { SleepingPool::new(&self.engine, Some(&owned), offload) }
        };
        match sleep() {
            Ok(asleep) => Ok(asleep.holding(blocks)),
            Err(error) => Err(Failed::new(error, Some(blocks))),
        }
    }

    /// Like [`sleep`](Self::sleep), for live blocks that something else holds, such as a framework
    /// that has their addresses. They stay where they are, and may be freed while the pool sleeps.
    ///
    /// # Safety
    ///
    /// - All work on the live blocks has ended, that on streams too, and no peer has them
    ///   registered. With `offload`, their bytes are initialised.
    /// - From this call until it fails or [`SleepingPool::wake`] succeeds, nothing reads or writes
    ///   the pool's memory: no slice of it exists, no copy or kernel uses it, and no graph that
    ///   uses it is launched. That includes a pool, block pool, cache or tiers built on this one.
    pub unsafe fn sleep_unchecked(&self, offload: Option<&Memory>) -> Result<SleepingPool> {
        // SAFETY: the caller's duties are the same.
        unsafe { SleepingPool::new(&self.engine, None, offload) }
    }

    /// Fails unless `backend` hands out this pool's blocks as they are, and shows them to no peer.
    fn check_own(&self, backend: &dyn Backend, addr: usize) -> Result<()> {
        let nearest_pool = find_layer::<Reserved>(backend);
        let fault = if !nearest_pool.is_some_and(|it| ptr::eq(it, &self.reserved)) {
            "is not from this pool"
        } else if backend.registration().is_some() {
            "is registered for peers"
        } else {
            return Ok(());
        };
        let detail = format!("the block at {addr:#x} {fault}");
        Err(Error::invalid("sleep", detail))
    }
}

// SAFETY: blocks are disjoint nodes of the placement, inside memory that the upstream vouches for
// and that is given back only when idle. A block freed behind streams becomes idle only after their
// fences; before that, only its one stream can get it, and only if the CPU cannot address it.
#[deny(clippy::missing_trait_methods)]
unsafe impl Backend for Pool {
    delegate! {
        to self.engine.heap.upstream;
        fn transfer(&self) -> Option<&dyn Transfer>;
        fn ordering(&self) -> Option<&dyn StreamOrder>;
        fn registration(&self) -> Option<&dyn Registration>;
    }

    fn info(&self) -> &BackendInfo {
        &self.engine.info
    }

    #[inline(always)]
    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        self.engine.allocate(request)
    }

    #[inline]
    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        self.engine.release(allocation, streams);
    }

    unsafe fn resize(
        &self,
        allocation: Allocation,
        request: &Request<'_>,
        streams: &[Stream],
    ) -> Option<Allocation> {
        resize::in_place(&self.engine, allocation, request, streams)
    }

    /// Pages committed past the pool would escape its limit.
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    fn subscribe(&self, holder: Weak<dyn Reclaim>) {
        if let Some(heap) = self.engine.own_heap() {
            self.engine.holders.add(holder.clone());
            heap.upstream.subscribe(holder);
        }
    }

    fn find_layer(&self, kind: TypeId) -> Option<&dyn Any> {
        (offer(&self.reserved, kind).or(offer(&HeedsMayBlock, kind)))
            .or_else(|| self.engine.heap.upstream.find_layer(kind))
    }
}

impl Measure for Pool {
    fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
        if let Some(heap) = self.engine.own_heap() {
            let mut counts = heap.state.lock().counts;
            counts.hits += heap.caches.hits();
            let metrics = stats::metrics(heap.stats(), counts, heap.waiters.stats());
            metrics.into_iter().for_each(report);
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("stats", &self.stats())
            .field("upstream", &self.engine.heap.upstream)
            .finish()
    }
}
