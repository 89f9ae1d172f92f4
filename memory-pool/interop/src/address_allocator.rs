//! Allocating for code that keeps only an address.

use std::collections::hash_map;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use memory_core_handles::{
    Backend, Block, Error, Memory, MemoryDescriptor, RegionExt, Request, Result, SharedBlock,
    StorageKind, Stream,
};

use crate::address_map::AddressMap;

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
    blocks: AddressMap<Entry>,
    memory: Memory,
    is_on_disk: bool,
}

enum Entry {
    Owned(Block),
    /// Since a call of `get`.
    Shared(SharedBlock),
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
        let outcome = self.memory.alloc_with(request);
        let addr = match &outcome {
            Ok(block) => self.address_of(block, &request),
            Err(error) => return Err(error.clone()),
        };
        // The block moves only after the lock has drained the store buffer. Wide loads of its
        // freshly written fields would otherwise stall.
        if let hash_map::Entry::Vacant(place) = self.blocks.shard_for(addr).entries.entry(addr)
            && let Ok(block) = outcome
        {
            place.insert(Entry::Owned(block));
        }
        Ok(addr)
    }

    /// Frees the block at `addr`. Its memory is reused only behind the work now queued on `stream`,
    /// on the stream of its request and on those that it was [used on](RegionExt::use_on).
    #[inline]
    pub fn free(&self, addr: usize, stream: Option<&Stream>) -> Result<()> {
        if self.blocks.is_inherited() {
            return Ok(());
        }
        let freed = match stream {
            None => self.blocks.remove_and(addr, drop).map(Ok),
            Some(stream) => self.blocks.remove_and(addr, |(_, entry)| match entry {
                Entry::Owned(ref block) => block.use_on(stream),
                Entry::Shared(ref block) => block.use_on(stream),
            }),
        };
        freed.unwrap_or_else(|| Err(self.not_live("free", addr)))
    }

    /// Resizes the block at `addr` as [`Block::resize_with`] does, and returns its new address. On
    /// failure it is still at `addr`. Fails while a handle from [`get`](Self::get) exists.
    pub fn resize(&self, addr: usize, request: Request<'_>) -> Result<usize> {
        self.blocks.check_process("resize")?;
        let entry = self.blocks.remove(addr);
        let mut block = match entry.ok_or_else(|| self.not_live("resize", addr))? {
            Entry::Owned(block) => block,
            Entry::Shared(shared) => shared.thaw().map_err(|shared| {
                self.blocks.insert(addr, Entry::Shared(shared));
                Error::invalid("resize", format!("the block at {addr:#x} is in use"))
            })?,
        };
        // The caller still has the address after a panic in a `Reclaim`, so the block must stay.
        let outcome = catch_unwind(AssertUnwindSafe(|| block.resize_with(request)));
        let addr = match outcome {
            Ok(Ok(())) if self.is_on_disk && addr.is_multiple_of(request.align()) => addr,
            Ok(Ok(())) => self.address_of(&block, &request),
            _ => addr,
        };
        self.blocks.insert(addr, Entry::Owned(block));
        outcome
            .unwrap_or_else(|panic| resume_unwind(panic))
            .map(|()| addr)
    }

    /// The block at `addr`, for its size, for copies and for [`use_on`](RegionExt::use_on). If the
    /// address is freed meanwhile, the memory goes back when this handle is dropped.
    pub fn get(&self, addr: usize) -> Result<SharedBlock> {
        self.blocks.check_process("find a block")?;
        let found = self.blocks.find(addr, |entries| {
            let shared = match entries.remove(&addr)? {
                Entry::Owned(block) => block.freeze(),
                Entry::Shared(shared) => shared,
            };
            entries.insert(addr, Entry::Shared(shared.clone()));
            Some(shared)
        });
        found.ok_or_else(|| self.not_live("find a block", addr))
    }

    #[inline]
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

impl fmt::Debug for AddressAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressAllocator({})", self.memory.info().name())
    }
}
