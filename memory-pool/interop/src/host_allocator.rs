//! Host-addressable memory as an `allocator-api2` allocator.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, ptr};

use allocator_api2::alloc::{AllocError, Allocator, Layout};
use memory_core_handles::internal::contain_panic;
use memory_core_handles::{
    Access, Backend, Block, Error, ErrorKind, Memory, MemoryDescriptor, RegionMut, Request, Result,
};

use crate::address_map::{AddressMap, ByAddress};

/// Puts the collections of `allocator-api2` and `hashbrown` in any memory that gives slices: a
/// NUMA node, huge pages, pinned memory, or a pool or a budget on those. Clones are one allocator.
///
/// A collection may leave bytes uninitialised, which no backend may be handed, so memory is
/// cleared when it is freed. Put a pool beneath it for small or frequent allocations.
///
/// A collection grows and shrinks without a copy where the backend can
/// [resize](Block::resize_with) its memory, and shrinking needs no room. A forked child can only
/// drop the collections that it inherits.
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
    /// By address, which is all that a collection gives back.
    blocks: AddressMap<ByAddress<ClearOnDrop>>,
}

/// A block in which anything may have been stored.
struct ClearOnDrop(Block);

impl ClearOnDrop {
    fn clear_from(&mut self, offset: usize) {
        let span = self.0.span_mut().clamp(offset, usize::MAX);
        // SAFETY: the block is directly addressable and was never on a stream. Its collection has
        // given these bytes up, or has lost them with the last clone of the allocator.
        unsafe { span.as_ptr().write_bytes(0, span.size()) }
    }
}

impl Drop for ClearOnDrop {
    fn drop(&mut self) {
        self.clear_from(0);
    }
}

/// Puts a block that a collection still uses back in the map, even if a `Reclaim` panics.
struct InUse<'a>(&'a AddressMap<ByAddress<ClearOnDrop>>, Option<ClearOnDrop>);

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        if let Some(block) = self.1.take() {
            let addr = block.0.addr();
            self.0.shard_for(addr).entries.insert(addr, block);
        }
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
            blocks: AddressMap::new(),
        })))
    }

    fn allocate_with(&self, request: Request<'_>) -> Result<NonNull<[u8]>, AllocError> {
        let Allocations { memory, blocks } = &*self.0;
        let block = blocks
            .check_process("allocate")
            .and_then(|()| memory.alloc_with(request));
        let block = block.map_err(|error| {
            tracing::debug!(%error, "a collection was refused memory");
            AllocError
        })?;
        let addr = block.addr();
        if request.size() != 0 {
            (blocks.shard_for(addr).entries).insert(addr, ClearOnDrop(block));
        }
        slice_at(addr, request.size())
    }

    /// The address of the block at `addr` once the backend has resized it, if it could.
    fn resize_without_copy(&self, addr: usize, new: Layout) -> Option<usize> {
        let blocks = &self.0.blocks;
        let mut in_use = InUse(blocks, blocks.find(addr, |it| it.remove(addr)));
        let block = in_use.1.as_mut()?;
        block.clear_from(new.size());
        (block.0.resize_without_copy(request_for(new))).then(|| block.0.addr())
    }

    /// # Safety
    ///
    /// `first` is a live allocation of this allocator that fits `old`.
    unsafe fn resize(
        &self,
        first: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let addr = first.addr().get();
        let is_aligned = old.size() != 0 && addr.is_multiple_of(new.align());
        if is_aligned
            && !self.0.blocks.is_inherited()
            && let Some(addr) = self.resize_without_copy(addr, new)
        {
            return slice_at(addr, new.size());
        }
        match self.allocate(new) {
            Ok(moved) => {
                // SAFETY: the two allocations are distinct and hold that many bytes, and the caller
                // gives up the old one.
                unsafe {
                    first.copy_to_nonoverlapping(moved.cast(), old.size().min(new.size()));
                    self.deallocate(first, old);
                }
                Ok(moved)
            }
            // The block is found by its address, so it can be larger than its layout.
            Err(_) if is_aligned && new.size() <= old.size() => slice_at(addr, new.size()),
            Err(error) => Err(error),
        }
    }
}

fn request_for(layout: Layout) -> Request<'static> {
    Request::new(layout.size()).with_align(layout.align())
}

fn slice_at(addr: usize, size: usize) -> Result<NonNull<[u8]>, AllocError> {
    let first = NonNull::new(ptr::with_exposed_provenance_mut(addr)).ok_or(AllocError)?;
    Ok(NonNull::slice_from_raw_parts(first, size))
}

// SAFETY: each pointer is to a block of at least the layout's size and alignment, which the state
// shared by all clones keeps in place until it is deallocated or resized.
unsafe impl Allocator for HostAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.allocate_with(request_for(layout))
    }

    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.allocate_with(request_for(layout).zeroed())
    }

    unsafe fn deallocate(&self, first: NonNull<u8>, layout: Layout) {
        // In a forked child the pages may be missing, or shared with the parent. So the block
        // cannot be cleared, and without that it cannot go back.
        if layout.size() != 0 && !self.0.blocks.is_inherited() {
            // After a panic in the backend, a collection that is resizing would keep this address.
            let addr = first.addr().get();
            contain_panic(|| drop(self.0.blocks.find(addr, |it| it.remove(addr))));
        }
    }

    unsafe fn grow(
        &self,
        first: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.resize(first, old, new) }
    }

    unsafe fn grow_zeroed(
        &self,
        first: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's duties are the same, and the added bytes lie in the new allocation.
        unsafe {
            let grown = self.resize(first, old, new)?;
            let added = grown.cast::<u8>().add(old.size());
            added.write_bytes(0, new.size() - old.size());
            Ok(grown)
        }
    }

    unsafe fn shrink(
        &self,
        first: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.resize(first, old, new) }
    }
}

impl fmt::Debug for HostAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostAllocator({})", self.0.memory.info().name())
    }
}
