//! The handle to a stack of tiers.

use std::fmt;
use std::sync::Arc;

use memory_core_handles::{Deadline, Measure, Metric, Request, Result};

use super::engine;
use super::pin::Pinned;
use super::plan::Subject;
use super::runtime::Runtime;
use super::set::BufferSet;
use super::state::{Grant, Mode};
use super::{PinOptions, ReadPin, Retention, TierStats, TieredBuffer, WritePin};

/// An ordered list of backends with capacities, such as GPU, pinned host and disk, between which
/// buffers move as they are used.
///
/// A buffer is pinned to be used, and does not move while it is. Background threads spill the
/// others ahead of need. Clones share the tiers, which last until the last buffer is gone.
///
/// ```
/// use memory_core::prelude::*;
/// use memory_disk::DiskBackend;
/// use memory_host::HostBackend;
/// use memory_pool::Tiers;
///
/// let tiers = Tiers::builder()
///     .tier(HostBackend::new(), 4 << 20)
///     .tier(DiskBackend::new(std::env::temp_dir())?, 64 << 20)
///     .build()?;
///
/// let mut buffers = Vec::new();
/// for value in 0..16 {
///     let mut pin = tiers.alloc(1 << 20)?;
///     pin.fill_bytes(value)?;
///     buffers.push(pin.unpin());
/// }
/// tiers.settle(Deadline::NEVER)?;
/// assert_eq!(buffers[1].tier(), Some(1));
/// assert_eq!(buffers[1].read()?.as_bytes()?[0], 1);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Tiers(pub(super) Arc<Runtime>);

impl Tiers {
    /// Allocates a kept buffer in the top tier, pinned for writing. Its bytes are initialised but
    /// unspecified. [`WritePin::unpin`] gives its handle.
    pub fn alloc(&self, size: usize) -> Result<WritePin> {
        self.alloc_with(size, Retention::Kept, PinOptions::new())
    }

    /// Allocates a buffer, pinned for writing. If others must spill first, it waits for that.
    ///
    /// It fails with [`ErrorKind::OutOfMemory`] when no room can be made. Kept buffers stop short
    /// of the last bytes, which are needed to bring one of them back.
    pub fn alloc_with(
        &self,
        size: usize,
        retention: Retention,
        options: PinOptions,
    ) -> Result<WritePin> {
        let grants = self.acquire(new_buffers([size], retention), options);
        Pinned::only(&self.0, grants).map(WritePin)
    }

    /// [`alloc_with`](Self::alloc_with) as a future, which dropping cancels.
    pub async fn alloc_async(
        &self,
        size: usize,
        retention: Retention,
        options: PinOptions,
    ) -> Result<WritePin> {
        let grants = self.acquire_async(new_buffers([size], retention), options);
        Pinned::only(&self.0, grants.await).map(WritePin)
    }

    /// Allocates a buffer of each size, all or none. Two callers that each allocate a set one
    /// buffer at a time can wait for each other; with this they cannot.
    pub fn alloc_all(
        &self,
        sizes: impl IntoIterator<Item = usize>,
        retention: Retention,
        options: PinOptions,
    ) -> Result<Vec<WritePin>> {
        Ok(self.pins(
            self.acquire(new_buffers(sizes, retention), options)?,
            WritePin,
        ))
    }

    /// [`alloc_all`](Self::alloc_all) as a future, which dropping cancels.
    pub async fn alloc_all_async(
        &self,
        sizes: impl IntoIterator<Item = usize>,
        retention: Retention,
        options: PinOptions,
    ) -> Result<Vec<WritePin>> {
        let grants = self.acquire_async(new_buffers(sizes, retention), options);
        Ok(self.pins(grants.await?, WritePin))
    }

