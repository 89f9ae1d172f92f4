//! Copies between any two regions, through staging memory where there is no direct route.
#![allow(unsafe_code)]

mod pipeline;
mod staging;

use std::fmt;

use memory_core_handles::internal::ForkStamp;
use memory_core_handles::{Backend, Move, Region, RegionMut, Result, start_moves};

use pipeline::{InFlight, Inspect};
pub use staging::Staging;

/// Copies between any two regions: GPU and disk, two vendors' GPUs, two files.
///
/// Pairs that have a direct route take it. The rest go through staging memory that is set aside
/// when the copier is made, in slots, so that some are filled while others are drained.
/// Threads that share a copier take turns at its staging memory.
///
/// ```
/// use memory_core::prelude::*;
/// use memory_host::HostBackend;
/// use memory_pool::Copier;
///
/// let copier = Copier::new(HostBackend::new())?;
/// let mut block = Memory::new(HostBackend::new()).alloc(3)?;
/// copier.copy(&[1u8, 2, 3], &mut block)?;
/// assert_eq!(block.as_bytes()?, [1, 2, 3]);
/// # Ok::<(), Error>(())
/// ```
pub struct Copier {
    staging: Staging,
    process: ForkStamp,
}

impl Copier {
    /// Sets aside 8 MiB of `staging`, which must be host memory: pinned, for GPUs at full speed.
    pub fn new(staging: impl Backend) -> Result<Self> {
        Self::with_capacity(staging, 8 << 20)
    }

    /// Sets aside `bytes` of `staging`, at least 8 KiB. No copy ever uses more.
    pub fn with_capacity(staging: impl Backend, bytes: usize) -> Result<Self> {
        Staging::allocate(staging, bytes, 1).map(Self::from_staging)
    }

    #[doc(hidden)]
    pub fn from_staging(staging: Staging) -> Self {
        let process = ForkStamp::now();
        Self { staging, process }
    }

    /// Copies `src` to `dst`, which has the same size, and returns when it is done.
    ///
    /// After an error nothing is running, and `dst` may be partly written.
    pub fn copy<S, D>(&self, src: &S, dst: &mut D) -> Result<()>
    where
        S: Region + ?Sized,
        D: RegionMut + ?Sized,
    {
        self.copy_batch(&mut [(src, dst)])
    }

    /// Copies the first region of each pair to the second. Small pairs share a slot of the staging
    /// memory, so they reach the devices in batches. If any sizes differ, nothing is copied.
    pub fn copy_batch<S: Region, D: RegionMut>(&self, pairs: &mut [(S, D)]) -> Result<()> {
        self.process.check("copy")?;
        let (direct, staged): (Vec<_>, Vec<_>) = pipeline::moves_of(pairs)?
            .into_iter()
            .partition(|step| step.src.size() == 0 || step.has_route());
        // SAFETY: the pairs stay uniquely borrowed until the guard has seen the batch stop.
        let direct = InFlight(unsafe { start_moves(&direct) });
        // SAFETY: likewise, and the pipeline has stopped when it returns.
        let staged = unsafe { self.stage(&staged, &mut |_, _| {}) };
        direct.finish().and(staged)
    }

    /// Sends every pair through staging, and shows `inspect` the bytes of each, in order, with
    /// the pair's index.
    #[doc(hidden)]
    pub fn copy_inspecting<S: Region, D: RegionMut>(
        &self,
        pairs: &mut [(S, D)],
        inspect: Inspect<'_>,
    ) -> Result<()> {
        self.process.check("copy")?;
        // SAFETY: the pairs stay uniquely borrowed until the pipeline has stopped.
        unsafe { self.stage(&pipeline::moves_of(pairs)?, inspect) }
    }

    /// # Safety
    ///
    /// As for [`pipeline::run`].
    unsafe fn stage(&self, moves: &[Move<'_>], inspect: Inspect<'_>) -> Result<()> {
        if moves.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's duties are the same.
        unsafe { pipeline::run(moves, &self.staging.borrow().slots(), inspect) }
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Copier").finish_non_exhaustive()
    }
}
