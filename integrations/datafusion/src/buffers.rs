//! Arrow buffers that own a region.

use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer};
use memory_core::{Error, ErrorKind, Failed, Region};
use memory_pool::into_bytes;

/// Turns a block, or any region that gives a slice, into an Arrow buffer without a copy. It is
/// dropped with the last array that uses the buffer.
///
/// Fails, giving the region back, for memory that gives no slice, such as a GPU's.
pub fn into_buffer<R: Region + 'static>(region: R) -> Result<Buffer, Failed<R>> {
    into_bytes(region).map(Buffer::from)
}

/// Like [`into_buffer`], for the values of a primitive array. It also fails if the region is not
/// whole, aligned values of `T`, where Arrow would panic or leave bytes out.
pub fn into_scalar_buffer<T: ArrowNativeType, R: Region + 'static>(
    region: R,
) -> Result<ScalarBuffer<T>, Failed<R>> {
    let span = region.span();
    if span.size() == 0 {
        return into_buffer(region).map(|_| Vec::new().into());
    }
    if !span.addr().is_multiple_of(align_of::<T>()) || !span.size().is_multiple_of(size_of::<T>()) {
        let element = std::any::type_name::<T>();
        let detail = format!("{span:?} are not whole, aligned values of {element}");
        let error = Error::new(ErrorKind::InvalidInput, "make an Arrow buffer", detail);
        return Err(Failed::new(error, Some(region)));
    }
    into_buffer(region).map(ScalarBuffer::from)
}
