//! The listing of live blocks, and usage.

use std::time::Instant;

use memory_rocm::{RocmBackend, RocmMemoryType, RocmStorage, live_blocks, prelude::*, usage};
use sim_harness::Machine;

#[test]
fn usage_counts_each_type_and_falls_again() {
    Machine::new().run(|_| {
        let sized = || {
            RocmMemoryType::ALL
                .iter()
                .copied()
                .zip((1000..).step_by(1000))
        };
        let make = |(memory_type, size)| RocmStorage::new(size, memory_type, 1).unwrap();
        let buffers: Vec<_> = sized().map(make).collect();
        assert_eq!(usage().unwrap(), sized().collect());

        let mut listed = live_blocks().unwrap();
        listed.sort_by_key(|block| block.size);
        assert_eq!(listed.len(), 7);
        for ((block, buffer), expected) in listed.iter().zip(&buffers).zip(sized()) {
            assert_eq!((block.memory_type, block.size), expected);
            assert_eq!((block.ptr.addr(), block.ref_count), (buffer.addr(), 1));
            assert!(block.agent_accessible);
        }

        drop(buffers);
        assert!(live_blocks().unwrap().is_empty());
        assert_eq!(usage().unwrap().into_values().collect::<Vec<_>>(), [0; 7]);
    });
}

#[test]
fn the_count_follows_the_clones_and_only_a_sole_handle_writes() {
    Machine::new().run(|_| {
        let mut first = RocmStorage::new(64, RocmMemoryType::Device, 0).unwrap();
        let clones = [first.clone(), first.clone()];
        assert_eq!(live_blocks().unwrap()[0].ref_count, 3);
        assert!(first.get_mut().is_none());
        drop(clones);
        assert_eq!(first.snapshot().unwrap().unwrap().ref_count, 1);
        assert!(first.get_mut().is_some());
    });
}

#[test]
fn the_last_access_is_the_last_copy_of_that_buffer() {
    Machine::new().run(|_| {
        for &memory_type in RocmMemoryType::ALL {
            let start = Instant::now();
            let [mut used, idle] = [(); 2].map(|()| RocmStorage::new(64, memory_type, 0).unwrap());
            let snapshot = |buffer: &RocmStorage| buffer.snapshot().unwrap().unwrap();
            assert!(snapshot(&used).allocated_at >= start && snapshot(&used).last_access.is_none());

            let before = Instant::now();
            used.get_mut().unwrap().write_at(8, &[5u8]).unwrap();
            assert!(
                snapshot(&used).last_access >= Some(before),
                "{memory_type:?}"
            );

            let (before, mut byte) = (Instant::now(), [0u8]);
            used.read_at(8, &mut byte).unwrap();
            assert!(
                byte == [5] && snapshot(&used).last_access >= Some(before),
                "{memory_type:?}"
            );
            assert_eq!(snapshot(&idle).last_access, None);
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn committed_pages_count_as_device_memory_and_reserved_ones_do_not() {
    Machine::new().run(|_| {
        let backend = RocmBackend::device(0).unwrap();
        let pages = backend.virtual_memory().unwrap();
        let (page, used) = (pages.page_size(), || {
            usage().unwrap()[&RocmMemoryType::Device]
        });
        // SAFETY: whole pages of one reservation, each decommitted before it is given back.
        unsafe {
            let range = pages.reserve(&Request::new(8 * page)).unwrap();
            assert_eq!(used(), 0);
            let _ = pages.commit(range.addr(), &Request::new(3 * page)).unwrap();
            pages.decommit(range.addr(), page);
            assert_eq!(used(), 2 * page);
            pages.decommit(range.addr() + page, 2 * page);
            pages.unreserve(range);
        }
        assert_eq!(used(), 0);
    });
}
