//! Support for the other crates of this workspace. It is not public API and may change.
#![allow(missing_debug_implementations, clippy::new_without_default)]

mod holders;
pub mod ordering;
pub mod spin;

pub use holders::Holders;
pub use memory_core_contract::internal::*;

pub use crate::watcher::{wake_all, when_ended};
