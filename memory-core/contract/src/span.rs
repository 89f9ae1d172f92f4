//! The facts that a region vouches for, and the capability to move its bytes.
//!
//! A span names the transfer that serves it, and a transfer takes spans, so the two share a file.
#![allow(unsafe_code)]

use std::fmt;

use crate::error::check_range;
use crate::internal::graph_hold::queued_work;
use crate::internal::{ForkStamp, inherited_error};
use crate::stream::record_all;
use crate::{Access, Deadline, Fence, Result, StorageKind, Stream, StreamSet};

/// A range of memory, with how to reach it and what is using it.
///
/// A span is plain data. It is trustworthy only when it comes from a [`Region`](crate::Region).
#[derive(Clone, Copy)]
#[must_use]
pub struct Span<'a> {
    addr: usize,
    size: usize,
    kind: StorageKind,
    access: Access,
    /// A forked child would not get its own copy, whatever the kind and the access suggest.
    is_bound_to_process: bool,
    /// It is bound to the process from which this one was forked.
    is_inherited: bool,
    transfer: Option<&'a dyn Transfer>,
    streams: Option<&'a StreamSet>,
}

impl<'a> Span<'a> {
    /// `size` bytes at `addr`. Where the CPU can address them, `addr` is a pointer whose
    /// provenance is exposed.
    #[inline]
    pub const fn new(addr: usize, size: usize, kind: StorageKind, access: Access) -> Self {
        Self {
            addr,
            size,
            kind,
            access,
            is_bound_to_process: false,
            is_inherited: false,
            transfer: None,
            streams: None,
        }
    }

    /// Sets how bytes get in and out.
    #[inline]
    pub const fn with_transfer(mut self, transfer: Option<&'a dyn Transfer>) -> Self {
        self.transfer = transfer;
        self
    }

    /// Sets where the region notes the streams that use it.
    #[inline]
    pub const fn with_streams(mut self, streams: Option<&'a StreamSet>) -> Self {
        self.streams = streams;
        self
    }

    /// Changes the access, for a region that opens another's memory to others.
    #[inline]
    pub const fn with_access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// Names the process that made the memory, and says whether a fork copies it. If not, then in a
    /// child the CPU cannot address the span, and its transfer refuses every copy.
    #[inline]
    #[doc(hidden)]
    pub fn made_by(mut self, process: ForkStamp, is_copied_by_fork: bool) -> Self {
        self.is_bound_to_process |= !is_copied_by_fork;
        if process.is_inherited() {
            std::hint::cold_path();
            if !is_copied_by_fork {
                self.access = Access::Opaque;
                self.transfer = Some(&Inherited);
                self.is_inherited = true;
            }
        }
        self
    }

    #[doc(hidden)]
    pub fn is_copied_by_fork(&self) -> bool {
        !self.is_bound_to_process
            && self.kind == StorageKind::System
            && self.access == Access::Direct
    }

    /// Fails in a forked child that has no copy of the memory.
    #[inline]
    #[doc(hidden)]
    pub fn check_process(&self, operation: &'static str) -> Result<()> {
        match self.is_inherited {
            true => Err(inherited_error(operation)),
            false => Ok(()),
        }
    }

    /// The `size` bytes at `offset`. Fails if they are not inside the span.
    #[inline]
    pub fn narrow(self, offset: usize, size: usize) -> Result<Self> {
        check_range(offset, size, self.size)?;
        Ok(self.clamp(offset, size))
    }

    /// Those of the `size` bytes at `offset` that are inside the span.
    #[inline]
    #[doc(hidden)]
    pub fn clamp(mut self, offset: usize, size: usize) -> Self {
        let offset = offset.min(self.size);
        self.addr = self.addr.wrapping_add(offset);
        self.size = size.min(self.size - offset);
        self
    }

    /// The address of the first byte; in a file, its offset.
    #[inline]
    pub const fn addr(&self) -> usize {
        self.addr
    }

    /// The address as a pointer, which the CPU may follow only if the access says so.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.addr)
    }

    /// The size in bytes.
    #[inline]
    pub const fn size(&self) -> usize {
        self.size
    }

    /// Where the memory lives.
    #[inline]
    pub const fn kind(&self) -> StorageKind {
        self.kind
    }

    /// What the CPU may do with it.
    #[inline]
    pub const fn access(&self) -> Access {
        self.access
    }

    /// How bytes get in and out.
    #[inline]
    pub const fn transfer(&self) -> Option<&'a dyn Transfer> {
        self.transfer
    }

    /// The streams that use it, if the region keeps track of them.
    #[inline]
    pub const fn streams(&self) -> Option<&'a StreamSet> {
        self.streams
    }

    /// Waits for the work queued so far on every stream that uses it.
    #[inline]
    pub fn settle(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.check_process("use memory")?;
        if !self.is_on_a_stream() {
            return Ok(());
        }
        let mut streams = Vec::new();
        self.collect_streams(&mut streams);
        Fence::all(record_all(&streams)?).wait(deadline)
    }

    #[inline]
    #[doc(hidden)]
    pub fn is_on_a_stream(&self) -> bool {
        self.streams.is_some_and(|streams| !streams.is_empty())
    }

    /// Adds the streams that a use of it must wait for to `all`, each once.
    #[doc(hidden)]
    pub fn collect_streams(&self, all: &mut Vec<Stream>) {
        let listed = self.streams.map(StreamSet::to_vec).unwrap_or_default();
        for stream in listed.into_iter().filter_map(queued_work) {
            if !all.contains(&stream) {
                all.push(stream);
            }
        }
    }
}

