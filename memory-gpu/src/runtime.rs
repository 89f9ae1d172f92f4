//! A started driver: whether it may still be called, and what its failures mean.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use memory_core_handles::internal::ForkStamp;
use memory_core_handles::{Error, ErrorKind, Result, Span, StorageKind};
use scopeguard::defer;

use crate::allocation_map::AllocationMap;
use crate::driver::{Cause, Driver, Vendor};
use crate::function_table::{CallError, CallResult};

static EXITING: AtomicBool = AtomicBool::new(false);

/// The error for a call that was not made, because the driver can no longer be used.
const NOT_CALLED: CallError = CallError {
    call: "",
    code: None,
};

/// Exit handlers run newest first, so this one runs before any that the driver has so far.
pub(crate) fn watch_for_exit() {
    extern "C" fn note_exit() {
        EXITING.store(true, Ordering::Release);
    }
    // SAFETY: the handler only sets an atomic.
    unsafe { libc::atexit(note_exit) };
}

/// An initialised driver, with the allocations that it has made on all devices.
pub struct Runtime {
    pub(crate) driver: &'static dyn Driver,
    pub(crate) vendor: &'static Vendor,
    allocations: AllocationMap,
    pub(crate) fork_stamp: ForkStamp,
    shut_down: AtomicBool,
}

impl Runtime {
    pub(crate) fn new(driver: &'static dyn Driver) -> Self {
        watch_for_exit();
        Self {
            driver,
            vendor: driver.vendor(),
            allocations: AllocationMap::default(),
            fork_stamp: ForkStamp::now(),
            shut_down: AtomicBool::new(false),
        }
    }

    /// The live allocations. Fails where the driver can no longer be used.
    pub fn allocations(&self) -> Result<&AllocationMap> {
        self.query("list memory", || Ok(&self.allocations))
    }

    /// Makes a driver call that needs no context, unless the driver can no longer be used.
    pub fn query<T>(
        &self,
        operation: &'static str,
        call: impl FnOnce() -> CallResult<T>,
    ) -> Result<T> {
        self.if_usable(call)
            .map_err(|fault| self.error(operation, fault).with_backend(self.vendor.name))
    }

    /// The device that `kind` belongs to, if it is this vendor's.
    pub(crate) fn ordinal_of(&self, kind: StorageKind) -> Option<u32> {
        use StorageKind::{Device, RocmDevice, RocmManaged, Unified};
        let (Device(n) | Unified(n) | RocmDevice(n) | RocmManaged(n)) = kind else {
            return None;
        };
        (kind == (self.vendor.device_kind)(n) || kind == (self.vendor.unified_kind)(n)).then_some(n)
    }

    /// The device that holds `span`, unless the CPU can address it.
    pub(crate) fn owner_of(&self, span: &Span<'_>) -> Option<u32> {
        self.ordinal_of(span.kind())
            .filter(|_| !span.access().is_addressable())
    }

    /// Updates the time of the last access to `span`, for a vendor that reports it.
    pub(crate) fn record_access(&self, span: &Span<'_>) {
        if self.vendor.records_access && span.kind() != StorageKind::System && self.is_usable() {
            self.allocations.touch(span.addr(), span.size());
        }
    }

    /// The live allocations, for a caller that has checked [`is_usable`](Self::is_usable).
    pub(crate) fn allocations_unchecked(&self) -> &AllocationMap {
        &self.allocations
    }

    /// Whether the driver may be called. If not, neither may a lock be taken: in a forked child
    /// its holder may not exist.
    pub(crate) fn is_usable(&self) -> bool {
        !(self.fork_stamp.is_inherited()
            || EXITING.load(Ordering::Acquire)
            || self.shut_down.load(Ordering::Acquire))
    }

