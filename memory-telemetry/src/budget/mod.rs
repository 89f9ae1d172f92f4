//! How much memory may be used, and what happens when more is asked for.
//!
//! From the bottom up: `account_tree` is the arithmetic, `account` adds the lock and the queue,
//! `reclaim` calls the holders, `charge` makes one attempt, and `resource_account` reads a
//! resource's capacity. `refusal` words the error, and the other files are the public handles.

mod account;
mod account_tree;
mod charge;
mod handle;
mod lease;
#[cfg(all(test, loom))]
mod model;
mod pressure;
mod reclaim;
mod refusal;
mod resource_account;
mod wrapper;

/// The model needs a queue whose locks are loom's.
#[cfg(all(test, loom))]
#[allow(dead_code, unreachable_pub, unused_imports)]
#[path = "../../../memory-core/handles/src/internal/wait/mod.rs"]
mod wait;
#[cfg(not(all(test, loom)))]
use memory_core_handles::internal::wait;

pub use handle::Budget;
pub use lease::Lease;
pub use pressure::{PressureWatcher, PressureWatcherBuilder};
pub use reclaim::BudgetHolder;
pub use wrapper::Budgeted;
