//! A pool's settings.

use std::sync::{Arc, Weak};

use memory_core_handles::internal::wait::WaitQueue;
use memory_core_handles::internal::{ForkStamp, Holders, Reserved};
use memory_core_handles::{Backend, Error, ErrorKind, Reclaim, Request, Result};
use memory_os::asymmetric;

use super::Pool;
use super::caches::Caches;
use super::engine::Engine;
use super::growth::Limits;
use super::heap::Heap;
use super::state::State;
use super::supply::Supply;
use memory_core_handles::internal::spin::SpinLock;

/// Small pages waste little around live blocks at the limit, and long strides save system calls.
const USUAL_PAGE: usize = 64 << 10;
const USUAL_STRIDE: usize = 2 << 20;
const USUAL_THREAD_CACHE: usize = 16 << 20;
const USUAL_MAX_WASTE: f64 = 0.15;
const LEAST_GRANULE: usize = 16;

/// How a pool gets memory from its upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Growth {
    /// Commit and decommit pages in a reserved range. A request then succeeds whenever the pages
    /// that hold live blocks, plus its own, fit the limit. Needs an upstream with virtual memory.
    Pages,
    /// Allocate chunks, which never merge and go back only when wholly idle.
    Chunks,
}

/// The settings of a [`Pool`], from [`Pool::builder`].
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder {
    upstream: Box<dyn Backend>,
    limit: usize,
    initial: usize,
    growth: Option<Growth>,
    step: Option<usize>,
    max_waste: f64,
    idle_threshold: usize,
    thread_cache: Option<usize>,
}

impl Pool {
    /// A pool on `upstream` with no limit.
    pub fn new(upstream: impl Backend) -> Result<Self> {
        Self::builder(upstream).build()
    }

    /// The settings for a pool on `upstream`.
    pub fn builder(upstream: impl Backend) -> PoolBuilder {
        PoolBuilder::new(Box::new(upstream))
    }
}

impl PoolBuilder {
    fn new(upstream: Box<dyn Backend>) -> Self {
        Self {
            upstream,
            limit: usize::MAX,
            initial: 0,
            growth: None,
            step: None,
            max_waste: USUAL_MAX_WASTE,
            idle_threshold: usize::MAX,
            thread_cache: None,
        }
    }

    /// The most bytes to hold from the upstream, idle ones included. By default there is no limit.
    /// A pool that grows by pages can use only the whole pages in it.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Bytes to take from the upstream at once. They can be given back like any others.
    pub fn initial(mut self, bytes: usize) -> Self {
        self.initial = bytes;
        self
    }

    /// How to grow. By default, by pages where the upstream has virtual memory, except on ROCm.
    pub fn growth(mut self, growth: Growth) -> Self {
        self.growth = Some(growth);
        self
    }

    /// The size of a page, rounded up to a power of two, or of a chunk. On a GPU each page is one
    /// physical handle, so larger pages need fewer driver calls.
    ///
    /// By default a page is 64 KiB, and 2 MiB of them are committed at a time while there is room.
    /// Neither is more than a 64th of the limit, or less than the upstream's page. A chunk is a
    /// quarter of the pool, from 2 MiB to 256 MiB.
    pub fn step(mut self, bytes: usize) -> Self {
        self.step = Some(bytes);
        self
    }

    /// How much more than the program has ever needed at once the pool may hold, as a share of
    /// that: 0.15 by default. At the bound it moves idle pages, or gives back idle chunks, rather
    /// than growing. [`f64::INFINITY`] turns the bound off.
    ///
    /// It never fails a request: the pool still grows when no whole page or chunk is idle.
    pub fn max_waste(mut self, share: f64) -> Self {
        self.max_waste = share;
        self
    }

    /// When a free leaves more than `bytes` idle outside the thread caches, give memory back until
    /// half of that is left. By default idle memory stays until it is trimmed or reclaimed.
    pub fn idle_threshold(mut self, bytes: usize) -> Self {
        self.idle_threshold = bytes;
        self
    }

