//! Copies between any two regions that have a direct route.
#![allow(unsafe_code)]

use std::{mem, ptr};

use crate::internal::record_all;
use crate::{
    Deadline, Error, ErrorKind, Fence, Move, Operation, Region, RegionMut, Result, Stream, Transfer,
};

/// Up to here the C library's `memcpy` is as fast as anything that a backend could offer.
pub(crate) const INLINE_LIMIT: usize = 256 << 10;

/// Copies `src` to `dst`, which has the same size, and returns when it is done.
///
/// Any memory copies to and from host memory. Where two kinds have no direct route, as from a GPU
/// to a disk, the error is [`ErrorKind::Unsupported`], and a `Copier` of `memory-pool` does it.
///
/// A destination has one holder, so an `Arc` is never one:
///
/// ```compile_fail,E0277
/// let mut shared = std::sync::Arc::new(vec![0u8; 4]);
/// memory_core::copy(&[1u8; 4], &mut shared);
/// ```
#[inline]
pub fn copy<S: Region + ?Sized, D: RegionMut + ?Sized>(src: &S, dst: &mut D) -> Result<()> {
    let (from, to) = (src.span(), dst.span_mut());
    let size = from.size();
    if size == to.size()
        && (1..=INLINE_LIMIT).contains(&size)
        && Move::new(from, to).is_addressable()
        && !(from.is_on_a_stream() || to.is_on_a_stream())
    {
        // SAFETY: both ranges are addressable, idle and `size` long, and `dst` is uniquely
        // borrowed. `copy` allows for two shared mappings of one range.
        unsafe { ptr::copy(from.as_ptr(), to.as_ptr(), size) };
        return Ok(());
    }
    // Passing the regions, not their spans, spares the path above from building whole spans.
    copy_batch(&mut [(src, dst)])
}

/// Copies the first region of each pair to the second, all in one batch.
#[inline(never)]
pub fn copy_batch<S: Region, D: RegionMut>(pairs: &mut [(S, D)]) -> Result<()> {
    let plan = Plan::new(&moves_of(pairs))?;
    if let ([(transfer, batch)], []) = (&plan.batches[..], &plan.inline[..])
        // SAFETY: the plan checked sizes and support, and the pairs are uniquely borrowed.
        && let Some(outcome) = unsafe { transfer.copy_blocking(batch, &plan.streams) }
    {
        return outcome;
    }
    // SAFETY: the pairs stay uniquely borrowed until the batch has stopped.
    unsafe { start_plan(&plan) }.wait_until_stopped()
}

/// Starts a [`copy`]. The operation owns both regions and gives them back at the end.
///
/// A copy that the CPU does is finished before this returns. A borrow will not do, since forgetting
/// the operation would end it while the copy ran:
///
/// ```compile_fail,E0597
/// let mut bytes = [0u8; 4];
/// std::mem::forget(memory_core::start_copy([1u8; 4], &mut bytes));
/// ```
pub fn start_copy<S, D>(src: S, dst: D) -> Operation<(S, D)>
where
    S: Region + 'static,
    D: RegionMut + 'static,
{
    Operation::start((src, dst), |(src, dst)| {
        // SAFETY: the operation holds both regions in place until the fence has stopped.
        unsafe { start_moves(&[Move::new(src.span(), dst.span_mut())]) }
    })
}

/// Starts a [`copy_batch`]. The operation owns the pairs and gives them back at the end.
pub fn start_batch<S, D>(pairs: Vec<(S, D)>) -> Operation<Vec<(S, D)>>
where
    S: Region + 'static,
    D: RegionMut + 'static,
{
    // SAFETY: the operation holds the pairs in place until the fence has stopped.
    Operation::start(pairs, |pairs| unsafe { start_moves(&moves_of(pairs)) })
}

fn moves_of<S: Region, D: RegionMut>(pairs: &mut [(S, D)]) -> Vec<Move<'_>> {
    pairs
        .iter_mut()
        .map(|(src, dst)| Move::new(S::span(src), dst.span_mut()))
        .collect()
}

