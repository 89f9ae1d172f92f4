//! Building what a configuration describes.

use std::fmt::Display;
use std::sync::Arc;

use memory_core_handles::{Backend, Error, Memory, Result, StorageKind};
use memory_pool_alloc::{Pool, PoolBuilder};
use memory_pool_tiers::Tiers;
use memory_telemetry::{Budget, MemoryBudget, Tracker};

use crate::{BackendName, StackConfig, TrackerConfig, TrackerDetail};

/// What a [`StackConfig`] describes. Clones share all of it, and each part can outlive them.
#[derive(Clone, Debug)]
pub struct Stack {
    memory: Memory,
    pool: Memory<Pool>,
    budget: Option<Budget>,
    tracker: Option<Memory<Tracker<Memory<Pool>>>>,
    tiers: Option<Tiers>,
}

impl Stack {
    /// What to allocate from: the tracker if there is one, and otherwise the pool.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The pool, for its statistics, trimming and graph captures.
    pub fn pool(&self) -> &Memory<Pool> {
        &self.pool
    }

    /// The innermost budget that it is held to.
    pub fn budget(&self) -> Option<&Budget> {
        self.budget.as_ref()
    }

    /// The tracker.
    pub fn tracker(&self) -> Option<&Tracker<Memory<Pool>>> {
        self.tracker.as_deref()
    }

    /// The tiers.
    pub fn tiers(&self) -> Option<&Tiers> {
        self.tiers.as_ref()
    }
}

/// Names the field that an error is about.
fn in_field(path: impl Display) -> impl FnOnce(Error) -> Error {
    move |error| error.with_context(format_args!("`{path}`"))
}

fn invalid(path: impl Display, detail: &str) -> Error {
    in_field(path)(Error::invalid("build a stack", detail))
}

impl StackConfig {
    /// Opens the backends and builds on them. An error names the field that caused it.
    pub fn build(&self) -> Result<Stack> {
        self.build_in(None)
    }

    /// Like [`build`](Self::build), within a budget that others share. The configuration's own
    /// budget, if it has one, is [nested](Budget::nested) in that. A budget on other memory than
    /// the backend's is refused.
    pub fn build_under(&self, budget: &Budget) -> Result<Stack> {
        self.build_in(Some(budget))
    }

    fn build_in(&self, outer: Option<&Budget>) -> Result<Stack> {
        let backend = self.open(self.backend, "backend")?;
        if let Some(outer) = outer {
            (outer.check_can_limit(&backend)).map_err(in_field("backend"))?;
        }
        let name = (self.name.clone()).unwrap_or_else(|| self.backend.to_string());
        let budget = match (self.budget, outer) {
            (None, outer) => outer.cloned(),
            (Some(rule), Some(outer)) => Some(outer.nested(&name, rule)),
            (Some(rule), None) => {
                let resource = self.backend.resource(self.dir.as_deref());
                let budget = resource.and_then(|resource| Budget::named(&name, &resource, rule));
                Some(budget.map_err(in_field("budget"))?)
            }
        };
        let held = |part: &str, backend: Arc<dyn Backend>| -> Arc<dyn Backend> {
            match &budget {
                Some(budget) => Arc::new(budget.wrap(format!("{name} {part}"), backend)),
                None => backend,
            }
        };
        let tiers = self.build_tiers(&backend, budget.is_some(), |it| held("tiers", it))?;
        let pool = Memory::new(self.build_pool(held("pool", backend))?);
        // Last, since it replaces the file that it records to.
        let tracker = self.tracker.as_ref().map(|it| build_tracker(it, &pool));
        let tracker = tracker.transpose()?.map(Memory::new);
        Ok(Stack {
            memory: tracker.as_ref().map_or(pool.erased(), Memory::erased),
            pool,
            budget,
            tracker,
            tiers,
        })
    }

    fn open(&self, name: BackendName, field: &str) -> Result<Arc<dyn Backend>> {
        let is_about_dir = name == BackendName::Disk && self.dir.is_some();
        let opened = name.open(self.dir.as_deref());
        opened.map_err(in_field(if is_about_dir { "dir" } else { field }))
    }

