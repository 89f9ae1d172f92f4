//! The handle to a cache.

use std::fmt;
use std::sync::Arc;

use memory_core_handles::internal::TimeLimit;
use memory_core_handles::internal::wait::in_turn_async;
use memory_core_handles::{Deadline, Error, ErrorKind, Measure, Metric, Result, Stream};

use crate::calls::{self, Caller, Standing};
use crate::events::CacheEvent;
use crate::lease::CacheLease;
use crate::runtime::Runtime;
use crate::state::{Demand, Planner, Wakes};
use crate::stats::CacheStats;

/// The outcome of a flush, once it has one.
type Flushed = Option<Result<()>>;

/// What to do beside fetching a prefix, and how long to wait.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FetchOptions {
    blocks: usize,
    limit: Option<TimeLimit>,
    stream: Option<Stream>,
}

impl FetchOptions {
    /// Only the cached prefix, with no deadline and no stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds new blocks after the prefix until the lease has `blocks`, all or none. Unlike
    /// [`CacheLease::alloc`] this holds nothing while it waits, so requests cannot deadlock.
    pub fn with_blocks(mut self, blocks: usize) -> Self {
        self.blocks = blocks;
        self
    }

    /// Waits for other leases to end, in turn, and gives up every wait at `deadline`. A `Duration`
    /// counts from each call that is given these options.
    pub fn with_deadline(mut self, deadline: impl Into<Deadline>) -> Self {
        self.limit = Some(TimeLimit::of(deadline));
        self
    }

    /// Fetches blocks from host memory on `stream`, one batch for each layer, and returns once they
    /// are queued. Other streams wait for [`CacheLease::layer_fence`]. The lease counts as
    /// [used on](CacheLease::use_on) `stream`.
    pub fn on_stream(mut self, stream: &Stream) -> Self {
        self.stream = Some(stream.clone());
        self
    }
}

/// Key-value blocks by prefix, in tiers from fast to slow. Clones are the same cache.
///
/// A sequence is a chain of keys, one for each block. A key must stand for its block and all the
/// blocks before it, as those of [`KeyHasher`](crate::KeyHasher) do.
///
/// Dropping the last handle, lease and future waits for the copies that are under way. If it writes
/// through to a store, it also gives its publishers' streams ten seconds to finish.
#[derive(Clone)]
pub struct PrefixCache(pub(crate) Arc<Runtime>);

impl PrefixCache {
    /// How many of `keys`, from the first, are cached. It moves nothing and counts as no use.
    pub fn lookup(&self, keys: &[u128]) -> Result<usize> {
        Ok(self.0.engine.lock()?.index.prefix(keys).count())
    }

    /// Brings the longest cached prefix of `keys` to the top tier and leases it. A block that
    /// cannot be read or fails its checksum is dropped, and the prefix ends before it.
    ///
    /// It waits for copies, but fails with [`ErrorKind::OutOfMemory`] if another lease would have
    /// to end.
    pub fn fetch(&self, keys: &[u128]) -> Result<CacheLease> {
        self.fetch_with(keys, FetchOptions::new())
    }

    /// [`fetch`](Self::fetch), with options.
    pub fn fetch_with(&self, keys: &[u128], options: FetchOptions) -> Result<CacheLease> {
        let (blocks, stream) = (options.blocks, options.stream.as_ref());
        let demand = Demand {
            keys,
            blocks,
            stream,
        };
        let deadline = options.limit.map(TimeLimit::start);
        let grant = calls::acquire(&self.0.engine, demand, Standing::default(), deadline)?;
        Ok(CacheLease::new(&self.0, keys, stream, grant))
    }

    /// [`fetch_with`](Self::fetch_with) as a future for any executor, which is cancelled by
    /// dropping it. With no deadline it waits for other leases for as long as that takes.
    pub fn fetch_async(
        &self,
        keys: &[u128],
        options: FetchOptions,
    ) -> impl Future<Output = Result<CacheLease>> + Send + use<> {
        let (runtime, keys) = (self.0.clone(), Arc::<[u128]>::from(keys));
        let deadline = options.limit.map_or(Deadline::NEVER, TimeLimit::start);
        async move {
            let demand = (keys.clone(), options.blocks, options.stream.clone());
            let grant =
                calls::acquire_async(&runtime.engine, demand, Standing::default(), deadline)
                    .await?;
            Ok(CacheLease::new(
                &runtime,
                &keys,
                options.stream.as_ref(),
                grant,
            ))
        }
    }

