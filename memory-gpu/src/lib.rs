//! Everything that the CUDA and ROCm backends have in common.
//!
//! A vendor's crate implements [`Driver`], one thin method for each call, and hands it to a
//! [`Platform`]. Contexts, streams, pages and copies are written here, once.
//!
//! Both vendor crates re-export [`Gpu`], [`DeviceInfo`], [`Advice`], [`Location`], [`IpcHandle`],
//! [`PinnedInPlace`] and [`ExternalDeviceMemory`], so those, unlike the rest of this crate, are stable.
//!
//! ```
//! let uuid = memory_gpu::uuid_text("GPU", [0xab; 16]).unwrap();
//! assert_eq!(uuid, "GPU-abababab-abab-abab-abab-abababababab");
//! ```

pub mod abi;
mod allocation_map;
mod backend;
mod capture_check;
mod context;
mod copies;
mod copy_streams;
mod device_info;
mod driver;
mod driver_pool;
mod event;
mod event_pool;
mod external;
mod foreign_work;
mod function_table;
mod gpu;
mod hints;
mod ipc;
mod load_guard;
mod loading;
mod native_stream;
mod once;
mod pages;
mod peer_access;
mod pinning;
mod platform;
mod runtime;
mod scoped_captures;
mod shared_methods;
mod stream;
mod transfer;
mod unfenced_work;
mod unified;
mod whole_device;

pub use allocation_map::{AllocationMap, Record};
pub use backend::GpuBackend;
pub use device_info::DeviceInfo;
pub use driver::{Capabilities, Cause, Class, CopyRange, Driver, Identity, Vendor, uuid_text};
pub use external::ExternalDeviceMemory;
pub use foreign_work::{all_streams, has_scoped_capture, hold_for_graph, streams_of_context};
pub use function_table::{
    CallError, CallResult, Returned, Word, out_handle, out_string, out_value, tolerate,
};
pub use gpu::{Gpu, open};
pub use hints::{Advice, Location};
pub use ipc::IpcHandle;
pub use libloading::Library;
pub use loading::{NO_DEVICE, StartedOnce, cannot_start, open_library, start_error};
pub use once::get_or_try_init;
pub use pinning::PinnedInPlace;
pub use platform::Platform;
pub use runtime::Runtime;
