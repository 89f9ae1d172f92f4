//! Allocating and freeing by address.

use std::collections::HashSet;
use std::sync::{Barrier, mpsc};
use std::thread;

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{AddressAllocator, Pool};

use crate::rig::{counted_host, kind_of};

fn on_a_pool() -> (AddressAllocator, Memory<Pool>) {
    let pool = Memory::new(Pool::new(HostBackend::new()).unwrap());
    (AddressAllocator::new(&pool), pool)
}

#[test]
fn null_a_second_free_and_a_foreign_address_are_errors_that_free_nothing() {
    let ((allocator, pool), (other, _)) = (on_a_pool(), on_a_pool());
    let [live, freed] = [(); 2].map(|()| allocator.alloc(Request::new(4096)).unwrap());
    allocator.free(freed, None).unwrap();
    let foreign = other.alloc(Request::new(4096)).unwrap();
    for addr in [0, freed, foreign, live + 64, usize::MAX] {
        assert_eq!(kind_of(allocator.free(addr, None)), ErrorKind::InvalidInput);
        assert_eq!(kind_of(allocator.get(addr)), ErrorKind::InvalidInput);
        assert_eq!(
            kind_of(allocator.resize(addr, Request::new(1))),
            ErrorKind::InvalidInput
        );
    }
    assert_eq!(pool.stats().live_bytes, 4096);
    drop(allocator);
    assert_eq!(pool.stats().live_bytes, 0);
}

#[test]
fn empty_blocks_and_blocks_on_disk_have_addresses_of_their_own() {
    let disk = Memory::new(memory_disk::DiskBackend::new(std::env::temp_dir()).unwrap());
    for (allocator, size) in [(on_a_pool().0, 0), (AddressAllocator::new(&disk), 10)] {
        let alloc = |align| {
            let addr = allocator
                .alloc(Request::new(size).with_align(align))
                .unwrap();
            assert!(addr != 0 && addr.is_multiple_of(align));
            addr
        };
        let addresses = HashSet::from([1, 1, 4096, 1, 256, 4096].map(alloc));
        assert_eq!(addresses.len(), 6);
        for addr in addresses {
            let addr = allocator.resize(addr, Request::new(100)).unwrap();
            assert_eq!(allocator.get(addr).unwrap().size(), 100);
            allocator.free(addr, None).unwrap();
            assert!(allocator.free(addr, None).is_err());
        }
    }
}

#[test]
fn a_handle_keeps_a_freed_block_and_a_failed_resize_keeps_its_address() {
    let (host, faults) = counted_host();
    let allocator = AddressAllocator::new(&Memory::new(host));
    let addr = allocator.alloc(Request::new(100).zeroed()).unwrap();
    faults.fail_nth(1);
    assert_eq!(
        kind_of(allocator.resize(addr, Request::new(1 << 20))),
        ErrorKind::OutOfMemory
    );

    let handle = allocator.get(addr).unwrap();
    assert_eq!(
        kind_of(allocator.resize(addr, Request::new(1))),
        ErrorKind::InvalidInput
    );
    allocator.free(addr, None).unwrap();
    assert_eq!(handle.as_bytes().unwrap(), [0; 100]);
    drop(handle);
    assert!(faults.is_clean());
}

#[test]
fn any_thread_frees_an_address_and_only_one_of_two_does() {
    let (allocator, pool) = on_a_pool();
    let alloc = |n: usize| allocator.alloc(Request::new(1 + n % 3000)).unwrap();
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::sync_channel(16);
        for sender in [sender.clone(), sender] {
            scope.spawn(move || (0..5000).for_each(|n| sender.send(alloc(n)).unwrap()));
        }
        receiver
            .iter()
            .for_each(|addr| allocator.free(addr, None).unwrap());
    });

    let (addresses, start): (Vec<_>, _) = ((0..5000).map(alloc).collect(), Barrier::new(2));
    let free_all = || {
        start.wait();
        let is_freed = |addr: &&usize| allocator.free(**addr, None).is_ok();
        addresses.iter().filter(is_freed).count()
    };
    let freed = thread::scope(|scope| {
        let other = scope.spawn(free_all);
        free_all() + other.join().unwrap()
    });
    assert_eq!((freed, pool.stats().live_bytes), (5000, 0));
}
