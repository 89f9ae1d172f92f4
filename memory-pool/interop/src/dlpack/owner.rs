//! Owning a DLPack tensor, and passing it over a C boundary in either of its forms.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::{fmt, mem};

use memory_core_handles::internal::ForkStamp;
use memory_core_handles::{Access, Error, ErrorKind, Failed, Result, StreamSet};

use super::abi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor, FLAG_READ_ONLY, VERSION,
};

/// A tensor in DLPack's exchange format, ours or another library's. Dropping it calls its deleter.
///
/// In Python, the pointer of [`into_raw`](Self::into_raw) goes in a capsule named
/// `dltensor_versioned`, and that of [`into_raw_legacy`](Self::into_raw_legacy) in `dltensor`.
///
/// ```
/// use memory_core::{DType, Tensor};
/// use memory_pool::DlpackTensor;
///
/// let tensor = Tensor::new(vec![1.0f32, 2.0, 3.0, 4.0], DType::F32, &[2, 2])?;
/// let for_another_library = DlpackTensor::export(tensor, None)?.into_raw();
///
/// // SAFETY: the pointer is a live `DLManagedTensorVersioned` that nobody else has.
/// let back = unsafe { DlpackTensor::from_raw(for_another_library) }.import(None)?;
/// assert_eq!(back.get::<f32>(&[1, 0])?, 3.0);
/// # Ok::<(), memory_core::Error>(())
/// ```
pub struct DlpackTensor {
    managed: Managed,
    /// What the CPU may do with host or unified memory.
    pub(super) host_access: Access,
    pub(super) streams: StreamSet,
    /// DLPack does not say whether host memory is pinned or shared, so no child may use it.
    pub(super) process: ForkStamp,
}

/// The right to call one deleter.
struct Managed(NonNull<DLManagedTensorVersioned>);

// SAFETY: the structure is only read, and its deleter may be called on any thread.
unsafe impl Send for Managed {}
// SAFETY: as above.
unsafe impl Sync for Managed {}

impl Drop for Managed {
    fn drop(&mut self) {
        let managed = self.0.as_ptr();
        // SAFETY: it is live and ours, and the deleter has its place in every version.
        unsafe { (*managed).deleter.inspect(|delete| delete(managed)) };
    }
}

/// The same for the form without a version.
struct Legacy(NonNull<DLManagedTensor>);

impl Drop for Legacy {
    fn drop(&mut self) {
        let managed = self.0.as_ptr();
        // SAFETY: it is live and ours.
        unsafe { (*managed).deleter.inspect(|delete| delete(managed)) };
    }
}

/// A DLPack structure, and what keeps its pointers valid.
#[repr(C)]
struct Package<H, K> {
    header: H,
    keep: K,
}

/// The deleter of a `Package<H, K>`.
///
/// # Safety
///
/// `header` is null, or comes from `package` with the same types and is not used again.
unsafe extern "C" fn delete<H, K>(header: *mut H) {
    if !header.is_null() {
        // SAFETY: the header is the first field of a leaked package.
        let package = unsafe { Box::from_raw(header.cast::<Package<H, K>>()) };
        // A destructor's panic cannot cross into C, and is no reason to abort the consumer.
        catch_unwind(AssertUnwindSafe(|| drop(package))).unwrap_or_else(mem::forget);
    }
}

fn package<H, K>(header: H, keep: K) -> NonNull<H> {
    NonNull::from(Box::leak(Box::new(Package { header, keep }))).cast()
}

impl DlpackTensor {
    /// # Safety
    ///
    /// With `keep` alive, wherever it is moved, `dl_tensor` meets the duties of `from_raw`.
    pub(super) unsafe fn assemble<K>(
        version: DLPackVersion,
        flags: u64,
        dl_tensor: DLTensor,
        keep: K,
    ) -> Self {
        let header = DLManagedTensorVersioned {
            version,
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(delete::<_, K>),
            flags,
            dl_tensor,
        };
        // SAFETY: the package is new, its deleter matches it, and the caller vouches for the rest.
        unsafe { Self::from_raw(package(header, keep).cast()) }
    }

