//! Runs the planner: the lock around it, the waits on it, and the jobs that it hands out.

mod call;
mod execute;
mod fences;
mod memory;
mod monitor;
mod transfer;
mod unwind;

pub(super) use call::{acquire, acquire_async, settle, settle_async, shrink};
pub(super) use execute::growing_tier;
pub(super) use memory::TierMemory;
pub(super) use monitor::{Engine, is_in_callback};
