//! Holders that, when they are asked for memory, use the pool or the tiers that are asking.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use memory_core::Reclaim;
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{Pool, TensorBlockPool, Tiers};
use memory_telemetry::Tracker;

use crate::{MIB, budget};

struct Holder<F>(F);

impl<F: Fn(Deadline) -> usize + Send + Sync> Reclaim for Holder<F> {
    fn reclaim(&self, _bytes: usize, deadline: Deadline) -> usize {
        (self.0)(deadline)
    }

    fn idle_bytes(&self) -> usize {
        0
    }
}

/// A holder, which answers for as long as it is kept.
pub(crate) fn holder(
    subscribe: impl FnOnce(Weak<dyn Reclaim>),
    answer: impl Fn(Deadline) -> usize + Send + Sync + 'static,
) -> Arc<dyn Reclaim> {
    let holder: Arc<dyn Reclaim> = Arc::new(Holder(answer));
    subscribe(Arc::downgrade(&holder));
    holder
}

/// A block pool on a budget of two blocks, and its upstream.
fn two_blocks() -> (TensorBlockPool, Memory) {
    let upstream = Memory::new(budget(2 * MIB).wrap("blocks", HostBackend::new())).erased();
    let pool = TensorBlockPool::builder(upstream.clone(), MIB).chunk_blocks(1);
    (pool.build().unwrap(), upstream)
}

#[test]
fn a_cache_may_free_blocks_and_shrink_the_pool_whose_growth_asks_it_to() {
    let (pool, upstream) = two_blocks();
    let cache = Mutex::new(pool.alloc_many("cache", 2).unwrap());
    let inside = pool.clone();
    let evict = move |_| {
        let error = inside.alloc_many("more", 3).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        cache.lock().unwrap().clear();
        assert_eq!(inside.defragment().unwrap(), 0);
        inside.shrink_to_fit()
    };
    let _cache = holder(|it| upstream.subscribe(it), evict);
    let _block = pool.alloc("next").unwrap();
    assert_eq!(pool.shrink_to_fit(), MIB);
}

#[test]
fn a_block_pool_gives_its_neighbours_no_more_time_than_its_caller_has() {
    let (pool, upstream) = two_blocks();
    let _neighbour = upstream.alloc(2 * MIB).unwrap();
    let given = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&given);
    let note = move |deadline| {
        noted.lock().unwrap().push(deadline);
        0
    };
    let _holder = holder(|it| upstream.subscribe(it), note);
    for deadline in [Deadline::NOW, Duration::from_millis(5).into()] {
        let request = Request::new(MIB).with_deadline(deadline);
        assert!(pool.alloc_with(request).is_err());
        assert_eq!(given.lock().unwrap().drain(..).max(), Some(deadline));
    }
}

#[test]
fn a_holder_that_spills_into_the_tiers_that_ask_it_gets_an_error_and_no_deadlock() {
    let budget = budget(4 * MIB);
    let lease = Arc::new(budget.lease("sort", 4 * MIB as u64).unwrap());
    let top = budget.wrap("tiers", HostBackend::new());
    let tiers = Tiers::builder().tier(top, usize::MAX).build().unwrap();
    let (inside, held) = (tiers.clone(), Arc::clone(&lease));
    let spill = move |_| {
        assert_eq!(inside.alloc(MIB).unwrap_err().kind(), ErrorKind::TimedOut);
        held.shrink(u64::MAX);
        4 * MIB
    };
    let _sort = holder(|it| lease.subscribe(it), spill);
    assert_eq!(tiers.alloc(MIB).unwrap().size(), MIB);
    assert_eq!(lease.bytes(), 0);
}

#[test]
fn a_holder_that_enters_the_growing_pool_again_does_not_wait_for_that_growth() {
    let budget = budget(4 * MIB);
    let upstream = Memory::new(Tracker::new(budget.wrap("pool", HostBackend::new())));
    let pool = Memory::new(Pool::new(upstream.clone()).unwrap());
    let lease = budget.lease("full", 4 * MIB as u64).unwrap();
    let inside = pool.clone();
    let enter_again = move |_| {
        let request = Request::new(4096).with_label("inside");
        assert!(inside.alloc_with(request).is_err());
        0
    };
    let _holder = holder(|it| lease.subscribe(it), enter_again);
    let request = Request::new(4096).with_label("outside");
    assert!(pool.alloc_with(request).is_err());
    // Each round of waiting would have asked the upstream once more.
    let refusals = upstream.usage_of("inside").failed_allocations;
    assert!((1..100).contains(&refusals), "{refusals}");
}
