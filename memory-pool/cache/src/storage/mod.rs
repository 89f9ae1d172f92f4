//! The bytes of every tier, and the copies between them.

mod copies;
mod format;
mod store;
mod tier;

pub(crate) use copies::Storage;
pub(crate) use store::Store;
pub(crate) use tier::{TierBytes, TierMemory};
