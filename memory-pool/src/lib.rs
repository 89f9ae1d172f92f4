//! Pools, arenas, block pools and spilling tiers on any memory backend.
mod arena;
mod block_pool;
mod copier;
mod interop;
mod mem_type;
mod pool;
mod tiers;
pub use arena::*;
pub use block_pool::*;
pub use copier::*;
pub use interop::*;
pub use mem_type::*;
pub use pool::*;
pub use tiers::*;
