//! Pinned and unified memory as the host's side of cudarc's copies.
#![allow(unsafe_code)]

use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

/// A slice for which cudarc's copies wait until they are done.
///
/// cudarc takes a plain slice for pageable memory, which the driver is done with when the call
/// returns. A copy of pinned or unified memory goes on after that, and so outlives the borrow.
/// To copy such memory without waiting, use [`Gpu::copy_on`](crate::Gpu::copy_on).
///
/// ```no_run
/// use memory_cuda::{CudarcHostSlice, PinnedStorage, prelude::*};
///
/// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let source = stream.clone_htod(&[1f32, 2.])?;
/// let mut pinned = PinnedStorage::new(8)?;
/// stream.memcpy_dtoh(&source, CudarcHostSlice::new_mut(pinned.as_typed_mut()?))?;
/// assert_eq!(pinned.as_typed::<f32>()?, [1., 2.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[repr(transparent)]
pub struct CudarcHostSlice<T>([T]);

impl<T> CudarcHostSlice<T> {
    /// The source of a copy.
    pub fn new(values: &[T]) -> &Self {
        // SAFETY: the type is transparent, and the borrow is the same.
        unsafe { &*(std::ptr::from_ref(values) as *const Self) }
    }

    /// The destination of a copy.
    pub fn new_mut(values: &mut [T]) -> &mut Self {
        // SAFETY: as in `new`.
        unsafe { &mut *(std::ptr::from_mut(values) as *mut Self) }
    }
}

impl<T> HostSlice<T> for CudarcHostSlice<T> {
    fn len(&self) -> usize {
        self.0.len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        (&self.0, SyncOnDrop::sync_stream(stream))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        (&mut self.0, SyncOnDrop::sync_stream(stream))
    }
}
