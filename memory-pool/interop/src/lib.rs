//! Handing memory to other libraries, and taking theirs, without a copy.
//!
//! ```
//! use memory_core::{DType, Tensor, prelude::*};
//! use memory_pool_interop::DlpackTensor;
//!
//! let block = Memory::new(memory_host::HostBackend::new()).alloc_array::<f32>(6)?;
//! let exported = DlpackTensor::export(Tensor::new(block, DType::F32, &[2, 3])?, None)?;
//! assert_eq!(exported.device()?, (1, 0)); // DLPack's number for the CPU.
//! # Ok::<(), Error>(())
//! ```

mod address_allocator;
mod address_map;
mod dlpack;
#[cfg(feature = "allocator-api2")]
mod host_allocator;
#[cfg(feature = "bytes")]
mod into_bytes;
mod live_blocks;

pub use address_allocator::AddressAllocator;
pub use dlpack::{DlpackTensor, ForeignMemory, ForeignMemoryMut};
#[cfg(feature = "allocator-api2")]
pub use host_allocator::HostAllocator;
#[cfg(feature = "bytes")]
pub use into_bytes::into_bytes;
