//! Arenas over existing storage.

use memory_core::conformance;
use memory_disk::DiskStorage;
use memory_host::{HostBackend, SystemStorage};
use memory_pool::prelude::*;
use memory_pool::{ArenaAllocator, Growth, Pool};

use crate::{MIB, counted};

fn arena(pages: usize, page: usize) -> ArenaAllocator<Block> {
    ArenaAllocator::new(
        Memory::new(HostBackend::new()).alloc(pages * page).unwrap(),
        page,
    )
    .unwrap()
}

#[test]
fn p2_an_empty_arena_gives_out_any_share_of_itself() {
    for (pages, page, wanted) in [
        (17, 4096, 17),
        (1000, 4096, 1000),
        (1023, 4096, 1023),
        (699_050, 48, 664_908),
    ] {
        let arena = arena(pages, page);
        for _ in 0..2 {
            assert_eq!(arena.alloc(wanted * page).unwrap().size(), wanted * page);
            drop([arena.alloc(1).unwrap(), arena.alloc(page + 1).unwrap()]);
        }
        assert_eq!(
            arena.alloc(pages * page + 1).unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
    }
}

/// A buffer has no id to free twice: its only handle is consumed. What remains of the fault is a
/// piece of the old buffer outliving the rest.
#[test]
fn p8_pages_are_not_reused_while_any_handle_to_them_is_left() {
    let arena = arena(2, 4096);
    let (front, back) = arena
        .alloc(8192)
        .unwrap()
        .into_block()
        .split_at(4096)
        .unwrap();
    drop(front);
    assert_eq!(arena.alloc(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop(back);
    let mut owner = arena.alloc(8192).unwrap();
    owner.fill_bytes(5).unwrap();
    assert_eq!(
        (arena.free_bytes(), owner.as_bytes().unwrap()),
        (0, &[5; 8192][..])
    );
}

#[test]
fn a_buffer_keeps_the_storage_alive() {
    let (pool, faults) = counted(Growth::Pages, |pool| pool);
    let arena = ArenaAllocator::new(pool.alloc(MIB).unwrap(), 4096).unwrap();
    let mut buffer = arena.alloc(10).unwrap();
    drop((pool, arena));
    buffer.fill_bytes(1).unwrap();
    assert!(!faults.is_clean());
    drop(buffer);
    assert!(faults.is_clean());
}

#[test]
fn arenas_conform_on_host_memory_on_a_file_and_under_a_pool() {
    let host = || {
        ArenaAllocator::new(SystemStorage::new(32 * MIB).unwrap(), 4096)
            .unwrap()
            .memory()
    };
    conformance::check(host()).unwrap();
    conformance::check(Pool::new(host()).unwrap()).unwrap();
    let file = DiskStorage::scratch(std::env::temp_dir(), 32 * MIB).unwrap();
    conformance::check(ArenaAllocator::new(file, 4096).unwrap().memory()).unwrap();
}

#[test]
fn a_page_size_or_an_alignment_that_cannot_work_is_refused() {
    for page in [0, 4097] {
        let failed = ArenaAllocator::new(SystemStorage::new(4096).unwrap(), page).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::InvalidInput);
        assert_eq!(failed.into_buffers().unwrap().size(), 4096);
    }
    let refusal = arena(10, 48).alloc_with(Request::new(1).with_align(64));
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_forgotten_buffer_keeps_its_pages_and_the_storage() {
    let (pool, faults) = counted(Growth::Pages, |pool| pool.limit(MIB));
    let arena = ArenaAllocator::new(pool.alloc(MIB).unwrap(), 4096).unwrap();
    let bytes = Box::leak(Box::new(arena.alloc(10).unwrap())).as_bytes_mut();
    assert_eq!(arena.free_bytes(), MIB - 4096);
    drop(arena);
    assert!(pool.alloc(1).is_err());
    drop(pool);
    bytes.unwrap().fill(1);
    assert_eq!(faults.held_bytes(), MIB);
}
