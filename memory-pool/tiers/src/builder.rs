//! The settings of a stack of tiers.

use std::fmt;
use std::sync::Arc;

use memory_core_handles::{Access, Backend, Error, Label, Result};
use memory_pool_staging::Copier;
use memory_pool_staging::internal::Staging;

use super::engine::{Engine, TierMemory};
use super::layout::{Layout, is_disk};
use super::options::{MAX_TIERS, TierSet};
use super::runtime::Runtime;
use super::state::{State, TierConfig, Watermarks};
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
    keeps_clean_copies: bool,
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
            keeps_clean_copies: false,
        }
    }
}

impl TiersBuilder {
    /// Adds a tier below those so far, of which there may be eight.
    ///
    /// It takes from `backend` as it fills: at most `capacity` bytes, rounded up to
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

    /// Lets a full last tier discard its oldest buffers rather than drop the clean copies of buffers
    /// that have been fetched. A cache then holds a little less, and writes each buffer only once.
    pub fn keep_clean_copies(mut self) -> Self {
        self.keeps_clean_copies = true;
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

    /// Sets the staging memory aside. It starts no thread and takes no other memory.
    pub fn build(self) -> Result<Tiers> {
        self.check()?;
        let staging = self.set_staging_aside();
        let staging = staging.map_err(|error| error.with_context("for the tiers' `staging`"))?;
        let copier = Copier::from_staging(staging);
        let disks = self.tiers.iter().map(|tier| tier.backend.info());
        let sectors = disks.filter(|info| is_disk(info)).map(|it| it.alignment());
        let sector = sectors.fold(1, usize::max);
        let (mut configs, mut memories) = (Vec::new(), Vec::new());
        for tier in self.tiers {
            let layout = Layout::new(&*tier.backend, sector);
            configs.push(TierConfig {
                name: tier.backend.info().name().to_owned(),
                layout,
                capacity: tier.capacity,
                policy: tier.policy,
                keeps_clean_copies: self.keeps_clean_copies,
            });
            memories.push(TierMemory::new(tier.backend, layout, self.label)?);
        }
        let state = State::new(configs, self.watermarks);
        let pinnable = (0..memories.len()).filter(|&tier| !state.tiers[tier].is_storage);
        let pinnable = pinnable.fold(TierSet::EMPTY, TierSet::with);
        let engine = Engine::new(state, memories, copier);
        Ok(Tiers(Arc::new(Runtime::new(engine, pinnable))))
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

impl fmt::Debug for TiersBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiers = self.tiers.iter().map(|it| (&it.backend, it.capacity));
        f.debug_struct("TiersBuilder")
            .field("tiers", &tiers.collect::<Vec<_>>())
            .field("watermarks", &self.watermarks)
            .finish_non_exhaustive()
    }
}
