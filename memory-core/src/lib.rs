//! The traits that memory backends implement, and the safe handles built on them.
//!
//! ```
//! use memory_core::prelude::*;
//! use memory_host::HostBackend;
//!
//! let host = Memory::new(HostBackend::new());
//! let mut block = host.alloc_array::<f32>(1024)?;
//! block.as_typed_mut::<f32>()?.fill(0.5);
//!
//! let (front, mut back) = block.split_at(2048)?;
//! copy(&front, &mut back)?;
//! # Ok::<(), Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Allocate | [`Memory`], [`Request`], [`Block`], [`SharedBlock`] |
//! | Read, write and copy | [`RegionExt`], [`copy`], [`start_copy`], [`Operation`] |
//! | Describe memory to other code | [`MemoryDescriptor`], [`Buffer`], [`NixlDescriptor`] |
//! | Add a kind of memory or a wrapper | [`Backend`], and the `conformance` feature |

mod allocation;
mod backend;
mod block;
mod buffer;
mod copy;
mod deadline;
mod descriptor;
mod error;
mod fence;
mod info;
mod label;
mod memory;
mod node_share;
mod operation;
mod page_type;
mod part;
mod region;
mod region_ext;
mod registration;
mod request;
mod shared_block;
mod span;
mod stream;
mod stream_set;
mod tensor;
mod transfer;
mod virtual_memory;
mod watcher;

#[cfg(feature = "conformance")]
pub mod conformance;
#[doc(hidden)]
pub mod internal;

pub use allocation::{Allocation, Granted};
pub use backend::{Backend, Reclaim};
pub use block::Block;
pub use buffer::{Buffer, OffsetBuffer};
pub use copy::{copy, copy_batch, start_batch, start_copy, start_moves};
pub use deadline::Deadline;
pub use descriptor::{MemoryDescriptor, StorageKind};
pub use error::{Error, ErrorKind, Result};
pub use fence::{Fence, Progress, Signal};
pub use info::{Access, BackendInfo};
pub use label::Label;
pub use memory::Memory;
pub use node_share::{NodeLen, NodeRatio, Ratio};
pub use operation::{Failed, Operation};
pub use page_type::PageType;
pub use part::Part;
pub use region::{Region, RegionMut};
pub use region_ext::RegionExt;
pub use registration::{NixlCompatible, NixlDescriptor, NixlMemType, NixlMemory, Registration};
pub use request::{Need, Request};
pub use shared_block::SharedBlock;
pub use span::Span;
pub use stream::{Queue, Stream, StreamOrder};
pub use stream_set::StreamSet;
pub use tensor::*;
pub use transfer::{Move, Transfer};
pub use virtual_memory::VirtualMemory;

/// What nearly every user needs. Each crate of the family re-exports this module.
pub mod prelude {
    pub use crate::{
        Backend, Block, Deadline, Error, ErrorKind, Label, Memory, MemoryDescriptor, Need,
        PageType, Region, RegionExt, RegionMut, Request, SharedBlock, Stream, copy, start_copy,
    };
}
