//! What memory exists, and how much of it the process may use.

mod api;
mod devices;
mod disk;
mod drm;
mod host;
mod identity;
mod inventory;
mod nvml;
mod process;
mod resource;

use memory_core::{Error, ErrorKind};

pub use identity::DeviceIdentity;
pub use inventory::{Inventory, ProbeFailure};
pub use process::ProcessUsage;
pub use resource::{CapacitySource, MemoryResource, MemoryResourceKind};

fn unavailable(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, "discover", detail)
}

#[cfg_attr(
    all(feature = "numa", feature = "cuda", feature = "rocm"),
    allow(dead_code)
)]
fn feature_is_off(feature: &str) -> Error {
    let detail = format!("memory-telemetry was built without its `{feature}` feature");
    Error::new(ErrorKind::Unsupported, "discover", detail)
}
