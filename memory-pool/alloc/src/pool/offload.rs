//! Keeping the contents of a pool's pages in other memory.
#![allow(unsafe_code)]

use std::ops::Range;

use memory_core_handles::{
    Backend, Block, Memory, MemoryDescriptor, Part, Region, RegionMut, Result, Span, copy_batch,
};

/// Pieces of this size copy at full speed, and need no single allocation of the pool's size.
const PIECE: usize = 256 << 20;

/// Committed pages of `upstream` that nothing else is using. Only this file makes one.
struct Pages<'a> {
    upstream: &'a dyn Backend,
    range: Range<usize>,
}

// SAFETY: the callers of `save` and `restore` vouch for the range, and committed pages are memory
// like that of the upstream's allocations.
unsafe impl Region for Pages<'_> {
    fn span(&self) -> Span<'_> {
        let (info, range) = (self.upstream.info(), &self.range);
        Span::new(range.start, range.len(), info.kind(), info.access())
            .with_transfer(self.upstream.transfer())
    }
}

// SAFETY: likewise, and the ranges of one batch are disjoint.
unsafe impl RegionMut for Pages<'_> {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

/// Copies of ranges of pages, each with the address that it came from, in order.
#[derive(Default)]
pub(super) struct Offload(Vec<(usize, Block)>);

impl Offload {
    /// # Safety
    ///
    /// `ranges` are committed pages of `upstream`, in order, and nothing writes or decommits them
    /// until this returns.
    pub(super) unsafe fn save(
        upstream: &dyn Backend,
        ranges: &[Range<usize>],
        to: &Memory,
    ) -> Result<Self> {
        let mut pairs = Vec::new();
        for whole in ranges {
            for start in whole.clone().step_by(PIECE) {
                let range = start..whole.end.min(start + PIECE);
                let copy = to.alloc(range.len())?;
                pairs.push((Pages { upstream, range }, copy));
            }
        }
        copy_batch(&mut pairs)?;
        let saved = pairs.into_iter().map(|(from, to)| (from.range.start, to));
        Ok(Self(saved.collect()))
    }

    /// Copies back what it has of `ranges`.
    ///
    /// # Safety
    ///
    /// `ranges` are disjoint, committed pages of `upstream`, in order, and nothing touches or
    /// decommits them until this returns.
    pub(super) unsafe fn restore(
        &self,
        upstream: &dyn Backend,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        let mut pairs = Vec::new();
        for (start, copy) in &self.0 {
            let end = start + copy.size();
            let rest = &ranges[ranges.partition_point(|range| range.end <= *start)..];
            for range in rest.iter().take_while(|range| range.start < end) {
                let range = range.start.max(*start)..range.end.min(end);
                let from = Part::new(copy, range.start - start, range.len())?;
                pairs.push((from, Pages { upstream, range }));
            }
        }
        copy_batch(&mut pairs)
    }
}
