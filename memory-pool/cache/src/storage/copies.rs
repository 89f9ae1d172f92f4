//! Copying blocks between tiers, and checking what comes back from a disk.
#![allow(unsafe_code)]

use std::hash::Hasher;
use std::ops::Range;

use memory_core_handles::{
    Access, Error, ErrorKind, Fence, Move, Region, RegionExt, RegionMut, Result, Span, Stream,
};
use memory_pool_staging::Copier;
use twox_hash::XxHash3_64;

use super::store::Store;
use super::tier::{TierBytes, TierMemory};
use crate::layout::Shape;
use crate::state::BlockCopy;

/// Part of a slot that a job is using.
struct Piece<'a>(Span<'a>);

// SAFETY: it is made only inside a tier's memory, for a job, while nothing writes its sources and
// nothing else touches its destinations.
unsafe impl Region for Piece<'_> {
    fn span(&self) -> Span<'_> {
        self.0
    }
}

// SAFETY: as above; only a job's destinations are borrowed mutably.
unsafe impl RegionMut for Piece<'_> {
    fn span_mut(&mut self) -> Span<'_> {
        self.0
    }
}

/// A range of one tier, and where it goes in the job's destination.
#[derive(Clone, Copy)]
struct Run {
    tier: usize,
    from: usize,
    to: usize,
    len: usize,
}

pub(crate) struct Storage {
    pub(crate) shape: Shape,
    pub(crate) tiers: Vec<TierMemory>,
    pub(crate) copier: Copier,
    /// That of the last tier.
    pub(crate) store: Option<Store>,
}

impl Storage {
    /// Does the copies of a job that has no stream, and gives each its outcome.
    ///
    /// # Safety
    ///
    /// They are those of a job that has not ended.
    pub(crate) unsafe fn copy(&self, copies: &mut [BlockCopy]) -> Result<()> {
        let Some((from, to)) = copies.first().map(|it| (it.from.tier, it.to.tier)) else {
            return Ok(());
        };
        let (source, target) = (&self.tiers[from], &self.tiers[to]);
        let mut runs = self.runs(copies, 0..self.shape.layers);
        if !(source.is_checked || target.is_checked) {
            runs = merge(runs);
            return self.copier.copy_batch(&mut self.pairs(&runs, to));
        }

        if let Some(store) = self.store_of(to) {
            store.erase(copies.iter().map(|copy| copy.to.slot))?;
        }
        let (mut pairs, runs_per_block) = (self.pairs(&runs, to), runs.len() / copies.len());
        let mut sums = vec![XxHash3_64::new(); copies.len()];
        let mut inspect = |run: usize, bytes: &[u8]| sums[run / runs_per_block].write(bytes);
        let near_side = if source.is_checked { target } else { source };
        let has_route = Move::new(source.span(), target.span()).has_route();
        if has_route && near_side.span().access() == Access::Direct {
            self.copier.copy_batch(&mut pairs)?;
            for (run, (from, to)) in pairs.iter().enumerate() {
                inspect(run, if source.is_checked { to } else { from }.as_bytes()?);
            }
        } else {
            self.copier.copy_inspecting(&mut pairs, &mut inspect)?;
        }

        for (copy, sum) in copies.iter_mut().zip(sums.iter().map(Hasher::finish)) {
            if !source.is_checked {
                copy.checksum = sum;
            } else if sum != copy.checksum {
                let detail = format!("the checksum of the block {:032x} is wrong", copy.link.key);
                copy.outcome = Err(Error::new(ErrorKind::Corrupt, "read a block back", detail));
            }
        }
        if let Some(store) = self.store_of(from) {
            let corrupt = copies.iter().filter(|copy| copy.outcome.is_err());
            // A record that stays only costs another failed read after a restart.
            let _ = store.erase(corrupt.map(|copy| copy.from.slot));
        }
        self.store_of(to)
            .map_or(Ok(()), |store| store.record(copies))
    }

    /// Queues the copies on `stream`, a layer at a time, and returns a fence for each layer. A
    /// stream that takes no copies gets none, and they have ended when this returns.
    ///
    /// # Safety
    ///
    /// They are those of a job that does not end until the last fence has stopped. They go to the
    /// top tier, and none comes from a disk.
    pub(crate) unsafe fn copy_on(
        &self,
        stream: &Stream,
        copies: &[BlockCopy],
    ) -> Result<Vec<Fence>> {
        let layer = |layer| self.pairs(&merge(self.runs(copies, layer..layer + 1)), 0);
        let layers: Vec<_> = (0..self.shape.layers).map(layer).collect();
        let moves = layers.iter().map(|pairs| {
            let steps = pairs.iter().map(|(from, to)| Move::new(from.0, to.0));
            steps.collect::<Vec<_>>()
        });
        let (moves, transfer) = (moves.collect::<Vec<_>>(), self.tiers[0].span().transfer());
        // SAFETY: the job holds the slots until the last fence has stopped, and they are disjoint.
        match transfer.and_then(|transfer| unsafe { transfer.submit_on(stream, &moves) }) {
            Some(fences) => fences,
            None => {
                let mut pairs: Vec<_> = layers.into_iter().flatten().collect();
                self.copier.copy_batch(&mut pairs).map(|()| Vec::new())
            }
        }
    }

    /// The runs that hold `layers` of each block, in order and equally many for each.
    fn runs(&self, copies: &[BlockCopy], layers: Range<usize>) -> Vec<Run> {
        let mut runs = Vec::with_capacity(copies.len());
        for BlockCopy { from, to, .. } in copies {
            let (source, target) = (self.tiers[from.tier].strides, self.tiers[to.tier].strides);
            let step = if source.is_whole && target.is_whole {
                layers.len()
            } else {
                1
            };
            runs.extend(layers.clone().step_by(step).map(|layer| Run {
                tier: from.tier,
                from: source.offset(from.slot, layer),
                to: target.offset(to.slot, layer),
                len: step * self.shape.layer_size,
            }));
        }
        runs
    }

    fn pairs(&self, runs: &[Run], to: usize) -> Vec<(Piece<'_>, Piece<'_>)> {
        let piece = |tier: usize, at, len| Piece(self.tiers[tier].span().clamp(at, len));
        let pair = |run: &Run| {
            (
                piece(run.tier, run.from, run.len),
                piece(to, run.to, run.len),
            )
        };
        runs.iter().map(pair).collect()
    }

    fn store_of(&self, tier: usize) -> Option<&Store> {
        self.store.as_ref().filter(|_| tier + 1 == self.tiers.len())
    }

    /// Makes what the store has survive a power failure.
    pub(crate) fn sync(&self) -> Result<()> {
        if let Some(TierBytes::Stored(blocks)) = self.tiers.last().map(|tier| &tier.bytes) {
            blocks.sync()?;
        }
        self.store.iter().try_for_each(Store::sync)
    }

    /// Gives up the store's folder. No job runs after this.
    pub(crate) fn close(&self) {
        self.store.iter().for_each(Store::unlock);
    }
}

/// Joins runs that are neighbours on both sides, for drivers that take one range a call.
fn merge(mut runs: Vec<Run>) -> Vec<Run> {
    runs.sort_unstable_by_key(|run| run.to);
    runs.dedup_by(|next, run| {
        let end = (run.tier, run.from + run.len, run.to + run.len);
        let joins = end == (next.tier, next.from, next.to);
        run.len += if joins { next.len } else { 0 };
        joins
    });
    runs
}
