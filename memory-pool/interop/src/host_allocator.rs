//! Host-addressable memory as an `allocator-api2` allocator.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use allocator_api2::alloc::{AllocError, Allocator, Layout};
use memory_core_handles::internal::{PerProcess, lock};
use memory_core_handles::{
    Access, Backend, Block, Error, ErrorKind, Memory, MemoryDescriptor, RegionMut, Request, Result,
};

const SHARD_BITS: u32 = 4;

/// Puts the collections of `allocator-api2` and `hashbrown` in any memory that gives slices: a
/// NUMA node, huge pages, pinned memory, or a pool or a budget on those. Clones are one allocator.
///
/// A collection may leave bytes uninitialised, which no backend may be handed, so memory is
/// cleared when it is freed. Put a pool beneath it for small or frequent allocations.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use memory_pool::HostAllocator;
///
/// let allocator = HostAllocator::new(memory_host::HostBackend::new())?;
/// let mut squares = Vec::new_in(allocator);
/// squares.extend((0..100u64).map(|n| n * n));
/// assert_eq!(squares[9], 81);
/// # Ok::<(), memory_core::Error>(())
/// ```
#[derive(Clone)]
pub struct HostAllocator(Arc<Allocations>);

struct Allocations {
    memory: Memory,
    /// By address, which is all that a collection gives back. A forked child leaks its parent's
    /// blocks: their pages may be missing or shared, so it cannot clear them.
    shards: PerProcess<[Shard; 1 << SHARD_BITS]>,
}

#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<HashMap<usize, ClearOnDrop>>);

/// A block in which anything may have been stored.
struct ClearOnDrop(Block);

impl Drop for ClearOnDrop {
    fn drop(&mut self) {
        let span = self.0.span_mut();
        // SAFETY: the block is directly addressable, was never on a stream, and its collection has
        // freed it or has lost it with the last clone of the allocator.
        unsafe { span.as_ptr().write_bytes(0, span.size()) }
    }
}

impl HostAllocator {
    /// An allocator on `upstream`. Fails unless its access is [`Access::Direct`].
    pub fn new(upstream: impl Backend) -> Result<Self> {
        if upstream.info().access() != Access::Direct {
            let detail = "collections need memory that the CPU can address and nothing else writes";
            let error = Error::new(ErrorKind::NotAddressable, "make an allocator", detail);
            return Err(error.with_backend(upstream.info().name()));
        }
        Ok(Self(Arc::new(Allocations {
            memory: Memory::new(upstream).erased(),
            shards: Default::default(),
        })))
    }

    fn shard(&self, addr: usize) -> &Mutex<HashMap<usize, ClearOnDrop>> {
        // Fibonacci hashing, since the low bits of an address are mostly alignment.
        let mixed = (addr as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        &self.0.shards.get_or_default()[(mixed >> (u64::BITS - SHARD_BITS)) as usize].0
    }

    fn allocate_with(
        &self,
        layout: Layout,
        request: Request<'_>,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let request = request.with_align(layout.align());
        let mut block = self.0.memory.alloc_with(request).map_err(|error| {
            tracing::debug!(%error, "a collection was refused memory");
            AllocError
        })?;
        let first = NonNull::new(block.span_mut().as_ptr()).ok_or(AllocError)?;
        if layout.size() != 0 {
            let mut shard = lock(self.shard(block.addr()));
            shard.try_reserve(1).map_err(|_| AllocError)?;
            shard.insert(block.addr(), ClearOnDrop(block));
        }
        Ok(NonNull::slice_from_raw_parts(first, layout.size()))
    }
}

// SAFETY: each pointer is to a block of the layout's size and alignment, which the state shared by
// all clones keeps in place until it is deallocated.
unsafe impl Allocator for HostAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.allocate_with(layout, Request::new(layout.size()))
    }

    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.allocate_with(layout, Request::new(layout.size()).zeroed())
    }

    unsafe fn deallocate(&self, first: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            let addr = first.addr().get();
            let block = lock(self.shard(addr)).remove(&addr);
            drop(block);
        }
    }
}

impl fmt::Debug for HostAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostAllocator({})", self.0.memory.info().name())
    }
}
