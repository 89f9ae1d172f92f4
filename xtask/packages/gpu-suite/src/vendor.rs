//! Either vendor's crate behind one name.

use std::fmt;

use memory_core::{Backend, Memory, Result};
use memory_cuda::{CudaBackend, DeviceInfo, Gpu};
use memory_rocm::RocmBackend;

/// A maker of GPUs. It is displayed as the first part of its backends' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Vendor {
    Cuda,
    Rocm,
}

/// A kind of memory that both vendors' backends have a constructor for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Class {
    Device,
    Shareable,
    DriverPool,
    Pinned,
    WriteCombined,
    Unified,
}

impl Class {
    /// Every class.
    pub const ALL: [Self; 6] = [
        Self::Device,
        Self::Shareable,
        Self::DriverPool,
        Self::Pinned,
        Self::WriteCombined,
        Self::Unified,
    ];
}

impl Vendor {
    /// Both vendors.
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Rocm];

    /// The competitor.
    pub fn other(self) -> Self {
        if self == Self::Cuda {
            Self::Rocm
        } else {
            Self::Cuda
        }
    }

    /// Lists the devices.
    pub fn devices(self) -> Result<Vec<DeviceInfo>> {
        match self {
            Self::Cuda => memory_cuda::devices(),
            Self::Rocm => memory_rocm::devices(),
        }
    }

    /// Opens a device.
    pub fn open(self, ordinal: u32) -> Result<Gpu> {
        match self {
            Self::Cuda => memory_cuda::open(ordinal),
            Self::Rocm => memory_rocm::open(ordinal),
        }
    }

    /// One class of a device's memory.
    pub fn memory(self, class: Class, ordinal: u32) -> Result<Memory> {
        macro_rules! of {
            ($backend:ident) => {
                erase(match class {
                    Class::Device => $backend::device(ordinal),
                    Class::Shareable => $backend::shareable(ordinal),
                    Class::DriverPool => $backend::driver_pool(ordinal),
                    Class::Pinned => $backend::pinned(ordinal),
                    Class::WriteCombined => $backend::write_combined(ordinal),
                    Class::Unified => $backend::unified(ordinal),
                })
            };
        }
        match self {
            Self::Cuda => of!(CudaBackend),
            Self::Rocm => of!(RocmBackend),
        }
    }
}

fn erase(backend: Result<impl Backend>) -> Result<Memory> {
    Ok(Memory::new(backend?).erased())
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Cuda { "cuda" } else { "rocm" })
    }
}