    /// Makes `call` unless the driver can no longer be used, and clears the error that it may leave.
    pub(crate) fn if_usable<T>(&self, call: impl FnOnce() -> CallResult<T>) -> CallResult<T> {
        if !self.is_usable() {
            return Err(NOT_CALLED);
        }
        call().inspect_err(|&fault| match self.cause(fault) {
            Cause::ShutDown => self.shut_down.store(true, Ordering::Release),
            _ => self.driver.clear_last_error(),
        })
    }

    /// Runs `work` with the retained `context` current and the thread's capture mode relaxed. In
    /// the default mode an allocation or a poll would break a graph capture on any thread.
    pub(crate) fn with_context<T>(
        &self,
        context: usize,
        work: impl FnOnce() -> CallResult<T>,
    ) -> CallResult<T> {
        self.with_current(context, || self.with_relaxed_mode(work))
    }

    /// The half of [`with_context`](Self::with_context) that sets the capture mode.
    pub(crate) fn with_relaxed_mode<T>(
        &self,
        work: impl FnOnce() -> CallResult<T>,
    ) -> CallResult<T> {
        let swap =
            |mode| self.retry_once(|| self.if_usable(|| self.driver.swap_capture_mode(mode)));
        let mode = swap(None);
        // Deferred, because `work` can drop an owner whose destructor panics.
        defer! { _ = mode.and_then(|mode| swap(Some(mode))) }
        self.if_usable(work)
    }

    /// Runs `work` with the retained `context` current, and leaves the thread as it was.
    pub(crate) fn with_current<T>(
        &self,
        context: usize,
        work: impl FnOnce() -> CallResult<T>,
    ) -> CallResult<T> {
        // SAFETY: callers hold a reference to the context.
        let previous = self.if_usable(|| unsafe { self.driver.enter(context) })?;
        // SAFETY: it undoes the `enter` above.
        let leave = || self.if_usable(|| unsafe { self.driver.leave(context, previous) });
        // A failure to leave does not undo the work, so it is not reported.
        defer! { _ = self.retry_once(leave) }
        work()
    }

    /// Repeats a failed call once. It is for calls whose failure cannot be reported or leaks memory.
    pub(crate) fn retry_once<T>(&self, call: impl Fn() -> CallResult<T>) -> CallResult<T> {
        call().or_else(|fault| {
            if matches!(self.cause(fault), Cause::ShutDown | Cause::Lost) {
                Err(fault)
            } else {
                call()
            }
        })
    }

    /// Whether `fault` means that no work of that context touches this process's memory any more.
    /// A driver that is shutting down gives no answers, but the device goes on with its work.
    pub(crate) fn has_stopped(&self, fault: CallError) -> bool {
        self.cause(fault) == Cause::Lost || self.fork_stamp.is_inherited()
    }

    pub(crate) fn cause(&self, fault: CallError) -> Cause {
        match fault.code {
            Some(code) => self.driver.cause(code),
            None if fault == NOT_CALLED => Cause::ShutDown,
            None => Cause::Unsupported,
        }
    }

    pub(crate) fn error(&self, operation: &'static str, fault: CallError) -> Error {
        let cause = self.cause(fault);
        let kind = match cause {
            Cause::OutOfMemory => ErrorKind::OutOfMemory,
            Cause::Invalid => ErrorKind::InvalidInput,
            Cause::Unsupported => ErrorKind::Unsupported,
            Cause::ShutDown => ErrorKind::Unavailable,
            Cause::Lost | Cause::Other => ErrorKind::Device,
        };
        let detail = match fault.code {
            _ if self.fork_stamp.is_inherited() => {
                "a forked child cannot use its parent's driver".into()
            }
            _ if cause == Cause::ShutDown => "the driver has shut down".into(),
            None => format!("the driver is too old: it has no {}", fault.call),
            Some(code) => format!(
                "{} answered {code}, {}",
                fault.call,
                self.driver.explain(code)
            ),
        };
        let error = Error::new(kind, operation, detail);
        match fault.code {
            Some(code) => error.with_native_code(code.into()),
            None => error,
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.vendor.name)
    }
}
