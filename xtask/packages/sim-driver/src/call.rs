//! What every entry point passes through: counting, injected faults, shutdown, forks and the lock.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::process;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, OnceLock};

use crate::cards::Vendor;
use crate::error::{Error, Result};
use crate::model::{CaptureMode, Clock, Driver};
use crate::pose::POSE;
use crate::report::{self, refuse};
use crate::{control, os};

static NVIDIA: LazyLock<Mutex<Driver>> = LazyLock::new(|| Driver::new(Vendor::Nvidia).into());
static AMD: LazyLock<Mutex<Driver>> = LazyLock::new(|| Driver::new(Vendor::Amd).into());
/// Signalled, for each vendor, when a host function returns: nothing else can hold a stream up.
static PROGRESS: [Condvar; 2] = [Condvar::new(), Condvar::new()];
/// For each vendor, the process that first called it.
static OWNER: [OnceLock<u32>; 2] = [OnceLock::new(), OnceLock::new()];
static EXITED: [AtomicBool; 2] = [AtomicBool::new(false), AtomicBool::new(false)];

thread_local! {
    pub(crate) static LAST_HIP_ERROR: Cell<c_int> = const { Cell::new(0) };
    pub(crate) static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// One vendor's driver, locked.
pub(crate) struct Call(Option<MutexGuard<'static, Driver>>);

impl Call {
    pub(crate) fn lock(vendor: Vendor) -> Self {
        let driver = if vendor == Vendor::Nvidia {
            &NVIDIA
        } else {
            &AMD
        };
        Self(Some(driver.lock().expect("a panic in the driver aborts")))
    }

    /// Blocks until all the work in `clock` has run.
    pub(crate) fn wait(&mut self, clock: &Clock) {
        while !self.advance(clock) {
            let progress = &PROGRESS[self.vendor as usize];
            self.0 = self.0.take().and_then(|guard| progress.wait(guard).ok());
        }
    }

    pub(crate) fn wake_waiters(&self) {
        PROGRESS[self.vendor as usize].notify_all();
    }
}

impl Deref for Call {
    type Target = Driver;
    fn deref(&self) -> &Driver {
        self.0.as_ref().expect("locked except while waiting")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Driver {
        self.0.as_mut().expect("locked except while waiting")
    }
}

/// Runs the body of the entry point `name` and gives its result code.
pub(crate) fn enter(name: &'static str, body: impl FnOnce(&mut Call) -> Result) -> c_int {
    let vendor = if name.starts_with("hip") {
        Vendor::Amd
    } else {
        Vendor::Nvidia
    };
    let outcome = admit(vendor, name).and_then(|mut call| {
        // HIP starts itself; CUDA has to be asked.
        match vendor {
            Vendor::Nvidia if POSE.stub => Err(Error::StubLibrary),
            _ if name.ends_with("GetVersion") => Ok(()),
            Vendor::Nvidia if !call.initialised && name != "cuInit" => Err(Error::NotInitialized),
            _ if call.devices.is_empty() => Err(Error::NoDevice),
            _ => Ok(()),
        }?;
        call.check_fault(name)?;
        let outcome = body(&mut call);
        // A wait or a query can be what runs the kernel that faults.
        call.check_fault(name).and(outcome)
    });
    let Err(error) = outcome else { return 0 };
    if vendor == Vendor::Amd && error != Error::NotReady {
        LAST_HIP_ERROR.set(error as c_int);
    }
    error as c_int
}

fn admit(vendor: Vendor, name: &'static str) -> Result<Call> {
    report::ENTRY.set(name);
    let owner = OWNER[vendor as usize].get_or_init(|| {
        // The real drivers also tear themselves down from a handler set at first use.
        os::atexit(if vendor == Vendor::Nvidia {
            nvidia_exits
        } else {
            amd_exits
        });
        process::id()
    });
    if *owner != process::id() {
        return Err(refuse(Error::NotInitialized, "called in a forked child"));
    }
    if EXITED[vendor as usize].load(SeqCst) {
        return Err(refuse(
            Error::Deinitialized,
            "called after the driver shut down",
        ));
    }
    if IN_HOST_FUNCTION.get() {
        let error = if vendor == Vendor::Nvidia {
            Error::NotPermitted
        } else {
            Error::NotSupported
        };
        return Err(refuse(error, "called from a host function"));
    }
    control::count(name)?;
    let mut call = Call::lock(vendor);
    call.run_at_random();
    if let Some((_, stream)) = (call.capture_before).take_if(|(part, _)| name.contains(&**part)) {
        call.begin_capture(stream, CaptureMode::Relaxed)?;
    }
    Ok(call)
}

extern "C" fn nvidia_exits() {
    exit(Vendor::Nvidia);
}

extern "C" fn amd_exits() {
    exit(Vendor::Amd);
}

fn exit(vendor: Vendor) {
    EXITED[vendor as usize].store(true, SeqCst);
    if OWNER[vendor as usize].get() == Some(&process::id()) {
        Call::lock(vendor)
            .live_memory()
            .iter()
            .for_each(|leak| report::leak(leak));
    }
}
