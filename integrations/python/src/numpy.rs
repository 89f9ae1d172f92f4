//! NumPy's handler for the data of arrays, as NEP 49 defines it.
//!
//! NumPy may call a handler without the GIL, so its functions use nothing of Python.

use std::ffi::{CStr, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use memory_core::internal::{ForkStamp, PerProcess};
use memory_core::{Label, Memory, RegionExt, Request, Result, Stream};
use memory_host::HeapBackend;
use memory_pool::{AddressAllocator, BackendName};
use pyo3::exceptions::{PyImportError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::OrRaise;
use crate::foreign_work::{self, Consumer};
use crate::pool::Pool;

const CAPSULE: &CStr = c"mem_handler";
/// The places of `PyArray_GetNDArrayCVersion` and `PyDataMem_SetHandler` in NumPy's table.
const SLOTS: (usize, usize) = (0, 304);
const ABI_OF_NUMPY_2: c_uint = 0x0200_0000;
/// From here glibc's `calloc` always maps fresh pages, which programs rely on for sparse arrays.
const LAZY_ZERO_BYTES: usize = 32 << 20;
/// A multiple of every base page size.
const PAGE: usize = 64 << 10;

/// Version 1 of `PyDataMem_Handler`. A `usize` is passed as a pointer is on every Linux ABI.
#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    context: *mut State,
    malloc: extern "C" fn(&State, usize) -> usize,
    calloc: extern "C" fn(&State, usize, usize) -> usize,
    realloc: extern "C" fn(&State, usize, usize) -> usize,
    free: extern "C" fn(&State, usize, usize),
}

struct State {
    blocks: AddressAllocator,
    label: Label,
    /// For pinned memory, where another library's copy may still be reading an array.
    stream: Option<Stream>,
    /// Its pages are private and anonymous, so the kernel can zero them.
    is_pageable: bool,
    made_in: ForkStamp,
}

impl State {
    /// A forked child inherits the handler but cannot use its pool, and gets arrays from the heap.
    fn blocks(&self) -> &AddressAllocator {
        static HEAP: PerProcess<AddressAllocator> = PerProcess::new();
        match self.made_in.is_inherited() {
            false => &self.blocks,
            true => HEAP.get_or_init(|| AddressAllocator::new(&Memory::new(HeapBackend::new()))),
        }
    }

    fn stream(&self) -> Option<&Stream> {
        (self.stream.as_ref()).filter(|_| !self.made_in.is_inherited())
    }

    /// An empty array still needs a real address.
    fn request(&self, size: usize) -> Request<'static> {
        Request::new(size.max(1)).with_label(self.label)
    }
}

/// NumPy turns null into a `MemoryError`.
fn or_null(allocate: impl FnOnce() -> Result<usize>) -> usize {
    catch_unwind(AssertUnwindSafe(allocate)).map_or(0, |outcome| outcome.unwrap_or(0))
}

extern "C" fn malloc(state: &State, size: usize) -> usize {
    or_null(|| state.blocks().alloc(state.request(size)))
}

extern "C" fn calloc(state: &State, count: usize, item_size: usize) -> usize {
    let size = count.saturating_mul(item_size);
    if size < LAZY_ZERO_BYTES || !state.is_pageable || state.made_in.is_inherited() {
        return or_null(|| state.blocks().alloc(state.request(size).zeroed()));
    }
    let start = malloc(state, size);
    if start != 0 {
        let (first, last) = (start.next_multiple_of(PAGE), (start + size) / PAGE * PAGE);
        let at = ptr::with_exposed_provenance_mut::<u8>;
        // SAFETY: all of these ranges lie in the new block. The kernel refills private anonymous
        // pages with zeros after this advice, and refuses it for locked ones.
        unsafe {
            if libc::madvise(at(first).cast(), last - first, libc::MADV_DONTNEED) != 0 {
                at(first).write_bytes(0, last - first);
            }
            at(start).write_bytes(0, first - start);
            at(last).write_bytes(0, start + size - last);
        }
    }
    start
}

