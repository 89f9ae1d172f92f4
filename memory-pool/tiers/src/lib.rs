//! Buffers that spill from fast memory to slow and come back when they are pinned.
//!
//! ```
//! use memory_host::HostBackend;
//! use memory_pool_tiers::{Tiers, prelude::*};
//!
//! let tiers = Tiers::builder().tier(HostBackend::new(), 1 << 20);
//! let tiers = tiers.tier(HostBackend::new(), 16 << 20).build()?;
//! let mut pin = tiers.alloc(4096)?;
//! pin.fill_bytes(7)?;
//! let buffer = pin.unpin(); // Now it may spill.
//! assert_eq!(buffer.read()?.as_bytes()?, [7; 4096]);
//! # Ok::<(), Error>(())
//! ```

// `space` places buffers in one tier's memory, `state` records where each is and who uses it, and
// `plan` decides what happens next; none of them has a lock, a thread or I/O. `engine` puts them
// behind a mutex and carries out the decisions with the mutex released. The other modules are the
// public types.

mod buffer;
mod builder;
mod engine;
mod growth;
mod layout;
#[cfg(all(test, loom))]
mod model;
mod options;
mod pin;
mod plan;
mod policy;
mod reclaim;
mod runtime;
mod set;
mod space;
mod stack;
mod state;
mod stats;

pub use buffer::TieredBuffer;
pub use builder::TiersBuilder;
pub use memory_core_handles::prelude;
pub use options::{PinOptions, Retention};
pub use pin::{ReadPin, WritePin};
pub use policy::{EvictionPolicy, Lru};
pub use stack::Tiers;
pub use stats::TierStats;
