//! Every kind of stack in which a request can wait, each with room for the same number of units.

use std::pin::Pin;

use memory_core::Result;
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{PinOptions, Pool, Retention, TensorBlockPool, Tiers};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource};

use crate::budget;
use crate::metrics::figures;

/// Small enough for a thread cache.
pub(crate) const UNIT: usize = 64 << 10;
pub(crate) const UNITS: usize = 12;

pub(crate) type Held = Box<dyn Send>;
pub(crate) type Waiting = Pin<Box<dyn Future<Output = Result<Held>> + Send>>;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Pool(Memory<Pool>),
    Blocks(TensorBlockPool),
    Leases(Budget),
    /// With the budget that limits them.
    Tiers(Tiers, Budget),
}

fn held(memory: impl Send + 'static) -> Held {
    Box::new(memory)
}

impl Source {
    pub(crate) fn pool(upstream: impl Backend, limit: usize) -> Self {
        let pool = Pool::builder(upstream).limit(limit).step(UNIT);
        Self::Pool(Memory::new(pool.thread_cache(16 * UNIT).build().unwrap()))
    }

    pub(crate) fn blocks(upstream: impl Backend) -> Self {
        let pool = TensorBlockPool::builder(upstream, UNIT).chunk_blocks(1);
        Self::Blocks(pool.build().unwrap())
    }

    /// Whether a request waits here. Requests that only wait beneath a pool do not count.
    pub(crate) fn has_waiter(&self) -> bool {
        match self {
            Self::Pool(pool) => figures(pool)["waiting_requests"] > 0,
            Self::Blocks(pool) => figures(pool)["waiting_requests"] > 0,
            Self::Leases(budget) | Self::Tiers(_, budget) => {
                (budget.lease_until("probe", 1, Deadline::NOW))
                    .is_err_and(|error| error.to_string().contains("earlier requests"))
            }
        }
    }

    pub(crate) fn take(&self, units: usize, deadline: Option<Deadline>) -> Result<Held> {
        let request = Request::new(units * UNIT);
        let request = deadline.map_or(request, |deadline| request.with_deadline(deadline));
        let bytes = request.size() as u64;
        match (self, deadline) {
            (Self::Pool(pool), _) => pool.alloc_with(request).map(held),
            (Self::Blocks(pool), None) if units == 1 => pool.alloc(Label::NONE).map(held),
            (Self::Blocks(pool), _) => pool.alloc_with(request).map(held),
            (Self::Leases(budget), None) => budget.lease("lease", bytes).map(held),
            (Self::Leases(budget), Some(by)) => budget.lease_until("lease", bytes, by).map(held),
            (Self::Tiers(tiers, _), by) => {
                let how = by.map_or(PinOptions::new(), |by| PinOptions::new().with_deadline(by));
                tiers
                    .alloc_with(request.size(), Retention::Kept, how)
                    .map(held)
            }
        }
    }

    pub(crate) fn take_async(&self, units: usize) -> Waiting {
        let (source, bytes) = (self.clone(), units * UNIT);
        Box::pin(async move {
            match source {
                Self::Pool(pool) => pool.alloc_async(bytes).await.map(held),
                Self::Blocks(pool) => pool.alloc_many_async("batch", units).await.map(held),
                Self::Leases(budget) => budget.lease_async("lease", bytes as u64).await.map(held),
                Self::Tiers(tiers, _) => {
                    let pin = tiers.alloc_async(bytes, Retention::Kept, PinOptions::new());
                    pin.await.map(held)
                }
            }
        })
    }
}

/// Two sources, or one source twice, that have `UNITS` between them.
pub(crate) fn pairs(test: &str) -> Vec<(&'static str, Source, Source)> {
    let (host, size) = (HostBackend::new, UNITS * UNIT);
    let twice = |name, source: Source| (name, source.clone(), source);
    let pool_in = |budget: &Budget| Source::pool(budget.wrap("pool", host()), usize::MAX);
    let blocks_in = |budget: &Budget| Source::blocks(budget.wrap("blocks", host()));
    let leases = |budget: &Budget| Source::Leases(budget.clone());
    let tiers_in = |budget: &Budget| {
        let tiers = Tiers::builder().tier(budget.wrap("tiers", host()), usize::MAX);
        Source::Tiers(tiers.build().unwrap(), budget.clone())
    };
    let nested = |budget: &Budget| leases(&budget.nested("inner", "100%".parse().unwrap()));
    let sharing = |name, first: &dyn Fn(&Budget) -> Source, second: &dyn Fn(&Budget) -> Source| {
        let budget = budget(size);
        (name, first(&budget), second(&budget))
    };
    let resource = MemoryResource::adaptive_device(test, "").with_capacity(size as u64, None);
    let sibling = || leases(&Budget::new(&resource, MemoryBudget::Bytes(u64::MAX)).unwrap());
    let fixed = TensorBlockPool::new(host(), UNIT, UNITS).unwrap();
    vec![
        twice("a pool", Source::pool(host(), size)),
        twice("a block pool", Source::Blocks(fixed)),
        twice("a budget", leases(&budget(size))),
        twice("a pool on a budget", pool_in(&budget(size))),
        twice("a block pool on a budget", blocks_in(&budget(size))),
        ("two budgets on a resource", sibling(), sibling()),
        sharing("two nested budgets", &nested, &nested),
        sharing("two pools", &pool_in, &pool_in),
        sharing("a pool and a lease", &pool_in, &leases),
        sharing("a lease and a pool", &leases, &pool_in),
        sharing("a block pool and a lease", &blocks_in, &leases),
        sharing("a lease and a block pool", &leases, &blocks_in),
        sharing("two sets of tiers", &tiers_in, &tiers_in),
        sharing("tiers and a lease", &tiers_in, &leases),
        sharing("a lease and tiers", &leases, &tiers_in),
        sharing("tiers and a pool", &tiers_in, &pool_in),
        sharing("a pool and tiers", &pool_in, &tiers_in),
    ]
}

/// Runs `test` on every pair at once, each on a thread that has the pair's name.
pub(crate) fn on_every_pair(name: &str, test: impl Fn(Source, Source) + Sync) {
    std::thread::scope(|scope| {
        for (name, first, second) in pairs(name) {
            let thread = std::thread::Builder::new().name(name.into());
            (thread.spawn_scoped(scope, || test(first, second))).unwrap();
        }
    });
}
