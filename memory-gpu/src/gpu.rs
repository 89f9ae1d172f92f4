//! The public handle to an open device.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use memory_core_handles::{
    Deadline, ErrorKind, Failed, Move, Region, RegionExt, RegionMut, Result, Span, StorageKind,
    Stream,
};

use crate::abi;
use crate::capture_check::enqueue_checked;
use crate::context::Context;
use crate::copies::{self, Copies, is_pageable};
use crate::device_info::DeviceInfo;
use crate::external::ExternalDeviceMemory;
use crate::hints::{Advice, Location};
use crate::ipc::{self, IpcHandle};
use crate::native_stream::NativeStream;
use crate::pinning::PinnedInPlace;
use crate::platform::{Device, Platform};
use crate::stream::{into_stream, native_in};
use memory_core_handles::internal::join_streams;

/// An open GPU: its streams, and what can be done with memory beyond allocating and copying it.
///
/// It is the same type for both vendors. Every call works in the device's primary context, on any
/// thread, and leaves the thread's own context as it was.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gpu(pub(crate) &'static Device);

impl Eq for Gpu {}

/// Opens a device, whose primary context then stays for the life of the process.
pub fn open(platform: &'static Platform, ordinal: u32) -> Result<Gpu> {
    platform.device(ordinal).map(Gpu)
}

