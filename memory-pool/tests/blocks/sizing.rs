//! Limits, growth, shrinking and the contiguous mode.

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{TensorBlockPool, TensorBlockPoolBuilder};

use crate::rig::{Pretend, contents, counted_host, kind_of, pattern};

fn on_host(block_size: usize) -> TensorBlockPoolBuilder {
    TensorBlockPool::builder(HostBackend::new(), block_size)
}

#[test]
fn p2_an_empty_pool_gives_all_of_its_blocks_at_once() {
    for (blocks, asked) in [(17, 17), (1000, 1000), (1023, 1023), (699_050, 664_908)] {
        for initial in [0, blocks] {
            let pool = on_host(8).initial_blocks(initial).max_blocks(blocks);
            let taken = pool.build().unwrap().alloc_many("all", asked).unwrap();
            assert_eq!(taken.len(), asked);
        }
    }
}

#[test]
fn p4_impossible_settings_and_counts_are_errors() {
    let refused = [
        on_host(0),
        on_host(usize::MAX - 3),
        on_host(1 << 40).max_blocks(1 << 30),
        on_host(64).initial_blocks(usize::MAX),
        on_host(64).initial_blocks(3).max_blocks(2),
        on_host(64).growable(false),
        on_host(64).chunk_blocks(0),
        on_host(64).contiguous(true),
    ];
    for builder in refused {
        assert_eq!(kind_of(builder.build()), ErrorKind::InvalidInput);
    }
    let pool = on_host(64).initial_blocks(2).build().unwrap();
    let before = pool.stats();
    assert!(pool.alloc_many("a", usize::MAX).is_err());
    assert!(pool.alloc_with(Request::new(usize::MAX - 3)).is_err());
    assert!(pool.alloc_with(Request::new(1).with_align(3)).is_err());
    assert!(
        pool.alloc_with(Request::new(1).with_align(1 << 30))
            .is_err()
    );
    assert!(pool.alloc_many("a", 0).unwrap().is_empty());
    assert_eq!((pool.stats(), pool.block(u64::MAX)), (before, None));
}

#[test]
fn many_blocks_come_all_or_none_and_the_error_says_what_is_held() {
    let pool = on_host(1024)
        .initial_blocks(2)
        .max_blocks(4)
        .build()
        .unwrap();
    let _held = pool.alloc("a").unwrap();
    let before = pool.stats();
    let error = pool.alloc_many("b", 4).unwrap_err();
    assert_eq!(pool.stats(), before);
    assert_eq!(
        (error.requested(), error.held(), error.idle()),
        (Some(4096), Some(2048), Some(1024))
    );
    assert_eq!(error.limit().unwrap().1, 4096);
    assert_eq!(pool.alloc_many("b", 3).unwrap().len(), 3);
}

#[test]
fn a_pool_that_may_not_grow_keeps_its_initial_blocks() {
    let pool = on_host(64).initial_blocks(2).max_blocks(9).growable(false);
    let pool = pool.build().unwrap();
    assert_eq!(pool.shrink_to_fit(), 0);
    assert_eq!(kind_of(pool.alloc_many("a", 3)), ErrorKind::OutOfMemory);
    assert_eq!(pool.stats().total_blocks, 2);
}

#[test]
fn a_contiguous_pool_grows_and_shrinks_in_place() {
    let (host, faults) = counted_host();
    let pool = TensorBlockPool::builder(host, 3000).max_blocks(50);
    let pool = pool.chunk_blocks(5).contiguous(true).build().unwrap();
    let base = pool.base().unwrap();
    assert_eq!((faults.held_bytes(), pool.stride()), (0, 3008));

    let mut blocks = pool.alloc_many("a", 50).unwrap();
    for block in &mut blocks {
        block.write_at(0, &pattern(block.id(), 3000)).unwrap();
    }
    let full = faults.held_bytes();
    blocks.retain(|block| [2, 21].contains(&block.id()));
    assert_eq!(pool.shrink_to_fit(), 25 * 3008);
    assert!(faults.held_bytes() < full);
    assert!(pool.blocks().iter().map(|block| block.id).eq(0..25));
    assert_eq!(kind_of(pool.defragment()), ErrorKind::Unsupported);

    for mut block in pool.alloc_many("b", 48).unwrap() {
        assert_eq!(block.addr(), base + block.id() as usize * 3008);
        block.fill_bytes(0xFF).unwrap();
    }
    assert!(blocks.iter().all(|b| contents(b) == pattern(b.id(), 3000)));
    assert_eq!(pool.base(), Some(base));
}

#[test]
fn without_virtual_memory_a_contiguous_pool_must_start_whole() {
    let builder = || {
        let builder = TensorBlockPool::builder(Pretend::device(), 64);
        builder.max_blocks(8).chunk_blocks(2).contiguous(true)
    };
    assert_eq!(kind_of(builder().build()), ErrorKind::Unsupported);
    let pool = builder().initial_blocks(8).build().unwrap();
    let last = pool.alloc_many("a", 8).unwrap().pop().unwrap();
    assert_eq!(last.addr(), pool.base().unwrap() + 7 * 64);
}

#[test]
fn defragment_frees_chunks_but_leaves_pinned_blocks_in_place() {
    let (host, faults) = counted_host();
    let pool = TensorBlockPool::builder(host, 64).chunk_blocks(4);
    let pool = pool.build().unwrap();
    let mut blocks: Vec<_> = (0..16).map(|_| pool.alloc("a").unwrap()).collect();
    blocks.retain(|block| block.id() % 4 == 0);
    for block in &mut blocks {
        block.write_at(0, &pattern(block.id(), 64)).unwrap();
    }
    let pinned = blocks.pop().unwrap();
    let addr = pinned.addr();
    let handles: Vec<_> = blocks.into_iter().map(|block| block.unpin()).collect();

    assert_eq!(pool.shrink_to_fit(), 0);
    assert_eq!(pool.defragment().unwrap(), 3);
    assert_eq!(pool.shrink_to_fit(), 12 * 64);
    assert_eq!(faults.held_bytes(), 4 * 64);
    assert_eq!((pinned.addr(), contents(&pinned)), (addr, pattern(12, 64)));
    for handle in handles {
        assert_eq!(
            contents(&pool.pin(handle).unwrap()),
            pattern(handle.id(), 64)
        );
    }
}

#[test]
fn a_reclaim_takes_what_it_needs_but_not_the_initial_blocks() {
    let device = Pretend::device();
    let pool = TensorBlockPool::builder(device.clone(), 64).initial_blocks(2);
    let pool = pool.chunk_blocks(2).build().unwrap();
    drop(pool.alloc_many("a", 8).unwrap());
    let holder = device.holders.lock().unwrap()[0].upgrade().unwrap();
    assert_eq!(holder.idle_bytes(), 8 * 64);
    assert_eq!(holder.reclaim(1, Deadline::NOW), 2 * 64);
    assert_eq!(holder.reclaim(usize::MAX, Deadline::NOW), 4 * 64);
    drop(pool);
    assert_eq!(holder.reclaim(usize::MAX, Deadline::NOW), 0);
}
