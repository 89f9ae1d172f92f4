//! `hetmem.Buffer`.

use std::ffi::c_int;
use std::ptr;

use memory_core::{Access, Move, Region, RegionExt, Result, Span, StorageKind};
use memory_host::HostBackend;
use memory_pool::Copier;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PyTuple};

use crate::arguments::Count;
use crate::dlpack;
use crate::errors::OrRaise;
use crate::foreign_work::Consumer;
use crate::region::SharedRegion;
use crate::wait::DropDetached;

/// The bounds of the host memory that a copy with no direct route goes through.
const STAGING_BYTES: (usize, usize) = (64 << 10, 8 << 20);

/// Bytes from a pool or a cache. They go back when the buffer and all views of it are gone.
///
/// Other libraries get a view, with no copy, by the buffer protocol, DLPack or the CUDA array
/// interface.
// One word, since PyO3 moves the value several times. A lock beside it would slow `alloc`.
#[pyclass(module = "hetmem")]
pub(crate) struct Buffer(Option<SharedRegion>);

impl Buffer {
    #[inline]
    pub(crate) fn new(region: SharedRegion) -> Self {
        Self(Some(region))
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(on_gpu) = self.0.take_if(|region| region.has_gpu()) {
            drop(DropDetached::new(on_gpu));
        }
    }
}

/// Calls work on a clone, so one thread can release the buffer while another waits.
fn region_of(buffer: &Bound<'_, Buffer>) -> PyResult<SharedRegion> {
    let region = buffer.borrow().0.clone();
    region.ok_or_else(|| PyValueError::new_err("the buffer has been released"))
}

#[pymethods]
impl Buffer {
    /// The size in bytes.
    #[getter]
    fn nbytes(this: &Bound<'_, Self>) -> PyResult<usize> {
        Ok(region_of(this)?.span().size())
    }

    fn __len__(this: &Bound<'_, Self>) -> PyResult<usize> {
        Self::nbytes(this)
    }

    /// Whether it is a published block of a cache, which must not be written.
    #[getter]
    fn readonly(this: &Bound<'_, Self>) -> PyResult<bool> {
        Ok(region_of(this)?.is_read_only())
    }

    /// The address of the first byte, or on disk its offset in the file. It keeps nothing alive.
    #[getter]
    fn address(this: &Bound<'_, Self>) -> PyResult<usize> {
        let region = region_of(this)?;
        region.note_consumer(Consumer::Unknown).or_raise()?;
        Ok(region.span().addr())
    }

