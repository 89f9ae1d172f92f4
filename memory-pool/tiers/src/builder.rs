//! The settings of a stack of tiers.

use std::fmt;
use std::sync::{Arc, Weak};

use memory_core_handles::{Access, Backend, Error, Label, Memory, Reclaim, Result};
use memory_pool_alloc::Pool;
use memory_pool_staging::Copier;
use memory_pool_staging::internal::Staging;

use super::engine::Engine;
use super::options::MAX_TIERS;
use super::reclaim::Reclaimer;
use super::runtime::Runtime;
use super::state::{TierConfig, Watermarks, is_disk};
use super::{EvictionPolicy, Lru, Tiers};

/// A spill and a fetch can be staged at once.
const STAGING_BUFFERS: usize = 2;
/// The bounds of the staging memory, which is otherwise a sixteenth of the top tier.
const DEFAULT_STAGING: (usize, usize) = (64 << 10, 8 << 20);

struct Tier {
    backend: Arc<dyn Backend>,
    capacity: usize,
    policy: Box<dyn EvictionPolicy>,
}

/// The settings of [`Tiers`], from [`Tiers::builder`].
#[must_use]
pub struct TiersBuilder {
    tiers: Vec<Tier>,
    watermarks: Watermarks,
    staging: Option<(Arc<dyn Backend>, usize)>,
    label: Label,
}

impl Tiers {
    /// Starts a list of tiers.
    pub fn builder() -> TiersBuilder {
        TiersBuilder {
            tiers: Vec::new(),
            watermarks: Watermarks {
                low: 0.85,
                high: 0.9,
            },
            staging: None,
            label: Label::new("tiers"),
        }
    }
}

impl TiersBuilder {
    /// Adds a tier below those so far, of which there may be eight.
    ///
    /// It pools `backend`, and takes from it as it fills: at most `capacity` bytes, rounded up to
    /// a page. If the backend refuses earlier, as a budget or a full disk does, the tier stays
    /// at its present size, so a capacity of `usize::MAX` leaves the limit to a budget.
    pub fn tier(self, backend: impl Backend, capacity: usize) -> Self {
        self.tier_with_policy(backend, capacity, Lru::new())
    }

    /// Adds a [`tier`](Self::tier) whose buffers leave in the order that `policy` chooses.
    pub fn tier_with_policy(
        mut self,
        backend: impl Backend,
        capacity: usize,
        policy: impl EvictionPolicy,
    ) -> Self {
        self.tiers.push(Tier {
            backend: Arc::new(backend),
            capacity,
            policy: Box::new(policy),
        });
        self
    }

    /// A tier starts spilling when it is fuller than the share `high`, and goes on until it is no
    /// fuller than `low`. They are 0.85 and 0.9 by default; 1 and 1 spill only on demand.
    pub fn watermarks(mut self, low: f64, high: f64) -> Self {
        self.watermarks = Watermarks { low, high };
        self
    }

    /// Sets aside `bytes` of `backend` for copies with no direct route, as from a GPU to a disk.
    ///
    /// By default it is a sixteenth of the top tier, from 64 KiB to 8 MiB. If any such copy is
    /// possible it comes from the backend of the first tier in host memory, on top of that tier's
    /// capacity; otherwise, or if there is no such tier, from the heap.
    pub fn staging(mut self, backend: impl Backend, bytes: usize) -> Self {
        self.staging = Some((Arc::new(backend), bytes));
        self
    }

    /// Counts the tiers' memory under `label` in trackers and budgets beneath. It is `tiers` by
    /// default.
    pub fn label(mut self, label: impl Into<Label>) -> Self {
        self.label = label.into();
        self
    }

    /// Sets the staging memory aside and starts the background threads.
    pub fn build(self) -> Result<Tiers> {
        self.check()?;
        let staging = self.set_staging_aside();
        let staging = staging.map_err(|error| error.with_context("for the tiers' `staging`"))?;
        let copier = Copier::from_staging(staging);
        let (mut configs, mut pools) = (Vec::new(), Vec::new());
        for tier in self.tiers {
            let pool = Memory::new(tier.pool()?);
            configs.push(TierConfig {
                memory: pool.erased(),
                capacity: tier.capacity,
                policy: tier.policy,
            });
            pools.push((pool, tier.backend));
        }
        let engine = Arc::new(Engine::new(configs, self.watermarks, copier, self.label));
        let mut reclaimers = Vec::new();
        for (tier, (pool, backend)) in pools.into_iter().enumerate() {
            let engine = Arc::downgrade(&engine);
            let reclaimer = Arc::new(Reclaimer { engine, tier, pool });
            backend.subscribe(Arc::downgrade(&reclaimer) as Weak<dyn Reclaim>);
            reclaimers.push(reclaimer);
        }
        Ok(Tiers(Arc::new(Runtime::start(engine, reclaimers)?)))
    }

    fn check(&self) -> Result<()> {
        let (count, Watermarks { low, high }) = (self.tiers.len(), self.watermarks);
        let detail = if !(1..=MAX_TIERS).contains(&count) {
            format!("there must be from 1 to {MAX_TIERS} tiers, not {count}")
        } else if let Some(tier) = self.tiers.iter().find(|tier| tier.capacity == 0) {
            format!("the tier {} has no capacity", tier.backend.info().name())
        } else if 0.0 <= low && low <= high && high <= 1.0 {
            return Ok(());
        } else {
            format!("the watermarks {low} and {high} must be in order, and from 0 to 1")
        };
        Err(Error::invalid("build tiers", detail))
    }

    fn set_staging_aside(&self) -> Result<Staging> {
        if let Some((backend, bytes)) = &self.staging {
            return Staging::allocate(Arc::clone(backend), *bytes, STAGING_BUFFERS);
        }
        let bytes = (self.tiers[0].capacity / 16).clamp(DEFAULT_STAGING.0, DEFAULT_STAGING.1);
        let (hosts, others): (Vec<_>, Vec<_>) = self.tiers.iter().partition(|tier| {
            let info = tier.backend.info();
            info.access() == Access::Direct && !is_disk(info)
        });
        match hosts.first() {
            Some(host) if others.len() > 1 => {
                Staging::allocate(Arc::clone(&host.backend), bytes, STAGING_BUFFERS)
            }
            _ => Staging::on_heap(bytes, STAGING_BUFFERS),
        }
    }
}

impl Tier {
    fn pool(&self) -> Result<Pool> {
        // Blocks are freed on one thread and wanted on another, so caches would only hide room.
        // The tier's capacity bounds its waste, and below that no move is worth a driver call.
        let pool = Pool::builder(Arc::clone(&self.backend)).thread_cache(0);
        let mut pool = pool.max_waste(f64::INFINITY);
        let info = self.backend.info();
        let mut unit = info.granularity().max(info.alignment());
        if let Some(paging) = (self.backend.virtual_memory()).filter(|_| !info.prefers_chunks()) {
            let fine = 1 << (self.capacity / 64).clamp(1, 2 << 20).ilog2();
            unit = paging.page_size().max(info.alignment()).max(fine);
            pool = pool.step(unit);
        }
        let limit = self.capacity.checked_next_multiple_of(unit);
        pool.limit(limit.unwrap_or(usize::MAX)).build()
    }
}

impl fmt::Debug for TiersBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiers = self.tiers.iter().map(|it| (&it.backend, it.capacity));
        f.debug_struct("TiersBuilder")
            .field("tiers", &tiers.collect::<Vec<_>>())
            .field("watermarks", &self.watermarks)
            .finish_non_exhaustive()
    }
}
