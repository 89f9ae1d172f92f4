//! The safe methods of every region.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use bytemuck::Pod;

use crate::copy::INLINE_LIMIT;
use crate::internal::record_all;
use crate::{
    Access, Deadline, Error, ErrorKind, Part, Region, RegionMut, Result, Span, Stream, copy,
};

/// The safe methods of every [`Region`].
///
/// Whatever touches the bytes first waits for the streams that use the region.
pub trait RegionExt: Region {
    /// What the CPU may do with the memory.
    fn access(&self) -> Access {
        self.span().access()
    }

    /// The bytes. Fails unless the access is [`Access::Direct`].
    #[inline]
    fn as_bytes(&self) -> Result<&[u8]> {
        self.as_typed()
    }

    /// The bytes, for writing. Fails unless the access is [`Access::Direct`].
    #[inline]
    fn as_bytes_mut(&mut self) -> Result<&mut [u8]>
    where
        Self: RegionMut,
    {
        self.as_typed_mut()
    }

    /// The bytes as values of `T`. Fails as [`as_bytes`](Self::as_bytes) does, or if the address
    /// or the size does not suit `T`.
    #[inline]
    fn as_typed<T: Pod>(&self) -> Result<&[T]> {
        // SAFETY: `typed` checked access, alignment and size and waited for the streams. The
        // region vouches that the bytes are initialised and unchanged while it is borrowed.
        typed(self.span()).map(|values| unsafe { &*values })
    }

    /// [`as_typed`](Self::as_typed), for writing. A type with padding would leave uninitialised
    /// bytes for the memory's next owner, so it is refused:
    ///
    /// ```compile_fail,E0277
    /// fn pad(block: &mut memory_core::Block) {
    ///     memory_core::RegionExt::as_typed_mut::<(u8, u32)>(block);
    /// }
    /// ```
    #[inline]
    fn as_typed_mut<T: Pod>(&mut self) -> Result<&mut [T]>
    where
        Self: RegionMut,
    {
        // SAFETY: as in `as_typed`; the borrow is unique, and a `Pod` leaves no byte uninitialised.
        typed(self.span_mut()).map(|values| unsafe { &mut *values })
    }

    /// The `size` bytes at `offset`, as a region.
    #[inline]
    fn part(&self, offset: usize, size: usize) -> Result<Part<&Self>> {
        Ok(Part::new(self, offset, size)?)
    }

    /// The `size` bytes at `offset`, as a region that can be written.
    #[inline]
    fn part_mut(&mut self, offset: usize, size: usize) -> Result<Part<&mut Self>>
    where
        Self: RegionMut,
    {
        Ok(Part::new(self, offset, size)?)
    }

    /// Fills `out` from the bytes at `offset`, wherever the memory lives.
    fn read_at<T: Pod + Send + Sync>(&self, offset: usize, out: &mut [T]) -> Result<()> {
        copy(&self.part(offset, size_of_val(out))?, out)
    }

    /// Writes `values` at the byte `offset`, wherever the memory lives.
    fn write_at<T: Pod + Send + Sync>(&mut self, offset: usize, values: &[T]) -> Result<()>
    where
        Self: RegionMut,
    {
        copy(values, &mut self.part_mut(offset, size_of_val(values))?)
    }

    /// Sets every byte, wherever the memory lives.
    fn fill_bytes(&mut self, byte: u8) -> Result<()>
    where
        Self: RegionMut,
    {
        let span = self.span_mut();
        let addressable = span.access().is_addressable();
        match span.transfer() {
            _ if span.size() == 0 => Ok(()),
            Some(transfer) if !addressable || span.size() > INLINE_LIMIT => {
                let mut streams = Vec::new();
                span.collect_streams(&mut streams);
                // SAFETY: the region stays uniquely borrowed until the fill has stopped.
                unsafe { transfer.fill(span, byte, &record_all(&streams)?) }?.wait_until_stopped()
            }
            _ if addressable => {
                span.settle(Deadline::NEVER)?;
                // SAFETY: the range is addressable, uniquely borrowed and idle.
                unsafe { span.as_ptr().write_bytes(byte, span.size()) };
                Ok(())
            }
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "fill",
                "the memory has no transfer",
            )),
        }
    }

    /// Notes that work on `stream` uses the memory, so that CPU access, copies and reuse wait for
    /// that stream from now on. It does not make `stream` wait for the other streams.
    ///
    /// Fails for a region that cannot hold its memory back, such as a `Vec`.
    fn use_on(&self, stream: &Stream) -> Result<()> {
        let span = self.span();
        span.check_process("use on a stream")?;
        let streams = span.streams().ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "use on a stream",
                "this region keeps no streams",
            )
        })?;
        streams.insert(stream);
        Ok(())
    }
}

impl<R: Region + ?Sized> RegionExt for R {}

#[inline]
fn typed<T>(span: Span<'_>) -> Result<*mut [T]> {
    if span.access() != Access::Direct {
        return Err(no_slice(&span));
    }
    let first = span.as_ptr().cast::<T>();
    if span.size() == 0 {
        // Arrow, for one, checks the alignment of empty buffers too, so the address is kept.
        let first = NonNull::new(first).filter(|first| first.is_aligned());
        let first = first.unwrap_or(NonNull::dangling());
        return Ok(ptr::slice_from_raw_parts_mut(first.as_ptr(), 0));
    }
    if !first.is_aligned() || !span.size().is_multiple_of(size_of::<T>()) {
        return Err(misfit(&span, std::any::type_name::<T>()));
    }
    span.settle(Deadline::NEVER)?;
    Ok(ptr::slice_from_raw_parts_mut(
        first,
        span.size() / size_of::<T>(),
    ))
}

#[cold]
fn no_slice(span: &Span<'_>) -> Error {
    if let Err(inherited) = span.check_process("take a slice") {
        return inherited;
    }
    let reason = match span.access() {
        Access::Opaque => "the CPU cannot address",
        _ => "something else may change",
    };
    let detail = format!(
        "{reason} this {:?} memory; use `read_at`, `write_at` or `copy`",
        span.kind()
    );
    Error::new(ErrorKind::NotAddressable, "take a slice", detail)
}

#[cold]
fn misfit(span: &Span<'_>, element: &str) -> Error {
    Error::invalid(
        "take a slice",
        format!("{span:?} are not whole, aligned values of {element}"),
    )
}
