//! The transfer of every backend whose memory the CPU can address.
#![allow(unsafe_code)]

use std::ptr;

use memory_core_handles::{Deadline, Fence, Move, Result, Span, Stream, Transfer};

use crate::{copy_raw, fill_raw};

/// Copies and fills with the CPU. The work is done when a call returns.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuTransfer;

// SAFETY: it supports every move between addressable spans, system memory included. It waits for
// `after`, touches only the spans, and has joined its threads by the time it returns.
#[deny(clippy::missing_trait_methods)]
unsafe impl Transfer for CpuTransfer {
    fn supports(&self, step: &Move<'_>) -> bool {
        step.src.access().is_addressable() && step.dst.access().is_addressable()
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        wait_for(after)?;
        for Move { src, dst, .. } in moves {
            // SAFETY: the caller vouches that both sides are addressable, equally long and left
            // alone. Only two handles to one shared range can overlap, and `copy` allows that.
            unsafe {
                if src.addr().abs_diff(dst.addr()) < src.size() {
                    ptr::copy(src.as_ptr(), dst.as_ptr(), src.size());
                } else {
                    copy_raw(src.as_ptr(), dst.as_ptr(), src.size());
                }
            }
        }
        Ok(Fence::done())
    }

    unsafe fn copy_blocking(&self, _moves: &[Move<'_>], _streams: &[Stream]) -> Option<Result<()>> {
        // `submit` already blocks.
        None
    }

    unsafe fn submit_on(&self, _: &Stream, _: &[Vec<Move<'_>>]) -> Option<Result<Vec<Fence>>> {
        None
    }

    unsafe fn fill(&self, dst: Span<'_>, byte: u8, after: &[Fence]) -> Result<Fence> {
        wait_for(after)?;
        // SAFETY: the caller vouches that this is addressable memory that nothing else touches.
        unsafe { fill_raw(dst.as_ptr(), byte, dst.size()) };
        Ok(Fence::done())
    }
}

fn wait_for(fences: &[Fence]) -> Result<()> {
    fences
        .iter()
        .try_for_each(|fence| fence.wait(Deadline::NEVER))
}
