//! Every way in which a tier can get its memory.

use memory_core::prelude::*;
use memory_host::{HeapBackend, HostBackend};
use memory_pool::{ArenaAllocator, Tiers};

use crate::device::Device;
use crate::{KIB, disk};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Pages,
    /// Pages of 2 MiB, as a GPU has.
    LargePages,
    Chunks,
    DeviceChunks,
    Arena,
    DeviceArena,
    Disk,
}

impl Kind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Pages,
        Self::LargePages,
        Self::Chunks,
        Self::DeviceChunks,
        Self::Arena,
        Self::DeviceArena,
        Self::Disk,
    ];

    /// A backend that has at least `bytes`.
    pub(crate) fn backend(self, bytes: usize) -> Box<dyn Backend> {
        let arena = |kind: Self| {
            let storage = Memory::new(kind.backend(bytes)).alloc(bytes).unwrap();
            Box::new(ArenaAllocator::new(storage, 4 * KIB).unwrap().memory())
        };
        let huge = || HostBackend::new().with_page_type(PageType::TransparentHuge, Need::Preferred);
        match self {
            Self::Pages => Box::new(HostBackend::new()),
            Self::LargePages => Box::new(huge()),
            Self::Chunks => Box::new(HeapBackend::new()),
            Self::DeviceChunks => Box::new(Device::new()),
            Self::Arena => arena(Self::Pages),
            Self::DeviceArena => arena(Self::DeviceChunks),
            Self::Disk => Box::new(disk()),
        }
    }

    pub(crate) fn single_tier(self, capacity: usize) -> Tiers {
        let builder = Tiers::builder().tier(self.backend(capacity), capacity);
        builder.build().unwrap()
    }
}
