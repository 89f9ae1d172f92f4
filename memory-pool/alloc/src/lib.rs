//! Pools and arenas, which serve blocks of any size on any memory backend.
//!
//! ```
//! use memory_pool_alloc::{Pool, prelude::*};
//!
//! let pool = Memory::new(Pool::new(memory_host::HostBackend::new())?);
//! let mut block = pool.alloc(1 << 20)?;
//! block.as_bytes_mut()?.fill(7);
//! # Ok::<(), Error>(())
//! ```

mod arena;
mod placement;
mod pool;

pub use arena::{ArenaAllocator, ArenaBuffer};
pub use memory_core_handles::internal::ordering::CaptureScope;
pub use memory_core_handles::prelude;
pub use pool::{Growth, Pool, PoolBuilder, PoolStats, SleepingPool};