    fn bytes(&self, name: BackendName, rule: MemoryBudget, field: &str) -> Result<usize> {
        let bytes = name.resolve(rule, self.dir.as_deref());
        Ok((bytes.map_err(in_field(field))?.try_into()).unwrap_or(usize::MAX))
    }

    fn build_pool(&self, upstream: Arc<dyn Backend>) -> Result<Pool> {
        let config = &self.pool;
        let limit = config
            .limit
            .map(|it| self.bytes(self.backend, it, "pool.limit"));
        let limit = limit.transpose()?;
        // The builder knows the rules, so each setting that has any is tried on its own.
        let check = |field: &str, set: &dyn Fn(PoolBuilder) -> PoolBuilder| {
            let built = set(Pool::builder(upstream.clone())).build();
            built.map(drop).map_err(in_field(field))
        };
        let mut builder = Pool::builder(upstream.clone());
        if let Some(growth) = config.growth {
            check("pool.growth", &|it| it.growth(growth))?;
            builder = builder.growth(growth);
        }
        if let Some(bytes) = config.step {
            check("pool.step", &|it| it.step(bytes))?;
            builder = builder.step(bytes);
        }
        if let Some(share) = config.max_waste {
            check("pool.max_waste", &|it| it.max_waste(share))?;
            builder = builder.max_waste(share);
        }
        if let Some(bytes) = config.thread_cache {
            builder = builder.thread_cache(bytes);
        }
        builder
            .limit(limit.unwrap_or(usize::MAX))
            .idle_threshold(config.idle_threshold.unwrap_or(usize::MAX))
            .initial(config.initial.unwrap_or(0))
            .build()
            .map_err(in_field("pool.initial"))
    }

    /// `own` is the stack's backend, and `held` holds a backend to the stack's budget.
    fn build_tiers(
        &self,
        own: &Arc<dyn Backend>,
        has_budget: bool,
        held: impl Fn(Arc<dyn Backend>) -> Arc<dyn Backend>,
    ) -> Result<Option<Tiers>> {
        if self.tiers.is_empty() {
            return match self.watermarks {
                Some(_) => Err(invalid("watermarks", "there are no tiers")),
                None => Ok(None),
            };
        }
        let mut names: Vec<_> = self.tiers.iter().map(|tier| tier.backend).collect();
        BackendName::resolve_pinned(&mut names);
        let mut builder = Tiers::builder();
        for (index, (tier, name)) in self.tiers.iter().zip(names).enumerate() {
            let backend = match name == self.backend {
                true => own.clone(),
                false => self.open(name, &format!("tiers[{index}].backend"))?,
            };
            let kind = backend.info().kind();
            let is_host = matches!(kind, StorageKind::System | StorageKind::Pinned);
            let is_counted = name == self.backend || (is_host && self.backend == BackendName::Host);
            let backend = if is_counted { held(backend) } else { backend };
            let field = format!("tiers[{index}].capacity");
            let capacity = match tier.capacity {
                Some(rule) => self.bytes(name, rule, &field)?,
                None if has_budget && is_counted => usize::MAX,
                None => {
                    return Err(invalid(
                        field,
                        "a tier that no budget limits needs a capacity",
                    ));
                }
            };
            if capacity == 0 {
                return Err(invalid(field, "it must be at least one byte"));
            }
            builder = builder.tier(backend, capacity);
        }
        if let Some((low, high)) = self.watermarks {
            if !(0.0 <= low && low <= high && high <= 1.0) {
                return Err(invalid(
                    "watermarks",
                    "they must be in order, and from 0 to 1",
                ));
            }
            builder = builder.watermarks(low, high);
        }
        builder.build().map(Some).map_err(in_field("tiers"))
    }
}

fn build_tracker(config: &TrackerConfig, pool: &Memory<Pool>) -> Result<Tracker<Memory<Pool>>> {
    let builder = Tracker::builder(pool.clone());
    let builder = match config.detail {
        TrackerDetail::Counts => builder,
        TrackerDetail::ExactPeaks => builder.exact_peaks(),
        TrackerDetail::Blocks => builder.blocks(),
        TrackerDetail::Backtraces => builder.backtraces(),
    };
    let builder = match &config.record_to {
        Some(path) => builder.record_to(path),
        None => builder,
    };
    builder.build().map_err(in_field("tracker.record_to"))
}
