//! Allocating for code that keeps only an address.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, mem};

use memory_core_handles::internal::RawBlock;
use memory_core_handles::{
    Backend, Block, Error, Memory, MemoryDescriptor, RegionExt, Request, Result, SharedBlock,
    StorageKind, Stream,
};

use crate::address_map::AddressMap;
use crate::live_blocks::{Entry, LiveBlocks};

/// Stand-in addresses start here, where neither x86-64 nor Arm lets a program have memory.
const FIRST_STAND_IN: usize = 0x8080 << 48;
static NEXT_STAND_IN: AtomicUsize = AtomicUsize::new(FIRST_STAND_IN);
/// They are aligned as requested up to this, which keeps them from running out.
const MOST_STAND_IN_ALIGNMENT: usize = 4096;

/// `malloc`, `realloc` and `free` on any memory, for hooks and C callers that keep only an address.
///
/// It owns each block until its address is freed, or until it is dropped itself. Null, an address
/// that has been freed and an address that it never gave out are errors. As with `malloc`, a freed
/// address may be given out again, and then stands for the new block.
///
/// An empty block, or one on disk, has no address of its own. It gets a unique stand-in, which is
/// not null and which no pointer can follow.
///
/// In a forked child [`free`](Self::free) does nothing, and the other calls fail.
///
/// ```
/// use memory_pool::prelude::*;
/// use memory_pool::{AddressAllocator, Pool};
///
/// let allocator = AddressAllocator::new(&Memory::new(Pool::new(memory_host::HostBackend::new())?));
/// let addr = allocator.alloc(Request::new(100))?;
/// let addr = allocator.resize(addr, Request::new(1 << 20))?;
/// assert_eq!(allocator.get(addr)?.size(), 1 << 20);
///
/// allocator.free(addr, None)?;
/// assert_eq!(allocator.free(addr, None).unwrap_err().kind(), ErrorKind::InvalidInput);
/// # Ok::<(), Error>(())
/// ```
pub struct AddressAllocator {
    /// Every raw block in it came from `memory`.
    blocks: AddressMap<LiveBlocks>,
    memory: Memory,
    is_on_disk: bool,
}

impl AddressAllocator {
    /// An allocator on `memory`, which should be a pool if allocations are small or frequent.
    pub fn new<B: Backend + ?Sized>(memory: &Memory<B>) -> Self {
        Self {
            blocks: AddressMap::new(),
            memory: memory.erased(),
            is_on_disk: matches!(memory.info().kind(), StorageKind::Disk(_)),
        }
    }

    /// Allocates, and returns the address. Where the CPU can address the memory, it is a pointer
    /// whose provenance is exposed, and whoever writes through it must leave every byte initialised.
    #[inline(always)]
    pub fn alloc(&self, request: Request<'_>) -> Result<usize> {
        self.blocks.check_process("allocate")?;
        // Both paths borrow this one copy. To load a request that was just stored would stall.
        let request = &request.started();
        if self.is_on_disk || !RawBlock::can_serve(request) {
            return self.alloc_block(request);
        }
        let block = RawBlock::alloc(&self.memory, request)?;
        let addr = block.addr();
        self.blocks.shard_for(addr).entries.insert_raw(block);
        Ok(addr)
    }

    #[inline(never)]
    fn alloc_block(&self, request: &Request<'_>) -> Result<usize> {
        let block = self.memory.alloc_with(*request)?;
        let addr = self.address_of(&block, request);
        self.insert(addr, Entry::Owned(block));
        Ok(addr)
    }

    /// Frees the block at `addr`. Its memory is reused only behind the work now queued on `stream`,
    /// on the stream of its request and on those that it was [used on](RegionExt::use_on).
    #[inline]
    pub fn free(&self, addr: usize, stream: Option<&Stream>) -> Result<()> {
        if self.blocks.is_inherited() {
            return Ok(());
        }
        match self.blocks.find_own(|it| it.remove_raw(addr)) {
            // SAFETY: it came from this memory.
            Some(block) => unsafe { block.free(&self.memory, stream) },
            None => return self.search_and_free(addr, stream),
        }
        Ok(())
    }

    #[inline(never)]
    fn search_and_free(&self, addr: usize, stream: Option<&Stream>) -> Result<()> {
        match (self.unshare(self.remove("free", addr)?), stream) {
            (Ok(block), Some(stream)) => block.use_on(stream),
            (Err(shared), Some(stream)) => shared.use_on(stream),
            (_, None) => Ok(()),
        }
    }

