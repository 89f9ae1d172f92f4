//! The kinds of HIP memory, as backends.

use memory_core_handles::Result;
use memory_gpu::{Class, Gpu, GpuBackend};

use crate::{RocmMemoryType, open, sys};

/// One kind of memory of one AMD GPU. Each constructor takes the device's ordinal.
///
/// Every allocation is a slow call to the runtime, so put a pool on top for frequent ones.
#[derive(Debug)]
pub struct RocmBackend(GpuBackend);

impl RocmBackend {
    /// Memory of any type.
    pub fn of_type(memory_type: RocmMemoryType, ordinal: u32) -> Result<Self> {
        GpuBackend::new(open(ordinal)?, memory_type.class()).map(Self)
    }

    /// [`RocmMemoryType::Device`], with virtual memory from HIP 6.2 on where the device has it,
    /// except on gfx12. Several releases get that wrong, so a pool uses it only with `Growth::Pages`.
    pub fn device(ordinal: u32) -> Result<Self> {
        Self::of_type(RocmMemoryType::Device, ordinal)
    }

    /// Device memory for [`Gpu::share`]. It has no virtual memory, so a pool on it uses chunks, and
    /// each allocation takes a multiple of 2 MiB, which is the unit that the runtime shares.
    pub fn shareable(ordinal: u32) -> Result<Self> {
        GpuBackend::shareable(open(ordinal)?).map(Self)
    }

    /// Device memory from the runtime's own stream-ordered pool (`hipMallocAsync`).
    pub fn driver_pool(ordinal: u32) -> Result<Self> {
        GpuBackend::new(open(ordinal)?, Class::DriverPool).map(Self)
    }

    /// [`RocmMemoryType::Host`]: page-locked for every AMD device, and exact to a page in size. It
    /// is on this device's NUMA node where that has room; a block's `granted` says whether it is.
    pub fn pinned(ordinal: u32) -> Result<Self> {
        Self::of_type(RocmMemoryType::Host, ordinal)
    }

    /// Pinned memory from `hipHostMalloc(hipHostMallocWriteCombined)`, for uploads only.
    pub fn write_combined(ordinal: u32) -> Result<Self> {
        GpuBackend::new(
            open(ordinal)?,
            Class::PinnedWith(sys::hipHostMallocWriteCombined),
        )
        .map(Self)
    }

    /// [`RocmMemoryType::Managed`], up to what the device has free.
    pub fn unified(ordinal: u32) -> Result<Self> {
        Self::of_type(RocmMemoryType::Managed, ordinal)
    }

    /// The device.
    pub fn gpu(&self) -> Gpu {
        self.0.gpu()
    }
}

memory_core_handles::forward_backend!([] RocmBackend => 0);
