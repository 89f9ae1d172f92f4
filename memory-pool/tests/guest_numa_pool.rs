//! A pool on a NUMA node, in the guest of `cargo xtask test-numa`.
#![cfg(feature = "numa")]

use memory_core::prelude::*;
use memory_numa::{NumaBackend, locate};
use memory_pool::Pool;

const MIB: usize = 1 << 20;

fn fill_and_empty(node: u16, page_type: PageType, room: std::ops::Range<usize>) {
    let backend = NumaBackend::on_node(node)
        .unwrap()
        .with_page_type(page_type, Need::Required);
    let pool = Memory::new(Pool::new(backend).unwrap());
    let mut blocks = Vec::new();
    let refusal = loop {
        match pool.alloc(2 * MIB) {
            Ok(block) => blocks.push(block),
            Err(error) => break error,
        }
    };
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory, "{refusal}");
    assert!(
        room.contains(&(blocks.len() * 2 * MIB)),
        "{} blocks fitted",
        blocks.len()
    );
    assert_eq!(pool.ranges().len(), 1);
    for block in blocks {
        assert_eq!(block.granted().node(), Some(node));
        assert_eq!(locate(&block).unwrap().bytes_on(node), 2 * MIB);
    }
    pool.trim();
    assert_eq!(pool.stats().reserved_bytes, 0);
    assert!(pool.alloc(room.start).is_ok());
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_a_pool_grows_in_one_range_until_its_node_is_full() {
    fill_and_empty(3, PageType::Default, 128 * MIB..256 * MIB);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_a_pool_uses_every_huge_page_of_its_node() {
    fill_and_empty(1, PageType::Huge2MB, 16 * MIB..17 * MIB);
}
