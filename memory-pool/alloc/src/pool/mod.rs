//! The general-purpose pool.
#![allow(unsafe_code)]

mod addresses;
mod builder;
mod caches;
mod engine;
mod growth;
mod heap;
mod paging;
mod request;
mod resize;
mod size_classes;
mod slow_path;
mod state;
mod stats;
mod supply;
mod taken_node;
mod thread_exit;
mod victims;
mod waste;

use std::any::{Any, TypeId};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use memory_core_handles::internal::{HeedsMayBlock, Reserved, offer};
use memory_core_handles::{
    Allocation, Backend, BackendInfo, Measure, Metric, Reclaim, Registration, Request, Result,
    Stream, StreamOrder, Transfer, VirtualMemory, delegate,
};

pub use builder::{Growth, PoolBuilder};
use engine::Engine;
use heap::Heap;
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
