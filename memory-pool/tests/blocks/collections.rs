//! Vectors and boxes in our memory.

use std::mem;

use allocator_api2::boxed::Box;
use allocator_api2::vec::Vec;
use memory_core::prelude::*;
use memory_core::{Access, StorageKind};
use memory_host::HostBackend;
use memory_pool::{HostAllocator, Pool};

use crate::rig::{Pretend, counted_host, kind_of};

#[test]
fn collections_grow_shrink_and_give_everything_back() {
    #[repr(align(65536))]
    struct Aligned(u8);

    let (host, faults) = counted_host();
    let allocator = HostAllocator::new(host).unwrap();
    let mut numbers = Vec::new_in(allocator.clone());
    (0..5000u64).for_each(|n| numbers.push(n));
    numbers.truncate(10);
    numbers.shrink_to_fit();
    assert_eq!((numbers.iter().sum::<u64>(), faults.held_bytes()), (45, 80));

    let boxed = Box::new_in(Aligned(7), &allocator);
    assert_eq!(((&raw const *boxed).addr() % 65536, boxed.0), (0, 7));
    drop((boxed, Box::new_in((), &allocator)));
    std::thread::spawn(|| drop(numbers)).join().unwrap();
    assert!(faults.is_clean());
}

#[test]
fn what_a_collection_stored_never_reaches_the_next_user_of_a_pool() {
    for forgotten in [false, true] {
        let pool = Memory::new(Pool::new(HostBackend::new()).unwrap());
        let allocator = HostAllocator::new(pool.clone()).unwrap();
        let mut padded = Vec::with_capacity_in(64, &allocator);
        padded.resize(64, (0xFFu8, u64::MAX));
        let addr = padded.as_ptr().addr();
        if forgotten {
            mem::forget(padded);
        } else {
            drop(padded);
        }
        drop(allocator);
        let block = pool.alloc(1024).unwrap();
        assert_eq!(
            (block.addr(), block.as_bytes().unwrap()),
            (addr, &[0; 1024][..])
        );
    }
}

#[test]
fn a_refused_allocation_leaves_the_vector_whole() {
    let (host, faults) = counted_host();
    let mut numbers = Vec::new_in(HostAllocator::new(host).unwrap());
    numbers.extend([1, 2, 3]);
    faults.fail_nth(1);
    assert!(numbers.try_reserve(1000).is_err());
    assert_eq!(numbers[..], [1, 2, 3]);
}

#[test]
fn memory_that_gives_no_slice_is_refused() {
    for backend in [
        Pretend::device(),
        Pretend::new(StorageKind::System, Access::Shared),
    ] {
        assert_eq!(
            kind_of(HostAllocator::new(backend)),
            ErrorKind::NotAddressable
        );
    }
}
