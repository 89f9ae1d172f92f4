//! `hetmem.PrefixCache`, and its keys, events and figures.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use memory_core::internal::ForkStamp;
use memory_core::{Deadline, ErrorKind, Result};
use memory_pool::{BackendName, BlockLayout, CachePolicy, FetchOptions, PrefixCacheBuilder};
use memory_telemetry::{MemoryBudget, MemoryResource};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{BytesOrText, Count, Integers, Limit, deadline, deadline_if_waiting};
use crate::budget::Budget;
use crate::cache_lease::CacheLease;
use crate::closable::Closable;
use crate::errors::OrRaise;
use crate::record::record;
use crate::wait;

/// Hashes tokens into keys, each of which stands for its block and all the blocks before it.
///
/// Chains with different salts share no block, so give each model, adapter and tenant its own.
#[pyclass(module = "hetmem", frozen)]
pub(crate) struct KeyHasher(memory_pool::KeyHasher);

#[pymethods]
impl KeyHasher {
    #[new]
    fn new(salt: BytesOrText) -> Self {
        Self(memory_pool::KeyHasher::new(salt.0))
    }

    /// The key of each full block of `tokens`, which are integers from 0 to 2**32 - 1.
    fn keys(&self, tokens: Integers<u32>, tokens_per_block: Count) -> PyResult<Vec<u128>> {
        match tokens_per_block.0 {
            0 => Err(PyValueError::new_err("`tokens_per_block` must be positive")),
            count => Ok(self.0.keys(&tokens.0, count)),
        }
    }
}

record! {
    /// The figures of one tier of a cache.
    CacheTierStats from memory_pool::CacheTierStats {
        name: String,
        capacity_blocks: usize,
        used_blocks: usize,
        hits: u64,
        bytes_in: u64,
        bytes_out: u64,
        failed_copies: u64,
        corrupt_reads: u64,
    }
}

record! {
    /// What a cache holds and has done.
    CacheStats {
        blocks: usize,
        leased_blocks: usize,
        recovered_blocks: usize,
        waiting: usize,
        hits: u64,
        misses: u64,
        evicted_blocks: u64,
        tiers: Vec<CacheTierStats>,
    }
}

record! {
    /// A change in what a cache holds. `kind` is "stored", "moved", "removed" or "gap".
    CacheEvent {
        kind: &'static str,
        key: Option<u128>,
        parent: Option<u128>,
        tier: Option<usize>,
        lost: u64,
    }
}

impl From<memory_pool::CacheEvent> for CacheEvent {
    fn from(event: memory_pool::CacheEvent) -> Self {
        use memory_pool::CacheEvent::{Gap, Moved, Removed, Stored};
        let (kind, key, parent, tier, lost) = match event {
            Stored { key, parent, tier } => ("stored", Some(key), parent, Some(tier), 0),
            Moved { key, tier } => ("moved", Some(key), None, Some(tier), 0),
            Removed { key } => ("removed", Some(key), None, None, 0),
            Gap { lost } => ("gap", None, None, None, lost),
            _ => ("gap", None, None, None, 1),
        };
        Self {
            kind,
            key,
            parent,
            tier,
            lost,
        }
    }
}

/// `(backend, size)` or `(backend, size, budget)`.
struct Tier {
    backend: BackendName,
    size: MemoryBudget,
    budget: Option<memory_telemetry::Budget>,
}

impl FromPyObject<'_, '_> for Tier {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let items: Vec<Bound<'_, PyAny>> = value.extract().unwrap_or_default();
        let (backend, size, budget) = match &items[..] {
            [backend, size] => (backend, size, None),
            [backend, size, budget] if budget.is_none() => (backend, size, None),
            [backend, size, budget] => (backend, size, Some(budget.cast::<Budget>()?.get())),
            _ => {
                let expected = "a tier is (backend, size) or (backend, size, budget)";
                return Err(PyValueError::new_err(expected));
            }
        };
        Ok(Self {
            backend: backend.extract::<&str>()?.parse().or_raise()?,
            size: size.extract::<Limit>()?.0,
            budget: budget.map(Budget::inner).transpose()?.cloned(),
        })
    }
}

