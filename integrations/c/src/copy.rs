//! Copying and filling.

use std::ffi::c_void;

use memory_core::{
    Access, Move, Region, RegionExt, RegionMut, Result, SharedBlock, Span, StorageKind,
};
use memory_host::HostBackend;
use memory_pool::Copier;

use crate::arguments::{invalid, optional_handle};
use crate::pool::Pool;
use crate::status::{Status, guarded};
use crate::stream::Stream;

/// The bounds of the host memory that a copy with no direct route goes through.
const STAGING_BYTES: (usize, usize) = (64 << 10, 8 << 20);

/// Where bytes are read or written.
#[repr(C)]
pub struct Place<'a> {
    /// The block's pool, or null for ordinary host memory of the program's.
    pub pool: Option<&'a Pool>,
    /// The pointer that the pool returned, or the program's memory.
    pub ptr: *const c_void,
    /// The bytes to skip.
    pub offset: usize,
}

/// The bytes at a place, for the length of one call.
enum Bytes {
    Block(SharedBlock),
    Foreign { addr: usize, size: usize },
}

impl Bytes {
    /// # Safety
    ///
    /// While the result lives, memory of the program's is valid, nothing else writes the bytes,
    /// and nothing else reads them if they are written.
    unsafe fn at(place: &Place<'_>, size: usize, name: &str) -> Result<Self> {
        if let Some(pool) = optional_handle(place.pool)? {
            let block = pool.blocks.get(place.ptr.addr())?.slice(place.offset, size);
            return Ok(Self::Block(
                block.map_err(|it| it.with_context(format_args!("`{name}`")))?,
            ));
        } else if place.ptr.is_null() {
            return Err(invalid(name, "has a null pointer"));
        }
        let addr = place.ptr.expose_provenance().saturating_add(place.offset);
        if isize::try_from(addr.saturating_add(size)).is_err() {
            return Err(invalid(
                name,
                "has no pool, and is not in the program's memory",
            ));
        }
        Ok(Self::Foreign { addr, size })
    }
}

// SAFETY: a block vouches for itself, and the maker of the value for the rest.
unsafe impl Region for Bytes {
    fn span(&self) -> Span<'_> {
        match *self {
            Self::Block(ref block) => block.span(),
            Self::Foreign { addr, size } => {
                Span::new(addr, size, StorageKind::System, Access::Direct)
            }
        }
    }
}

// SAFETY: the maker of the value vouches that nothing else uses the bytes. This library takes no
// slice of a block, so its other handles only keep it alive.
unsafe impl RegionMut for Bytes {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

fn overlap(a: Span<'_>, b: Span<'_>) -> bool {
    let is_addressable = a.access().is_addressable() && b.access().is_addressable();
    (is_addressable || a.kind() == b.kind()) && a.addr().abs_diff(b.addr()) < a.size()
}

/// Copies `size` bytes between places that do not overlap, behind the streams that use their blocks.
///
/// With a null `stream` it copies between any two kinds of memory, and returns when it is done.
/// Otherwise it only queues the copy. Both places must then be blocks, and one on the stream's GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_copy(
    dst: Place<'_>,
    src: Place<'_>,
    size: usize,
    stream: Option<&Stream>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller vouches for the memory, as for `memcpy`.
        let (mut dst, src) =
            unsafe { (Bytes::at(&dst, size, "dst")?, Bytes::at(&src, size, "src")?) };
        if overlap(src.span(), dst.span()) {
            return Err(invalid("dst", "overlaps `src`"));
        }
        match optional_handle(stream)? {
            Some(stream) => stream.gpu.copy_on(&stream.inner, &src, &mut dst),
            None if Move::new(src.span(), dst.span()).has_route() => {
                memory_core::copy(&src, &mut dst)
            }
            None => {
                let bytes = size.clamp(STAGING_BYTES.0, STAGING_BYTES.1);
                Copier::with_capacity(HostBackend::new(), bytes)?.copy(&src, &mut dst)
            }
        }
    })
}

/// Sets `size` bytes to `byte`. With a null `stream` it returns when it is done. Otherwise it only
/// queues the work, and `dst` must be on the stream's GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_fill(
    dst: Place<'_>,
    byte: u8,
    size: usize,
    stream: Option<&Stream>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller vouches for the memory, as for `memset`.
        let mut dst = unsafe { Bytes::at(&dst, size, "dst") }?;
        match optional_handle(stream)? {
            Some(stream) => stream.gpu.fill_on(&stream.inner, &mut dst, byte),
            None => dst.fill_bytes(byte),
        }
    })
}
