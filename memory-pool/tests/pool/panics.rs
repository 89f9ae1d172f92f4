//! Fences and upstreams that panic.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use memory_core::conformance::{Faults, Faulty};
use memory_core::{Access, Allocation, BackendInfo, Granted, VirtualMemory};
use memory_host::HostBackend;
use memory_pool::prelude::*;
use memory_pool::{AddressAllocator, Growth, Pool};

use crate::MIB;
use crate::device::{Device, stream};

#[test]
fn a_fence_that_panics_when_a_capture_begins_leaves_the_thread_caches_on() {
    let pool = Memory::new(Pool::new(Device::new(Access::Opaque)).unwrap());
    let (stream, work) = stream();
    drop(pool.alloc_with(Request::new(MIB).on_stream(&stream)));
    work.panics.store(true, SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.begin_capture(&stream))).is_err());
    work.panics.store(false, SeqCst);

    // A block that this thread has cached is out of another thread's reach.
    let address = || pool.alloc(64).unwrap().addr();
    let cached = address();
    assert_ne!(
        std::thread::scope(|it| it.spawn(address).join().unwrap()),
        cached
    );
}

#[test]
fn a_fence_that_panics_when_the_pool_is_dropped_leaves_the_upstream_alive() {
    let device = std::sync::Arc::new(Device::new(Access::Opaque));
    let pool = Memory::new(Pool::new(device.clone()).unwrap());
    let (stream, work) = stream();
    drop(pool.alloc_with(Request::new(MIB).on_stream(&stream)));
    work.panics.store(true, SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| drop(pool))).is_err());
    assert_eq!(std::sync::Arc::strong_count(&device), 2);
}

#[derive(Debug)]
struct PanicsOnce(Faulty<HostBackend>, AtomicBool);

// SAFETY: it passes each call on, or leaks.
unsafe impl Backend for PanicsOnce {
    fn info(&self) -> &BackendInfo {
        self.0.info()
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation, Error> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.allocate(request) }
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        assert!(self.1.swap(true, SeqCst), "the upstream's bug");
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.release(allocation, streams) }
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self)
    }
}

// SAFETY: it passes each call on.
unsafe impl VirtualMemory for PanicsOnce {
    fn page_size(&self) -> usize {
        self.0.page_size()
    }

    unsafe fn reserve(&self, request: &Request<'_>) -> Result<Allocation, Error> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.reserve(request) }
    }

    unsafe fn commit(&self, addr: usize, request: &Request<'_>) -> Result<Granted, Error> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.commit(addr, request) }
    }

    unsafe fn decommit(&self, addr: usize, size: usize) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.decommit(addr, size) };
        assert!(self.1.swap(true, SeqCst), "the upstream's bug");
    }

    unsafe fn unreserve(&self, reservation: Allocation) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.unreserve(reservation) }
    }
}

#[test]
fn pages_on_which_the_upstream_panicked_are_never_given_back_again() {
    for panics_in_a_trim in [true, false] {
        let faults = Faults::new();
        let upstream = PanicsOnce(Faulty::new(HostBackend::new(), &faults), false.into());
        let pool = Memory::new(Pool::builder(upstream).step(MIB).build().unwrap());
        let mut blocks = vec![pool.alloc(MIB).unwrap()];
        if panics_in_a_trim {
            blocks.clear();
        }
        assert!(catch_unwind(AssertUnwindSafe(|| pool.sleep(blocks, None))).is_err());
        assert!(pool.sleep(Vec::new(), None).is_err());
        drop(pool);
        assert_eq!(faults.held_bytes(), 0);
    }
}

#[test]
fn an_upstream_that_panics_on_one_chunk_gets_the_others_and_the_limit_stays_whole() {
    let faults = Faults::new();
    let upstream = PanicsOnce(Faulty::new(HostBackend::new(), &faults), false.into());
    let pool = Pool::builder(upstream).limit(4 * MIB).step(MIB);
    let pool = Memory::new(pool.growth(Growth::Chunks).build().unwrap());
    drop([(); 4].map(|()| pool.alloc(MIB).unwrap()));
    assert!(catch_unwind(AssertUnwindSafe(|| pool.trim())).is_err());
    assert_eq!((pool.stats().reserved_bytes, faults.held_bytes()), (0, MIB));
    pool.alloc(4 * MIB).unwrap();
}

#[test]
fn a_fence_that_panics_while_a_block_shrinks_leaves_it_no_byte_that_was_freed() {
    let pool = Pool::builder(Device::new(Access::Opaque)).idle_threshold(0);
    let pool = Memory::new(pool.build().unwrap());
    let (stream, work) = stream();
    let request = Request::new(8 * MIB).on_stream(&stream);
    let mut block = pool.alloc_with(request).unwrap();
    work.panics.store(true, SeqCst);
    let _ = catch_unwind(AssertUnwindSafe(|| block.resize(MIB)));
    work.panics.store(false, SeqCst);
    assert_eq!(block.size(), pool.stats().live_bytes);
}

fn panics_on_its_first_release() -> PanicsOnce {
    PanicsOnce(
        Faulty::new(HostBackend::new(), &Faults::new()),
        false.into(),
    )
}

#[test]
fn an_upstream_that_panics_on_the_old_block_of_a_resize_leaves_a_true_address() {
    let allocator = AddressAllocator::new(&Memory::new(panics_on_its_first_release()));
    let addr = allocator.alloc(Request::new(64)).unwrap();
    let resize = || allocator.resize(addr, Request::new(MIB)).unwrap();
    let addr = catch_unwind(AssertUnwindSafe(resize)).unwrap_or(addr);
    assert_eq!(allocator.get(addr).unwrap().addr(), addr);
}

#[test]
fn an_upstream_that_panics_on_one_block_of_a_dropped_allocator_gets_the_others() {
    let faults = Faults::new();
    let upstream = PanicsOnce(Faulty::new(HostBackend::new(), &faults), false.into());
    let allocator = AddressAllocator::new(&Memory::new(upstream));
    for _ in 0..8 {
        allocator.alloc(Request::new(64)).unwrap();
    }
    assert!(catch_unwind(AssertUnwindSafe(|| drop(allocator))).is_err());
    assert_eq!(faults.held_bytes(), 64);
}

#[test]
#[cfg(feature = "allocator-api2")]
fn an_upstream_that_panics_on_the_old_block_of_a_vector_leaves_it_its_elements() {
    let allocator = memory_pool::HostAllocator::new(panics_on_its_first_release()).unwrap();
    let mut bytes = allocator_api2::vec::Vec::new_in(allocator);
    bytes.push(7u8);
    let _ = catch_unwind(AssertUnwindSafe(|| bytes.reserve(MIB)));
    assert_eq!(bytes[..], [7]);
}
