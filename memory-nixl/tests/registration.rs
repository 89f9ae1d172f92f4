//! Registration, against a registrar that keeps a list.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use memory_core::conformance::{self, Faults, Faulty};
use memory_core::{NixlDescriptor, NixlMemType, OffsetBuffer, Result};
use memory_disk::{DiskBackend, DiskStorage};
use memory_host::{HostBackend, SystemStorage};
use memory_nixl::prelude::*;
use memory_nixl::{NixlBackend, NixlRegistered, NixlRegistrar};
use memory_pool::{ArenaAllocator, Pool, TensorBlockPool};

#[derive(Debug, Default)]
struct Ledger {
    live: Mutex<Vec<NixlDescriptor>>,
    calls: AtomicUsize,
    /// The registration to refuse, counted from one.
    refuse: AtomicUsize,
    stuck: AtomicBool,
    panics: AtomicBool,
    /// Counts the memory of [`Ledger::host`].
    faults: Faults,
    held_at_deregistration: AtomicUsize,
}

// SAFETY: it never touches the memory.
unsafe impl NixlRegistrar for Ledger {
    unsafe fn register(&self, range: &NixlDescriptor) -> Result<()> {
        if self.calls.fetch_add(1, SeqCst) + 1 == self.refuse.load(SeqCst) {
            return Err(Error::new(ErrorKind::Device, "register", "refused"));
        }
        self.live.lock().unwrap().push(*range);
        assert!(!self.panics.load(SeqCst), "the registrar panics");
        Ok(())
    }

    unsafe fn deregister(&self, range: &NixlDescriptor) -> Result<()> {
        if self.stuck.load(SeqCst) {
            return Err(Error::new(ErrorKind::Device, "deregister", "stuck"));
        }
        (self.held_at_deregistration).store(self.faults.held_bytes(), SeqCst);
        let mut live = self.live.lock().unwrap();
        let index = live.iter().position(|known| known == range).unwrap();
        live.remove(index);
        Ok(())
    }
}

impl Ledger {
    fn host(&self) -> Memory<Faulty<HostBackend>> {
        Memory::new(Faulty::new(HostBackend::new(), &self.faults))
    }

    fn backend(self: &Arc<Self>) -> Memory<impl Backend + use<>> {
        Memory::new(NixlBackend::new(self.host(), self.clone()))
    }

    fn is_clean(&self) -> bool {
        self.live.lock().unwrap().is_empty() && self.faults.is_clean()
    }

    fn covers(&self, buffer: &dyn MemoryDescriptor) -> bool {
        let found = buffer.nixl_descriptor().unwrap();
        assert_eq!(
            (found.addr as usize, found.size),
            (buffer.addr(), buffer.size())
        );
        self.live.lock().unwrap().iter().any(|range| {
            let offset = found.addr.wrapping_sub(range.addr) as usize;
            range.narrow(offset, found.size) == Some(found)
        })
    }
}

fn ledger() -> Arc<Ledger> {
    Arc::default()
}

