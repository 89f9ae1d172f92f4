//! What fits under a limit.

use memory_pool::Growth;
use memory_pool::prelude::*;

use crate::{BOTH, GIB, KIB, MIB, counted};

#[test]
fn p1_an_empty_pool_serves_its_whole_limit() {
    for growth in BOTH {
        let (pool, _) = counted(growth, |pool| pool.initial(256 * MIB).limit(GIB));
        assert_eq!(pool.stats().reserved_bytes, 256 * MIB);
        assert_eq!(pool.alloc(GIB).unwrap().size(), GIB);
        assert_eq!(pool.stats().peak_reserved_bytes, GIB);
    }
}

#[test]
fn p3_equal_blocks_between_two_classes_fill_the_pool() {
    for growth in BOTH {
        for size in [3 * MIB + 4097, 5 * MIB - 333, 2 * MIB + 64] {
            let (pool, _) = counted(growth, |pool| pool.limit(4 * GIB));
            let fill = || std::iter::from_fn(|| pool.alloc(size).ok()).collect::<Vec<_>>();
            let blocks = fill();
            let count = blocks.len();
            assert!(
                count * size >= 4 * GIB / 100 * 99,
                "{growth:?}: {count} of {size}"
            );
            // The gaps between survivors are exact fits.
            let survivors: Vec<_> = blocks.into_iter().step_by(2).collect();
            assert_eq!(fill().len() + survivors.len(), count);
        }
    }
}

#[test]
fn p4_impossible_requests_leave_the_counters_unchanged() {
    for growth in BOTH {
        let (pool, faults) = counted(growth, |pool| pool);
        let _live = pool.alloc(MIB).unwrap();
        let before = (pool.stats(), faults.calls());
        let refusals = [
            pool.alloc(usize::MAX - 3),
            pool.alloc_array::<u64>(usize::MAX / 4),
            pool.alloc_with(Request::new(8).with_align(0)),
            pool.alloc_with(Request::new(8).with_align(3)),
            pool.alloc_with(Request::new(8).with_align(1 << 63)),
        ];
        for refusal in refusals {
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(pool.alloc(0).unwrap().size(), 0);
        assert_eq!((pool.stats(), faults.calls()), before);
    }
}

#[test]
fn a_large_request_is_served_from_pages_freed_anywhere() {
    let (pool, faults) = counted(Growth::Pages, |pool| pool.limit(64 * MIB));
    let blocks: Vec<_> = (0..64).map(|_| pool.alloc(MIB).unwrap()).collect();
    let mut kept: Vec<_> = blocks.into_iter().step_by(2).collect();
    for (index, block) in kept.iter_mut().enumerate() {
        block.as_bytes_mut().unwrap()[MIB - 1] = index as u8 + 1;
    }
    let _large = pool.alloc(32 * MIB).unwrap();
    assert_eq!(
        (pool.stats().peak_reserved_bytes, faults.held_bytes()),
        (64 * MIB, 64 * MIB)
    );
    for (index, block) in kept.iter().enumerate() {
        assert_eq!(block.as_bytes().unwrap()[MIB - 1], index as u8 + 1);
    }
}

#[test]
fn a_pool_whose_range_is_full_of_survivors_reserves_another() {
    let (pool, _) = counted(Growth::Pages, |pool| {
        pool.limit(4 * MIB).step(64 * KIB).thread_cache(0)
    });
    let mut survivors = Vec::new();
    // Each round leaves one page live just past a gap that is too short for the next round.
    for pages in 32..48 {
        let _gap = pool.alloc(pages * 64 * KIB).unwrap();
        survivors.push(
            pool.alloc_with(Request::new(KIB).with_align(2 * MIB))
                .unwrap(),
        );
    }
    let addresses = || survivors.iter().map(|block| block.addr());
    assert!(addresses().max().unwrap() - addresses().min().unwrap() > 16 * MIB);
}

#[test]
fn running_out_names_the_request_the_usage_and_the_limit() {
    let (pool, _) = counted(Growth::Pages, |pool| pool.limit(8 * MIB));
    let _live = pool.alloc(7 * MIB).unwrap();
    let error = pool.alloc(3 * MIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(
        error.to_string(),
        "host: allocate: out of memory (asked for 3 MiB; 7 MiB held, 0 B idle; the pool's limit is 8 MiB)"
    );
}

#[test]
fn a_pool_gives_up_idle_memory_when_its_upstream_refuses() {
    let (inner, _) = counted(Growth::Pages, |pool| pool.limit(64 * MIB));
    let outer = || Memory::new(memory_pool::Pool::new(inner.clone()).unwrap());
    let (first, second) = (outer(), outer());
    drop(first.alloc(40 * MIB).unwrap());
    drop(first.alloc(50 * MIB).unwrap());
    assert_eq!(first.stats().idle_bytes, 50 * MIB);
    let _large = second.alloc(60 * MIB).unwrap();
    assert_eq!(first.stats().reserved_bytes, 0);
}

#[test]
fn what_fits_the_limit_but_not_its_whole_pages_is_refused_without_a_wait() {
    let (pool, _) = counted(Growth::Pages, |pool| pool.limit(3 * MIB).step(2 * MIB));
    let request = Request::new(3 * MIB).with_deadline(Deadline::NEVER);
    let error = pool.alloc_with(request).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(
        error.to_string().contains("whole pages of 2 MiB"),
        "{error}"
    );
    pool.alloc(2 * MIB).unwrap();
}

#[test]
fn extreme_settings_and_requests_give_a_block_or_an_error() {
    let extremes = [0, 1, 63, 4097, MIB + 1, usize::MAX - 1];
    let pairs = || extremes.into_iter().flat_map(|a| extremes.map(|b| (a, b)));
    for growth in BOTH {
        for (limit, other) in pairs() {
            let (pool, faults) = counted(growth, |pool| {
                pool.limit(limit).idle_threshold(other).thread_cache(other)
            });
            for size in [1, 4097, MIB, 1 << 61] {
                for align in [1, 1 << 30, 1 << 61] {
                    match pool.alloc_with(Request::new(size).with_align(align)) {
                        Ok(mut block) => {
                            assert!(size <= limit && block.addr() % align == 0);
                            block.write_at(size - 1, &[1u8]).unwrap();
                        }
                        Err(error) => assert!(limit < 2 * MIB || size.max(align) > GIB, "{error}"),
                    }
                }
            }
            assert!(pool.stats().peak_reserved_bytes <= limit);
            drop(pool);
            assert!(faults.is_clean(), "{growth:?}, {limit}, {other}");
        }
    }
}