fn add_tiers(
    mut builder: PrefixCacheBuilder,
    tiers: &[Tier],
    dir: Option<&Path>,
) -> Result<PrefixCacheBuilder> {
    let mut names: Vec<_> = tiers.iter().map(|tier| tier.backend).collect();
    BackendName::resolve_pinned(&mut names);
    for (tier, name) in tiers.iter().zip(&names) {
        let (backend, bytes) = (name.open(dir)?, name.resolve(tier.size, dir)? as usize);
        builder = match &tier.budget {
            Some(budget) => {
                budget.check_can_limit(&backend)?;
                builder.tier(budget.wrap("prefix cache", backend), bytes)
            }
            None => builder.tier(backend, bytes),
        };
    }
    Ok(builder)
}

/// A share is of the file system that holds `folder`, or will once the cache has made it.
fn store_bytes(folder: &Path, size: MemoryBudget) -> Result<usize> {
    let bytes = match size {
        MemoryBudget::Bytes(bytes) => bytes,
        share => {
            let existing = folder.ancestors().find(|path| path.exists());
            MemoryResource::disk(existing.unwrap_or(".".as_ref()))?.budget_bytes(share)?
        }
    };
    Ok(bytes as usize)
}

/// Key-value blocks by prefix, in tiers from fast to slow. A block has `layers` layers of
/// `layer_bytes`.
///
/// A tier is `(backend, size)` or `(backend, size, budget)`, and `dir` is the folder of a "disk"
/// tier. `store` is `(folder, size, fingerprint)`: a last tier that outlives the process, whose
/// fingerprint names everything that the blocks' bytes depend on. `layout` is "by_block" or
/// "by_layer", `policy` is "adaptive" or "lru", and `events` is the capacity of the queue of events.
#[pyclass(module = "hetmem", frozen)]
pub(crate) struct PrefixCache {
    inner: Closable<memory_pool::PrefixCache>,
    top: BackendName,
    /// Each thread in `events` has a clone for as long as it has a handle to the cache.
    listeners: Arc<()>,
    made_in: ForkStamp,
}

impl PrefixCache {
    fn inner(&self) -> PyResult<memory_pool::PrefixCache> {
        self.made_in.check("use a prefix cache").or_raise()?;
        self.inner.get("the cache has been closed")
    }
}