    /// Pins all of `buffers` for reading, or none. Those that must move do so in one batch.
    /// [`Error::index`](memory_core_handles::Error::index) says which buffer an error is about.
    pub fn read_all<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a TieredBuffer>,
        options: PinOptions,
    ) -> Result<Vec<ReadPin>> {
        self.pin_all(
            BufferSet::new(&self.0, buffers)?,
            Mode::Read,
            options,
            ReadPin,
        )
    }

    /// [`read_all`](Self::read_all) as a future, which dropping cancels.
    pub fn read_all_async<'a, I: IntoIterator<Item = &'a TieredBuffer>>(
        &'a self,
        buffers: I,
        options: PinOptions,
    ) -> impl Future<Output = Result<Vec<ReadPin>>> + Send + use<'a, I> {
        self.pin_all_async(
            BufferSet::new(&self.0, buffers),
            Mode::Read,
            options,
            ReadPin,
        )
    }

    /// Pins all of `buffers`, which must be distinct, for writing, or none.
    pub fn write_all<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a TieredBuffer>,
        options: PinOptions,
    ) -> Result<Vec<WritePin>> {
        self.pin_all(
            BufferSet::new(&self.0, buffers)?,
            Mode::Write,
            options,
            WritePin,
        )
    }

    /// [`write_all`](Self::write_all) as a future, which dropping cancels.
    pub fn write_all_async<'a, I: IntoIterator<Item = &'a TieredBuffer>>(
        &'a self,
        buffers: I,
        options: PinOptions,
    ) -> impl Future<Output = Result<Vec<WritePin>>> + Send + use<'a, I> {
        self.pin_all_async(
            BufferSet::new(&self.0, buffers),
            Mode::Write,
            options,
            WritePin,
        )
    }

    /// Starts bringing `buffers` to the tiers of `options` in the background, and returns how many
    /// it started. It never waits, and callers who do wait get their room first.
    ///
    /// It is a hint. It passes over buffers that are pinned or discarded, takes no more from the
    /// front of the list than the tier can hold, and leaves failures for a later pin to report.
    pub fn prefetch<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a TieredBuffer>,
        options: PinOptions,
    ) -> Result<usize> {
        let (set, accepted) = (
            BufferSet::new(&self.0, buffers)?,
            self.0.accepted(&options)?,
        );
        Ok(self.0.engine().lock()?.prefetch(&set.ids, accepted))
    }

    /// Waits until the background has nothing left to do: every prefetch has ended, and every tier
    /// is within its watermarks or can spill no more.
    pub fn settle(&self, deadline: impl Into<Deadline>) -> Result<()> {
        engine::settle(self.0.engine(), deadline.into())
    }

    /// [`settle`](Self::settle) as a future, with no deadline.
    pub async fn settle_async(&self) -> Result<()> {
        engine::settle_async(self.0.engine()).await
    }

    /// The figures of each tier, from the top down.
    pub fn stats(&self) -> Vec<TierStats> {
        let guard = self.0.engine().lock();
        guard.map(|guard| guard.state.stats()).unwrap_or_default()
    }

    fn acquire(&self, subject: Result<Subject>, options: PinOptions) -> Result<Vec<Grant>> {
        let (subject, accepted) = (subject?, self.0.accepted(&options)?);
        let mut guard = self.0.engine().lock()?;
        engine::acquire(&mut guard, subject, accepted, options.deadline())
    }

    async fn acquire_async(
        &self,
        subject: Result<Subject>,
        options: PinOptions,
    ) -> Result<Vec<Grant>> {
        let (subject, accepted) = (subject?, self.0.accepted(&options)?);
        let deadline = options.deadline().unwrap_or(Deadline::NEVER);
        engine::acquire_async(self.0.engine(), subject, accepted, deadline).await
    }

    fn pin_all<P>(
        &self,
        set: BufferSet<'_>,
        mode: Mode,
        options: PinOptions,
        guard: fn(Pinned) -> P,
    ) -> Result<Vec<P>> {
        let grants = self.acquire(Ok(set.subject(mode)?), options);
        Ok(self.pins(set.in_order(&self.0, grants)?, guard))
    }

    async fn pin_all_async<P>(
        &self,
        set: Result<BufferSet<'_>>,
        mode: Mode,
        options: PinOptions,
        guard: fn(Pinned) -> P,
    ) -> Result<Vec<P>> {
        let set = set?;
        let grants = self.acquire_async(Ok(set.subject(mode)?), options).await;
        Ok(self.pins(set.in_order(&self.0, grants)?, guard))
    }

    fn pins<P>(&self, grants: Vec<Grant>, guard: fn(Pinned) -> P) -> Vec<P> {
        let pin = |grant| guard(Pinned::new(&self.0, grant));
        grants.into_iter().map(pin).collect()
    }
}

fn new_buffers(sizes: impl IntoIterator<Item = usize>, retention: Retention) -> Result<Subject> {
    let mut total = 0usize;
    let checked = sizes.into_iter().enumerate().map(|(index, size)| {
        total = total.saturating_add(size);
        let checked = Request::new(total).check();
        checked.map(|()| size).map_err(|it| it.with_index(index))
    });
    Ok(Subject::New(checked.collect::<Result<_>>()?, retention))
}

/// Each tier's [`TierStats`], with its position as the label `tier` and its name as `backend`.
impl Measure for Tiers {
    fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
        for (index, tier) in self.stats().iter().enumerate() {
            let index = index.to_string();
            let labels = [("tier", &*index), ("backend", &*tier.name)];
            (tier.metrics()).for_each(|metric| report(metric.with_labels(&labels)));
        }
    }
}

impl fmt::Debug for Tiers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tiers").field(&self.stats()).finish()
    }
}
