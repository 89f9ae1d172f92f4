//! Safe ownership of a backend's memory, copies, and operations in flight.
//!
//! ```
//! use memory_core_handles::prelude::*;
//!
//! let mut block = Memory::new(memory_host::HostBackend::new()).alloc(4)?;
//! copy(&[1u8, 2, 3, 4], &mut block)?;
//! assert_eq!(block.as_bytes()?, [1, 2, 3, 4]);
//! # Ok::<(), Error>(())
//! ```
//!
//! It re-exports all of `memory-core-contract`.

mod alloc_async;
mod block;
mod buffer;
mod copy;
mod memory;
mod metric;
mod node_share;
mod operation;
mod part;
mod region_ext;
mod shared_block;
mod watcher;

#[doc(hidden)]
pub mod internal;

pub use block::Block;
pub use buffer::{Buffer, OffsetBuffer};
pub use copy::{copy, copy_batch, start_batch, start_copy, start_moves};
pub use memory::Memory;
#[doc(no_inline)]
pub use memory_core_contract::*;
pub use metric::{Measure, Metric, MetricValue};
pub use node_share::{NodeLen, NodeRatio, Ratio};
pub use operation::{Failed, Operation};
pub use part::Part;
pub use region_ext::RegionExt;
pub use shared_block::SharedBlock;

/// What nearly every user needs. Each crate of the family re-exports this module.
pub mod prelude {
    pub use crate::{
        Backend, Block, Deadline, Error, ErrorKind, Label, Memory, MemoryDescriptor, Need,
        PageType, Region, RegionExt, RegionMut, Request, SharedBlock, Stream, copy, start_copy,
    };
}