    /// Resizes the block at `addr` as [`Block::resize_with`] does, and returns its new address. On
    /// failure it is still at `addr`. Fails while a handle from [`get`](Self::get) exists.
    pub fn resize(&self, addr: usize, request: Request<'_>) -> Result<usize> {
        self.blocks.check_process("resize")?;
        let mut block = self
            .unshare(self.remove("resize", addr)?)
            .map_err(|shared| {
                self.insert(addr, Entry::Shared(shared));
                Error::invalid("resize", format!("the block at {addr:#x} is in use"))
            })?;
        // The caller still has the address after a panic in a `Reclaim`, so the block must stay.
        let outcome = catch_unwind(AssertUnwindSafe(|| block.resize_with(request)));
        let addr = match outcome {
            Ok(Ok(())) if self.is_on_disk && addr.is_multiple_of(request.align()) => addr,
            Ok(Ok(())) => self.address_of(&block, &request),
            _ => addr,
        };
        self.insert(addr, Entry::Owned(block));
        outcome
            .unwrap_or_else(|panic| resume_unwind(panic))
            .map(|()| addr)
    }

    /// The block at `addr`, for its size, for copies and for [`use_on`](RegionExt::use_on). If the
    /// address is freed meanwhile, the memory goes back when this handle is dropped.
    pub fn get(&self, addr: usize) -> Result<SharedBlock> {
        self.blocks.check_process("find a block")?;
        let found = self.blocks.find(addr, |entries| {
            let shared = match entries.remove(addr)? {
                Entry::Shared(shared) => shared,
                entry => self.unshare(entry).map_or_else(|it| it, Block::freeze),
            };
            entries.insert(addr, Entry::Shared(shared.clone()));
            Some(shared)
        });
        found.ok_or_else(|| self.not_live("find a block", addr))
    }

    fn insert(&self, addr: usize, entry: Entry) {
        self.blocks.shard_for(addr).entries.insert(addr, entry);
    }

    fn remove(&self, operation: &'static str, addr: usize) -> Result<Entry> {
        let entry = self.blocks.find(addr, |it| it.remove(addr));
        entry.ok_or_else(|| self.not_live(operation, addr))
    }

    /// The block of one of its entries, unless a handle from [`get`](Self::get) shares that.
    fn unshare(&self, entry: Entry) -> Result<Block, SharedBlock> {
        match entry {
            // SAFETY: it came from this memory.
            Entry::Raw(block) => Ok(unsafe { block.into_block(&self.memory) }),
            Entry::Owned(block) => Ok(block),
            Entry::Shared(shared) => shared.thaw(),
        }
    }

    fn address_of(&self, block: &Block, request: &Request<'_>) -> usize {
        if self.is_on_disk || block.size() == 0 {
            self.stand_in(request)
        } else {
            block.addr()
        }
    }

    #[cold]
    fn stand_in(&self, request: &Request<'_>) -> usize {
        let align = request.align().max(self.memory.info().alignment());
        let align = align.min(MOST_STAND_IN_ALIGNMENT);
        NEXT_STAND_IN
            .fetch_add(align, Ordering::Relaxed)
            .next_multiple_of(align)
    }

    #[cold]
    fn not_live(&self, operation: &'static str, addr: usize) -> Error {
        let detail = match addr {
            0 => "the address is null".to_owned(),
            _ => format!(
                "no live block starts at {addr:#x}; it has been freed, or came from elsewhere"
            ),
        };
        Error::invalid(operation, detail).with_backend(self.memory.info().name())
    }
}

impl Drop for AddressAllocator {
    fn drop(&mut self) {
        if self.blocks.is_inherited() {
            // The blocks are leaked, and raw ones do not keep their backend alive.
            return mem::forget(self.memory.clone());
        }
        // All get their references first, so a panic in one release leaves the others sound.
        let shards: Vec<_> = self.blocks.drain().collect();
        let entries = shards.into_iter().flat_map(LiveBlocks::into_entries);
        drop(entries.map(|it| self.unshare(it)).collect::<Vec<_>>());
    }
}

impl fmt::Debug for AddressAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressAllocator({})", self.memory.info().name())
    }
}