    /// Copies out `nbytes` from `offset`, by default all the rest, wherever the memory is.
    #[pyo3(signature = (nbytes=None, *, offset=Count(0)))]
    #[pyo3(text_signature = "($self, nbytes=None, *, offset=0)")]
    fn read<'py>(
        this: &Bound<'_, Self>,
        py: Python<'py>,
        nbytes: Option<Count>,
        offset: Count,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let region = region_of(this)?;
        let rest = region.span().size().saturating_sub(offset.0);
        let size = nbytes.map_or(rest, |nbytes| nbytes.0);
        let part = region.part(offset.0, size).or_raise()?;
        region.settle(py)?;
        PyBytes::new_with(py, size, |bytes| {
            py.detach(|| memory_core::copy(&part, bytes)).or_raise()
        })
    }

    /// Copies all of `data` in at `offset`. It is another `Buffer` in any memory, or a contiguous
    /// object with the buffer protocol, such as `bytes` or a NumPy array.
    #[pyo3(signature = (data, *, offset=Count(0)))]
    #[pyo3(text_signature = "($self, data, *, offset=0)")]
    fn write(this: &Bound<'_, Self>, data: &Bound<'_, PyAny>, offset: Count) -> PyResult<()> {
        let (py, mut region) = (data.py(), region_of(this)?);
        if region.is_read_only() {
            return Err(PyValueError::new_err("a published block is read-only"));
        }
        region.settle(py)?;
        if let Ok(other) = data.cast::<Self>() {
            let source = region_of(other)?;
            source.settle(py)?;
            return py
                .detach(move || write(&source, &mut region, offset.0))
                .or_raise();
        }
        // PyO3 refuses a view with no dimensions, such as a NumPy scalar's.
        let flattened = || PyMemoryView::from(data)?.call_method1("cast", ("B",));
        let view = PyUntypedBuffer::get(data).or_else(|_| PyUntypedBuffer::get(&flattened()?));
        let source = Exported(view?);
        if !source.0.is_c_contiguous() {
            return Err(PyBufferError::new_err("`data` is not C-contiguous"));
        }
        py.detach(|| write(&source, &mut region, offset.0))
            .or_raise()
    }

    /// Gives up this handle now. Views that were made from it stay valid, and keep the memory.
    ///
    /// After `numpy.ndarray(buffer=...)` or the CUDA array interface it does nothing, since those
    /// views rely on this very object.
    fn release(this: &Bound<'_, Self>) {
        let held = Self((this.borrow_mut().0).take_if(|region| !region.has_untracked_view()));
        drop(held);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) {
        Self::release(this);
    }

    fn __repr__(this: &Bound<'_, Self>) -> String {
        match region_of(this) {
            Ok(region) => format!("<hetmem.Buffer of {:?}>", region.span()),
            Err(_) => "<released hetmem.Buffer>".to_owned(),
        }
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to fill, whose `obj` must be null after a failure.
        unsafe { (*view).obj = ptr::null_mut() };
        let region = region_of(&this)?;
        let span = region.span();
        span.check_process("view a buffer").or_raise()?;
        if !span.access().is_addressable() {
            return Err(PyBufferError::new_err(
                "the CPU cannot address this memory; use `read` and `write`",
            ));
        }
        region.settle(this.py())?;
        region.note_consumer(Consumer::Unknown).or_raise()?;
        let (bytes, size) = (span.as_ptr().cast(), span.size().cast_signed());
        let read_only = region.is_read_only().into();
        // `torch.frombuffer` releases its view at once and keeps only the view's `obj`, so that is
        // a second handle, which the release of this one does not affect.
        let handle = Bound::new(this.py(), Self::new(region.clone()))?;
        // SAFETY: the view owns the region until `__releasebuffer__`, so the bytes stay valid.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, handle.as_ptr(), bytes, size, read_only, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            // `numpy.ndarray(buffer=this)` releases its view too, and keeps only `this`. It asks
            // with these flags, which the standard library never does.
            if flags & ffi::PyBUF_ANY_CONTIGUOUS == ffi::PyBUF_ANY_CONTIGUOUS {
                region.note_untracked_view();
            }
            (*view).internal = Box::into_raw(Box::new(region)).cast();
        }
        Ok(())
    }

    unsafe fn __releasebuffer__(_this: &Bound<'_, Self>, view: *mut ffi::Py_buffer) {
        // SAFETY: Python releases each view of `__getbuffer__` once, with `internal` unchanged.
        drop(unsafe { Box::from_raw((*view).internal.cast::<SharedRegion>()) });
    }

    /// Exports the bytes as a tensor of `uint8` with one dimension. It never copies.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        this: &Bound<'_, Self>,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let region = region_of(this)?;
        let device = dlpack::device(&region)?;
        if copy == Some(true) || dl_device.is_some_and(|asked| asked != device) {
            return Err(PyBufferError::new_err(format!(
                "the buffer can be exported only in place, on device {device:?}"
            )));
        }
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        dlpack::export(py, region, stream, is_versioned)
    }

    /// DLPack's device type, and the device's number.
    fn __dlpack_device__(this: &Bound<'_, Self>) -> PyResult<(i32, i32)> {
        dlpack::device(&region_of(this)?)
    }

    /// Version 3 of the CUDA array interface. Only memory on a CUDA device has it.
    #[getter]
    fn __cuda_array_interface__<'py>(
        this: &Bound<'_, Self>,
        py: Python<'py>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let region = region_of(this)?;
        let span = region.span();
        if !matches!(span.kind(), StorageKind::Device(_)) {
            return Err(PyAttributeError::new_err(
                "only a buffer on a CUDA device has `__cuda_array_interface__`",
            ));
        }
        region.settle(py)?;
        region.note_consumer(Consumer::Unknown).or_raise()?;
        region.note_untracked_view();
        let address = if span.size() == 0 { 0 } else { span.addr() };
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (span.size(),))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (address, region.is_read_only()))?;
        interface.set_item("strides", py.None())?;
        interface.set_item("stream", py.None())?;
        Ok(interface)
    }
}

/// Another object's bytes, which are contiguous.
struct Exported(PyUntypedBuffer);

// SAFETY: an exporter keeps its bytes in place until the view is released. As for `SharedRegion`,
// they are only copied, and no slice is made of them.
unsafe impl Region for Exported {
    fn span(&self) -> Span<'_> {
        let (addr, size) = (self.0.buf_ptr().expose_provenance(), self.0.len_bytes());
        Span::new(addr, size, StorageKind::System, Access::Direct)
    }
}

fn write(source: &impl Region, region: &mut SharedRegion, offset: usize) -> Result<()> {
    let mut part = region.part_mut(offset, source.span().size())?;
    let (from, to) = (source.span(), part.span());
    let is_addressable = from.access().is_addressable() && to.access().is_addressable();
    let distance = from.addr().abs_diff(to.addr());
    if is_addressable && distance < from.size() {
        // SAFETY: the CPU can address both ranges, and this copy allows them to overlap.
        unsafe { ptr::copy(from.as_ptr(), to.as_ptr(), from.size()) };
        Ok(())
    } else if from.kind() == to.kind() && distance == 0 {
        // Only a whole buffer can be the source here, so it is being written to itself.
        Ok(())
    } else if Move::new(from, to).has_route() {
        memory_core::copy(source, &mut part)
    } else {
        let bytes = from.size().clamp(STAGING_BYTES.0, STAGING_BYTES.1);
        Copier::with_capacity(HostBackend::new(), bytes)?.copy(source, &mut part)
    }
}
