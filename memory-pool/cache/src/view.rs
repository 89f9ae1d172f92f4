//! The bytes of a leased block, or of one of its layers.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use memory_core_handles::internal::lock;
use memory_core_handles::{
    Error, MemoryDescriptor, NixlCompatible, NixlDescriptor, Region, RegionMut, Result, Span,
    StorageKind, describe_by_field,
};

use crate::hold::Hold;

/// A published block, or one layer of it, as a [`Region`].
///
/// It borrows nothing, and keeps all of its lease's blocks in place until it is dropped.
#[derive(Clone)]
pub struct CacheBlock {
    hold: Arc<Hold>,
    offset: usize,
    size: usize,
}

impl CacheBlock {
    /// # Safety
    ///
    /// `hold` has `slot`, in which `layers` are one range. Nothing else writes them while the value
    /// lives, except work on the hold's streams.
    pub(crate) unsafe fn new(hold: &Arc<Hold>, slot: u32, layers: Range<usize>) -> Self {
        Self {
            hold: hold.clone(),
            offset: hold.storage.tiers[0].strides.offset(slot, layers.start),
            size: layers.len() * hold.storage.shape.layer_size,
        }
    }
}

// SAFETY: the hold keeps the memory alive and the slot reserved until its streams have finished,
// and `new` was promised that nothing else writes it.
unsafe impl Region for CacheBlock {
    fn span(&self) -> Span<'_> {
        let span = self.hold.storage.tiers[0]
            .span()
            .clamp(self.offset, self.size);
        span.with_streams(Some(&self.hold.streams))
    }
}

// SAFETY: the default range is the span, and a leased block never moves.
unsafe impl NixlCompatible for CacheBlock {}

impl MemoryDescriptor for CacheBlock {
    fn addr(&self) -> usize {
        self.span().addr()
    }

    fn size(&self) -> usize {
        self.size
    }

    fn storage_kind(&self) -> StorageKind {
        self.hold.storage.tiers[0].kind()
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        let tier = self.hold.storage.tiers[0].nixl_descriptor()?;
        tier.narrow(self.offset, self.size)
    }
}

impl fmt::Debug for CacheBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CacheBlock({:?})", self.span())
    }
}

/// A new block, or one layer of it, as a [`RegionMut`].
///
/// It borrows nothing, so a copy or a transfer can own it. Until it is dropped, its bytes have no
/// other view and its block cannot be published.
#[derive(Debug)]
pub struct CacheBlockMut {
    view: CacheBlock,
    claim: (usize, usize, usize),
}

impl CacheBlockMut {
    /// Fails if a writable view has any of these layers.
    ///
    /// # Safety
    ///
    /// `hold` has `slot` at `position`, `layers` are one range, and the block is not published.
    pub(crate) unsafe fn new(
        hold: &Arc<Hold>,
        (position, slot): (usize, u32),
        layers: Range<usize>,
    ) -> Result<Self> {
        let mut writers = lock(&hold.writers);
        let mut before_end = writers.range((position, 0, 0)..(position, layers.end, 0));
        if before_end
            .next_back()
            .is_some_and(|&(_, _, end)| end > layers.start)
        {
            let detail = format!("the block at position {position} has a writable view already");
            return Err(Error::invalid("view a block", detail));
        }
        let claim = (position, layers.start, layers.end);
        writers.insert(claim);
        // SAFETY: only a writable view reaches an unpublished block, and the claim excludes others.
        let view = unsafe { CacheBlock::new(hold, slot, layers) };
        Ok(Self { view, claim })
    }
}

impl Drop for CacheBlockMut {
    fn drop(&mut self) {
        if self.view.hold.engine.check_owner().is_ok() {
            lock(&self.view.hold.writers).remove(&self.claim);
        }
    }
}

// SAFETY: the span is that of a region which this value owns.
unsafe impl Region for CacheBlockMut {
    fn span(&self) -> Span<'_> {
        self.view.span()
    }
}

// SAFETY: the value cannot be cloned, and its claim keeps other views and other leases away.
unsafe impl RegionMut for CacheBlockMut {
    fn span_mut(&mut self) -> Span<'_> {
        self.view.span()
    }
}

// SAFETY: the default range is the span, and a leased block never moves.
unsafe impl NixlCompatible for CacheBlockMut {}

describe_by_field!([] CacheBlockMut => view);
