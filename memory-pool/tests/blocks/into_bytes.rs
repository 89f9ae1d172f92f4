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