impl fmt::Debug for Span<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} bytes at {:#x} in {:?}",
            self.size, self.addr, self.kind
        )
    }
}

/// One copy of a batch: all of `src` to `dst`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Move<'a> {
    /// Where the bytes are.
    pub src: Span<'a>,
    /// Where they go.
    pub dst: Span<'a>,
}

impl<'a> Move<'a> {
    /// A copy from `src` to `dst`.
    #[inline]
    pub fn new(src: Span<'a>, dst: Span<'a>) -> Self {
        Self { src, dst }
    }

    /// Whether it can be done in one step, with no staging memory.
    pub fn has_route(&self) -> bool {
        self.is_addressable() || self.transfer().is_some()
    }

    #[inline]
    #[doc(hidden)]
    pub fn is_addressable(&self) -> bool {
        self.src.access().is_addressable() && self.dst.access().is_addressable()
    }

    #[doc(hidden)]
    pub fn transfer(&self) -> Option<&'a dyn Transfer> {
        // The owner of the side that the CPU cannot address knows it best.
        let sides = if self.src.access().is_addressable() {
            [&self.dst, &self.src]
        } else {
            [&self.src, &self.dst]
        };
        sides
            .into_iter()
            .filter_map(Span::transfer)
            .find(|transfer| transfer.supports(self))
    }
}

/// Moves bytes in batches, asynchronously where the hardware allows.
///
/// # Safety
///
/// An implementation promises that:
///
/// - It supports every move between its own memory and memory of kind
///   [`StorageKind::System`](crate::StorageKind::System), at any address and size. It recognises
///   its own memory by the span's kind.
/// - It reads only the sources and writes only the destinations, with initialised bytes, and only
///   after every fence in `after` is done. If one of those fails, so does the transfer.
/// - When it returns an error, or its fence says that it has stopped, nothing touches the spans.
/// - Its fence stops in the end, whether or not anyone polls it, for a caller that lent its
///   memory waits until then. It does not panic while work is running.
pub unsafe trait Transfer: Send + Sync {
    /// Whether it can do this move, one side of which is its own memory. The answer depends only
    /// on the kind and the access of each side.
    fn supports(&self, step: &Move<'_>) -> bool;

    /// Starts `moves`, in any order.
    ///
    /// # Safety
    ///
    /// Each move is supported, and its sides have the same, non-zero size. No destination overlaps
    /// another span of the batch. Until the fence has stopped, the memory and the backend stay
    /// alive, nothing writes a source and nothing touches a destination. The `Move` values
    /// themselves are borrowed for this call only.
    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence>;

    /// Does `moves` behind the work now on `streams` and returns when they have stopped, if it has
    /// a cheaper way to do that than fences and [`submit`](Self::submit). Otherwise, and by
    /// default, it starts nothing and returns `None`.
    ///
    /// # Safety
    ///
    /// The duties are those of [`submit`](Self::submit), until it returns.
    unsafe fn copy_blocking(&self, _moves: &[Move<'_>], _streams: &[Stream]) -> Option<Result<()>> {
        None
    }

    /// Queues each of `batches` in turn on `stream` itself, and returns a fence behind each. If it
    /// cannot, and by default, it starts nothing and returns `None`.
    ///
    /// # Safety
    ///
    /// The duties are those of [`submit`](Self::submit), until the last fence has stopped, except
    /// that a move need not be supported.
    #[doc(hidden)]
    unsafe fn submit_on(
        &self,
        _stream: &Stream,
        _batches: &[Vec<Move<'_>>],
    ) -> Option<Result<Vec<Fence>>> {
        None
    }

    /// Starts setting every byte of `dst` to `byte`. By default it copies from host memory and
    /// returns when that is done.
    ///
    /// # Safety
    ///
    /// `dst` is its own memory and not empty; the duties are those for a destination of
    /// [`submit`](Self::submit).
    unsafe fn fill(&self, dst: Span<'_>, byte: u8, after: &[Fence]) -> Result<Fence> {
        let pattern = vec![byte; dst.size().min(1 << 20)];
        let addr = pattern.as_ptr().expose_provenance();
        let source = Span::new(addr, pattern.len(), StorageKind::System, Access::Direct);
        for offset in (0..dst.size()).step_by(pattern.len()) {
            let size = pattern.len().min(dst.size() - offset);
            let step = Move::new(source.narrow(0, size)?, dst.narrow(offset, size)?);
            // SAFETY: moves from system memory are always supported, the caller vouches for
            // `dst`, and `pattern` outlives the wait.
            unsafe { self.submit(&[step], after) }?.wait_until_stopped()?;
        }
        Ok(Fence::done())
    }
}

/// The transfer of memory that belongs to the process from which this one was forked.
struct Inherited;

// SAFETY: it touches no memory, and says so with an error.
unsafe impl Transfer for Inherited {
    fn supports(&self, _: &Move<'_>) -> bool {
        true
    }

    unsafe fn submit(&self, _: &[Move<'_>], _: &[Fence]) -> Result<Fence> {
        Err(inherited_error("copy"))
    }
}
