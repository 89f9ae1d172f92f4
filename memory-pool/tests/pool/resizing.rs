//! Blocks that change their size.

use std::panic::{RefUnwindSafe, UnwindSafe};

use memory_core::{Access, conformance};
use memory_host::HostBackend;
use memory_pool::prelude::*;
use memory_pool::{ArenaAllocator, Growth, Pool};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::device::{Device, stream};
use crate::{BOTH, KIB, MIB, counted};

fn is_all(block: &Block, byte: u8) -> bool {
    block.as_bytes().unwrap() == vec![byte; block.size()]
}

#[test]
fn blocks_can_cross_a_caught_panic() {
    fn check<T: RefUnwindSafe + UnwindSafe>(value: T) -> T {
        value
    }
    let block = check(Memory::new(HostBackend::new()).alloc(1).unwrap());
    let shared = check(block.freeze());
    assert_eq!(std::panic::catch_unwind(|| shared.size()).unwrap(), 1);
}

#[test]
fn a_block_grows_in_place_to_the_whole_limit_and_shrinks_there() {
    let (pool, _) = counted(Growth::Pages, |it| it.limit(8 * MIB));
    let mut block = pool.alloc(128 * KIB).unwrap();
    let addr = block.addr();
    while block.size() < 8 * MIB {
        block.resize(block.size() * 2).unwrap();
    }
    block.fill_bytes(7).unwrap();
    assert_eq!(
        block.resize(8 * MIB + 1).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    block.resize(5 * MIB).unwrap();
    assert_eq!((block.addr(), pool.stats().live_bytes), (addr, 5 * MIB));
    pool.alloc(3 * MIB).unwrap().fill_bytes(1).unwrap();
    assert!(is_all(&block, 7));
}

#[test]
fn growing_at_the_limit_moves_idle_pages_from_elsewhere() {
    let (pool, _) = counted(Growth::Pages, |it| it.limit(8 * MIB));
    let idle = pool.alloc(3 * MIB).unwrap();
    let mut block = pool.alloc(5 * MIB).unwrap();
    block.fill_bytes(7).unwrap();
    drop(idle);
    block.resize_with(Request::new(8 * MIB).zeroed()).unwrap();
    let (old, new) = block.split_at(5 * MIB).unwrap();
    assert!(is_all(&old, 7) && is_all(&new, 0));
    assert_eq!(pool.stats().peak_reserved_bytes, 8 * MIB);
}

#[test]
fn a_block_with_a_live_neighbour_moves_or_stays_whole() {
    let (pool, _) = counted(Growth::Pages, |it| it.limit(8 * MIB));
    let mut block = pool.alloc(2 * MIB).unwrap();
    let neighbour = pool.alloc(MIB).unwrap();
    let addr = block.addr();
    assert_eq!(neighbour.addr(), addr + 2 * MIB);
    block.fill_bytes(7).unwrap();

    assert_eq!(
        block.resize(6 * MIB).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    assert_eq!((block.addr(), block.size()), (addr, 2 * MIB));
    block.resize(3 * MIB).unwrap();
    assert_ne!(block.addr(), addr);
    assert!(is_all(&block.split_at(2 * MIB).unwrap().0, 7));
}

#[test]
fn shrinking_succeeds_with_no_room_for_a_smaller_block() {
    let full = memory_core::conformance::Faults::new();
    let heap = conformance::Faulty::new(memory_host::HeapBackend::new(), &full);
    let mut block = Memory::new(heap).alloc(MIB).unwrap();
    block.fill_bytes(7).unwrap();
    full.fail_nth(1);
    block.resize(100).unwrap();
    assert_eq!((block.size(), full.held_bytes()), (100, MIB));
    block.resize(50).unwrap();
    assert!(is_all(&block, 7));
    assert_eq!(full.held_bytes(), 50);
}

#[test]
fn a_piece_moves_and_leaves_the_other_piece_alone() {
    let (pool, _) = counted(Growth::Pages, |it| it);
    let mut whole = pool.alloc(MIB).unwrap();
    whole.fill_bytes(7).unwrap();
    let (mut front, back) = whole.split_at(KIB).unwrap();
    front.resize(2 * MIB).unwrap();
    front.fill_bytes(1).unwrap();
    assert!(is_all(&back, 7));
    drop(back);
    assert_eq!(pool.stats().live_bytes, 2 * MIB);
}

#[test]
fn an_empty_block_grows_and_a_stricter_alignment_is_met() {
    let (pool, _) = counted(Growth::Pages, |it| it);
    let _first = pool.alloc(100 * KIB).unwrap();
    let mut block = pool.alloc_with(Request::new(0).with_label("rows")).unwrap();
    block.resize(100 * KIB).unwrap();
    block.fill_bytes(7).unwrap();
    block
        .resize_with(Request::new(KIB).with_align(MIB))
        .unwrap();
    assert!(block.addr().is_multiple_of(MIB) && is_all(&block, 7));
    assert_eq!(block.label(), Label::new("rows"));
    assert_eq!(
        block.resize(usize::MAX).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    block.resize(0).unwrap();
    assert_eq!(pool.stats().live_bytes, 100 * KIB);
}

#[test]
fn what_is_cut_off_waits_for_the_blocks_stream() {
    for access in [Access::Opaque, Access::Direct] {
        let pool = Pool::builder(Device::new(access)).limit(4 * MIB);
        let pool = Memory::new(pool.build().unwrap());
        let (stream, work) = stream();
        let mut block = pool
            .alloc_with(Request::new(4 * MIB).on_stream(&stream))
            .unwrap();
        work.queue();
        block.resize(MIB).unwrap();
        let at_once = Request::new(3 * MIB).with_deadline(Deadline::NOW);
        assert!(pool.alloc_with(at_once).is_err());
        if access == Access::Opaque {
            // Its own stream can have it back without a wait.
            let addr = block.addr();
            block.resize_with(at_once.on_stream(&stream)).unwrap();
            assert_eq!(block.addr(), addr);
            block.resize(MIB).unwrap();
        }
        work.finish();
        pool.alloc(3 * MIB).unwrap();
    }
}

#[test]
fn a_block_on_disk_moves_with_all_its_bytes() {
    let disk = Memory::new(memory_disk::DiskBackend::new(std::env::temp_dir()).unwrap());
    let words: Vec<u32> = (0..700_001).collect();
    let mut block = disk.alloc_array::<u32>(words.len()).unwrap();
    block.write_at(0, &words).unwrap();
    block.resize(4 * MIB).unwrap();
    let mut read = vec![0; words.len()];
    block.read_at(0, &mut read).unwrap();
    assert!(read == words);
}

#[test]
fn an_arena_resizes_in_place() {
    let storage = Memory::new(HostBackend::new()).alloc(MIB).unwrap();
    let memory = ArenaAllocator::new(storage, 4 * KIB).unwrap().memory();
    let mut block = memory.alloc(600 * KIB).unwrap();
    block.resize(MIB).unwrap();
    block.resize(600 * KIB - 1).unwrap();
    let _rest = memory.alloc(424 * KIB).unwrap();
    assert!(block.resize(600 * KIB + 1).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(16),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn blocks_keep_their_bytes_through_resizes_and_faults(
        steps in prop::collection::vec((0..6usize, 0..21u32, any::<usize>()), 1..60),
        period in 3..40u64,
    ) {
        for growth in BOTH {
            let (pool, faults) = counted(growth, |it| it.limit(4 * MIB));
            faults.fail_every(period);
            let mut blocks: Vec<Block> = (0..6).map(|_| pool.alloc(0).unwrap()).collect();
            for &(slot, bits, random) in &steps {
                let (block, size) = (&mut blocks[slot], random % (2 << bits));
                let old = block.size();
                match block.resize(size) {
                    Ok(()) => block.as_bytes_mut().unwrap()[old.min(size)..].fill(slot as u8),
                    Err(_) => prop_assert!(size > old && block.size() == old),
                }
                prop_assert!(is_all(block, slot as u8));
            }
            for (slot, block) in blocks.into_iter().enumerate() {
                prop_assert!(is_all(&block, slot as u8));
            }
            prop_assert_eq!(pool.stats().live_bytes, 0);
            drop(pool);
            prop_assert!(faults.is_clean());
        }
    }
}
