//! When memory returns to the upstream, and when it does not.

use memory_pool::Growth;
use memory_pool::prelude::*;

use crate::{BOTH, KIB, MIB, counted};

#[test]
fn a_warm_pool_does_not_call_its_upstream() {
    for growth in BOTH {
        let (pool, faults) = counted(growth, |pool| pool);
        let round = || {
            (0..200)
                .map(|index| pool.alloc(1 + index * index * 97).unwrap())
                .collect::<Vec<_>>()
        };
        (0..3).for_each(|_| drop(round()));
        let calls = faults.calls();
        (0..20).for_each(|_| drop(round()));
        assert_eq!(faults.calls(), calls, "{growth:?}");
    }
}

#[test]
fn trim_keeps_only_the_pages_of_live_blocks() {
    let (pool, faults) = counted(Growth::Pages, |pool| pool.step(64 * KIB));
    let mut blocks: Vec<_> = (0..9).map(|_| pool.alloc(MIB).unwrap()).collect();
    let kept = blocks.remove(4);
    drop((blocks, pool.alloc(100).unwrap()));
    let idle = pool.stats().idle_bytes;
    assert_eq!(pool.trim(), idle);
    assert_eq!(faults.held_bytes(), MIB);
    assert_eq!(pool.ranges(), vec![kept.addr()..kept.addr() + MIB; 1]);
}

#[test]
fn memory_above_the_idle_threshold_goes_back_on_free() {
    for growth in BOTH {
        let (pool, faults) = counted(growth, |pool| pool.idle_threshold(16 * MIB));
        drop(pool.alloc(8 * MIB).unwrap());
        assert_eq!(faults.held_bytes(), 8 * MIB);
        drop(
            (0..20)
                .map(|_| pool.alloc(8 * MIB).unwrap())
                .collect::<Vec<_>>(),
        );
        assert!(
            faults.held_bytes() <= 16 * MIB,
            "{growth:?}: {:?}",
            pool.stats()
        );
    }
}

#[test]
fn the_last_block_keeps_the_pool_alive_and_then_frees_it() {
    for growth in BOTH {
        let (pool, faults) = counted(growth, |pool| pool);
        let (mut small, large) = (pool.alloc(100).unwrap(), pool.alloc(MIB).unwrap());
        drop((pool, large));
        small.fill_bytes(3).unwrap();
        assert!(!faults.is_clean());
        std::thread::spawn(move || drop(small)).join().unwrap();
        assert!(faults.is_clean());
    }
}
