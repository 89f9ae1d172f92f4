//! Copying buffers between tiers and within one, and checking what comes back from a disk.
#![allow(unsafe_code)]

use crc32fast::Hasher;
use memory_core_handles::{
    Access, Error, ErrorKind, Move, Region, RegionExt, RegionMut, Result, copy, copy_batch,
};
use memory_pool_staging::Copier;

use super::memory::{TierMemory, TierRegion};
use super::unwind::catch_panic;
use crate::layout::is_disk;
use crate::plan::{BufferCopy, Checksum, Place};
use crate::space::{Compaction, Relocation};

/// A buffer that moves by less than its length passes through the heap in pieces of this size.
const SLIDE_PIECE: usize = 1 << 20;

/// The memory of every tier, and the copier that moves bytes between them.
pub(crate) struct Backends {
    pub(crate) memories: Vec<TierMemory>,
    pub(super) copier: Copier,
}

impl Backends {
    /// Gives each copy its outcome.
    ///
    /// # Safety
    ///
    /// The copies are those of one job, whose streams have finished.
    pub(super) unsafe fn copy_all(&self, copies: &mut [BufferCopy]) {
        let (staged, direct) = copies.iter_mut().partition(|copy| self.needs_staging(copy));
        for (batch, is_staged) in [(direct, false), (staged, true)] {
            let batch: Vec<&mut BufferCopy> = batch;
            // SAFETY: the caller's duty is the same.
            let sums = catch_panic(|| unsafe { self.copy(&batch, is_staged) });
            for (position, copy) in batch.into_iter().enumerate() {
                let sum = sums
                    .as_ref()
                    .map(|sums| sums[position])
                    .map_err(Error::clone);
                copy.outcome = Some(sum.and_then(|sum| match copy.checksum {
                    Checksum::Expect(expected) => self.verify(copy.from.tier, sum, expected),
                    _ => Ok(sum),
                }));
            }
        }
    }

    /// Whether the checksum can only be taken as the bytes pass through staging memory.
    fn needs_staging(&self, copy: &BufferCopy) -> bool {
        let [from, to] = [copy.from, copy.to].map(|at| self.memories[at.tier].span(at.addr, 1));
        let checked = match copy.checksum {
            Checksum::Ignore => return false,
            Checksum::Take => from,
            Checksum::Expect(_) => to,
        };
        checked.access() != Access::Direct || !Move::new(from, to).has_route()
    }

    /// Returns the checksum of each buffer that needs one.
    ///
    /// # Safety
    ///
    /// As for [`copy_all`](Self::copy_all).
    unsafe fn copy(&self, batch: &[&mut BufferCopy], is_staged: bool) -> Result<Vec<u32>> {
        // SAFETY: a job has its destinations to itself, and its sources are neither freed nor
        // written. Pins that read a source meanwhile do not see its padding.
        let region = |at: Place, offset: usize, size: usize| unsafe {
            self.memories[at.tier].region(at.addr + offset, size)
        };
        // Padding holds whatever an earlier owner left, and that must not reach a disk.
        let is_on_disk = |at: Place| is_disk(self.memories[at.tier].backend.info());
        let padded = (batch.iter()).filter(|it| it.len > it.size && !is_on_disk(it.from));
        let zeros = vec![0u8; padded.clone().map(|it| it.len - it.size).max().unwrap_or(0)];
        let padding = |it: &&mut BufferCopy| {
            let len = it.len - it.size;
            (&zeros[..len], region(it.from, it.size, len))
        };
        copy_batch(&mut padded.map(padding).collect::<Vec<_>>())?;

        let ends = |it: &&mut BufferCopy| (region(it.from, 0, it.len), region(it.to, 0, it.len));
        let mut pairs: Vec<_> = batch.iter().map(ends).collect();
        let mut sums: Vec<_> = batch.iter().map(|it| (Hasher::new(), it.size)).collect();
        let mut inspect = |index: usize, bytes: &[u8]| {
            let (sum, left) = &mut sums[index];
            let bytes = &bytes[..bytes.len().min(*left)];
            sum.update(bytes);
            *left -= bytes.len();
        };
        if is_staged {
            self.copier.copy_inspecting(&mut pairs, &mut inspect)?;
        } else {
            self.copier.copy_batch(&mut pairs)?;
            for (index, (copy, (from, to))) in batch.iter().zip(&pairs).enumerate() {
                match copy.checksum {
                    Checksum::Ignore => {}
                    Checksum::Take => inspect(index, from.as_bytes()?),
                    Checksum::Expect(_) => inspect(index, to.as_bytes()?),
                }
            }
        }
        Ok(sums.into_iter().map(|(sum, _)| sum.finalize()).collect())
    }

