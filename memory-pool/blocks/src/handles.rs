//! The ways to hold a block of a block pool.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use memory_core_handles::{NixlCompatible, Region, Span, describe_by_field, forward_region};

use super::raw_block::RawBlock;
use super::table::Table;

/// Names one allocation of one block. It owns nothing, and once that block is freed the pool
/// refuses it, even if the id has a new owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockHandle {
    pub(super) pool: u64,
    pub(super) generation: u64,
    pub(super) id: u32,
}

impl BlockHandle {
    #[inline]
    fn of(raw: &RawBlock) -> Self {
        Self {
            pool: raw.pool().serial,
            generation: raw.generation,
            id: raw.id,
        }
    }

    /// The block's number in its pool.
    #[inline]
    pub fn id(self) -> u64 {
        self.id.into()
    }

    /// How often the block had been freed before this allocation.
    #[inline]
    pub fn generation(self) -> u64 {
        self.generation
    }
}

/// A block of a [`TensorBlockPool`](crate::TensorBlockPool) with one owner, freed on drop.
///
/// It is a [`RegionMut`](memory_core_handles::RegionMut), keeps its pool's memory alive, and never moves.
/// A slice cannot outlive the block, which may move once it is unpinned:
///
/// ```compile_fail,E0505
/// # use memory_core::prelude::*;
/// # let pool = memory_pool::TensorBlockPool::new(memory_host::HostBackend::new(), 64, 1).unwrap();
/// let block = pool.alloc("owner").unwrap();
/// let bytes = block.as_bytes().unwrap();
/// let handle = block.unpin();
/// println!("{}", bytes[0]);
/// ```
#[derive(Debug)]
pub struct PoolBlock(pub(super) RawBlock);

forward_region!(PoolBlock => 0);

impl PoolBlock {
    /// The block's number in its pool.
    #[inline]
    pub fn id(&self) -> u64 {
        self.handle().id()
    }

    /// The name of this allocation.
    #[inline]
    pub fn handle(&self) -> BlockHandle {
        BlockHandle::of(&self.0)
    }

    /// Makes it read-only and shares it by reference count.
    pub fn freeze(self) -> SharedPoolBlock {
        SharedPoolBlock(Arc::new(self))
    }

    /// Leaves the block, still allocated, with the pool, which may then move it. Reach it with
    /// [`pin`](crate::TensorBlockPool::pin) and end it with [`free`](crate::TensorBlockPool::free).
    #[must_use = "without its handle the block stays allocated until the pool is dropped"]
    pub fn unpin(self) -> BlockHandle {
        // SAFETY: the block is forgotten, so its raw block is not used again.
        BlockPin(unsafe { ManuallyDrop::new(self).0.take() }).handle()
    }
}

impl Drop for PoolBlock {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the raw block's last use, and `release` delays its reuse until its
        // streams have finished with it.
        unsafe {
            if !self.0.try_release_fast() {
                self.0.return_to_table(Table::release);
            }
        }
    }
}

/// Sole access to an unpinned block, which stays in place meanwhile. Dropping the pin leaves the
/// block allocated. See [`TensorBlockPool::pin`](crate::TensorBlockPool::pin).
#[derive(Debug)]
pub struct BlockPin(pub(super) RawBlock);

forward_region!(BlockPin => 0);

impl BlockPin {
    /// The name of this allocation.
    pub fn handle(&self) -> BlockHandle {
        BlockHandle::of(&self.0)
    }

    /// Takes the block back from the pool, undoing [`PoolBlock::unpin`].
    pub fn into_block(self) -> PoolBlock {
        // SAFETY: the pin is forgotten, so its raw block is not used again.
        PoolBlock(unsafe { ManuallyDrop::new(self).0.take() })
    }
}

impl Drop for BlockPin {
    fn drop(&mut self) {
        // SAFETY: this is the raw block's last use, and the streams stay with the block.
        unsafe {
            self.0
                .return_to_table(|table, slot, streams| table.unpin(slot, streams.to_vec()));
        }
    }
}

/// A block that is set aside, so that allocating it cannot fail. Dropping it releases the block.
#[derive(Debug)]
pub struct ReservedBlock(pub(super) RawBlock);

impl ReservedBlock {
    /// The block's number in its pool.
    pub fn id(&self) -> u64 {
        self.0.id.into()
    }

    /// Turns the reservation into an allocation for the same owner.
    pub fn alloc(self) -> PoolBlock {
        // SAFETY: the reservation is forgotten, so its raw block is not used again.
        let raw = unsafe { ManuallyDrop::new(self).0.take() };
        if let Some(mut table) = raw.pool().own_table(&[]) {
            table.allocate_reserved(raw.id);
        }
        PoolBlock(raw)
    }
}

impl Drop for ReservedBlock {
    fn drop(&mut self) {
        // SAFETY: this is the raw block's last use, and a reservation cannot be used on a stream.
        unsafe {
            self.0
                .return_to_table(|table, slot, _| table.release_reserved(slot));
        }
    }
}

/// A read-only block shared by reference count, freed when the last clone is dropped.
///
/// ```compile_fail,E0277
/// # use memory_core::prelude::*;
/// # let pool = memory_pool::TensorBlockPool::new(memory_host::HostBackend::new(), 4, 1).unwrap();
/// let mut shared = pool.alloc("owner").unwrap().freeze();
/// copy(&[0u8; 4], &mut shared);
/// ```
#[derive(Clone, Debug)]
pub struct SharedPoolBlock(Arc<PoolBlock>);

impl SharedPoolBlock {
    /// The block's number in its pool.
    pub fn id(&self) -> u64 {
        self.0.id()
    }

    /// The name of this allocation.
    pub fn handle(&self) -> BlockHandle {
        self.0.handle()
    }

    /// How many clones there are, this one included.
    pub fn ref_count(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// The writable block, if this is its only clone; otherwise this clone again.
    pub fn thaw(self) -> Result<PoolBlock, Self> {
        Arc::try_unwrap(self.0).map_err(Self)
    }
}

// SAFETY: nothing can write the block while a clone exists.
unsafe impl Region for SharedPoolBlock {
    #[inline]
    fn span(&self) -> Span<'_> {
        self.0.span()
    }
}

// SAFETY: the default range is the span, and the block stays where it is.
unsafe impl NixlCompatible for SharedPoolBlock {}

describe_by_field!([] SharedPoolBlock => 0);
