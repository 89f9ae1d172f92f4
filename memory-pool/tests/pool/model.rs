//! The pool against a plain list of its live blocks.

use std::collections::BTreeSet;

use memory_pool::Growth;
use memory_pool::prelude::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{KIB, MIB, counted};

const PAGE: usize = 64 * KIB;
const LIMIT: usize = 8 * MIB;

#[derive(Clone, Debug)]
enum Step {
    Alloc { size: usize, align: usize },
    Free(prop::sample::Index),
    Trim,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let size = prop_oneof![
        1..300usize,
        1..70 * KIB,
        1..2 * MIB,
        (1..32usize).prop_map(|pages| pages * PAGE)
    ];
    let align = prop_oneof![4 => Just(1usize), 1 => (0..19u32).prop_map(|power| 1 << power)];
    let step = prop_oneof![
        20 => (size, align).prop_map(|(size, align)| Step::Alloc { size, align }),
        14 => any::<prop::sample::Index>().prop_map(Step::Free),
        1 => Just(Step::Trim),
    ];
    prop::collection::vec(step, 1..250)
}

pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// The most that the pool may make of `size`: small blocks are rounded by up to an eighth.
fn rounded(size: usize, cached: bool) -> usize {
    let size = size.next_multiple_of(64);
    if cached && size <= 64 * KIB {
        size + size / 8
    } else {
        size
    }
}

fn run(growth: Growth, cached: bool, steps: &[Step]) {
    let cache = if cached { MIB } else { 0 };
    let (pool, faults) = counted(growth, |pool| {
        let pool = pool.limit(LIMIT).thread_cache(cache);
        // Under this limit the default page is the same, but two are committed at a time.
        if growth == Growth::Pages && cached {
            pool
        } else {
            pool.step(PAGE)
        }
    });
    let mut live: Vec<(Block, u8)> = Vec::new();
    let live_pages = |live: &[(Block, u8)]| {
        let pages = |block: &Block| {
            block.addr() / PAGE..(block.addr() + rounded(block.size(), cached)).div_ceil(PAGE)
        };
        live.iter()
            .flat_map(|(block, _)| pages(block))
            .collect::<BTreeSet<_>>()
            .len()
    };
    for (number, step) in steps.iter().enumerate() {
        match *step {
            Step::Alloc { size, align } => {
                match pool.alloc_with(Request::new(size).with_align(align)) {
                    Ok(mut block) => {
                        let (start, end) = (block.addr(), block.addr() + size);
                        assert_eq!(start % align.max(64), 0);
                        assert!(live.iter().all(|(other, _)| end <= other.addr()
                            || other.addr() + other.size() <= start));
                        assert!(
                            pool.ranges()
                                .iter()
                                .any(|range| range.start <= start && end <= range.end)
                        );
                        let bytes = block.as_bytes_mut().unwrap();
                        (bytes[0], bytes[size - 1]) = (number as u8, number as u8);
                        live.push((block, number as u8));
                    }
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
                        let needed = live_pages(&live) + rounded(size, cached).div_ceil(PAGE);
                        assert!(
                            growth == Growth::Chunks || needed > LIMIT / PAGE,
                            "{needed} pages would do: {error}"
                        );
                    }
                }
            }
            Step::Free(index) if !live.is_empty() => {
                let (block, byte) = live.swap_remove(index.index(live.len()));
                let bytes = block.as_bytes().unwrap();
                assert_eq!((bytes[0], bytes[block.size() - 1]), (byte, byte));
            }
            Step::Free(_) => {}
            Step::Trim => {
                pool.trim();
                assert!(
                    growth == Growth::Chunks || faults.held_bytes() <= live_pages(&live) * PAGE
                );
            }
        }
        let stats = pool.stats();
        let total = |cached: bool| {
            live.iter()
                .map(|(block, _)| rounded(block.size(), cached))
                .sum::<usize>()
        };
        assert!((total(false)..=total(cached)).contains(&stats.live_bytes));
        assert_eq!(stats.live_bytes + stats.idle_bytes, stats.reserved_bytes);
        assert_eq!(stats.reserved_bytes, faults.held_bytes());
        assert_eq!(
            stats.reserved_bytes,
            pool.ranges().iter().map(|range| range.len()).sum::<usize>()
        );
        assert!(stats.peak_reserved_bytes <= LIMIT);
    }
    drop(live);
    drop(pool.alloc(LIMIT).unwrap());
    pool.trim();
    assert!(faults.is_clean());
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_pool_of_pages_matches_the_model(cached: bool, steps in steps()) {
        run(Growth::Pages, cached, &steps);
    }

    #[test]
    fn a_pool_of_chunks_matches_the_model(cached: bool, steps in steps()) {
        run(Growth::Chunks, cached, &steps);
    }
}
