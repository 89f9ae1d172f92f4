//! Our memory in cudarc's copies and kernel launches.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{CUdeviceptr, CUresult, cuCtxGetDevice};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg,
    SyncOnDrop, result,
};
use memory_core_handles::internal::join_streams;
use memory_core_handles::{Deadline, Error, Region, RegionMut, Result, Span, StorageKind, Stream};
use memory_gpu::{Gpu, has_scoped_capture, hold_for_graph, streams_of_context};

/// A stream of cudarc's that is also one of ours. Make one for each stream, and clone it.
///
/// ```no_run
/// use memory_cuda::{CudaBackend, CudarcStream, prelude::*};
///
/// let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let both = CudarcStream::new(theirs.clone())?;
///
/// let memory = Memory::new(CudaBackend::device(0)?);
/// let mut block = memory.alloc_with(Request::array::<f32>(3)?.on_stream(both.stream()))?;
/// theirs.memcpy_htod(&[1f32, 2., 3.], &mut both.view_mut(&mut block)?)?;
/// assert_eq!(theirs.clone_dtoh(&both.view::<f32>(&block)?)?, [1., 2., 3.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct CudarcStream {
    gpu: Gpu,
    ours: Stream,
    theirs: Arc<CudaStream>,
}

impl CudarcStream {
    /// Fails for the per-thread stream, and for a stream outside the primary context.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let gpu = crate::open(stream.context().ordinal() as u32)?;
        if !stream.context().is_primary() {
            return Err(refusal(
                "wrap a stream",
                "the stream is not of the primary context".into(),
            ));
        }
        // SAFETY: cudarc keeps the handle valid for as long as the `Arc` lives.
        let ours = unsafe { gpu.wrap_stream(stream.cu_stream().cast(), stream.clone()) }?;
        Ok(Self {
            gpu,
            ours,
            theirs: stream,
        })
    }

    /// The stream as requests, pools and `use_on` know it.
    pub fn stream(&self) -> &Stream {
        &self.ours
    }

    /// A region of this device's memory, or of unified memory, as values for cudarc to read.
    ///
    /// The stream is put behind the others that use the region, and the region counts as used on it.
    pub fn view<'a, T: Pod>(
        &'a self,
        region: &'a (impl Region + ?Sized),
    ) -> Result<CudarcView<'a, T>> {
        self.over(region.span())
    }

    /// [`view`](Self::view), for writing too.
    pub fn view_mut<'a, T: Pod>(
        &'a self,
        region: &'a mut (impl RegionMut + ?Sized),
    ) -> Result<CudarcViewMut<'a, T>> {
        self.over(region.span_mut()).map(CudarcViewMut)
    }

    fn over<'a, T: Pod>(&'a self, span: Span<'a>) -> Result<CudarcView<'a, T>> {
        let (here, element) = (self.gpu.info().ordinal, size_of::<T>());
        if span.kind() != StorageKind::Device(here)
            && !matches!(span.kind(), StorageKind::Unified(_))
        {
            return Err(refusal(
                "take a view",
                format!("{span:?} are not memory of device {here}"),
            ));
        }
        if element == 0
            || !span.size().is_multiple_of(element)
            || !span.addr().is_multiple_of(align_of::<T>())
        {
            let detail = format!(
                "{span:?} are not whole, aligned values of {}",
                std::any::type_name::<T>()
            );
            return Err(refusal("take a view", detail));
        }
        join_streams(&self.ours, &[span])?;
        Ok(CudarcView {
            address: span.addr() as CUdeviceptr,
            len: span.size() / element,
            span,
            home: self,
            values: PhantomData,
        })
    }
}

fn refusal(operation: &'static str, detail: String) -> Error {
    Error::invalid(operation, detail).with_backend("cuda")
}

