//! Pools, arenas, block pools and spilling tiers on any memory backend.
//!
//! ```
//! use memory_host::HostBackend;
//! use memory_pool::Pool;
//! use memory_pool::prelude::*;
//!
//! let pool = Memory::new(Pool::new(HostBackend::new())?);
//! let mut block = pool.alloc(1 << 20)?;
//! block.as_bytes_mut()?.fill(7);
//! # Ok::<(), Error>(())
//! ```
//!
//! | For | Use |
//! |---|---|
//! | Blocks of any size | [`Pool`] |
//! | Equal blocks, such as a paged KV cache | [`TensorBlockPool`] |
//! | Carving up memory that you already have | [`ArenaAllocator`] |
//! | More data than the fastest memory holds | [`Tiers`] |
//! | Key-value blocks by prefix, across tiers and restarts | `PrefixCache` |
//! | Copies with no direct route | [`Copier`] |
//! | Choosing memory from a configuration file | [`MemType`] and [`Allocator`] |
//! | A budget, a pool, a tracker and tiers from such a file | `StackConfig`, with the feature `stack` |
//! | Code that keeps only an address, as with `malloc` | [`AddressAllocator`] |

mod mem_type;

pub use mem_type::{Allocator, CacheSpillType, DerefMem, DerefMemType, Mem, MemType};
#[doc(inline)]
pub use memory_core_handles::prelude;
#[doc(inline)]
pub use memory_pool_alloc::{
    ArenaAllocator, ArenaBuffer, CaptureScope, Growth, Pool, PoolBuilder, PoolStats, SleepingPool,
};
#[doc(inline)]
pub use memory_pool_blocks::{
    BlockHandle, BlockPin, BlockPoolStats, BlockStatus, MemoryBlock, PoolBlock, ReservedBlock,
    SharedPoolBlock, TensorBlockPool, TensorBlockPoolBuilder,
};
#[cfg(feature = "cache")]
#[doc(inline)]
pub use memory_pool_cache::{
    BlockLayout, CacheBlock, CacheBlockMut, CacheEvent, CacheLease, CachePolicy, CacheStats,
    CacheTierStats, FetchOptions, KeyHasher, PrefixCache, PrefixCacheBuilder,
};
#[cfg(feature = "allocator-api2")]
#[doc(inline)]
pub use memory_pool_interop::HostAllocator;
#[cfg(feature = "bytes")]
#[doc(inline)]
pub use memory_pool_interop::into_bytes;
#[doc(inline)]
pub use memory_pool_interop::{AddressAllocator, DlpackTensor, ForeignMemory, ForeignMemoryMut};
#[cfg(feature = "stack")]
#[doc(inline)]
pub use memory_pool_stack::{
    BackendName, PoolConfig, Stack, StackConfig, TierConfig, TrackerConfig, TrackerDetail,
};
#[doc(inline)]
pub use memory_pool_staging::{Copier, gather, scatter, start_gather, start_scatter};
#[doc(inline)]
pub use memory_pool_tiers::{
    EvictionPolicy, Lru, PinOptions, ReadPin, Retention, TierStats, TieredBuffer, Tiers,
    TiersBuilder, WritePin,
};
