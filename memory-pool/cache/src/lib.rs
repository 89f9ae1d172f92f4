//! A prefix cache for an inference server's key-value blocks, across GPU, host and disk.
//!
//! ```
//! use memory_host::HostBackend;
//! use memory_pool_cache::{KeyHasher, PrefixCache, prelude::*};
//!
//! let cache = PrefixCache::builder(1, 4096).tier(HostBackend::new(), 1 << 20).build()?;
//! let keys = KeyHasher::new(b"a secret").keys(&[7; 48], 16);
//!
//! let mut lease = cache.fetch(&keys)?;
//! lease.alloc(keys.len() - lease.len())?;
//! for position in lease.published()..lease.len() {
//!     lease.block_mut(position)?.fill_bytes(1)?;
//! }
//! lease.publish(&keys)?;
//! assert_eq!(cache.lookup(&keys)?, 3);
//! # Ok::<(), Error>(())
//! ```
//!
//! The cache shares its copier, worker threads and queue of waiters with `Tiers` and
//! `TensorBlockPool`, but places blocks itself. A buffer of those two is one range of addresses,
//! which a block that is laid out by layer is not. `Tiers` also moves buffers within a tier, evicts
//! from each tier alone and cannot adopt what a file holds, whereas a kernel needs fixed block ids,
//! a chain spans all tiers, and the store outlives the process. With equal blocks, a tier is only
//! an array of slots.

// `policy` ranks blocks, and `state` records where they are and decides what to copy; neither has
// a lock, a thread or I/O. `storage` has the bytes. `engine` puts the state behind a mutex and runs
// the copies with it released, and `calls` waits for them. The other modules are the public types.

mod builder;
mod cache;
mod calls;
mod engine;
mod events;
mod hold;
mod keys;
mod layout;
mod lease;
mod policy;
mod runtime;
mod state;
mod stats;
mod storage;
mod view;

pub use builder::PrefixCacheBuilder;
pub use cache::{FetchOptions, PrefixCache};
pub use events::CacheEvent;
pub use keys::KeyHasher;
pub use layout::BlockLayout;
pub use lease::CacheLease;
pub use memory_core_handles::prelude;
pub use policy::CachePolicy;
pub use stats::{CacheStats, CacheTierStats};
pub use view::{CacheBlock, CacheBlockMut};
