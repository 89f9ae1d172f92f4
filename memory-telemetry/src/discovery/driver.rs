//! GPUs as CUDA and HIP list them. Only they know the ordinals.

use memory_core::Result;

use super::DeviceIdentity;
use super::resource::Figures;

/// A programming interface that numbers GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Api {
    Cuda,
    Rocm,
}

pub(super) struct Listed {
    pub(super) ordinal: u32,
    pub(super) name: String,
    pub(super) identity: DeviceIdentity,
    pub(super) total: u64,
    pub(super) integrated: bool,
}

impl Api {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
        }
    }

    pub(super) fn list(self) -> Result<Vec<Listed>> {
        Err(super::feature_is_off(self.name()))
    }

    /// It makes a context on the device, which costs memory there, so it is the last resort.
    pub(super) fn figures(self, _ordinal: u32) -> Result<Figures> {
        Err(super::feature_is_off(self.name()))
    }
}
