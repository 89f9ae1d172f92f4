//! NVIDIA device, pinned and unified memory.
//!
//! The driver is loaded at run time, so one binary also runs where there is none.
//!
//! ```
//! use memory_cuda::{CudaBackend, prelude::*};
//!
//! match CudaBackend::device(0).map(Memory::new) {
//!     Ok(gpu) => {
//!         let mut block = gpu.alloc_array::<f32>(1024)?;
//!         block.write_at(0, &[0.5f32; 1024])?;
//!         let mut last = [0f32];
//!         block.read_at(4092, &mut last)?;
//!         assert_eq!(last, [0.5]);
//!     }
//!     Err(why) => assert_eq!(why.kind(), ErrorKind::Unavailable),
//! }
//! # Ok::<(), Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Allocate, alone or under a pool | [`CudaBackend`] |
//! | Make one buffer | [`DeviceStorage`], [`PinnedStorage`], [`ExternalDeviceMemory`] |
//! | List devices | [`devices()`] |
//! | Use streams, pin in place, prefetch, share between processes | [`open`], [`Gpu`] |
//! | Pass memory to cudarc | `CudarcStream` and `CudarcHostSlice`, with the feature `cudarc-0_19` |
//!
//! This code has run against a simulated driver, and not yet on a real GPU.

mod backend;
#[cfg(feature = "cudarc-0_19")]
mod cudarc_host;
#[cfg(feature = "cudarc-0_19")]
mod cudarc_view;
mod devices;
mod storage;
mod sys;

pub use backend::CudaBackend;
#[cfg(feature = "cudarc-0_19")]
pub use cudarc_host::CudarcHostSlice;
#[cfg(feature = "cudarc-0_19")]
pub use cudarc_view::{CudarcStream, CudarcView, CudarcViewMut};
pub use devices::{devices, open};
pub use memory_core_handles::prelude;
#[doc(inline)]
pub use memory_gpu::{
    Advice, DeviceInfo, ExternalDeviceMemory, Gpu, IpcHandle, Location, PinnedInPlace,
};
pub use storage::{DeviceStorage, PinnedStorage};
