//! Loading a driver, and saying why one cannot start.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::mem::ManuallyDrop;

use libloading::Library;
use memory_core_handles::internal::{ForeignCalls, PerProcess};
use memory_core_handles::{Error, ErrorKind, Result};

use crate::abi::ERROR_NO_DEVICE;
use crate::driver::Driver;
use crate::function_table::CallError;

/// The reason to give for a driver that starts and finds no device.
pub const NO_DEVICE: &str = "there is no device";

/// A driver that is started on first use, and never in a child of a process that has started it.
/// Neither vendor's works there.
#[derive(Debug, Default)]
pub struct StartedOnce<T> {
    started: PerProcess<T>,
    starting: ForeignCalls,
}

impl<T> StartedOnce<T> {
    /// One that has not been started.
    pub const fn new() -> Self {
        Self {
            started: PerProcess::new(),
            starting: ForeignCalls::new(),
        }
    }

    /// The driver, started if need be. A failure is not remembered.
    pub fn get_or_start(&self, start: impl FnOnce() -> Result<T>) -> Result<&T> {
        if let Some(started) = self.started.get() {
            return Ok(started);
        }
        let start = || self.starting.run(|| self.started.get_or_try_init(start));
        let outcome = self.started.inherited().is_none().then(start).flatten();
        outcome.unwrap_or_else(|| {
            Err(cannot_start(
                "it was started before this process was forked; fork first, or spawn a new program",
            ))
        })
    }
}

/// Loads the first of `names` that can be loaded, for good. The error lists why each could not be.
///
/// # Safety
///
/// The initialisers of these libraries may run on any thread at any time.
pub unsafe fn open_library(what: &str, names: &[&str]) -> Result<ManuallyDrop<Library>> {
    let mut reasons = Vec::new();
    for &name in names {
        // SAFETY: the caller vouches for the initialisers, and the library is never unloaded.
        match unsafe { Library::new(name) } {
            Ok(library) => return Ok(ManuallyDrop::new(library)),
            Err(error) => reasons.push(error.source().unwrap_or(&error).to_string()),
        }
    }
    let detail = format!("no {what} is installed ({})", reasons.join("; "));
    Err(Error::new(
        ErrorKind::Unavailable,
        "load the driver",
        detail,
    ))
}

/// The error for a driver that was loaded and cannot be used.
pub fn cannot_start(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, "start the driver", reason)
}

/// The error for a call that failed while `driver` was starting. `noun` is what its vendor calls it.
pub fn start_error(driver: &dyn Driver, noun: &str, CallError { call, code }: CallError) -> Error {
    let Some(code) = code else {
        return cannot_start(format!("the {noun} has no {call}"));
    };
    let reason = match code {
        ERROR_NO_DEVICE => NO_DEVICE.into(),
        _ => format!("{call} answered {code}, {}", driver.explain(code)),
    };
    cannot_start(reason).with_native_code(code.into())
}