impl Gpu {
    /// The device's name, identity and size.
    pub fn info(self) -> &'static DeviceInfo {
        &self.context().info
    }

    /// Makes a stream that does not wait for the default stream.
    pub fn create_stream(self) -> Result<Stream> {
        NativeStream::create(self.context()).map(into_stream)
    }

    /// Wraps a `CUstream` or `hipStream_t` of the application's; null is the default stream. Wrap a
    /// stream once and clone the result, or a pool takes each wrapping for another stream.
    ///
    /// `owner` is dropped when nothing here needs the stream any more. Fails for the per-thread
    /// stream, and for a stream of another device or context.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of this vendor's driver, and stays one for as long as `owner` lives.
    pub unsafe fn wrap_stream(
        self,
        raw: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        // SAFETY: the caller's duties are the same.
        unsafe { NativeStream::wrap(self.context(), raw.expose_provenance(), Box::new(owner)) }
            .map(into_stream)
    }

    /// The `CUstream` or `hipStream_t` behind a stream of this device, valid while `stream` lives.
    /// Call `use_on` for each region that work queued through it touches.
    pub fn raw_stream(self, stream: &Stream) -> Result<*mut c_void> {
        Ok(std::ptr::with_exposed_provenance_mut(
            self.native(stream)?.handle,
        ))
    }

    /// The address at which this device's kernels see a region. For pinned memory it can differ
    /// from the CPU's. Fails for pageable memory and for another vendor's.
    pub fn device_address<R: Region + ?Sized>(self, region: &R) -> Result<usize> {
        const OPERATION: &str = "find a device address";
        let (span, runtime) = (region.span(), self.context().runtime);
        span.check_process(OPERATION)?;
        runtime.record_access(&span);
        match span.kind() {
            StorageKind::Pinned if span.size() == 0 => Ok(span.addr()),
            StorageKind::Pinned => self
                .context()
                .run(OPERATION, |driver| driver.device_address(span.addr())),
            kind if runtime.ordinal_of(kind).is_some() => Ok(span.addr()),
            kind => {
                let detail = format!("this device cannot address {kind:?} memory");
                Err(self.context().invalid(OPERATION, detail))
            }
        }
    }

    /// Queues a copy on `stream`, behind the other streams that use the regions, and does not wait
    /// for it. Both then count as used on `stream`, so reading, writing and reusing them waits.
    ///
    /// One side is this device's memory or its unified memory. Fails for a region that cannot be
    /// held back, such as a `Vec`.
    ///
    /// On a stream that is being captured into a graph, it fails unless a pool's `begin_capture`
    /// has made a scope for the capture. That scope then holds both regions, whatever they are from.
    pub fn copy_on<S, D>(self, stream: &Stream, src: &S, dst: &mut D) -> Result<()>
    where
        S: Region + ?Sized,
        D: RegionMut + ?Sized,
    {
        let (native, src, dst) = (self.native(stream)?, src.span(), dst.span_mut());
        // Sorting the copy takes locks.
        self.context().check_usable("copy")?;
        if src.size() != dst.size() {
            let detail = format!("{src:?} and {dst:?} differ in size");
            return Err(self.context().invalid("copy", detail));
        }
        let step = Move::new(src, dst);
        copies::check_route(self.0, &step)?;
        if is_pageable(&src) {
            // The driver may read it at once, ahead of the stream.
            src.settle(Deadline::NEVER)?;
        }
        let copies = Copies::sort(self.0, &[step])?;
        let mark = || join_streams(stream, &[src, dst]);
        // SAFETY: the route is checked, and once they are marked both regions hold their memory
        // back for the stream.
        enqueue_checked(native, "copy", &[src, dst], mark, |driver| unsafe {
            copies.enqueue(driver, native.handle)
        })
    }

    /// Queues a fill of this device's memory on `stream`, as [`copy_on`](Self::copy_on) does a copy.
    pub fn fill_on<D: RegionMut + ?Sized>(
        self,
        stream: &Stream,
        dst: &mut D,
        byte: u8,
    ) -> Result<()> {
        let (native, dst) = (self.native(stream)?, dst.span_mut());
        if self.context().runtime.ordinal_of(dst.kind()) != Some(self.context().ordinal()) {
            let detail = format!("{:?} is not this device's memory", dst.kind());
            return Err(self.context().invalid("fill", detail));
        }
        let mark = || join_streams(stream, &[dst]);
        // SAFETY: it is this device's memory, which the marked region holds back for the stream.
        enqueue_checked(native, "fill", &[dst], mark, |_| unsafe {
            copies::fill(self.context().runtime, dst, byte, native.handle)
        })
    }

    /// Lets [`copy_on`](Self::copy_on), [`fill_on`](Self::fill_on), [`prefetch`](Self::prefetch)
    /// and cudarc's copies of a view go into the capture that `stream` is in now, with no scope to
    /// hold their memory. Call it for each stream of the capture. Fails if `stream` is in none.
    ///
    /// # Safety
    ///
    /// Every region that those calls use on `stream` during this capture stays alive, and is not
    /// borrowed as a slice, from each launch of the graph until that launch has finished.
    pub unsafe fn allow_unscoped_capture(self, stream: &Stream) -> Result<()> {
        let native = self.native(stream)?;
        let id = native.capture_id()?.ok_or_else(|| {
            (self.context()).invalid("allow a capture", "the stream is not being captured")
        })?;
        native.set_unscoped_capture(id);
        Ok(())
    }

    /// Lets this device's kernels and copies reach the memory of `peer` directly, for the life of
    /// the process. Without it a copy between the two works, but passes through host memory.
    ///
    /// It does not cover the driver's own pool. Fails if the hardware has no such path.
    pub fn enable_peer_access(self, peer: Self) -> Result<()> {
        const OPERATION: &str = "enable peer access";
        let (context, peer, access) = (self.context(), peer.context(), &peer.0.peers);
        if context == peer {
            return Ok(());
        }
        let enabled = std::ptr::eq(context.runtime, peer.runtime)
            // SAFETY: both contexts are retained, and of one driver.
            && context.run(OPERATION, |driver| unsafe {
                driver.enable_peer(context.ordinal(), peer.ordinal(), peer.handle)
            })?;
        if !enabled {
            let detail = format!("there is no direct path to {peer:?}");
            return Err(context.error(ErrorKind::Unsupported, OPERATION, detail));
        }
        access.grant(peer, context.ordinal())
    }

    /// Returns the idle memory of the driver's stream-ordered pool to the device. Memory that was
    /// freed on a stream is idle once that stream has been waited for.
    ///
    /// This also happens by itself when the device has no room for another kind of allocation.
    pub fn trim_driver_pool(self) -> Result<()> {
        self.context()
            .run("trim", |driver| self.0.driver_pool.trim(driver))
    }

    /// Lets the driver's stream-ordered pool keep up to `bytes`, live memory included, when a
    /// stream or a fence is waited for. The driver's default is 0, with which every wait gives back
    /// all idle memory; `usize::MAX` keeps it all.
    ///
    /// It sets the release threshold of the device's current pool, for the whole process.
    pub fn set_driver_pool_release_threshold(self, bytes: usize) -> Result<()> {
        const OPERATION: &str = "set the release threshold";
        if !self.context().capabilities.driver_pool {
            let detail = "this device or its driver has no stream-ordered pool";
            return Err(self
                .context()
                .error(ErrorKind::Unsupported, OPERATION, detail));
        }
        self.context().run(OPERATION, |driver| {
            driver.set_pool_release_threshold(self.context().ordinal(), bytes as u64)
        })
    }

    /// Queues on `stream` a migration of unified memory, which then counts as used on that stream.
    /// A capture needs a scope, as for [`copy_on`](Self::copy_on).
    pub fn prefetch<R: Region + ?Sized>(
        self,
        stream: &Stream,
        region: &R,
        to: Location,
    ) -> Result<()> {
        let (span, native) = (region.span(), self.native(stream)?);
        self.check_unified("prefetch", &span, to)?;
        if span.size() == 0 {
            return Ok(());
        }
        let mark = || region.use_on(stream);
        // SAFETY: the marked region is held back for the stream, and a migration changes no byte.
        enqueue_checked(native, "prefetch", &[span], mark, |driver| unsafe {
            driver.prefetch(span.addr(), span.size(), to, native.handle)
        })
    }

    /// Tells the driver how unified memory will be used.
    pub fn advise<R: Region + ?Sized>(self, region: &R, advice: Advice) -> Result<()> {
        let span = region.span();
        let place = abi::advice_code(advice).1.unwrap_or(Location::Host);
        self.check_unified("advise", &span, place)?;
        if span.size() == 0 {
            return Ok(());
        }
        // SAFETY: the region is alive during the call, and advice changes no byte.
        self.context().run("advise", |driver| unsafe {
            driver.advise(span.addr(), span.size(), advice)
        })
    }

    /// Wraps `size` bytes of this device's memory, and keeps `owner` alive with them. Fails if the
    /// driver says that the first or the last byte is not this device's.
    ///
    /// # Safety
    ///
    /// The whole range stays allocated until the result is dropped. Until then other code uses it
    /// only on streams that were passed to `use_on`, or while nothing here does.
    pub unsafe fn external(
        self,
        address: usize,
        size: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<ExternalDeviceMemory> {
        const OPERATION: &str = "wrap device memory";
        let is_here = |address| {
            let owner = self
                .context()
                .run(OPERATION, |driver| driver.owner_of(address));
            owner.map(|device| device == Some(self.context().ordinal()))
        };
        let fits = match address.checked_add(size) {
            Some(end) => size == 0 || (is_here(address)? && is_here(end - 1)?),
            None => false,
        };
        if !fits {
            let detail = format!("{size} bytes at {address:#x} are not this device's memory");
            return Err(self.context().invalid(OPERATION, detail));
        }
        // SAFETY: the caller's duties are the same.
        Ok(unsafe { ExternalDeviceMemory::new(self.0, address, size, owner) })
    }

    /// Page-locks any host region without moving it, so that copies to and from it are
    /// asynchronous and run at full speed. A failure gives the region back.
    ///
    /// The region is owned, since a borrow could be forgotten and the memory freed while locked.
    /// A driver may refuse one that shares a page with another that is pinned.
    pub fn pin<R: RegionMut + 'static>(self, region: R) -> Result<PinnedInPlace<R>, Failed<R>> {
        PinnedInPlace::new(self.context(), region)
    }

    /// Waits for the streams that use `region`, and returns a handle by which another process can
    /// [`open_shared`](Self::open_shared) it.
    ///
    /// The region is this device's memory, from a `shareable` backend or a pool on one. The other
    /// process can reach the whole allocation around it, such as a pool's chunk.
    ///
    /// # Safety
    ///
    /// The caller keeps the region alive until every other process has closed it, and makes sure
    /// that no process writes it while another uses it.
    pub unsafe fn share<R: Region + ?Sized>(self, region: &R) -> Result<IpcHandle> {
        ipc::export(self.context(), region.span())
    }

    /// Opens memory that another process has shared. Dropping the result closes it.
    ///
    /// # Safety
    ///
    /// The handle is unchanged, and its maker keeps the duties of [`share`](Self::share). Nothing
    /// writes the range while it is used through another opening.
    pub unsafe fn open_shared(self, handle: &IpcHandle) -> Result<ExternalDeviceMemory> {
        // SAFETY: the caller's duties are the same.
        let (address, import) = unsafe { self.0.imports.open(self.context(), handle) }?;
        // SAFETY: the range lies in the import, which stays open for as long as its owner lives.
        Ok(unsafe { ExternalDeviceMemory::new(self.0, address, handle.size(), import) })
    }

    fn check_unified(
        self,
        operation: &'static str,
        span: &Span<'_>,
        place: Location,
    ) -> Result<()> {
        let (runtime, kind) = (self.context().runtime, span.kind());
        if runtime.ordinal_of(kind).map(runtime.vendor.unified_kind) != Some(kind) {
            let detail = format!("{kind:?} is not this vendor's unified memory");
            return Err(self.context().invalid(operation, detail));
        }
        match place {
            Location::Device(ordinal) => self.0.platform.device(ordinal).map(drop),
            Location::Host => Ok(()),
        }
    }

    pub(crate) fn native(self, stream: &Stream) -> Result<&Arc<NativeStream>> {
        const OPERATION: &str = "use a stream";
        let (context, detail) = (self.context(), "the stream is not this device's");
        context.check_usable(OPERATION)?;
        native_in(context, stream).ok_or_else(|| context.invalid(OPERATION, detail))
    }

    fn context(self) -> &'static Context {
        self.0.context
    }
}
