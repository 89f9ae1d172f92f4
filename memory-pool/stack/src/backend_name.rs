//! Backend names, and the backends and capacities behind them.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use memory_core_handles::{Backend, Error, Result};
use memory_cuda::{CudaBackend, Gpu};
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_numa::NumaBackend;
use memory_rocm::RocmBackend;
use memory_telemetry::{MemoryBudget, MemoryResource};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A backend as text names it, in commands and in configurations. Letter case does not matter.
///
/// Where a method takes `dir`, that is the folder of `disk`, by default the temporary one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendName {
    /// `host`
    #[default]
    Host,
    /// `numa:N`
    Numa(u16),
    /// `cuda:N`
    Cuda(u32),
    /// `rocm:N`
    Rocm(u32),
    /// `pinned:cuda:N`
    PinnedCuda(u32),
    /// `pinned:rocm:N`
    PinnedRocm(u32),
    /// `pinned`, which in a list of tiers stands for the pinned memory of the GPU above it.
    Pinned,
    /// `disk`
    Disk,
}

impl BackendName {
    /// Opens the backend, with its default settings.
    pub fn open(self, dir: Option<&Path>) -> Result<Arc<dyn Backend>> {
        fn shared(backend: impl Backend) -> Arc<dyn Backend> {
            Arc::new(backend)
        }
        match self {
            Self::Host => Ok(shared(HostBackend::new())),
            Self::Numa(node) => NumaBackend::on_node(node).map(shared),
            Self::Cuda(ordinal) => CudaBackend::device(ordinal).map(shared),
            Self::Rocm(ordinal) => RocmBackend::device(ordinal).map(shared),
            Self::PinnedCuda(ordinal) => CudaBackend::pinned(ordinal).map(shared),
            Self::PinnedRocm(ordinal) => RocmBackend::pinned(ordinal).map(shared),
            Self::Pinned => Err(bare_pinned()),
            Self::Disk => DiskBackend::new(folder(dir)).map(shared),
        }
    }

    /// The resource that the backend allocates from, as it is now.
    pub fn resource(self, dir: Option<&Path>) -> Result<MemoryResource> {
        match self {
            Self::Disk => MemoryResource::disk(folder(dir)),
            Self::Pinned => Err(bare_pinned()),
            _ => MemoryResource::discover(&self.to_string()),
        }
    }

    /// The GPU of device or pinned memory, and `None` for any other.
    pub fn gpu(self) -> Result<Option<Gpu>> {
        match self {
            Self::Cuda(ordinal) | Self::PinnedCuda(ordinal) => memory_cuda::open(ordinal).map(Some),
            Self::Rocm(ordinal) | Self::PinnedRocm(ordinal) => memory_rocm::open(ordinal).map(Some),
            Self::Pinned => Err(bare_pinned()),
            Self::Host | Self::Numa(_) | Self::Disk => Ok(None),
        }
    }

    /// A budget such as `50%` in bytes of this memory.
    #[doc(hidden)]
    pub fn resolve(self, budget: MemoryBudget, dir: Option<&Path>) -> Result<u64> {
        match budget {
            MemoryBudget::Bytes(bytes) => Ok(bytes),
            _ => self.resource(dir)?.budget_bytes(budget),
        }
    }

    /// Gives each bare `pinned` the nearest GPU before it in a list of tiers.
    #[doc(hidden)]
    pub fn resolve_pinned(names: &mut [Self]) {
        let mut above = Self::Pinned;
        for name in names {
            match *name {
                Self::Cuda(ordinal) => above = Self::PinnedCuda(ordinal),
                Self::Rocm(ordinal) => above = Self::PinnedRocm(ordinal),
                Self::Pinned => *name = above,
                _ => {}
            }
        }
    }
}

fn bare_pinned() -> Error {
    let detail =
        "a bare `pinned` needs a GPU tier above it; otherwise say pinned:cuda:N or pinned:rocm:N";
    Error::invalid("open a backend", detail)
}

fn folder(dir: Option<&Path>) -> PathBuf {
    dir.map_or_else(std::env::temp_dir, Path::to_owned)
}

impl FromStr for BackendName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let name = match lower.split(':').collect::<Vec<_>>()[..] {
            ["host"] => Some(Self::Host),
            ["disk"] => Some(Self::Disk),
            ["pinned"] => Some(Self::Pinned),
            ["numa", node] => node.parse().ok().map(Self::Numa),
            ["cuda", ordinal] => ordinal.parse().ok().map(Self::Cuda),
            ["rocm", ordinal] => ordinal.parse().ok().map(Self::Rocm),
            ["pinned", "cuda", ordinal] => ordinal.parse().ok().map(Self::PinnedCuda),
            ["pinned", "rocm", ordinal] => ordinal.parse().ok().map(Self::PinnedRocm),
            _ => None,
        };
        name.ok_or_else(|| {
            let shown: String = text.chars().take(40).collect();
            let expected = "host, numa:N, cuda:N, rocm:N, pinned:cuda:N, pinned:rocm:N or disk";
            Error::invalid(
                "read a backend's name",
                format!("{shown:?}: expected {expected}"),
            )
        })
    }
}

impl fmt::Display for BackendName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Numa(node) => write!(f, "numa:{node}"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Rocm(ordinal) => write!(f, "rocm:{ordinal}"),
            Self::PinnedCuda(ordinal) => write!(f, "pinned:cuda:{ordinal}"),
            Self::PinnedRocm(ordinal) => write!(f, "pinned:rocm:{ordinal}"),
            Self::Pinned => f.write_str("pinned"),
            Self::Disk => f.write_str("disk"),
        }
    }
}

impl Serialize for BackendName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for BackendName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}
