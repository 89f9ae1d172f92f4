//! The memory of one tier, as an array of slots.

use memory_core_handles::{Block, MemoryDescriptor, NixlDescriptor, Region, Span, StorageKind};
use memory_disk::DiskStorage;

use crate::layout::Strides;

pub(crate) enum TierBytes {
    Allocated(Block),
    Stored(DiskStorage),
}

pub(crate) struct TierMemory {
    pub(crate) bytes: TierBytes,
    pub(crate) strides: Strides,
    /// Whether it is a disk below the top, whose blocks have checksums.
    pub(crate) is_checked: bool,
}

impl TierMemory {
    /// All of it. The cache's state, and no borrow, says who may use which slot.
    pub(crate) fn span(&self) -> Span<'_> {
        let span = match &self.bytes {
            TierBytes::Allocated(block) => block.span(),
            TierBytes::Stored(file) => file.span(),
        };
        span.with_streams(None)
    }

    pub(crate) fn kind(&self) -> StorageKind {
        self.span().kind()
    }

    pub(crate) fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        match &self.bytes {
            TierBytes::Allocated(block) => block.nixl_descriptor(),
            TierBytes::Stored(_) => None,
        }
    }
}
