//! The Python side of DLPack: the arguments of `__dlpack__`, and its capsule.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use memory_core::{DType, Region, Result, StorageKind, Tensor};
use memory_pool::DlpackTensor;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::foreign_work::Consumer;
use crate::region::SharedRegion;

const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";

// The device types of `dlpack.h`.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const ROCM: i32 = 10;

pub(crate) fn device(region: &SharedRegion) -> PyResult<(i32, i32)> {
    match region.span().kind() {
        StorageKind::System | StorageKind::Pinned => Ok((CPU, 0)),
        StorageKind::Device(ordinal) => Ok((CUDA, ordinal.cast_signed())),
        StorageKind::RocmDevice(ordinal) => Ok((ROCM, ordinal.cast_signed())),
        _ => Err(PyBufferError::new_err(
            "DLPack cannot describe memory on disk; use `read` and `write`",
        )),
    }
}

/// Reads `stream` as the array API standard defines it for each device.
fn consumer(device_type: i32, stream: Option<i64>) -> PyResult<Consumer> {
    match (device_type, stream) {
        (_, None) | (CUDA, Some(1)) | (ROCM, Some(0)) => Ok(Consumer::DefaultStream),
        (_, Some(-1)) | (CUDA, Some(2..)) | (ROCM, Some(3..)) => Ok(Consumer::Unknown),
        (_, Some(stream)) => Err(PyValueError::new_err(format!(
            "DLPack does not allow the stream {stream} on device type {device_type}"
        ))),
    }
}

pub(crate) fn export(
    py: Python<'_>,
    region: SharedRegion,
    stream: Option<i64>,
    is_versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let consumer = consumer(device(&region)?.0, stream)?;
    if region.is_read_only() && !is_versioned {
        return Err(PyBufferError::new_err(
            "the buffer is read-only, which DLPack can say only from version 1.0",
        ));
    }
    region.settle(py)?;
    let tensor = match region.has_gpu() {
        true => py.detach(|| as_bytes(&region)),
        false => as_bytes(&region),
    };
    let tensor = tensor.or_raise()?;
    region.note_consumer(consumer).or_raise()?;
    let (managed, name) = match is_versioned {
        true => (tensor.into_raw(), VERSIONED),
        false => (
            tensor.into_raw_legacy().map_err(Into::into).or_raise()?,
            LEGACY,
        ),
    };
    // SAFETY: the name is static and says what the pointer is, as `delete_unused` expects. On
    // failure no capsule owns the tensor, so it is still ours.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.as_ptr(), name.as_ptr(), Some(delete_unused));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed, name))
    }
}

fn as_bytes(region: &SharedRegion) -> Result<DlpackTensor> {
    let tensor = Tensor::new(region.clone(), DType::U8, &[region.span().size()])?;
    Ok(match region.is_read_only() {
        true => DlpackTensor::export_read_only(tensor, None)?,
        false => DlpackTensor::export(tensor, None)?,
    })
}

/// # Safety
///
/// `managed` is a live tensor of the form that `name` stands for, and nobody else deletes it.
unsafe fn delete(managed: NonNull<c_void>, name: &CStr) {
    // SAFETY: the caller's duty is the same.
    drop(unsafe {
        match name == VERSIONED {
            true => DlpackTensor::from_raw(managed),
            false => DlpackTensor::from_raw_legacy(managed),
        }
    });
}

/// A consumer renames the capsule when it takes the tensor over.
unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    for name in [VERSIONED, LEGACY] {
        // SAFETY: Python passes a capsule of `export` with the GIL held. Under its first name it
        // still owns the tensor, and neither call sets an exception.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1 {
                let managed = ffi::PyCapsule_GetPointer(capsule, name.as_ptr());
                delete(NonNull::new_unchecked(managed), name);
            }
        }
    }
}
