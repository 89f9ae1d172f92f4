//! Holders whose `Reclaim` lies, panics or allocates.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory_core::Reclaim;
use memory_pool::prelude::*;
use memory_pool::{Growth, Pool};

use crate::{BOTH, MIB, counted};

struct Holder<F>(F);

impl<F: Fn() -> usize + Send + Sync> Reclaim for Holder<F> {
    fn reclaim(&self, _: usize, _: Deadline) -> usize {
        self.0()
    }

    fn idle_bytes(&self) -> usize {
        usize::MAX
    }
}

/// Subscribes `reclaim` for as long as the result lives.
fn subscribe(pool: &Pool, reclaim: impl Fn() -> usize + Send + Sync + 'static) -> Arc<dyn Reclaim> {
    let holder: Arc<dyn Reclaim> = Arc::new(Holder(reclaim));
    pool.subscribe(Arc::downgrade(&holder));
    holder
}

#[test]
fn a_holder_that_claims_to_give_and_does_not_cannot_hang_a_request() {
    let (pool, _) = counted(Growth::Pages, |pool| pool.limit(MIB));
    let _all = pool.alloc(MIB).unwrap();
    let _liar = subscribe(&pool, || usize::MAX);
    assert_eq!(pool.alloc(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_holder_that_allocates_to_make_room_is_not_asked_again_inside() {
    let (pool, _) = counted(Growth::Pages, |pool| pool.limit(MIB));
    let _all = pool.alloc(MIB).unwrap();
    let asked = Arc::new(AtomicUsize::new(0));
    let (same_pool, count) = (pool.clone(), asked.clone());
    let _holder = subscribe(&pool, move || {
        count.fetch_add(1, SeqCst);
        same_pool.alloc(1).map_or(0, |block| block.size())
    });
    for times in 1..=2 {
        assert_eq!(pool.alloc(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(asked.load(SeqCst), times);
    }
}

#[test]
fn a_panic_in_a_holder_beneath_a_pool_costs_it_none_of_its_limit() {
    for growth in BOTH {
        let (lower, faults) = counted(growth, |pool| pool.limit(4 * MIB));
        let upper = Memory::new(Pool::builder(lower.clone()).limit(4 * MIB).build().unwrap());
        let held = lower.alloc(2 * MIB).unwrap();
        let bomb = subscribe(&lower, || panic!("in a reclaim"));
        for _ in 0..2 {
            assert!(catch_unwind(AssertUnwindSafe(|| upper.alloc(3 * MIB))).is_err());
        }

        drop((held, bomb));
        upper.alloc(4 * MIB).unwrap();
        drop((upper, lower));
        assert!(faults.is_clean());
    }
}
