//! Blocks as `bytes::Bytes`.

use memory_core::prelude::*;
use memory_pool::into_bytes;

use crate::rig::{Pretend, counted_host, pattern};

#[test]
fn bytes_are_the_block_itself_until_their_last_slice_is_dropped() {
    let (host, faults) = counted_host();
    let mut block = Memory::new(host).alloc(100).unwrap();
    block.write_at(0, &pattern(1, 100)).unwrap();
    let addr = block.addr();
    let tail = into_bytes(block).unwrap().slice(10..);
    assert_eq!(tail.as_ptr().addr(), addr + 10);
    assert_eq!(tail, pattern(1, 100)[10..]);
    assert!(!faults.is_clean());
    drop(tail);
    assert!(faults.is_clean());
}

#[test]
fn device_memory_is_refused_and_given_back() {
    let failed = into_bytes(Memory::new(Pretend::device()).alloc(8).unwrap()).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::NotAddressable);
    assert_eq!(failed.into_buffers().unwrap().size(), 8);
}

#[test]
fn an_empty_block_gives_bytes_that_are_aligned_as_it_is() {
    let host = Memory::new(memory_host::HostBackend::new());
    let pool = Memory::new(memory_pool::Pool::new(host.clone()).unwrap());
    for memory in [host.erased(), pool.erased()] {
        for align in [1, 64, 4096] {
            let mut block = memory
                .alloc_with(Request::new(0).with_align(align))
                .unwrap();
            let addr = block.addr();
            assert!(addr.is_multiple_of(align.max(memory.info().alignment())));
            assert_eq!(block.as_bytes().unwrap().as_ptr().addr(), addr);
            assert_eq!(block.as_typed_mut::<u16>().unwrap().as_ptr().addr(), addr);
            assert_eq!(into_bytes(block).unwrap().as_ptr().addr(), addr);
        }
    }
    let (_, odd) = host.alloc(1).unwrap().split_at(1).unwrap();
    assert!(odd.as_typed::<u64>().unwrap().as_ptr().is_aligned());
}