    /// The address of `layer` in the top tier's block 0, or `None` if there is no such layer. That
    /// of block `id` is `id` times [`block_stride`](Self::block_stride) further on. It never changes.
    pub fn layer_addr(&self, layer: usize) -> Option<usize> {
        let (storage, top) = (&self.0.storage, &self.0.storage.tiers[0]);
        (layer < storage.shape.layers).then(|| top.span().addr() + top.strides.offset(0, layer))
    }

    /// The bytes from a layer of one block in the top tier to the same layer of the next.
    pub fn block_stride(&self) -> usize {
        self.0.storage.tiers[0].strides.block
    }

    /// Copies every published block to the last tier, and makes a store survive a power failure.
    /// If they do not all fit, the policy drops some.
    pub fn flush(&self) -> Result<()> {
        let (caller, outcome) = self.start_flush()?;
        caller.wait(Deadline::NEVER, outcome)?.transpose()?;
        self.0.storage.sync()
    }

    /// [`flush`](Self::flush) as a future. Dropping it does not stop the copies.
    pub fn flush_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let cache = self.clone();
        async move {
            let (caller, outcome) = cache.start_flush()?;
            caller
                .wait_async(Deadline::NEVER, outcome)
                .await?
                .transpose()?;
            let storage = cache.0.storage.clone();
            in_turn_async(Deadline::NEVER, false, move || Ok(storage.sync())).await?
        }
    }

    fn start_flush(&self) -> Result<(Caller, impl FnMut(&mut Planner) -> Flushed + use<>)> {
        let failures = self.0.engine.update(|planner| {
            planner.start_flush();
            planner.failed_saves.0
        })?;
        let outcome = move |planner: &mut Planner| {
            let (count, error) = &planner.failed_saves;
            let error = error.as_ref().filter(|_| *count > failures);
            planner
                .is_flushed()
                .then(|| error.cloned().map_or(Ok(()), Err))
        };
        Ok((Caller::watching(&self.0.engine, Wakes::Flush)?, outcome))
    }

    /// Waits until no copy is under way, and nothing that was published or dropped still waits for
    /// a stream.
    pub fn settle(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let is_settled =
            |it: &mut Planner| (it.is_idle() && it.deferrals.0 == it.deferrals.1).then_some(());
        let caller = Caller::watching(&self.0.engine, Wakes::Progress)?;
        caller.wait(deadline.into(), is_settled)?.ok_or_else(|| {
            Error::new(
                ErrorKind::TimedOut,
                "settle",
                "copies or streams are still running",
            )
        })
    }

    /// Takes all the queued events, oldest first. If there is none it waits for one, and returns
    /// none at `deadline`. Fails unless the cache was built
    /// [with a queue](crate::PrefixCacheBuilder::events).
    pub fn events(&self, deadline: impl Into<Deadline>) -> Result<Vec<CacheEvent>> {
        let events = self.watch_events()?.wait(deadline.into(), take_events)?;
        Ok(events.unwrap_or_default())
    }

    /// [`events`](Self::events) as a future. Dropping it loses no event.
    pub fn events_async(&self) -> impl Future<Output = Result<Vec<CacheEvent>>> + Send + use<> {
        let cache = self.clone();
        async move {
            let events = cache
                .watch_events()?
                .wait_async(Deadline::NEVER, take_events);
            Ok(events.await?.unwrap_or_default())
        }
    }

    /// Empties the queue of events, and returns a [`CacheEvent::Stored`] for every block, parents
    /// first. Later events carry on from there.
    pub fn resync_events(&self) -> Result<Vec<CacheEvent>> {
        let mut planner = self.0.engine.lock()?;
        planner.index.events.take();
        Ok(planner.index.contents())
    }

    fn watch_events(&self) -> Result<Caller> {
        if !self.0.engine.lock()?.index.events.is_enabled() {
            let detail =
                "the cache has no queue of events; give `events` a capacity when you make it";
            return Err(Error::invalid("take events", detail));
        }
        Caller::watching(&self.0.engine, Wakes::Event)
    }

    /// What it holds and has done. In a forked child there are no figures.
    pub fn stats(&self) -> CacheStats {
        let stats = self.0.engine.lock().map(|planner| planner.stats());
        stats.map_or_else(
            |_| CacheStats::default(),
            |stats| CacheStats {
                waiting: self.0.engine.waiters.stats().waiting,
                ..stats
            },
        )
    }
}

fn take_events(planner: &mut Planner) -> Option<Vec<CacheEvent>> {
    Some(planner.index.events.take()).filter(|events| !events.is_empty())
}

impl Measure for PrefixCache {
    fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
        self.stats().measure(report);
    }
}

impl fmt::Debug for PrefixCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PrefixCache").field(&self.stats()).finish()
    }
}
