//! `MemType` on several real nodes and with huge pages. `cargo xtask test-numa` runs these.
#![cfg(all(feature = "host", feature = "numa"))]

use memory_core::prelude::*;
use memory_core::{NodeLen, NodeRatio};
use memory_pool::{Allocator, CacheSpillType, Mem, MemType};

const MIB: usize = 1 << 20;

fn split(mem: &Mem<u8>) -> Vec<(u16, usize)> {
    let shares = mem.node_shares().unwrap();
    shares.iter().map(|share| (share.node, share.len)).collect()
}

fn ratios(shares: &[(u16, &str)], page_type: PageType) -> MemType {
    let share = |&(node, text): &(u16, &str)| NodeRatio {
        node,
        ratio: text.parse().unwrap(),
    };
    let nodes = shares.iter().map(share).collect();
    MemType::DistributedNumaMem { nodes, page_type }
}

fn spill(cache_node: u16, spill_node: u16, page_type: PageType) -> CacheSpillType {
    CacheSpillType::CacheAndSpill {
        cache_node,
        spill_node,
        page_type,
    }
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_every_numa_type_lands_where_it_says_and_copies_to_every_other() {
    for page_type in [PageType::Small, PageType::Huge2MB] {
        let nodes = [(1, 4 * MIB), (0, 2 * MIB)].map(|(node, len)| NodeLen { node, len });
        let (by_length, nodes) = (vec![(1, 4 * MIB), (0, 2 * MIB)], nodes.into());
        let thirds = ratios(&[(0, "1/3"), (1, "2/3")], page_type);
        let cases = [
            (MemType::NumaMem { node: 1, page_type }, vec![(1, 6 * MIB)]),
            (
                MemType::NumaPinnedMem { node: 0, page_type },
                vec![(0, 6 * MIB)],
            ),
            (thirds, vec![(0, 2 * MIB), (1, 4 * MIB)]),
            (
                MemType::DistributedNumaMemWithLen { nodes, page_type },
                by_length,
            ),
        ];
        let alloc = |mem_type| Allocator::default().alloc::<u8>(mem_type, 6 * MIB).unwrap();
        for (seed, (from, expected)) in (1u8..).zip(&cases) {
            let mut src = alloc(from);
            assert_eq!(split(&src), *expected, "{from:?}");
            for (at, page) in src.as_bytes_mut().unwrap().chunks_mut(4096).enumerate() {
                page.fill(seed.wrapping_add(at as u8));
            }
            for (to, _) in &cases {
                let mut dst = alloc(to);
                dst.copy_from(&src).unwrap();
                assert!(
                    dst.as_bytes().unwrap() == src.as_bytes().unwrap(),
                    "{from:?} to {to:?}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_left_over_pages_go_to_the_first_node() {
    let thirds = ratios(&[(3, "1/3"), (0, "1/3"), (1, "1/3")], PageType::Small);
    let page = memory_os::page_size();
    let mem = Allocator::default().alloc(&thirds, 11 * page).unwrap();
    assert_eq!(split(&mem), [(3, 5 * page), (0, 3 * page), (1, 3 * page)]);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_the_cache_node_takes_what_the_caller_allows_or_what_fits() {
    let allocator = Allocator::default();
    let limited = spill(3, 1, PageType::Small);
    let mem = allocator
        .alloc_spill(&limited, 8 * MIB, Some(3 * MIB))
        .unwrap();
    assert_eq!(mem.cached_bytes(), Some(3 * MIB));
    assert_eq!(split(&mem), [(3, 3 * MIB), (1, 5 * MIB)]);

    // Each node has eight huge pages.
    let huge = spill(0, 1, PageType::Huge2MB);
    let mem = allocator.alloc_spill(&huge, 22 * MIB, None).unwrap();
    assert_eq!(mem.cached_bytes(), Some(16 * MIB));
    assert_eq!(split(&mem), [(0, 16 * MIB), (1, 6 * MIB)]);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_a_node_that_cannot_serve_is_an_error() {
    for (node, page_type, size) in [
        (2, PageType::Default, MIB),
        (3, PageType::Default, 300 * MIB),
        (0, PageType::Huge2MB, 18 * MIB),
        (0, PageType::Huge16MB, MIB),
    ] {
        let refused = Allocator::default().alloc::<u8>(&MemType::NumaMem { node, page_type }, size);
        let error = refused.unwrap_err();
        assert_eq!(error.backend(), Some(&*format!("numa:{node}")), "{error}");
    }
}