/// Borrowed memory that cudarc can read: a source of its copies, and a kernel argument.
///
/// A copy on the view's stream is asynchronous. One on another stream of the device works too, but
/// blocks until it is done. cudarc does not tell a source which stream of another device reads it,
/// so from then on whatever waits for the region waits for all of that device. Nor does it tell an
/// argument where it is launched: use the view's stream, or `use_on` the other one.
///
/// In a graph capture, the capture's scope holds the region. If there is no scope, cudarc is given
/// a null pointer for a copy, which fails.
#[derive(Debug)]
pub struct CudarcView<'a, T> {
    address: CUdeviceptr,
    len: usize,
    span: Span<'a>,
    home: &'a CudarcStream,
    values: PhantomData<&'a [T]>,
}

/// A [`CudarcView`] that cudarc can write too. The region cannot be touched while it lives:
///
/// ```compile_fail,E0502
/// # use memory_cuda::{CudarcStream, prelude::*};
/// fn race(stream: &CudarcStream, block: &mut Block) {
///     let view = stream.view_mut::<u8>(block);
///     block.read_at(0, &mut [0u8]);
///     drop(view);
/// }
/// ```
#[derive(Debug)]
pub struct CudarcViewMut<'a, T>(CudarcView<'a, T>);

impl<T> DeviceSlice<T> for CudarcView<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.home.theirs
    }
}

impl<T> CudarcView<'_, T> {
    /// A launch is unsafe, so its caller answers for a capture that has no scope.
    fn hold_for_launch(&self) {
        if has_scoped_capture(self.home.gpu) {
            let _ = hold_for_graph(self.home.gpu, &self.home.ours, self.span);
        }
    }

    /// Holds the region for work that names the view's own stream. `None` if it cannot be held.
    fn hold_for_copy(&self) -> Option<()> {
        let home = self.home;
        hold_for_graph(home.gpu, &home.ours, self.span).ok()?;
        // For a copy to another device, cudarc names the source's stream but runs the copy on one of
        // the destination's. All that shows of this is the thread's current context.
        let current = result::ctx::get_current().ok()?;
        if let Some(reader) = current.filter(|&it| it != home.theirs.context().cu_ctx()) {
            let mut device = 0;
            // SAFETY: it writes to a local.
            unsafe { cuCtxGetDevice(&raw mut device) }.result().ok()?;
            let gpu = crate::open(device.cast_unsigned()).ok()?;
            (self.span.streams()?).insert(streams_of_context(gpu, reader.addr())?);
        }
        Some(())
    }
}

/// There is no way to return an error, so the copy is made to fail, and cudarc is told.
fn null_pointer(stream: &CudaStream) -> (CUdeviceptr, SyncOnDrop<'_>) {
    let error = DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE);
    stream.context().record_err::<()>(Err(error));
    (0, SyncOnDrop::Sync(None))
}

impl<T> DevicePtr<T> for CudarcView<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let after = if *stream == *self.home.theirs {
            self.hold_for_copy().map(|()| SyncOnDrop::Sync(None))
        } else {
            // A borrowed stream cannot be noted in the region, so its work is fenced on both sides.
            // If it is being captured, the second wait invalidates the capture.
            let before = self.home.ours.synchronize(Deadline::NEVER);
            before.ok().map(|()| SyncOnDrop::sync_stream(stream))
        };
        after.map_or_else(|| null_pointer(stream), |after| (self.address, after))
    }
}

impl<T> DeviceSlice<T> for CudarcViewMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream()
    }
}

impl<T> DevicePtr<T> for CudarcViewMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for CudarcViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        // Another device may have read the region through this view.
        let view = &self.0;
        match join_streams(&view.home.ours, &[view.span]) {
            Ok(()) => view.device_ptr(stream),
            Err(_) => null_pointer(stream),
        }
    }
}

// SAFETY: the argument is a device pointer, stored in a view that outlives the launch call.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudarcView<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b CudarcView<'_, T>) -> &mut Self {
        view.hold_for_launch();
        self.arg(&view.address)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudarcViewMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut CudarcViewMut<'_, T>) -> &mut Self {
        view.0.hold_for_launch();
        self.arg(&view.0.address)
    }
}
