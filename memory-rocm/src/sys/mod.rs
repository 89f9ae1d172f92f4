//! Loading and starting the HIP runtime.
#![allow(unsafe_code)]

mod driver;
mod queries;
mod table;

use memory_core_handles::Result;
use memory_gpu::{Driver, NO_DEVICE, Platform, StartedOnce, cannot_start, start_error};

pub(crate) use self::queries::Hip;
pub(crate) use self::table::*;

/// The runtime, started on first use. A failure is not remembered, so a later call tries again.
pub(crate) fn runtime() -> Result<(&'static Platform, &'static Hip)> {
    static RUNTIME: StartedOnce<(Platform, &'static Hip)> = StartedOnce::new();
    let started = RUNTIME.get_or_start(|| {
        let (hip, devices) = start()?;
        let hip = &*Box::leak(Box::new(hip));
        Ok((Platform::new(hip, devices), hip))
    });
    let (platform, hip) = started.map_err(|error| error.with_backend("rocm"))?;
    Ok((platform, hip))
}

#[cfg(not(feature = "linked"))]
fn load() -> Result<Table> {
    const LIBRARIES: [&str; 4] = [
        "libamdhip64.so.7",
        "libamdhip64.so.6",
        "libamdhip64.so.5",
        "libamdhip64.so",
    ];
    // SAFETY: the runtime's initialisers may run on any thread at any time. It is never unloaded.
    Ok(unsafe { Table::load(&*memory_gpu::open_library("HIP runtime", &LIBRARIES)?) })
}

#[cfg(feature = "linked")]
fn load() -> Result<Table> {
    // SAFETY: the runtime is linked in.
    Ok(unsafe { Table::load(&()) })
}

fn start() -> Result<(Hip, u32)> {
    let mut hip = Hip {
        table: load()?,
        version: 0,
        minor: 0,
    };
    let error = match hip.initialise() {
        Ok(0) => cannot_start(NO_DEVICE),
        Ok(count) if hip.version >= 5 => return Ok((hip, count)),
        Ok(_) => cannot_start(format!("HIP {} is too old; 5 is the least", hip.version)),
        Err(error) => start_error(&hip, "runtime", error),
    };
    hip.clear_last_error();
    Err(error)
}