#[pymethods]
impl PrefixCache {
    #[new]
    #[pyo3(signature = (
        layers, layer_bytes, tiers, *, store=None, dir=None, layout="by_block", policy="adaptive",
        write_through=false, events=Count(0)
    ))]
    #[pyo3(
        text_signature = "(layers, layer_bytes, tiers, *, store=None, dir=None, \
        layout='by_block', policy='adaptive', write_through=False, events=0)"
    )]
    #[allow(clippy::too_many_arguments, reason = "Python has keyword arguments")]
    fn new(
        py: Python<'_>,
        layers: Count,
        layer_bytes: Count,
        tiers: Vec<Tier>,
        store: Option<(PathBuf, Limit, BytesOrText)>,
        dir: Option<PathBuf>,
        layout: &str,
        policy: &str,
        write_through: bool,
        events: Count,
    ) -> PyResult<Self> {
        let refuse =
            |rule: &str, given: &str| PyValueError::new_err(format!("{rule}, not {given:?}"));
        let builder = memory_pool::PrefixCache::builder(layers.0, layer_bytes.0)
            .layout(match layout {
                "by_block" => BlockLayout::ByBlock,
                "by_layer" => BlockLayout::ByLayer,
                _ => return Err(refuse(r#"`layout` is "by_block" or "by_layer""#, layout)),
            })
            .policy(match policy {
                "adaptive" => CachePolicy::Adaptive,
                "lru" => CachePolicy::Lru,
                _ => return Err(refuse(r#"`policy` is "adaptive" or "lru""#, policy)),
            })
            .write_through(write_through)
            .events(events.0);
        let built = py.detach(|| {
            let mut builder = add_tiers(builder, &tiers, dir.as_deref())?;
            if let Some((folder, size, fingerprint)) = store {
                builder = builder.store(&folder, store_bytes(&folder, size.0)?, fingerprint.0);
            }
            builder.build()
        });
        Ok(Self {
            inner: Closable::new(built.or_raise()?),
            top: tiers[0].backend,
            listeners: Arc::default(),
            made_in: ForkStamp::now(),
        })
    }

    /// How many of `keys`, from the first, are cached. It moves nothing and counts as no use.
    fn lookup(&self, keys: Integers<u128>) -> PyResult<usize> {
        self.inner()?.lookup(&keys.0).or_raise()
    }

    /// Brings the longest cached prefix of `keys` to the top tier and leases it, with new blocks
    /// after it until the lease has `blocks`.
    ///
    /// It raises MemoryError if other leases hold too much of the top tier. With a `timeout` it
    /// waits that many seconds for them to end and for copies, or for ever if that is None.
    #[pyo3(signature = (keys, *, blocks=Count(0), timeout=0.0))]
    #[pyo3(text_signature = "($self, keys, *, blocks=0, timeout=0.0)")]
    fn fetch(
        &self,
        py: Python<'_>,
        keys: Integers<u128>,
        blocks: Count,
        timeout: Option<f64>,
    ) -> PyResult<CacheLease> {
        let (cache, options) = (self.inner()?, FetchOptions::new().with_blocks(blocks.0));
        let Integers(keys) = keys;
        let lease = match deadline_if_waiting(timeout)? {
            Some(end) => wait::block_on(py, cache.fetch_async(&keys, options.with_deadline(end))),
            None => wait::on_thread(py, move || cache.fetch_with(&keys, options)),
        };
        CacheLease::new(lease?.or_raise()?, self.top).or_raise()
    }

    /// The address of `layer` in block 0 of the top tier. It never changes.
    fn layer_address(&self, layer: Count) -> PyResult<usize> {
        let address = self.inner()?.layer_addr(layer.0);
        address.ok_or_else(|| PyValueError::new_err(format!("there is no layer {}", layer.0)))
    }

    /// The bytes from a layer of one block in the top tier to the same layer of the next.
    #[getter]
    fn block_stride(&self) -> PyResult<usize> {
        Ok(self.inner()?.block_stride())
    }

    /// Copies every published block to the last tier, and makes a store survive a power failure.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        wait::block_on(py, self.inner()?.flush_async())?.or_raise()
    }

    /// Waits until no copy is under way, and raises TimeoutError after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn settle(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let cache = self.inner()?;
        let step = |pause| match cache.settle(pause) {
            Err(error) if error.kind() == ErrorKind::TimedOut => None,
            outcome => Some(outcome),
        };
        let outcome = wait::in_steps(py, deadline(timeout)?, step)?;
        (outcome.unwrap_or_else(|| cache.settle(Deadline::NOW))).or_raise()
    }

    /// Takes all the queued events, oldest first. If there is none it waits `timeout` seconds for
    /// one, or for ever if that is None.
    #[pyo3(signature = (timeout=0.0))]
    fn events(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<CacheEvent>> {
        // A handle for each step only, so that closing the cache ends the wait.
        let end = deadline(timeout)?;
        loop {
            let (cache, pause) = (self.inner()?, end.min(wait::SIGNAL_CHECK.into()));
            // In this order, the cache is dropped first.
            let held = (cache, self.listeners.clone());
            let events = py.detach(move || {
                let held = held;
                held.0.events(pause)
            });
            let events = events.or_raise()?;
            if !events.is_empty() || end.has_passed() {
                return Ok(events.into_iter().map(Into::into).collect());
            }
            py.check_signals()?;
        }
    }

    /// Empties the queue of events, and returns a "stored" event for every block, parents first.
    fn resync_events(&self, py: Python<'_>) -> PyResult<Vec<CacheEvent>> {
        let cache = self.inner()?;
        let events = py.detach(|| cache.resync_events()).or_raise()?;
        Ok(events.into_iter().map(Into::into).collect())
    }

    /// The cache's figures now.
    fn stats(&self) -> PyResult<CacheStats> {
        let stats = self.inner()?.stats();
        Ok(CacheStats {
            blocks: stats.blocks,
            leased_blocks: stats.leased_blocks,
            recovered_blocks: stats.recovered_blocks,
            waiting: stats.waiting,
            hits: stats.hits,
            misses: stats.misses,
            evicted_blocks: stats.evicted_blocks,
            tiers: stats.tiers.into_iter().map(Into::into).collect(),
        })
    }

    /// Gives up this handle, without a flush. A wait for `events` ends, but other calls go on. Once
    /// those and the leases have ended too, the store can be opened again.
    fn close(&self, py: Python<'_>) {
        self.inner.close();
        while Arc::strong_count(&self.listeners) > 1 && !self.made_in.is_inherited() {
            py.detach(|| thread::sleep(Duration::from_millis(1)));
        }
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}