    fn verify(&self, tier: usize, sum: u32, expected: u32) -> Result<u32> {
        if sum == expected {
            return Ok(sum);
        }
        let detail = format!("the checksum is {sum:08x}, and was {expected:08x} when it spilled");
        Err(Error::new(ErrorKind::Corrupt, "read a buffer back", detail)
            .with_backend(self.memories[tier].name()))
    }

    /// Copies `source`, a pinned buffer in `tier`, to `target`.
    pub(crate) fn copy_out<D: RegionMut + ?Sized>(
        &self,
        (tier, source): (usize, &impl Region),
        checksum: Option<u32>,
        target: &mut D,
    ) -> Result<()> {
        let Some(expected) = checksum else {
            return self.copier.copy(source, target);
        };
        let mut sum = Hasher::new();
        let mut inspect = |_, bytes: &[u8]| sum.update(bytes);
        (self.copier).copy_inspecting(&mut [(source, target)], &mut inspect)?;
        self.verify(tier, sum.finalize(), expected).map(drop)
    }

    /// Makes the moves of `plan`, and records in each how far it got.
    ///
    /// # Safety
    ///
    /// The plan is that of a job in `tier`, whose streams have finished.
    pub(super) unsafe fn compact(&self, tier: usize, plan: &mut Compaction) -> Result<()> {
        let memory = &self.memories[tier];
        // SAFETY: the job has its buffers and their new places to itself. The regions that exist at
        // one time are disjoint: ordered moves are made singly, and overlapping ones piece by piece.
        let region = |addr, size| unsafe { memory.region(addr, size) };
        let batch_len = if plan.is_ordered { 1 } else { usize::MAX };
        for batch in plan.moves.chunks_mut(batch_len) {
            match batch {
                [step] if step.overlaps_itself() => slide(step, region)?,
                _ => {
                    let ends = |it: &Relocation| (region(it.from, it.len), region(it.to, it.len));
                    (self.copier).copy_batch(&mut batch.iter().map(ends).collect::<Vec<_>>())?;
                    batch.iter_mut().for_each(|step| step.done = step.len);
                }
            }
        }
        Ok(())
    }
}

/// Moves a buffer down onto part of itself. After a failure it can go on from where it stopped.
fn slide<'a>(step: &mut Relocation, region: impl Fn(usize, usize) -> TierRegion<'a>) -> Result<()> {
    let mut whole = region(step.to, step.from + step.len - step.to);
    if step.done == 0 && step.in_transit.is_empty() && whole.access() == Access::Direct {
        whole.as_bytes_mut()?.copy_within(step.from - step.to.., 0);
        step.done = step.len;
    }
    let mut spare = Vec::new();
    while step.done < step.len {
        let len = SLIDE_PIECE.min(step.len - step.done);
        if step.in_transit.is_empty() {
            spare.resize(len, 0);
            whole.read_at(step.from - step.to + step.done, &mut spare)?;
            std::mem::swap(&mut spare, &mut step.in_transit);
        }
        copy(&step.in_transit, &mut whole.part_mut(step.done, len)?)?;
        spare = std::mem::take(&mut step.in_transit);
        step.done += len;
    }
    Ok(())
}
