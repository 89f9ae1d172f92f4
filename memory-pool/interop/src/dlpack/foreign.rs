//! The memory of an imported tensor, as a region.
#![allow(unsafe_code)]

use memory_core_handles::internal::{ForkStamp, wait_for_streams};
use memory_core_handles::{
    Access, Memory, NixlCompatible, Region, RegionMut, Span, StorageKind, StreamSet,
    describe_by_span,
};

use super::DlpackTensor;

/// Another library's memory, from a tensor's first element to its last, for reading.
///
/// Dropping it waits for the streams that use it, and then calls the producer's deleter.
#[derive(Debug)]
pub struct ForeignMemory {
    /// `None` only while it is being dropped.
    source: Option<DlpackTensor>,
    addr: usize,
    size: usize,
    kind: StorageKind,
    access: Access,
    device: Option<Memory>,
    process: ForkStamp,
}

impl ForeignMemory {
    /// # Safety
    ///
    /// `span` is the memory of `source`. If the CPU cannot address it, `device` has its kind and a
    /// transfer.
    pub(super) unsafe fn new(source: DlpackTensor, span: Span<'_>, device: Option<Memory>) -> Self {
        Self {
            process: source.process,
            source: Some(source),
            addr: span.addr(),
            size: span.size(),
            kind: span.kind(),
            access: span.access(),
            device,
        }
    }
}

impl Drop for ForeignMemory {
    fn drop(&mut self) {
        let streams = self.span().streams().map(StreamSet::to_vec);
        if !wait_for_streams(&streams.unwrap_or_default()) {
            // The work is not known to have stopped, so the producer must not get the memory back.
            std::mem::forget(self.source.take());
        }
    }
}

// SAFETY: whoever made the `DlpackTensor` vouched for the bytes until its deleter runs, which is
// after the streams. The access is `Direct` only if nothing else writes them.
unsafe impl Region for ForeignMemory {
    fn span(&self) -> Span<'_> {
        Span::new(self.addr, self.size, self.kind, self.access)
            .with_transfer(self.device.as_ref().and_then(|device| device.transfer()))
            .with_streams(self.source.as_ref().map(|source| &source.streams))
            .made_by(self.process, false)
    }
}

/// [`ForeignMemory`] that may be written.
#[derive(Debug)]
pub struct ForeignMemoryMut(pub(super) ForeignMemory);

// SAFETY: it is the same memory.
unsafe impl Region for ForeignMemoryMut {
    fn span(&self) -> Span<'_> {
        self.0.span()
    }
}

// SAFETY: the producer allows writes, and this is our only handle. Host memory that others may
// still use has `Access::Shared`.
unsafe impl RegionMut for ForeignMemoryMut {
    fn span_mut(&mut self) -> Span<'_> {
        self.0.span()
    }
}

// SAFETY: the default range is the span, and the memory is not inside the value.
unsafe impl NixlCompatible for ForeignMemory {}
// SAFETY: it is the same memory.
unsafe impl NixlCompatible for ForeignMemoryMut {}

describe_by_span!([] ForeignMemory);
describe_by_span!([] ForeignMemoryMut);
