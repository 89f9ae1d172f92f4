//! How buffers are aligned and padded in one tier.

use memory_core_handles::{Backend, BackendInfo, StorageKind};

use crate::space::Supply;

const LEAST_ALIGNMENT: usize = 16;
/// Padding adds at most one part in this many.
const LEAST_PADDED_SECTORS: usize = 8;

pub(crate) fn is_disk(info: &BackendInfo) -> bool {
    matches!(info.kind(), StorageKind::Disk(_))
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) supply: Supply,
    pub(crate) alignment: usize,
    /// Larger buffers are stored in whole sectors, which direct I/O moves without bouncing them.
    pub(crate) sector: usize,
    pub(crate) is_disk: bool,
    pub(crate) is_addressable: bool,
}

impl Layout {
    /// `sector` is the strictest alignment of any disk in the stack, or one.
    pub(crate) fn new(backend: &dyn Backend, sector: usize) -> Self {
        let info = backend.info();
        let alignment = info.alignment().max(LEAST_ALIGNMENT);
        let unit = info.granularity().next_multiple_of(alignment);
        let supply = match backend.virtual_memory().filter(|_| !info.prefers_chunks()) {
            Some(paging) => Supply::Pages(paging.page_size().max(alignment)),
            None if info.is_one_region() => Supply::Arena(unit),
            None => Supply::Chunks(unit),
        };
        // An arena's odd pages are the size of its buffers, and padding would make them straddle two.
        let is_padded = unit.is_power_of_two() || unit.is_multiple_of(sector);
        Self {
            supply,
            alignment,
            sector: if is_padded { sector } else { 1 },
            is_disk: is_disk(info),
            is_addressable: info.access().is_addressable(),
        }
    }

    /// The alignment that suits a buffer of `size` bytes. Both kinds are powers of two.
    pub(crate) fn align(&self, size: usize) -> usize {
        match size / LEAST_PADDED_SECTORS >= self.sector {
            true => self.alignment.max(self.sector),
            false => self.alignment,
        }
    }

    /// The length of such a buffer with its padding.
    pub(crate) fn footprint(&self, size: usize) -> usize {
        let mask = self.align(size) - 1;
        (size + mask) & !mask
    }
}