/// Starts a batch of copies behind the streams that use their spans. Every safe copy is built on
/// this. If the sizes of a move differ or it has no route, nothing is started.
///
/// # Safety
///
/// Every span comes from a [`Region`], each destination from [`RegionMut::span_mut`], and no
/// destination overlaps another span. Until the fence has stopped, those regions stay alive and in
/// place, nothing writes a source and nothing touches a destination.
pub unsafe fn start_moves(moves: &[Move<'_>]) -> Fence {
    // SAFETY: the caller's duties are the same.
    Plan::new(moves).map_or_else(Fence::failed, |plan| unsafe { start_plan(&plan) })
}

/// # Safety
///
/// As for [`start_moves`].
unsafe fn start_plan(plan: &Plan<'_>) -> Fence {
    let after = match record_all(&plan.streams) {
        Ok(after) => after,
        Err(error) => return Fence::failed(error),
    };
    let mut started = Started(Vec::with_capacity(plan.batches.len()));
    let fences = &mut started.0;
    for (transfer, batch) in &plan.batches {
        // SAFETY: the plan checked sizes and support; the rest is this function's own contract.
        fences.push(unsafe { transfer.submit(batch, &after) }.unwrap_or_else(Fence::failed));
    }
    if !plan.inline.is_empty() {
        match Fence::all(after).wait(Deadline::NEVER) {
            Ok(()) => plan.inline.iter().for_each(|Move { src, dst, .. }| {
                // SAFETY: both sides are addressable, equally long, idle and held by the caller.
                unsafe { ptr::copy(src.as_ptr(), dst.as_ptr(), src.size()) }
            }),
            Err(error) => fences.push(Fence::failed(error)),
        }
    }
    Fence::all(mem::take(fences))
}

/// The fences of a batch that is being started. If a later transfer panics, say in a log
/// subscriber, the earlier ones must stop before the unwinding frees the memory lent to them.
struct Started(Vec<Fence>);

impl Drop for Started {
    fn drop(&mut self) {
        for fence in &self.0 {
            // The panic is the outcome that the caller sees.
            let _ = fence.wait_until_stopped();
        }
    }
}

/// A batch, checked and sorted by who will do each move.
#[derive(Default)]
struct Plan<'a> {
    inline: Vec<Move<'a>>,
    batches: Vec<(&'a dyn Transfer, Vec<Move<'a>>)>,
    streams: Vec<Stream>,
}

impl<'a> Plan<'a> {
    fn new(moves: &[Move<'a>]) -> Result<Self> {
        let mut plan = Self::default();
        for step in moves {
            let Move { src, dst, .. } = step;
            if src.size() != dst.size() {
                let detail = format!(
                    "the source has {} bytes and the destination {}",
                    src.size(),
                    dst.size()
                );
                return Err(Error::invalid("copy", detail));
            }
            if src.size() != 0 {
                plan.add(*step)?;
                src.collect_streams(&mut plan.streams);
                dst.collect_streams(&mut plan.streams);
            }
        }
        Ok(plan)
    }

    fn add(&mut self, step: Move<'a>) -> Result<()> {
        step.src.check_process("copy")?;
        step.dst.check_process("copy")?;
        let small = step.is_addressable() && step.src.size() <= INLINE_LIMIT;
        match if small { None } else { step.transfer() } {
            // Comparing the vtables too keeps apart a wrapper and a field at the same address.
            Some(transfer) => match self
                .batches
                .iter_mut()
                .find(|(known, _)| ptr::eq(*known, transfer))
            {
                Some((_, batch)) => batch.push(step),
                None => self.batches.push((transfer, vec![step])),
            },
            None if step.is_addressable() => self.inline.push(step),
            None => {
                let (from, to) = (step.src.kind(), step.dst.kind());
                let detail =
                    format!("there is no direct route from {from:?} to {to:?}; use a `Copier`");
                return Err(Error::new(ErrorKind::Unsupported, "copy", detail));
            }
        }
        Ok(())
    }
}