extern "C" fn realloc(state: &State, addr: usize, size: usize) -> usize {
    if addr == 0 {
        return malloc(state, size);
    }
    or_null(|| {
        // It may free the old bytes, or some of them, as `free` does.
        if let Some(stream) = state.stream() {
            state.blocks().get(addr)?.use_on(stream)?;
        }
        state.blocks().resize(addr, state.request(size))
    })
}

extern "C" fn free(state: &State, addr: usize, _size: usize) {
    // It fails only for null and, in a forked child, for an array of the parent's.
    or_null(|| state.blocks().free(addr, state.stream()).map(|()| 0));
}

unsafe extern "C" fn delete(capsule: *mut ffi::PyObject) {
    // SAFETY: the capsule is one of `numpy_handler`, which leaked both boxes. Every array holds
    // the capsule of its handler, so none is left.
    unsafe {
        let handler = ffi::PyCapsule_GetPointer(capsule, CAPSULE.as_ptr()).cast::<Handler>();
        drop(Box::from_raw(Box::from_raw(handler).context));
    }
}

/// A handler that takes arrays from `pool`.
#[pyfunction]
pub(crate) fn numpy_handler<'py>(py: Python<'py>, pool: &Pool) -> PyResult<Bound<'py, PyAny>> {
    let memory = pool.stack()?.memory();
    if !memory.info().access().is_addressable() {
        let backend = pool.backend;
        return Err(PyValueError::new_err(format!(
            "NumPy needs memory that the CPU can address, and the pool is on {backend}"
        )));
    }
    let stream = |gpu| foreign_work::stream_of(Consumer::Unknown, gpu, false);
    let state = State {
        blocks: AddressAllocator::new(memory),
        label: Label::new("numpy"),
        stream: pool.gpu.map(stream).transpose().or_raise()?,
        is_pageable: matches!(pool.backend, BackendName::Host | BackendName::Numa(_)),
        made_in: ForkStamp::now(),
    };
    let mut name = [0; 127];
    name[..6].copy_from_slice(b"hetmem");
    let handler = Box::into_raw(Box::new(Handler {
        name,
        version: 1,
        context: Box::into_raw(Box::new(state)),
        malloc,
        calloc,
        realloc,
        free,
    }));
    // SAFETY: the name is static, and the pointer is what `delete` expects.
    unsafe {
        let capsule = ffi::PyCapsule_New(handler.cast(), CAPSULE.as_ptr(), Some(delete));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// Makes `handler` that of the current context, and returns the one before it.
#[pyfunction]
pub(crate) fn set_numpy_handler<'py>(
    handler: &Bound<'py, PyCapsule>,
) -> PyResult<Bound<'py, PyAny>> {
    type GetVersion = unsafe extern "C" fn() -> c_uint;
    type SetHandler = unsafe extern "C" fn(*mut ffi::PyObject) -> *mut ffi::PyObject;

    let py = handler.py();
    handler.pointer_checked(Some(CAPSULE))?;
    let table = py
        .import("numpy._core._multiarray_umath")?
        .getattr("_ARRAY_API")?;
    let table = table
        .cast::<PyCapsule>()?
        .pointer_checked(None)?
        .cast::<*const c_void>();
    // SAFETY: the table is static. Its first slot is the same in every version, and the other is
    // that of `__multiarray_api.h` in the version that is checked. It returns a new reference.
    unsafe {
        if table.add(SLOTS.0).cast::<GetVersion>().read()() != ABI_OF_NUMPY_2 {
            return Err(PyImportError::new_err("hetmem.numpy needs NumPy 2"));
        }
        let set = table.add(SLOTS.1).cast::<SetHandler>().read();
        Bound::from_owned_ptr_or_err(py, set(handler.as_ptr()))
    }
}
