//! Loading and starting the CUDA driver.
#![allow(unsafe_code)]

mod batch;
mod driver;
mod queries;
mod table;

use memory_core_handles::Result;
use memory_gpu::{
    NO_DEVICE, Platform, StartedOnce, cannot_start, open_library, out_value, start_error,
};

use self::queries::{Cuda, DeviceCache};
pub(crate) use self::table::CU_MEMHOSTALLOC_WRITECOMBINED;
use self::table::{CUDA_ERROR_STUB_LIBRARY, Table};

/// The first is the driver's own name. The second is for linking, and is often the toolkit's stub.
const LIBRARIES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];

/// The driver, started on first use. A failure is not remembered, so a later call tries again.
pub(crate) fn platform() -> Result<&'static Platform> {
    static PLATFORM: StartedOnce<Platform> = StartedOnce::new();
    let take_over =
        |(cuda, devices): (Cuda, u32)| Platform::new(Box::leak(Box::new(cuda)), devices);
    (PLATFORM.get_or_start(|| start().map(take_over))).map_err(|error| error.with_backend("cuda"))
}

fn start() -> Result<(Cuda, u32)> {
    start_first_of(&LIBRARIES).or_else(|error| {
        // Containers that build CUDA programs often give the stub the driver's name too.
        if error.native_code() == Some(CUDA_ERROR_STUB_LIBRARY.into()) {
            start_first_of(&LIBRARIES[1..]).map_err(|_| error)
        } else {
            Err(error)
        }
    })
}

fn start_first_of(libraries: &[&str]) -> Result<(Cuda, u32)> {
    // SAFETY: the driver's initialisers may run on any thread at any time. It is never unloaded.
    let table = unsafe { Table::load(&*open_library("NVIDIA driver", libraries)?) };
    // SAFETY: the flags must be zero, and the count is written to a local.
    let count = unsafe {
        (table.cuInit(0)).and_then(|()| out_value(0, |count| table.cuDeviceGetCount(count)))
    };
    let devices = (0..count.unwrap_or(0))
        .map(|_| DeviceCache::default())
        .collect();
    let cuda = Cuda {
        table,
        devices,
        max_batch: batch::max_batch()?,
    };
    match count {
        Ok(count @ 1..) => Ok((cuda, count.cast_unsigned())),
        Ok(_) => Err(cannot_start(NO_DEVICE)),
        Err(error) if error.code == Some(CUDA_ERROR_STUB_LIBRARY) => {
            let reason =
                "libcuda is the toolkit's stub library; take its folder off the library path";
            Err(cannot_start(reason).with_native_code(CUDA_ERROR_STUB_LIBRARY.into()))
        }
        Err(error) => Err(start_error(&cuda, "driver", error)),
    }
}
