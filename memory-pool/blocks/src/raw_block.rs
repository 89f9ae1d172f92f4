//! Unique ownership of one block's memory, which the public handles wrap.
#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::NonNull;
use std::{fmt, mem, slice};

use memory_core_handles::internal::ordering::Fences;
use memory_core_handles::{
    MemoryDescriptor, NixlCompatible, NixlDescriptor, Region, RegionMut, Span, StorageKind, Stream,
    StreamSet,
};

use super::records::{FreeSlot, Position};
use super::shared::{Chunk, LINE, PoolTable, Shared, tear_down};

/// Dropping a raw block leaks it. Each public handle returns it to the table in its own way.
pub(super) struct RawBlock {
    chunk: NonNull<Chunk>,
    pub(super) generation: u64,
    pub(super) id: u32,
    index: u32,
    streams: StreamSet,
}

// SAFETY: the pointer stands for a `&Chunk`, which is `Send`.
unsafe impl Send for RawBlock {}
// SAFETY: likewise, it is `Sync`.
unsafe impl Sync for RawBlock {}

impl RawBlock {
    /// # Safety
    ///
    /// The slot belongs to this table. For as long as the raw block is used, the table gives the
    /// slot to nobody else, keeps its chunk and does not become unreachable. Any stream that is
    /// using the memory is noted on the raw block before the block is used.
    #[inline]
    pub(super) unsafe fn new(table: &PoolTable, slot: FreeSlot) -> Self {
        let chunk = table.chunks[slot.position.chunk as usize].as_deref();
        Self {
            chunk: chunk.expect("a slot's chunk is live").into(),
            generation: slot.generation,
            id: slot.id,
            index: slot.position.index,
            streams: StreamSet::new(),
        }
    }

    pub(super) fn note_streams(&self, streams: &[Stream]) {
        streams.iter().for_each(|on| self.streams.insert(on));
    }

    #[inline]
    fn chunk(&self) -> &Chunk {
        // SAFETY: the table keeps the chunk while the raw block is used.
        unsafe { self.chunk.as_ref() }
    }

    #[inline]
    pub(super) fn pool(&self) -> &Shared {
        &self.chunk().pool
    }

    #[inline]
    pub(super) fn slot(&self) -> FreeSlot {
        FreeSlot {
            generation: self.generation,
            id: self.id,
            position: Position {
                chunk: self.chunk().number,
                index: self.index,
            },
        }
    }

    /// Moves the raw block out from behind a reference.
    ///
    /// # Safety
    ///
    /// `self` is not used again.
    pub(super) unsafe fn take(&mut self) -> Self {
        Self {
            streams: mem::take(&mut self.streams),
            ..*self
        }
    }

    /// Frees the block if that needs no function call, so that the inlined path saves no registers.
    /// Returns whether it did.
    ///
    /// # Safety
    ///
    /// If it did, `self` is not used again.
    #[inline(always)]
    pub(super) unsafe fn try_release_fast(&self) -> bool {
        let slot = self.slot();
        if self.streams.is_empty()
            && let Some(mut table) = self.pool().table.try_lock()
            && !table.closed
            && self.pool().waiters.is_empty()
            && table.records.can_push_fast()
        {
            table.release(slot, &[]);
            return true;
        }
        false
    }

    /// Lets `update` put the slot in the table, with the streams that are using the block.
    ///
    /// # Safety
    ///
    /// `self` is not used again, and `update` prevents reuse until the streams allow it.
    #[inline(never)]
    pub(super) unsafe fn return_to_table(
        &mut self,
        update: impl FnOnce(&mut PoolTable, FreeSlot, &[Stream]),
    ) {
        // Dropped after the lock is, since a stream's destructor calls its driver.
        let (single, many) = (self.streams.take_single(), self.streams.take());
        let streams = single.as_ref().map_or(&many[..], slice::from_ref);
        let slot = self.slot();
        let (pool, is_due, remains);
        {
            let Some(mut table) = self.pool().own_table(streams) else {
                return;
            };
            update(&mut table, slot, streams);
            // Once the table is unlocked, nothing else keeps the pool alive for this block.
            is_due = table.pending.is_due() && !table.is_unreachable();
            let is_needed = is_due || !self.pool().waiters.is_empty();
            pool = is_needed.then(|| self.chunk().pool.clone());
            remains = table.take_remains();
        }
        tear_down(remains);
        if let Some(pool) = pool {
            pool.waiters.wake(LINE);
            if is_due {
                Fences(&pool.table).record_due();
            }
        }
    }
}

// SAFETY: the block lies inside its chunk, which is live memory of the backend. Only this value
// owns it, and its streams go with the slot when it returns to the table.
unsafe impl Region for RawBlock {
    #[inline]
    fn span(&self) -> Span<'_> {
        let pool = self.pool();
        Span::new(self.addr(), self.size(), pool.kind, pool.access)
            .with_transfer(pool.backing.memory.transfer())
            .with_streams(Some(&self.streams))
            .made_by(pool.fork_stamp, self.chunk().is_copied_by_fork)
    }
}

// SAFETY: there is at most one `RawBlock` for a block at a time.
unsafe impl RegionMut for RawBlock {
    #[inline]
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

// SAFETY: the default range is the span, and a block never moves while a handle owns it.
unsafe impl NixlCompatible for RawBlock {}

impl MemoryDescriptor for RawBlock {
    #[inline]
    fn addr(&self) -> usize {
        self.chunk().extent.addr + self.index as usize * self.pool().config.stride
    }

    #[inline]
    fn size(&self) -> usize {
        self.pool().config.block_size
    }

    fn storage_kind(&self) -> StorageKind {
        self.pool().kind
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        let registration = self.pool().backing.memory.registration()?;
        registration.descriptor(self.addr(), self.size())
    }
}

impl fmt::Debug for RawBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "block {}, {:?}", self.id, self.span())
    }
}
