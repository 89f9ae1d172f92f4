//! Queueing copies and fills on a stream.
#![allow(unsafe_code)]

use memory_core_handles::{ErrorKind, Move, Result, Span, StorageKind};

use crate::driver::{CopyRange, Driver};
use crate::function_table::CallResult;
use crate::platform::Device;
use crate::runtime::Runtime;

pub(crate) fn is_pageable(span: &Span<'_>) -> bool {
    use StorageKind::{Pinned, RocmManaged, Unified};
    span.access().is_addressable() && !matches!(span.kind(), Pinned | Unified(_) | RocmManaged(_))
}

pub(crate) fn is_on_a_stream(span: &Span<'_>) -> bool {
    span.streams().is_some_and(|streams| !streams.is_empty())
}

/// Independent copies, sorted by the driver call that does them.
#[derive(Default)]
pub(crate) struct Copies {
    batched: Vec<CopyRange>,
    /// With the contexts of the destination and the source.
    across: Vec<(CopyRange, usize, usize)>,
    single: Vec<CopyRange>,
}

impl Copies {
    pub(crate) fn sort(device: &Device, moves: &[Move<'_>]) -> Result<Self> {
        let (context, runtime) = (device.context, device.context.runtime);
        let is_single = |span: &Span<'_>| {
            is_pageable(span)
                || (span.kind() == StorageKind::Pinned && !context.capabilities.batches_pinned)
        };
        let mut copies = Self::default();
        for step @ Move { src, dst, .. } in moves {
            runtime.record_access(src);
            runtime.record_access(dst);
            let pieces = split(runtime, step);
            match (runtime.owner_of(src), runtime.owner_of(dst)) {
                (Some(from), Some(to)) if from != to => {
                    let handle_of =
                        |ordinal| device.platform.device(ordinal).map(|it| it.context.handle);
                    let (to, from) = (handle_of(to)?, handle_of(from)?);
                    copies.across.extend(pieces.map(|piece| (piece, to, from)));
                }
                _ if is_single(src) || is_single(dst) => copies.single.extend(pieces),
                _ => copies.batched.extend(pieces),
            }
        }
        Ok(copies)
    }

    /// Queues the copies. If this fails, some may have been queued.
    ///
    /// # Safety
    ///
    /// The stream's context is entered if the driver needs that, each move has a route on it, and
    /// the caller holds the memory as for `Transfer::submit` until the stream has passed this point.
    pub(crate) unsafe fn enqueue(&self, driver: &dyn Driver, stream: usize) -> CallResult {
        // SAFETY: the caller vouches for the stream and the memory.
        unsafe {
            driver.copy_batch(&self.batched, stream)?;
            for &(piece, to, from) in &self.across {
                driver.copy_peer(piece, to, from, stream)?;
            }
            // These come last because the driver may do a pageable one before it returns.
            (self.single.iter()).try_for_each(|&piece| driver.copy(piece, stream))
        }
    }
}

/// How many of `size` bytes at `address` the driver takes in one call.
fn contiguous_len(runtime: &Runtime, address: usize, size: usize) -> usize {
    let record = runtime
        .vendor
        .splits_at_mappings
        .then(|| runtime.allocations_unchecked().find(address));
    record
        .flatten()
        .map_or(size, |record| size.min(record.end() - address))
}

/// Splits a move into the ranges that the driver takes in one call each.
fn split(runtime: &Runtime, step: &Move<'_>) -> impl Iterator<Item = CopyRange> {
    let (to, from, whole) = (step.dst.addr(), step.src.addr(), step.src.size());
    let mut done = 0;
    std::iter::from_fn(move || {
        (done < whole).then(|| {
            let (to, from) = (to + done, from + done);
            let size = contiguous_len(runtime, to, contiguous_len(runtime, from, whole - done));
            done += size;
            CopyRange { to, from, size }
        })
    })
}

/// Whether the driver would let `device` copy to or from `span`.
pub(crate) fn can_access(device: &Device, span: &Span<'_>) -> bool {
    let (runtime, ordinal) = (device.context.runtime, device.context.ordinal());
    let Some(owner) = runtime.owner_of(span).filter(|&owner| owner != ordinal) else {
        return true;
    };
    let is_page = || {
        let record = runtime.allocations_unchecked().find(span.addr());
        record.is_some_and(|page| page.base().is_none())
    };
    !(runtime.vendor.splits_at_mappings && is_page())
        || (device.platform.device(owner)).is_ok_and(|owner| owner.peers.is_granted(ordinal))
}

/// Fails unless a stream of `device` can do `step`.
pub(crate) fn check_route(device: &Device, step: &Move<'_>) -> Result<()> {
    let (context, runtime) = (device.context, device.context.runtime);
    context.check_usable("copy")?;
    let sides = [&step.src, &step.dst];
    let here = |span: &&Span<'_>| runtime.ordinal_of(span.kind()) == Some(context.ordinal());
    let known =
        |span: &&Span<'_>| span.access().is_addressable() || runtime.owner_of(span).is_some();
    let detail = if !(sides.iter().any(here) && sides.iter().all(known)) {
        format!(
            "this stream cannot copy from {:?} to {:?}",
            step.src.kind(),
            step.dst.kind()
        )
    } else if !sides.iter().all(|span| can_access(device, span)) {
        "another device's pages can be reached only after `enable_peer_access`".into()
    } else {
        return Ok(());
    };
    Err(context.error(ErrorKind::Unsupported, "copy", detail))
}

/// Queues a fill. If this fails, part of it may have been queued.
///
/// # Safety
///
/// The stream's context is entered, and `dst` is memory of its device, held as a destination of
/// [`Copies::enqueue`] is.
pub(crate) unsafe fn fill(runtime: &Runtime, dst: Span<'_>, byte: u8, stream: usize) -> CallResult {
    runtime.record_access(&dst);
    split(runtime, &Move::new(dst, dst)).try_for_each(|CopyRange { to, size, .. }| {
        // SAFETY: the caller vouches for the stream and the memory.
        unsafe { runtime.driver.fill(to, size, byte, stream) }
    })
}
