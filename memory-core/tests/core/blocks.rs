//! Ownership and views of blocks.

use std::sync::{Arc, Barrier};
use std::thread;

use memory_core::copy_batch;
use memory_core::prelude::*;

use crate::counted;

#[test]
fn an_empty_request_is_aligned_and_never_reaches_the_backend() {
    let (memory, faults) = counted();
    let mut block = memory
        .alloc_with(Request::new(0).with_align(1 << 20).zeroed())
        .unwrap();
    assert_eq!(block.addr() % (1 << 20), 0);
    assert!(block.as_typed_mut::<u64>().unwrap().is_empty());
    copy(&[0u8; 0], &mut block).unwrap();
    drop(block.split_at(0).unwrap());
    assert_eq!(faults.calls(), 0);
}

#[test]
fn split_memory_goes_back_once_with_its_last_piece() {
    let (memory, faults) = counted();
    let (mut a, rest) = memory.alloc(30).unwrap().split_at(10).unwrap();
    let (mut b, mut c) = rest.split_at(10).unwrap();
    copy_batch(&mut [([1u8; 10], &mut a), ([2; 10], &mut b), ([3; 10], &mut c)]).unwrap();

    let (a, c) = a.join(c).unwrap_err().into_buffers().unwrap();
    let c = c.split_at(11).unwrap_err().into_buffers().unwrap();
    let (a, stranger) = a
        .join(memory.alloc(10).unwrap())
        .unwrap_err()
        .into_buffers()
        .unwrap();
    let joined = b.join(c).unwrap();
    assert_eq!(
        joined.as_bytes().unwrap(),
        [[2; 10], [3; 10]].as_flattened()
    );

    drop((memory, stranger, joined));
    assert_eq!(faults.held_bytes(), 30);
    drop(a);
    assert!(faults.is_clean());
}

#[test]
fn a_frozen_block_thaws_only_when_it_has_one_view() {
    let mut block = counted().0.alloc(4).unwrap();
    block.write_at(0, &[1u8, 2, 3, 4]).unwrap();
    let whole = block.freeze();
    let tail = whole.slice(1, 3).unwrap().slice(1, 2).unwrap();
    assert_eq!(tail.as_bytes().unwrap(), [3, 4]);
    assert!(tail.slice(1, 2).is_err() && tail.slice(usize::MAX, 2).is_err());
    drop(whole.thaw().unwrap_err());
    assert_eq!(tail.thaw().unwrap().as_bytes().unwrap(), [3, 4]);
}

#[test]
fn a_slice_thaws_to_its_own_bytes_and_no_more() {
    let (memory, faults) = counted();
    for (offset, size) in [(0, 8), (0, 4), (2, 3), (5, 3), (8, 0)] {
        let whole = memory.alloc(8).unwrap().freeze();
        let (start, slice) = (whole.addr(), whole.slice(offset, size).unwrap());
        drop(whole);
        let block = slice.thaw().unwrap();
        assert_eq!((block.addr(), block.size()), (start + offset, size));
        assert_eq!(faults.held_bytes(), 8);
    }
    assert!(faults.is_clean());
}

#[test]
fn a_typed_view_needs_alignment_and_whole_elements() {
    let block = counted().0.alloc(16).unwrap();
    assert_eq!(block.as_typed::<u32>().unwrap().len(), 4);
    for (offset, size) in [(1, 4), (0, 6)] {
        let part = block.part(offset, size).unwrap();
        assert_eq!(
            part.as_typed::<u32>().unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    assert!(block.as_typed::<()>().is_err());
}

#[test]
fn a_batch_with_one_bad_pair_copies_nothing() {
    let mut pairs = [(vec![1u8; 4], vec![0u8; 4]), (vec![1; 4], vec![0; 5])];
    assert_eq!(
        copy_batch(&mut pairs).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(pairs[0].1, [0; 4]);
}

#[test]
fn a_backend_dies_exactly_when_racing_handles_and_blocks_are_gone() {
    for round in 0..300 {
        let backend = Arc::new(memory_host::HeapBackend::new());
        let memory = Memory::new(backend.clone());
        let start = &Barrier::new(3);
        thread::scope(|scope| {
            for _ in 0..2 {
                let mut blocks: Vec<_> = (0..round % 7 + 2)
                    .map(|_| memory.alloc(8).unwrap())
                    .collect();
                let backend = &backend;
                scope.spawn(move || {
                    let (last, _) = blocks.pop().unwrap().split_at(4).unwrap();
                    start.wait();
                    drop(blocks);
                    assert_eq!(Arc::strong_count(backend), 2);
                    drop(last);
                });
            }
            start.wait();
            drop(memory);
        });
        assert_eq!(Arc::strong_count(&backend), 1);
    }
}

#[test]
fn a_part_that_does_not_fit_gives_its_region_back() {
    let failed = memory_core::Part::new(vec![7u8; 4], 1, usize::MAX).unwrap_err();
    assert_eq!(failed.into_buffers(), Some(vec![7; 4]));
}

#[test]
fn pieces_of_different_blocks_never_join() {
    let (memory, other) = (counted().0, counted().0);
    let (front, _) = memory.alloc(0).unwrap().split_at(0).unwrap();
    let (_, back) = other.alloc(0).unwrap().split_at(0).unwrap();
    assert_eq!(front.addr() + front.size(), back.addr());
    assert!(front.join(back).is_err());
}
