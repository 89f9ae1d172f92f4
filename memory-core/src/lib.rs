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

#[cfg(feature = "conformance")]
#[doc(inline)]
pub use memory_core_conformance as conformance;
#[doc(inline)]
pub use memory_core_handles::{
    Access, Allocation, Backend, BackendInfo, Block, Buffer, Deadline, Error, ErrorKind, Failed,
    Fence, Granted, Label, Measure, Memory, MemoryDescriptor, Metric, MetricValue, Move, Need,
    NixlCompatible, NixlDescriptor, NixlMemType, NixlMemory, NodeLen, NodeRatio, OffsetBuffer,
    Operation, PageType, Part, Progress, Queue, Ratio, Reclaim, Region, RegionExt, RegionMut,
    Registration, Request, Result, SharedBlock, Signal, Span, StorageKind, Stream, StreamOrder,
    StreamSet, Transfer, VirtualMemory, copy, copy_batch, prelude, start_batch, start_copy,
    start_moves,
};
#[doc(hidden)]
pub use memory_core_handles::{forward_region, internal};
#[doc(inline)]
pub use memory_core_tensor::{DType, Element, Tensor, TensorDescriptor};
