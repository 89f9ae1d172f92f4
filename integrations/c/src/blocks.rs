//! Allocating, resizing and freeing.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use memory_core::{MemoryDescriptor, RegionExt, Request, Result};

use crate::arguments::{Handle, deadline, handle, optional_handle, optional_text, required};
use crate::pool::Pool;
use crate::status::{Status, guarded};
use crate::stream::Stream;

/// How to allocate. Each field's default is zero, so set only those that you need.
#[repr(C)]
pub struct Options<'a> {
    /// As for `hetmem_alloc`.
    pub stream: Option<&'a Stream>,
    /// A power of two. The backend's own alignment, of at least 64 bytes, always holds.
    pub alignment: usize,
    /// How long to wait for others to free memory, or for ever if it is negative.
    pub timeout_ms: i64,
    /// The name under which a tracker counts the block. Each distinct one is kept for good.
    pub label: *const c_char,
    /// Whether the new bytes must be zero.
    pub zeroed: bool,
}

#[inline(always)]
fn request_on(size: usize, stream: Option<&Stream>) -> Request<'_> {
    let request = Request::new(size);
    stream.map_or(request, |stream| request.on_stream(&stream.inner))
}

/// # Safety
///
/// The label is a C string or null.
unsafe fn request_with<'a>(size: usize, options: Option<&Options<'a>>) -> Result<Request<'a>> {
    let Some(options) = options else {
        return Ok(Request::new(size));
    };
    let mut request =
        request_on(size, optional_handle(options.stream)?).with_align(options.alignment.max(1));
    if options.timeout_ms != 0 {
        request = request.with_deadline(deadline(options.timeout_ms));
    }
    // SAFETY: the caller's duty is the same.
    if let Some(label) = unsafe { optional_text(options.label, "label") }? {
        request = request.with_label(label);
    }
    Ok(if options.zeroed {
        request.zeroed()
    } else {
        request
    })
}

/// Allocates `size` bytes, whose values are unspecified. With a `stream`, which may be null, the
/// block can be one that earlier work on that stream still uses, so use it in that stream's order.
///
/// The pointer is never null. For zero bytes or on disk it only identifies the block.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_alloc(
    pool: Option<&Pool>,
    size: usize,
    stream: Option<&Stream>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guarded(|| {
        let (pool, out) = (required(pool, "pool")?, required(out, "out")?);
        let addr = pool
            .blocks
            .alloc(request_on(size, optional_handle(stream)?))?;
        out.write(ptr::with_exposed_provenance_mut(addr));
        Ok(())
    })
}

/// Like `hetmem_alloc`, with more to choose. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_alloc_with(
    pool: Option<&Pool>,
    size: usize,
    options: Option<&Options<'_>>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guarded(|| {
        let (pool, out) = (handle(pool)?, required(out, "out")?);
        // SAFETY: the caller passes a C string or null.
        let addr = pool.blocks.alloc(unsafe { request_with(size, options) }?)?;
        out.write(ptr::with_exposed_provenance_mut(addr));
        Ok(())
    })
}

/// Gives the block at `*ptr` a new size, keeps its label and the bytes that fit, and updates `*ptr`.
/// It stays in place where it can. Otherwise it is copied, which waits for its streams and needs
/// room for both sizes at once. On failure the block is as it was, and shrinking needs no room. No
/// other thread may use the block meanwhile. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_resize(
    pool: Option<&Pool>,
    ptr: Option<&mut *mut c_void>,
    size: usize,
    options: Option<&Options<'_>>,
) -> Status {
    guarded(|| {
        let (pool, block) = (handle(pool)?, required(ptr, "ptr")?);
        // SAFETY: the caller passes a C string or null.
        let request = unsafe { request_with(size, options) }?;
        *block = ptr::with_exposed_provenance_mut(pool.blocks.resize(block.addr(), request)?);
        Ok(())
    })
}

/// Frees a block without waiting for the GPU. Its memory is reused only behind the work now queued
/// on `stream`, which may be null, and on the streams that it was allocated, used or copied on.
///
/// Null, a pointer that has been freed and one that this pool did not return are errors.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_free(
    pool: Option<&Pool>,
    ptr: *mut c_void,
    stream: Option<&Stream>,
) -> Status {
    guarded(|| {
        let pool = required(pool, "pool")?;
        if pool.made_in().is_inherited() {
            return Ok(());
        }
        let stream = optional_handle(stream)?.map(|stream| &stream.inner);
        pool.blocks.free(ptr.addr(), stream)
    })
}

/// Notes that work on `stream` uses the block, so that copies and the reuse of its memory wait for
/// that stream too. It does not make `stream` wait for anything.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_use_on(
    pool: Option<&Pool>,
    ptr: *const c_void,
    stream: Option<&Stream>,
) -> Status {
    guarded(|| (handle(pool)?.blocks.get(ptr.addr())?).use_on(&handle(stream)?.inner))
}

/// Gives the size that the block was last asked to have.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_get_size(
    pool: Option<&Pool>,
    ptr: *const c_void,
    out: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guarded(|| {
        required(out, "out")?.write(handle(pool)?.blocks.get(ptr.addr())?.size());
        Ok(())
    })
}
