//! Page-locking host memory where it is.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;

use memory_core_handles::{
    Access, Deadline, ErrorKind, Failed, NixlCompatible, Region, RegionMut, Result, Span,
    StorageKind, StreamSet,
};

use crate::context::Context;
use crate::copies::is_pageable;
use memory_core_handles::internal::wait_for_streams;

/// A host region that is page-locked for the GPUs of one vendor. See
/// [`Gpu::pin`](crate::Gpu::pin).
///
/// Dropping it waits for the streams that use it and unlocks it before the region is dropped. It is
/// leaked if a graph uses it and that graph's capture scope is still alive.
pub struct PinnedInPlace<R> {
    context: &'static Context,
    address: usize,
    size: usize,
    access: Access,
    streams: StreamSet,
    /// One element until it is unlocked. A vector lets pointers into the region survive a move.
    region: ManuallyDrop<Vec<R>>,
}

impl<R: RegionMut + 'static> PinnedInPlace<R> {
    pub(crate) fn new(context: &'static Context, region: R) -> Result<Self, Failed<R>> {
        let mut region = vec![region];
        let span = region[0].span_mut();
        let (address, size, access) = (span.addr(), span.size(), span.access());
        match register(context, span) {
            Ok(()) => Ok(Self {
                context,
                address,
                size,
                access,
                streams: StreamSet::new(),
                region: ManuallyDrop::new(region),
            }),
            Err(error) => Err(Failed::new(error.with_requested(size), region.pop())),
        }
    }
}

fn register(context: &Context, span: Span<'_>) -> Result<()> {
    context.check_usable("pin")?;
    if !is_pageable(&span) {
        let detail = format!("{:?} memory is not pageable host memory", span.kind());
        return Err(context.invalid("pin", detail));
    }
    // From here on the streams are noted in another set.
    span.settle(Deadline::NEVER)?;
    if span.size() == 0 {
        return Ok(());
    }
    // SAFETY: the region stays in place, untouched, until the range is unregistered.
    context.run("pin", |driver| unsafe {
        driver.register(span.addr(), span.size())
    })
}

impl<R> PinnedInPlace<R> {
    /// Waits for the streams that use it, unlocks it and gives the region back. If that fails the
    /// device may still reach the memory, so the region is leaked.
    pub fn unpin(mut self) -> Result<R> {
        self.unlock().ok_or_else(|| {
            let detail = "the region could not be waited for and unlocked";
            self.context.error(ErrorKind::Device, "unpin", detail)
        })
    }

    fn unlock(&mut self) -> Option<R> {
        let mut region = ManuallyDrop::new(std::mem::take(&mut *self.region));
        if region.is_empty()
            || !self.context.runtime.is_usable()
            || !wait_for_streams(&self.streams.take())
        {
            return None;
        }
        if self.size != 0
            && !self
                .context
                // SAFETY: the range was registered once, and nothing uses it any more.
                .clean_up(|driver| unsafe { driver.unregister(self.address) })
        {
            return None;
        }
        std::mem::take(&mut *region).pop()
    }
}

impl<R> Drop for PinnedInPlace<R> {
    fn drop(&mut self) {
        self.unlock();
    }
}

// SAFETY: the region vouched for the range, and is neither moved, borrowed nor dropped until the
// streams have stopped.
unsafe impl<R: RegionMut> Region for PinnedInPlace<R> {
    fn span(&self) -> Span<'_> {
        Span::new(self.address, self.size, StorageKind::Pinned, self.access)
            .with_transfer(Some(&memory_os::CpuTransfer))
            .with_streams(Some(&self.streams))
            .made_by(self.context.runtime.fork_stamp, false)
    }
}

// SAFETY: the range came from `span_mut`, and this is the region's only holder.
unsafe impl<R: RegionMut> RegionMut for PinnedInPlace<R> {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

// SAFETY: the default range is the span, and the region stays on the heap when this is moved.
unsafe impl<R: RegionMut> NixlCompatible for PinnedInPlace<R> {}

memory_core_handles::describe_by_span!([R: RegionMut + 'static] PinnedInPlace<R>);

impl<R> fmt::Debug for PinnedInPlace<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "PinnedInPlace({} bytes at {:#x})",
            self.size, self.address
        )
    }
}