    /// Takes over a `DLManagedTensorVersioned`. Its producer may go on using the memory, so an
    /// import gives copies but no slices; see [`assume_exclusive`](Self::assume_exclusive).
    ///
    /// # Safety
    ///
    /// - `managed` points to a live structure that is true, and whose deleter nobody else calls.
    /// - The deleter may be called on any thread.
    /// - Every byte from the first element to the last is initialised.
    /// - Device work on it has finished, or is on a stream that is noted on the imported region,
    ///   with [`use_on`](memory_core_handles::RegionExt::use_on), before anything else is done with it.
    pub unsafe fn from_raw(managed: NonNull<c_void>) -> Self {
        Self {
            managed: Managed(managed.cast()),
            host_access: Access::Shared,
            streams: StreamSet::new(),
            process: ForkStamp::now(),
        }
    }

    /// Takes over a `DLManagedTensor`, the form from before DLPack 1.0.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw). This form cannot say that it is read-only, so it may
    /// be imported for writing or passed on only if its memory can be written.
    pub unsafe fn from_raw_legacy(managed: NonNull<c_void>) -> Self {
        let legacy = Legacy(managed.cast());
        // Its strides may be null, which later versions forbid.
        let version = DLPackVersion { major: 1, minor: 0 };
        // SAFETY: the caller vouches for the structure, which lives until `legacy` is dropped.
        unsafe { Self::assemble(version, 0, legacy.0.as_ref().dl_tensor, legacy) }
    }

    /// Lets an import of host memory give slices.
    ///
    /// # Safety
    ///
    /// Until the deleter is called nothing else writes the bytes from the first element to the
    /// last, nor reads them if they are imported for writing.
    #[must_use]
    pub unsafe fn assume_exclusive(mut self) -> Self {
        if self.host_access == Access::Shared {
            self.host_access = Access::Direct;
        }
        self
    }

    /// Gives it up as a `DLManagedTensorVersioned`, whose deleter the receiver calls once.
    #[must_use = "the memory leaks unless the deleter is called"]
    pub fn into_raw(self) -> NonNull<c_void> {
        mem::ManuallyDrop::new(self.managed).0.cast()
    }

    /// Gives it up as a `DLManagedTensor`, for a consumer from before DLPack 1.0. That form cannot
    /// say that memory is read-only, so such a tensor is refused.
    pub fn into_raw_legacy(self) -> Result<NonNull<c_void>, Failed<Self>> {
        match self.writable_header("export a legacy DLPack tensor") {
            Ok(&DLManagedTensorVersioned { dl_tensor, .. }) => {
                let header = DLManagedTensor {
                    dl_tensor,
                    manager_ctx: std::ptr::null_mut(),
                    deleter: Some(delete::<_, Managed>),
                };
                Ok(package(header, self.managed).cast())
            }
            Err(error) => Err(Failed::new(error, Some(self))),
        }
    }

    /// The `(device_type, device_id)` with which Python's `__dlpack_device__` answers.
    pub fn device(&self) -> Result<(i32, i32)> {
        let device = self.header("read a DLPack tensor")?.dl_tensor.device;
        Ok((device.device_type, device.device_id))
    }

    pub(super) fn header(&self, operation: &'static str) -> Result<&DLManagedTensorVersioned> {
        self.process.check(operation)?;
        // SAFETY: it is live, and every version begins with its number.
        let DLPackVersion { major, minor } = unsafe { (*self.managed.0.as_ptr()).version };
        if major != VERSION.major {
            let detail = format!("it has DLPack version {major}.{minor}, and only 1.x is known");
            return Err(Error::new(ErrorKind::Unsupported, operation, detail));
        }
        // SAFETY: it is live, and has the layout of this major version.
        Ok(unsafe { self.managed.0.as_ref() })
    }

    pub(super) fn writable_header(
        &self,
        operation: &'static str,
    ) -> Result<&DLManagedTensorVersioned> {
        let header = self.header(operation)?;
        if header.flags & FLAG_READ_ONLY != 0 {
            let detail = "the tensor is read-only";
            return Err(Error::invalid(operation, detail));
        }
        Ok(header)
    }
}

impl fmt::Debug for DlpackTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tensor = self.header("describe").map(|header| header.dl_tensor);
        f.debug_tuple("DlpackTensor").field(&tensor.ok()).finish()
    }
}
