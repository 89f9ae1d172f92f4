//! Equal blocks of any memory, as a paged KV cache needs them.
//!
//! ```
//! use memory_pool_blocks::{TensorBlockPool, prelude::*};
//!
//! let pool = TensorBlockPool::new(memory_host::HostBackend::new(), 64 << 10, 128)?;
//! let blocks = pool.alloc_many("a sequence", 3)?;
//! assert_eq!(pool.stats().free_blocks, 128 - blocks.len());
//! # Ok::<(), Error>(())
//! ```

// `table` is the bookkeeping, in safe code behind one lock, and `backing` allocates the memory.
// `shared` joins the two. A `RawBlock` owns one block, and `handles` are its public wrappers.

mod acquire;
mod backing;
mod builder;
mod defragment;
mod handles;
mod maintenance;
#[cfg(all(test, loom))]
mod model;
mod pool;
mod raw_block;
mod records;
mod shared;
mod snapshot;
mod table;

pub use builder::TensorBlockPoolBuilder;
pub use handles::{BlockHandle, BlockPin, PoolBlock, ReservedBlock, SharedPoolBlock};
pub use memory_core_handles::internal::ordering::CaptureScope;
pub use memory_core_handles::prelude;
pub use pool::TensorBlockPool;
pub use snapshot::{BlockPoolStats, BlockStatus, MemoryBlock};
