//! Failing each call to the upstream in turn.

use memory_pool::Pool;
use memory_pool::prelude::*;

use crate::{BOTH, KIB, MIB, counted};

/// Grows, fragments, and then needs several holes at once. Returns the blocks and their bytes.
fn scenario(pool: &Memory<Pool>) -> Vec<(Block, u8)> {
    let mut live = Vec::new();
    let add = |live: &mut Vec<(Block, u8)>, size: usize| match pool.alloc(size) {
        Ok(mut block) => {
            let byte = live.len() as u8 + 1;
            block.as_bytes_mut().unwrap().fill(byte);
            live.push((block, byte));
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory),
    };
    (0..12).for_each(|index| add(&mut live, 100 + index * 50 * KIB));
    let (keep, later): (Vec<_>, Vec<_>) = live
        .into_iter()
        .skip(1)
        .partition(|(_, byte)| byte % 2 == 0);
    let mut live = keep;
    live.truncate(1);
    pool.trim();
    drop(later);
    [3 * MIB, 200, 3 * MIB, MIB]
        .into_iter()
        .for_each(|size| add(&mut live, size));
    live
}

#[test]
fn any_one_failed_upstream_call_leaks_nothing_and_leaves_the_pool_working() {
    for growth in BOTH {
        for nth in 1.. {
            let (pool, faults) = counted(growth, |pool| pool.limit(8 * MIB).step(128 * KIB));
            faults.fail_nth(nth);
            let live = scenario(&pool);
            let reached = faults.injected() == 1;
            faults.fail_nth(0);
            for (block, byte) in live {
                assert!(
                    block
                        .as_bytes()
                        .unwrap()
                        .iter()
                        .step_by(999)
                        .all(|found| *found == byte)
                );
            }
            assert_eq!(pool.stats().reserved_bytes, faults.held_bytes());
            drop(pool.alloc(8 * MIB).unwrap());
            drop(pool);
            assert!(faults.is_clean(), "{growth:?}, call {nth}");
            if !reached {
                assert!(nth > 10, "the scenario made only {nth} calls");
                break;
            }
        }
    }
}
