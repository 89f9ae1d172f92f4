//! The driver's own stream-ordered pool.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use memory_core_handles::{ErrorKind, Result, Stream};

use crate::context::Context;
use crate::driver::{Cause, Driver};
use crate::function_table::CallResult;
use crate::native_stream::NativeStream;
use crate::once::get_or_try_init;
use crate::stream::native_in;
use memory_core_handles::internal::{follow_all, wait_for_streams};

/// What is kept here about a device's pool, which the application may use too.
pub(crate) struct DriverPool {
    context: &'static Context,
    /// For allocations and frees that name no stream. It gets no other work, so waiting for it
    /// does not wait for anyone's copies.
    stream: OnceLock<Arc<NativeStream>>,
    /// Whether the pool has ever been seen to hold memory. It is never cleared, so that a thread
    /// that was refused tries again even if another has trimmed the pool meanwhile.
    has_held_memory: AtomicBool,
}

impl DriverPool {
    pub(crate) fn new(context: &'static Context) -> Self {
        Self {
            context,
            stream: OnceLock::new(),
            has_held_memory: AtomicBool::new(false),
        }
    }

    fn stream(&self) -> Result<&NativeStream> {
        get_or_try_init(&self.stream, || NativeStream::create(self.context)).map(|it| &**it)
    }

    /// Allocates for later work on `stream`, or without one of this device for any work.
    pub(crate) fn allocate(&self, size: usize, stream: Option<&Stream>) -> Result<usize> {
        if let Some(native) = stream.and_then(|stream| native_in(self.context, stream)) {
            // SAFETY: the stream is alive and of this context, and the free follows the allocation.
            let base = self.context.run("allocate", |driver| unsafe {
                if driver.is_capturing(native.handle)? {
                    return Ok(None);
                }
                let base = driver.allocate_on(size, native.handle)?;
                // Another thread may have begun a capture meanwhile.
                let is_captured = driver.is_capturing(native.handle);
                if is_captured != Ok(false) {
                    let _ = driver.free_on(base, native.handle);
                }
                Ok((!is_captured?).then_some(base))
            })?;
            return base.ok_or_else(|| {
                let detail = "during a capture the memory would belong to the graph";
                (self.context).error(ErrorKind::Unsupported, "allocate", detail)
            });
        }
        let stream = self.stream()?.handle;
        // SAFETY: the stream is alive and of this context, and the free follows the allocation on it.
        self.context.run("allocate", |driver| unsafe {
            let base = driver.allocate_on(size, stream)?;
            // The memory is usable elsewhere only once the stream has reached the allocation.
            let reached = driver.synchronize_stream(stream);
            reached.map(|()| base).inspect_err(|_| {
                let _ = driver.free_on(base, stream);
            })
        })
    }

    /// Frees behind every stream without waiting, if one of them is this device's.
    ///
    /// # Safety
    ///
    /// `base` is live memory from [`allocate`](Self::allocate), which nothing uses but
    /// the work on `streams`.
    pub(crate) unsafe fn free(&self, base: usize, streams: &[Stream]) {
        let free = |on: &NativeStream| {
            // SAFETY: the caller gives the memory up, and each use below puts `on` behind its users.
            self.context
                .clean_up(|driver| unsafe { driver.free_on(base, on.handle) })
        };
        let local = streams
            .iter()
            .find_map(|stream| Some((stream, native_in(self.context, stream)?)));
        if let Some((stream, native)) = local
            && native.is_capturing().is_ok_and(|capturing| !capturing)
            && follow_all(stream, streams).is_ok()
        {
            free(native);
        } else if wait_for_streams(streams) {
            let _ = self.stream().or_else(|_| self.stream()).map(free);
        }
    }

    /// Returns the pool's idle memory to the device. The context is entered.
    pub(crate) fn trim(&self, driver: &dyn Driver) -> CallResult {
        // The driver counts memory as in use until the host has seen its free complete.
        if let Some(stream) = self.stream.get() {
            // SAFETY: the stream is alive.
            unsafe { driver.synchronize_stream(stream.handle) }?;
        }
        driver.trim_pool(self.context.ordinal())
    }

    /// Trims the pool for a request that was refused. Returns whether that may have made room.
    fn reclaim(&self, driver: &dyn Driver) -> bool {
        let has_held_memory = &self.has_held_memory;
        let reclaim = || {
            if !has_held_memory.load(Ordering::SeqCst) {
                if driver.pool_reserved_bytes(self.context.ordinal())? == 0 {
                    return Ok(has_held_memory.load(Ordering::SeqCst));
                }
                has_held_memory.store(true, Ordering::SeqCst);
            }
            self.trim(driver).map(|()| true)
        };
        self.context.capabilities.driver_pool && self.context.runtime.if_usable(reclaim) == Ok(true)
    }

    /// Calls `allocate` inside the context, and again after a trim if the device has no room.
    pub(crate) fn allocate_or_trim<T>(
        &self,
        driver: &dyn Driver,
        allocate: impl Fn() -> CallResult<T>,
    ) -> CallResult<T> {
        self.context.runtime.if_usable(&allocate).or_else(|fault| {
            let is_full = self.context.runtime.cause(fault) == Cause::OutOfMemory;
            if is_full && self.reclaim(driver) {
                allocate()
            } else {
                Err(fault)
            }
        })
    }

    /// The device's free memory, after a trim if it was less than `needed`.
    pub(crate) fn free_bytes_for(&self, operation: &'static str, needed: usize) -> Result<usize> {
        self.context
            .run(operation, |driver| match driver.free_bytes()? {
                free if free < needed && self.reclaim(driver) => driver.free_bytes(),
                free => Ok(free),
            })
    }
}
