//! Calling the driver in a device's primary context.
#![allow(unsafe_code)]

use std::fmt;

use memory_core_handles::{Error, ErrorKind, Result, StorageKind};

use crate::device_info::DeviceInfo;
use crate::driver::{Capabilities, Driver};
use crate::event_pool::EventPool;
use crate::function_table::{CallError, CallResult};
use crate::runtime::{Runtime, watch_for_exit};
use crate::scoped_captures::ScopedCaptures;

/// A device's primary context, which stays for the life of the process.
pub(crate) struct Context {
    pub(crate) runtime: &'static Runtime,
    pub(crate) handle: usize,
    pub(crate) name: String,
    pub(crate) info: DeviceInfo,
    pub(crate) capabilities: Capabilities,
    pub(crate) events: EventPool,
    pub(crate) captures: ScopedCaptures,
}

impl Context {
    pub(crate) fn open(runtime: &'static Runtime, ordinal: u32) -> Result<Self> {
        let driver = runtime.driver;
        let name = format!("{}:{ordinal}", runtime.vendor.name);
        let info = DeviceInfo::read(runtime, ordinal)?;
        let failed = |fault| runtime.error("open a device", fault).with_backend(&name);
        let handle = runtime
            .if_usable(|| driver.retain_context(ordinal))
            .map_err(failed)?;
        let capabilities = runtime
            .with_context(handle, || driver.capabilities(ordinal))
            .map_err(|fault| {
                // SAFETY: it gives back the reference taken above.
                let _ = runtime.if_usable(|| unsafe { driver.release_context(ordinal) });
                failed(fault)
            })?;
        // Making a context can add exit handlers of the driver's.
        watch_for_exit();
        Ok(Self {
            runtime,
            handle,
            name,
            info,
            capabilities,
            events: EventPool::default(),
            captures: ScopedCaptures::default(),
        })
    }

    pub(crate) fn ordinal(&self) -> u32 {
        self.info.ordinal
    }

    pub(crate) fn device_kind(&self) -> StorageKind {
        (self.runtime.vendor.device_kind)(self.ordinal())
    }

    /// Calls the driver inside this context, whatever the thread's own is.
    pub(crate) fn call<T>(&self, work: impl FnOnce(&dyn Driver) -> CallResult<T>) -> CallResult<T> {
        self.runtime
            .with_context(self.handle, || work(self.runtime.driver))
    }

    /// [`call`](Self::call), with a failure turned into an [`Error`].
    pub(crate) fn run<T>(
        &self,
        operation: &'static str,
        work: impl FnOnce(&dyn Driver) -> CallResult<T>,
    ) -> Result<T> {
        self.call(work)
            .map_err(|fault| self.explain(operation, fault))
    }

    /// [`run`](Self::run) with two calls fewer, for work that every capture mode allows: asking
    /// whether a stream captures, and making, recording and queueing a wait for an event.
    pub(crate) fn run_capture_safe<T>(
        &self,
        operation: &'static str,
        work: impl FnOnce(&dyn Driver) -> CallResult<T>,
    ) -> Result<T> {
        let runtime = self.runtime;
        runtime
            .with_current(self.handle, || runtime.if_usable(|| work(runtime.driver)))
            .map_err(|fault| self.explain(operation, fault))
    }

    /// [`call`](Self::call) for a destructor. Returns whether it succeeded.
    pub(crate) fn clean_up(&self, work: impl Fn(&dyn Driver) -> CallResult) -> bool {
        self.runtime.retry_once(|| self.call(&work)).is_ok()
    }

    /// Drops an owner that is likely to call the driver. cudarc's destructors make their context
    /// current and leave it so, which is undone here. Without a usable driver it is leaked.
    pub(crate) fn drop_owner<T>(&self, owner: T) {
        if self.runtime.is_usable() {
            let _ = self.call(|_| {
                drop(owner);
                Ok(())
            });
        } else {
            std::mem::forget(owner);
        }
    }

    /// Fails in a forked child and after the driver has shut down.
    pub(crate) fn check_usable(&self, operation: &'static str) -> Result<()> {
        self.runtime
            .if_usable(|| Ok(()))
            .map_err(|fault| self.explain(operation, fault))
    }

    pub(crate) fn explain(&self, operation: &'static str, fault: CallError) -> Error {
        self.runtime
            .error(operation, fault)
            .with_backend(&self.name)
    }

    pub(crate) fn error(
        &self,
        kind: ErrorKind,
        operation: &'static str,
        detail: impl Into<String>,
    ) -> Error {
        Error::new(kind, operation, detail).with_backend(&self.name)
    }

    /// The error for an argument that this device cannot take.
    pub(crate) fn invalid(&self, operation: &'static str, detail: impl Into<String>) -> Error {
        self.error(ErrorKind::InvalidInput, operation, detail)
    }

    /// Adds the sizes that explain a failed request for the device's memory.
    pub(crate) fn with_sizes(&self, error: Error, requested: usize) -> Error {
        let error = error.with_requested(requested);
        if error.kind() != ErrorKind::OutOfMemory || error.limit().is_some() {
            return error;
        }
        self.with_free_bytes(error, self.call(|driver| driver.free_bytes()).ok())
    }

    /// Adds the device's size and, if `free` is known, how much of it is taken.
    pub(crate) fn with_free_bytes(&self, error: Error, free: Option<usize>) -> Error {
        let total = self.info.total_bytes as usize;
        let error = error.with_limit("the device's memory", total);
        match free {
            Some(free) => error.with_usage(total.saturating_sub(free), 0),
            None => error,
        }
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