    /// The most bytes of small blocks that one thread keeps; zero turns the caches off. By default
    /// the least of 16 MiB, a 16th of the limit and a quarter of the idle threshold.
    pub fn thread_cache(mut self, bytes: usize) -> Self {
        self.thread_cache = Some(bytes);
        self
    }

    /// Makes the pool. Fails if the settings contradict each other or the upstream, or if the
    /// initial bytes cannot be had.
    pub fn build(self) -> Result<Pool> {
        let granule = self.upstream.info().alignment().max(LEAST_GRANULE);
        let supply = self.supply(granule)?;
        if self.initial > self.limit {
            let error = self.refuse(
                ErrorKind::InvalidInput,
                "the initial size is above the limit",
            );
            return Err(error
                .with_requested(self.initial)
                .with_limit("the pool's limit", self.limit));
        }
        if self.max_waste.is_nan() || self.max_waste < 0.0 {
            let detail = format!(
                "the bound on waste must be 0 or more, not {}",
                self.max_waste
            );
            return Err(self.refuse(ErrorKind::InvalidInput, &detail));
        }
        let usual_cache = USUAL_THREAD_CACHE
            .min(self.limit / 16)
            .min(self.idle_threshold / 4);
        asymmetric::prepare();
        let reserved = Reserved::new(Some(self.limit).filter(|&limit| limit != usize::MAX));
        let engine = Arc::new_cyclic(|engine: &Weak<Engine>| Engine {
            limits: Limits {
                granule,
                is_opaque: !self.upstream.info().access().is_addressable(),
                limit: self.limit,
                max_waste: self.max_waste,
            },
            fork: ForkStamp::now(),
            info: (self.upstream.info().clone())
                .with_alignment(granule)
                .with_granularity(granule),
            this: engine.clone(),
            heap: Heap {
                state: SpinLock::new(State::new(reserved.clone())),
                caches: Caches::new(self.thread_cache.unwrap_or(usual_cache)),
                upstream: self.upstream.into(),
                supply,
                idle_threshold: self.idle_threshold,
                waiters: WaitQueue::new(),
            },
            holders: Holders::default(),
        });
        engine
            .heap
            .upstream
            .subscribe(Arc::downgrade(&engine) as Weak<dyn Reclaim>);

        let unit = supply.page().unwrap_or(granule);
        let initial = self.initial.min(self.limit / unit * unit);
        if initial > 0 {
            let request = Request::new(initial);
            request.check()?;
            let (piece, _) = engine.obtain(initial.next_multiple_of(granule), request)?;
            let mut state = engine.heap.state.lock();
            state.free_idle(piece.node());
            state.counts.misses = 0;
        }
        Ok(Pool { engine, reserved })
    }

    fn supply(&self, granule: usize) -> Result<Supply> {
        if self.step.is_some_and(|step| step == 0 || step > 1 << 40) {
            return Err(self.refuse(
                ErrorKind::InvalidInput,
                "the step must be from 1 byte to 1 TiB",
            ));
        }
        let preferred = (self.upstream.info().prefers_chunks()).then_some(Growth::Chunks);
        match (self.growth.or(preferred), self.upstream.virtual_memory()) {
            (Some(Growth::Chunks), _) | (None, None) => Ok(Supply::Chunks { size: self.step }),
            (Some(Growth::Pages), None) => Err(self.refuse(
                ErrorKind::Unsupported,
                "growth by pages needs virtual memory",
            )),
            (_, Some(paging)) => {
                let share = 1 << (self.limit / 64).max(1).ilog2();
                let unit = |usual: usize| {
                    let chosen = self.step.map_or(usual.min(share), usize::next_power_of_two);
                    chosen.max(paging.page_size()).max(granule)
                };
                Ok(Supply::Pages {
                    page: unit(USUAL_PAGE),
                    stride: unit(USUAL_STRIDE),
                })
            }
        }
    }

    fn refuse(&self, kind: ErrorKind, detail: &str) -> Error {
        Error::new(kind, "build a pool", detail).with_backend(self.upstream.info().name())
    }
}
