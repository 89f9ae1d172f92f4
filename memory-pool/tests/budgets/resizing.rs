//! Resizing through budgets and trackers.

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Pool;
use memory_telemetry::{Budget, Tracker};

use crate::{MIB, budget};

/// Each order of wrappers in which a block should reach the whole budget.
fn stacks(budget: &Budget) -> [Memory; 4] {
    let held = || budget.wrap("rows", HostBackend::new());
    let pool = Pool::new(HostBackend::new()).unwrap();
    [
        Memory::new(held()).erased(),
        Memory::new(Pool::new(held()).unwrap()).erased(),
        Memory::new(Tracker::new(Pool::new(held()).unwrap())).erased(),
        Memory::new(budget.wrap("rows", Tracker::new(pool))).erased(),
    ]
}

#[test]
fn a_block_grows_to_the_whole_budget_and_gives_back_what_it_cuts_off() {
    let budget = budget(8 * MIB);
    for memory in stacks(&budget) {
        let mut block = memory.alloc(5 * MIB).unwrap();
        block.write_at(5 * MIB - 1, &[7u8]).unwrap();
        block.resize(8 * MIB).unwrap();
        let error = block.resize(9 * MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!(budget.held_bytes(), 8 << 20);

        block.resize(5 * MIB).unwrap();
        assert_eq!(block.as_bytes().unwrap().last(), Some(&7));
        drop(budget.lease("other", 3 << 20).unwrap());
        drop((block, memory));
        assert_eq!((budget.held_bytes(), budget.peak_bytes()), (0, 8 << 20));
    }
}

#[test]
#[cfg(feature = "allocator-api2")]
fn a_vector_fills_its_budget_and_shrinks_when_it_is_full() {
    let budget = budget(9 * MIB);
    for memory in stacks(&budget) {
        let allocator = memory_pool::HostAllocator::new(memory).unwrap();
        let mut rows = allocator_api2::vec::Vec::new_in(allocator);
        for row in 0..2048 {
            rows.try_reserve(1).unwrap();
            rows.push([row; 1024]);
        }
        assert!(rows.try_reserve(1).is_err());
        rows.truncate(1500);
        rows.shrink_to_fit();
        assert!(rows.iter().map(|row| row[1023]).eq(0..1500u32));
        drop(budget.lease("other", 2 << 20).unwrap());
    }
}

#[test]
fn growing_makes_another_pool_give_way() {
    let budget = budget(8 * MIB);
    for memory in stacks(&budget) {
        let mut block = memory.alloc(5 * MIB).unwrap();
        let other = Memory::new(Pool::new(budget.wrap("other", HostBackend::new())).unwrap());
        drop(other.alloc(2 * MIB).unwrap());
        block.resize(8 * MIB).unwrap();
        assert_eq!(other.stats().reserved_bytes, 0);
    }
}

#[test]
fn a_tracker_follows_a_block_through_its_sizes() {
    let budget = budget(8 * MIB);
    for lists_blocks in [false, true] {
        let builder = Tracker::builder(budget.wrap("rows", HostBackend::new()));
        let builder = if lists_blocks {
            builder.blocks()
        } else {
            builder
        };
        let memory = Memory::new(builder.build().unwrap());
        let mut block = memory
            .alloc_with(Request::new(MIB).with_label("rows"))
            .unwrap();
        for (size, expected) in [(8 * MIB, 8 * MIB), (9 * MIB, 8 * MIB), (100, 100)] {
            assert_eq!(block.resize(size).is_ok(), size == expected);
            assert_eq!(memory.usage_of("rows").live_bytes, expected as u64);
            let listed = memory
                .snapshot()
                .blocks
                .into_iter()
                .map(|it| (it.address, it.bytes));
            assert!(listed.eq(lists_blocks.then_some((block.addr() as u64, expected as u64))));
        }
        drop(block);
        assert_eq!(memory.leak_report(), None);
    }
}