#[test]
fn the_wrapper_conforms_on_the_host_on_disk_and_under_a_pool() {
    let ledger = ledger();
    let disk = DiskBackend::new(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for report in [
        conformance::check(ledger.backend()),
        conformance::check(NixlBackend::new(disk, ledger.clone())),
        conformance::check(Pool::new(ledger.backend()).unwrap()),
    ] {
        assert_eq!(report.unwrap().skipped(), ["virtual memory", "ordering"]);
    }
    assert!(ledger.is_clean());
}

#[test]
fn every_buffer_of_a_chunk_shares_its_one_registration() {
    let ledger = ledger();
    let pool = Pool::builder(ledger.backend()).step(4 << 20).build();
    let pool = Memory::new(pool.unwrap());
    let blocks = TensorBlockPool::new(ledger.backend(), 4096, 20).unwrap();
    let storage = NixlRegistered::new(SystemStorage::new(20 * 4096).unwrap(), ledger.clone());
    let arena = ArenaAllocator::new(storage.unwrap(), 4096).unwrap();
    let mut buffers: Vec<Box<dyn MemoryDescriptor>> = Vec::new();
    for _ in 0..20 {
        buffers.push(Box::new(pool.alloc(10_000).unwrap()));
        buffers.push(Box::new(blocks.alloc("test").unwrap()));
        buffers.push(Box::new(arena.alloc(4096).unwrap()));
    }
    assert!(buffers.iter().all(|buffer| ledger.covers(&**buffer)));
    assert_eq!(ledger.calls.load(SeqCst), 3);
}

#[test]
fn registered_memory_gives_no_slice_until_it_is_taken_back() {
    let ledger = ledger();
    let mut registered = NixlRegistered::new(vec![1u8; 4], ledger.clone()).unwrap();
    registered.write_at(1, &[2u8]).unwrap();
    let block = ledger.backend().alloc(4).unwrap();
    for refusal in [registered.as_bytes_mut().err(), block.as_bytes().err()] {
        assert_eq!(refusal.unwrap().kind(), ErrorKind::NotAddressable);
    }
    drop(block);
    assert_eq!(registered.into_inner().unwrap(), [1, 2, 1, 1]);
    assert!(ledger.is_clean());
}

#[test]
fn a_registered_file_describes_itself_through_a_trait_object() {
    let file = DiskStorage::scratch(env!("CARGO_TARGET_TMPDIR"), 8192).unwrap();
    let erased: Arc<dyn MemoryDescriptor> = Arc::new(NixlRegistered::new(file, ledger()).unwrap());
    assert!(erased.as_any().is::<NixlRegistered<DiskStorage>>());
    let part = OffsetBuffer::new(erased, 4096, 100).unwrap();
    let found = part.nixl_descriptor().unwrap();
    assert_eq!(
        (found.addr, found.size, found.mem_type),
        (4096, 100, NixlMemType::File)
    );
}

#[test]
fn a_failed_registration_returns_the_storage_and_the_cause() {
    let ledger = ledger();
    ledger.refuse.store(1, SeqCst);
    let failed = NixlRegistered::new(vec![7u8; 3], ledger).unwrap_err();
    assert!(failed.to_string().contains("refused"));
    assert_eq!(failed.into_buffers().unwrap(), [7; 3]);
}

#[test]
fn empty_storage_does_not_reach_the_registrar() {
    let ledger = ledger();
    let empty = NixlRegistered::new(Vec::<u8>::new(), ledger.clone()).unwrap();
    assert_eq!(empty.nixl_descriptor().unwrap().size, 0);
    drop(empty);
    assert_eq!(ledger.calls.load(SeqCst), 0);
}

/// Registers 4096 bytes of the ledger's host memory, and drops them on another thread.
const WAYS: [fn(&Arc<Ledger>); 2] = [
    |ledger| {
        let block = ledger.host().alloc(4096).unwrap();
        let registered = NixlRegistered::new(block, ledger.clone()).unwrap();
        std::thread::spawn(|| drop(registered)).join().unwrap();
    },
    |ledger| {
        let block = ledger.backend().alloc(4096).unwrap();
        std::thread::spawn(|| drop(block)).join().unwrap();
    },
];

#[test]
fn memory_is_deregistered_before_it_is_freed() {
    for register_and_drop in WAYS {
        let ledger = ledger();
        register_and_drop(&ledger);
        assert_eq!(ledger.held_at_deregistration.load(SeqCst), 4096);
        assert!(ledger.is_clean());
    }
}

#[test]
fn memory_that_may_still_be_registered_is_never_freed() {
    for register_and_drop in WAYS {
        let (stuck, panicking) = (ledger(), ledger());
        stuck.stuck.store(true, SeqCst);
        register_and_drop(&stuck);
        panicking.panics.store(true, SeqCst);
        assert!(catch_unwind(AssertUnwindSafe(|| register_and_drop(&panicking))).is_err());
        assert_eq!(
            [stuck, panicking].map(|it| it.faults.held_bytes()),
            [4096; 2]
        );
    }
}

#[test]
fn after_any_one_failed_call_the_rest_work_and_nothing_is_left() {
    for (nth, in_registrar) in (1..=4).flat_map(|nth| [(nth, true), (nth, false)]) {
        let ledger = ledger();
        match in_registrar {
            true => ledger.refuse.store(nth, SeqCst),
            false => ledger.faults.fail_nth(nth as u64),
        }
        let memory = ledger.backend();
        let blocks: Vec<_> = (0..4).filter_map(|_| memory.alloc(5000).ok()).collect();
        assert_eq!(
            blocks.iter().filter(|block| ledger.covers(*block)).count(),
            3
        );
        drop(blocks);
        assert!(ledger.is_clean());
    }
}
