//! Who holds a block, and what each kind of handle may do.

use std::mem;

use memory_core::prelude::*;
use memory_core::{NixlMemType, StorageKind};
use memory_host::HostBackend;
use memory_pool::{BlockStatus, MemoryBlock, TensorBlockPool};

use crate::rig::{Pretend, contents, counted_host, kind_of, pattern};

fn pool_of(blocks: usize) -> TensorBlockPool {
    TensorBlockPool::new(HostBackend::new(), 100, blocks).unwrap()
}

#[test]
fn p8_an_old_handle_cannot_free_or_pin_the_next_owners_block() {
    let pool = pool_of(1);
    let old = pool.alloc("first").unwrap().unpin();
    pool.free(old).unwrap();
    assert_eq!(kind_of(pool.free(old)), ErrorKind::Stale);

    let mut block = pool.alloc("second").unwrap();
    block.write_at(0, &pattern(2, 100)).unwrap();
    let new = block.unpin();
    assert_eq!((new.id(), new.generation()), (old.id(), 1));
    assert_eq!(kind_of(pool.free(old)), ErrorKind::Stale);
    assert_eq!(kind_of(pool.pin(old)), ErrorKind::Stale);

    let expected = MemoryBlock {
        id: 0,
        size: 100,
        status: BlockStatus::Allocated,
        owner: Some("second".into()),
        generation: 1,
    };
    assert_eq!(pool.block(0), Some(expected));
    assert_eq!(contents(&pool.pin(new).unwrap()), pattern(2, 100));
    assert_eq!(pool.stats().deallocations, 1);
}

#[test]
fn p8_a_generation_outlives_the_memory_of_its_block() {
    let pool = TensorBlockPool::builder(HostBackend::new(), 100);
    let pool = pool.chunk_blocks(1).build().unwrap();
    let old = pool.alloc("first").unwrap().unpin();
    pool.free(old).unwrap();
    assert_eq!(pool.shrink_to_fit(), pool.stride());
    assert_eq!(pool.block(old.id()), None);
    assert_eq!(kind_of(pool.pin(old)), ErrorKind::Stale);

    let new = pool.alloc("second").unwrap().unpin();
    assert_eq!(new.id(), old.id());
    assert_eq!(kind_of(pool.free(old)), ErrorKind::Stale);
}

#[test]
fn a_handle_gives_no_second_access_to_a_block_that_is_held() {
    let pool = pool_of(2);
    let owned = pool.alloc("a").unwrap();
    let handle = pool.alloc("b").unwrap().unpin();
    let pin = pool.pin(handle).unwrap();
    for held in [owned.handle(), pin.handle()] {
        assert_eq!(kind_of(pool.pin(held)), ErrorKind::InvalidInput);
        assert_eq!(kind_of(pool.free(held)), ErrorKind::InvalidInput);
    }
    drop(pin);
    assert_eq!(pool.stats().allocated_blocks, 2);
    drop(pool.pin(handle).unwrap().into_block());
    assert_eq!(pool.stats().allocated_blocks, 1);
}

#[test]
fn a_handle_of_another_pool_is_refused() {
    let (ours, theirs) = (pool_of(1), pool_of(1));
    let _same_id = ours.alloc("a").unwrap().unpin();
    let foreign = theirs.alloc("b").unwrap().unpin();
    let error = ours.free(foreign).unwrap_err();
    assert!(error.to_string().contains("another pool"), "{error}");
    assert_eq!(ours.stats().allocated_blocks, 1);
}

#[test]
fn a_reservation_holds_its_block_until_it_is_allocated_or_dropped() {
    let pool = pool_of(2);
    let mut reserved = pool.reserve("decode", 2).unwrap();
    assert_eq!(kind_of(pool.alloc("other")), ErrorKind::OutOfMemory);
    assert_eq!(pool.block(1).unwrap().status, BlockStatus::Reserved);

    let block = reserved.remove(0).alloc();
    drop(reserved);
    let listed: Vec<_> = pool
        .blocks()
        .into_iter()
        .map(|b| (b.status, b.owner))
        .collect();
    let allocated = (BlockStatus::Allocated, Some("decode".into()));
    assert_eq!(listed, [allocated, (BlockStatus::Free, None)]);
    let stats = pool.stats();
    assert_eq!((stats.allocations, stats.peak_blocks), (1, 2));
    assert_eq!((stats.utilization(), block.id()), (0.5, 0));
}

#[test]
fn a_shared_block_is_freed_with_its_last_clone() {
    let pool = pool_of(1);
    let first = pool.alloc("prefix").unwrap().freeze();
    let second = first.clone();
    assert_eq!(second.ref_count(), 2);
    drop(first.thaw().unwrap_err());
    assert_eq!(pool.stats().allocated_blocks, 1);
    drop(second.thaw().unwrap());
    assert_eq!(pool.stats().allocated_blocks, 0);
}

#[test]
fn blocks_keep_the_memory_alive_after_the_pool_is_dropped() {
    for contiguous in [false, true] {
        let (host, faults) = counted_host();
        let pool = TensorBlockPool::builder(host, 5000).max_blocks(9);
        let pool = pool.chunk_blocks(2).contiguous(contiguous).build().unwrap();
        let mut block = pool.alloc("a").unwrap();
        let pin = pool.pin(pool.alloc("b").unwrap().unpin()).unwrap();
        let reserved = pool.reserve("c", 1).unwrap();
        let _left_with_the_pool = pool.alloc("d").unwrap().unpin();
        drop((pool, pin, reserved));

        block.write_at(0, &pattern(1, 5000)).unwrap();
        assert!(!faults.is_clean());
        std::thread::spawn(|| drop(block)).join().unwrap();
        assert!(faults.is_clean());
    }
}

#[test]
fn a_forgotten_block_is_never_handed_out_again() {
    let pool = pool_of(1);
    mem::forget(pool.alloc("a").unwrap());
    assert_eq!(kind_of(pool.alloc("b")), ErrorKind::OutOfMemory);
}

#[test]
fn device_blocks_give_no_slice_and_have_descriptors_when_registered() {
    let pool = TensorBlockPool::new(Pretend::device(), 100, 2).unwrap();
    for block in pool.alloc_many("a", 2).unwrap() {
        assert_eq!(kind_of(block.as_bytes()), ErrorKind::NotAddressable);
        assert_eq!(block.storage_kind(), StorageKind::Device(3));
        let addr = block.addr() as u64;
        let named = block.freeze().nixl_descriptor().unwrap();
        assert_eq!((named.addr, named.size), (addr, 100));
        assert_eq!((named.mem_type, named.device_id), (NixlMemType::Vram, 3));
    }
    assert_eq!(pool_of(1).alloc("a").unwrap().nixl_descriptor(), None);
}

#[test]
fn a_request_can_ask_for_zeros_in_recycled_blocks() {
    let pool = pool_of(3);
    for mut block in pool.alloc_many("a", 3).unwrap() {
        block.fill_bytes(7).unwrap();
    }
    let blocks = pool.alloc_with(Request::new(201).zeroed()).unwrap();
    assert_eq!(blocks.len(), 3);
    assert!(blocks.iter().all(|block| contents(block) == [0; 100]));
}
