//! Backends by name, with the failures that a command reports.

use std::path::Path;
use std::sync::Arc;

use memory_core_handles::Backend;
use memory_pool_stack::BackendName;

use crate::failure::Failure;

pub(crate) fn open(name: BackendName, dir: Option<&Path>) -> Result<Arc<dyn Backend>, Failure> {
    (name.open(dir)).map_err(|error| Failure::input(format!("cannot use {name}: {error}")))
}

/// The bytes that could be allocated now, if that is known.
pub(crate) fn available(name: BackendName, dir: Option<&Path>) -> Option<u64> {
    name.resource(dir).ok()?.available_bytes
}
