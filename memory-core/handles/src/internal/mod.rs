//! Support for the other crates of this workspace. It is not public API and may change.
#![allow(missing_debug_implementations, clippy::new_without_default)]

mod holders;
mod layer;
pub mod ordering;
pub mod spin;
mod unwind;
pub mod wait;

pub use holders::Holders;
pub use layer::{HeedsMayBlock, Reserved, find_layer, offer};
pub use memory_core_contract::internal::*;
pub use unwind::contain_panic;

pub use crate::block::owners::{OwnedAllocation, owned_allocations};
pub use crate::block::raw::RawBlock;
pub use crate::watcher::{wake_all, when_ended};
