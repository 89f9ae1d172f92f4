//! Sleeping and waking at the same addresses.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, thread};

use memory_core::conformance::{Faults, Faulty};
use memory_core::{Access, Failed, Result};
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::prelude::*;
use memory_pool::{AddressAllocator, ArenaAllocator, Growth, Pool, TensorBlockPool};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource, Tracker};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::device::{Device, stream};
use crate::executor::start;
use crate::{KIB, MIB, counted};

fn host() -> Memory {
    Memory::new(HostBackend::new()).erased()
}

fn paged() -> (Memory<Pool>, Faults) {
    counted(Growth::Pages, |builder| builder)
}

fn pattern(block: &Block) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at + block.addr() / 64) as u8).collect();
    period.repeat(block.size() / 251 + 1)[..block.size()].to_vec()
}

fn patterned(mut block: Block) -> Block {
    block.write_at(0, &pattern(&block)).unwrap();
    block
}

#[track_caller]
fn assert_patterned(blocks: &[Block]) {
    for block in blocks {
        assert!(block.as_bytes().unwrap() == pattern(block), "{block:?}");
    }
}

/// Blocks of many sizes, with idle gaps between them and some freed into the thread's cache.
fn scattered(pool: &Memory<Pool>) -> Vec<Block> {
    let sizes = [1, 100, 3 * MIB + 1, 5 * MIB, 70 * KIB, 100, 0, MIB, 2 * MIB];
    let all = sizes.map(|size| patterned(pool.alloc(size).unwrap()));
    all.into_iter().step_by(2).collect()
}

fn addresses(blocks: &[Block]) -> Vec<usize> {
    blocks.iter().map(Block::addr).collect()
}

#[track_caller]
fn refused<T: std::fmt::Debug, B>(outcome: Result<T, Failed<B>>, kind: ErrorKind, why: &str) -> B {
    let failed = outcome.unwrap_err();
    assert_eq!(failed.error().kind(), kind, "{failed}");
    assert!(failed.to_string().contains(why), "{failed}");
    failed.into_buffers().unwrap()
}

#[track_caller]
fn assert_asleep(pool: &Memory<Pool>) {
    for size in [1, 100, MIB, 64 * MIB] {
        let error = pool.alloc(size).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        assert!(error.to_string().contains("asleep"), "{error}");
    }
    let stats = pool.stats();
    assert_eq!((stats.reserved_bytes, stats.idle_bytes), (0, 0));
    assert_eq!((pool.trim(), pool.ranges()), (0, Vec::new()));
}

#[test]
fn offloaded_contents_come_back_at_the_same_addresses() -> Result<()> {
    let disk = Memory::new(DiskBackend::new(std::env::temp_dir())?).erased();
    let (pool, faults) = paged();
    let mut blocks = scattered(&pool);
    let before = addresses(&blocks);
    for offload in [host(), disk] {
        let asleep = pool.sleep(blocks, Some(&offload))?;
        assert_eq!(faults.held_bytes(), 0);
        assert_asleep(&pool);
        blocks = asleep.wake(Deadline::NOW)?;
        assert_eq!(addresses(&blocks), before);
        assert_eq!(faults.held_bytes(), pool.stats().reserved_bytes);
        drop(scattered(&pool));
        assert_patterned(&blocks);
    }
    drop((blocks, pool));
    assert!(faults.is_clean());
    Ok(())
}

#[test]
fn discarded_pages_leave_the_process_and_come_back_usable() -> Result<()> {
    let (pool, _) = paged();
    let blocks = pool.sleep(scattered(&pool), None)?.wake(Deadline::NOW)?;
    // Only a page that the kernel has really taken back reads as zeros.
    for block in &blocks {
        assert!(block.as_bytes()? == vec![0; block.size()]);
    }
    assert_patterned(&blocks.into_iter().map(patterned).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn a_budget_gets_its_room_back_and_a_wake_waits_for_it() -> Result<()> {
    let resource = MemoryResource::host().with_capacity(u64::MAX, None);
    let budget = Budget::named("test", &resource, MemoryBudget::Bytes(16 << 20))?;
    let pool = Memory::new(Pool::new(budget.wrap("model", HostBackend::new()))?);
    let trainer = Memory::new(budget.wrap("trainer", HostBackend::new()));
    let asleep = pool.sleep(scattered(&pool), Some(&host()))?;
    let all = trainer.alloc(16 * MIB)?;
    let asleep = refused(
        asleep.wake(Deadline::NOW),
        ErrorKind::OutOfMemory,
        "to wake",
    );
    let waking = thread::spawn(|| asleep.wake(Duration::from_secs(60)));
    thread::sleep(Duration::from_millis(20));
    drop(all);
    assert_patterned(&waking.join().unwrap()?);
    Ok(())
}

#[test]
fn a_wake_that_fails_at_any_step_holds_nothing_and_can_be_tried_again() -> Result<()> {
    let (pool, faults) = paged();
    let mut asleep = pool.sleep(scattered(&pool), Some(&host()))?;
    for step in 1.. {
        faults.fail_nth(step);
        match asleep.wake(Deadline::NOW) {
            Ok(blocks) => {
                assert!(step > 2, "the blocks lie in several ranges");
                assert_patterned(&blocks);
                break;
            }
            Err(failed) => asleep = failed.into_buffers().unwrap(),
        }
        assert_eq!(faults.held_bytes(), 0);
        assert_asleep(&pool);
    }
    Ok(())
}

#[test]
fn an_offload_that_fails_at_any_step_leaves_the_pool_awake_and_whole() {
    let (pool, _) = paged();
    let copies = Faults::new();
    let offload = Memory::new(Faulty::new(HostBackend::new(), &copies)).erased();
    let mut blocks = scattered(&pool);
    pool.trim();
    // An allocation for each range, and then the copy.
    for step in 1..=pool.ranges().len() as u64 + 1 {
        copies.fail_nth(step);
        let failed = pool.sleep(blocks, Some(&offload)).unwrap_err();
        assert!(failed.to_string().contains("offloaded"), "{failed}");
        blocks = failed.into_buffers().unwrap();
        assert!(copies.is_clean());
        drop(scattered(&pool));
        assert_patterned(&blocks);
    }
    let into_itself = pool.sleep(blocks, Some(&pool.erased()));
    assert_patterned(&refused(into_itself, ErrorKind::Unavailable, "offloaded"));
}

#[test]
fn a_missing_block_or_piece_or_a_strangers_block_is_refused() -> Result<()> {
    let (pool, _) = paged();
    let refuse = |blocks, why| refused(pool.sleep(blocks, None), ErrorKind::InvalidInput, why);
    let mut blocks = scattered(&pool);
    for _ in 0..blocks.len() {
        let missing = blocks.remove(0);
        if missing.size() > 0 {
            blocks = refuse(blocks, "not among those given");
        }
        blocks.push(missing);
    }

    let (front, back) = patterned(pool.alloc(100)?).split_at(99)?;
    blocks.push(front);
    blocks = refuse(blocks, "a piece");
    drop(back);

    blocks.push(host().alloc(100)?);
    blocks = refuse(blocks, "not from this pool");
    blocks.pop();

    // This block starts where one of the pool's does, but the arena could still hand out the rest.
    let arena = ArenaAllocator::new(pool.alloc(128)?, 64)?;
    blocks.push(arena.memory().alloc(64)?);
    blocks = refuse(blocks, "not from this pool");
    drop((blocks.pop(), arena));

    assert_patterned(&pool.sleep(blocks, Some(&host()))?.wake(Deadline::NOW)?);
    Ok(())
}

#[test]
fn split_thawed_resized_and_tracked_blocks_sleep() -> Result<()> {
    let (pool, _) = paged();
    let tracked = Memory::new(Tracker::new(pool.clone()));
    let (front, back) = pool.alloc(MIB)?.split_at(1001)?;
    let slice = pool.alloc(MIB)?.freeze().slice(7, 300)?;
    let mut shrunk = pool.alloc(MIB)?;
    shrunk.resize(10)?;
    let blocks = [
        back,
        slice.thaw().unwrap(),
        shrunk,
        tracked.alloc(999)?,
        front,
    ];
    let asleep = pool.sleep(blocks.map(patterned).into(), Some(&host()))?;
    assert_patterned(&asleep.wake(Deadline::NOW)?);
    Ok(())
}

#[test]
fn chunks_a_running_capture_and_a_second_sleep_are_refused() -> Result<()> {
    let (chunked, _) = counted(Growth::Chunks, |builder| builder);
    let outcome = chunked.sleep(scattered(&chunked), None);
    assert_patterned(&refused(outcome, ErrorKind::Unsupported, "Growth::Pages"));

    let (pool, _) = paged();
    let mut scope = pool.begin_capture(&stream().0);
    let sleep = || pool.sleep(Vec::new(), None);
    refused(sleep(), ErrorKind::InvalidInput, "captured");
    scope.end_capture();
    let asleep = sleep()?;
    refused(sleep(), ErrorKind::InvalidInput, "already");
    assert_asleep(&pool);
    let mut scope = pool.begin_capture(&stream().0);
    let asleep = refused(
        asleep.wake(Deadline::NOW),
        ErrorKind::InvalidInput,
        "captured",
    );
    scope.end_capture();
    asleep.wake(Deadline::NOW)?;
    pool.alloc(100).map(drop)
}

#[test]
fn no_page_goes_while_a_stream_may_use_a_live_freed_or_held_block() -> Result<()> {
    for user in ["live", "dropped piece", "freed", "held"] {
        let faults = Faults::new();
        let pool = Memory::new(Pool::new(Faulty::new(
            Device::new(Access::Opaque),
            &faults,
        ))?);
        let ((busy, work), (origin, _)) = (stream(), stream());
        let mut scope = pool.begin_capture(&origin);
        let in_graph = pool.alloc_with(Request::new(MIB).on_stream(&origin))?;
        scope.end_capture();
        let (live, piece) = pool.alloc(MIB)?.split_at(100)?;
        let freed = pool.alloc(MIB)?;
        let used = match user {
            "live" => &live,
            "dropped piece" => &piece,
            "freed" => &freed,
            _ => &in_graph,
        };
        used.use_on(&busy)?;
        work.queue();
        drop((piece, freed, in_graph));
        thread::scope(|threads| {
            let sleeping = threads.spawn(|| pool.sleep(vec![live], None).unwrap());
            thread::sleep(Duration::from_millis(50));
            let held_meanwhile = faults.held_bytes();
            work.finish();
            let _asleep = sleeping.join().unwrap();
            assert!(held_meanwhile >= 2 * MIB, "{user}");
            assert_eq!(faults.held_bytes(), 0);
        });
    }
    Ok(())
}

#[test]
fn a_broken_stream_keeps_the_pool_awake() -> Result<()> {
    let pool = Memory::new(Pool::new(Device::new(Access::Opaque))?);
    let (broken, work) = stream();
    drop(pool.alloc_with(Request::new(MIB).on_stream(&broken))?);
    work.broken.store(true, SeqCst);
    refused(pool.sleep(Vec::new(), None), ErrorKind::Device, "broken");
    pool.alloc(MIB).map(drop)
}

#[test]
fn dropping_the_handle_wakes_an_empty_pool_and_forgetting_it_does_not() -> Result<()> {
    let (pool, faults) = paged();
    drop(pool.sleep(scattered(&pool), Some(&host()))?);
    assert!(faults.is_clean());
    let blocks = scattered(&pool);
    assert_patterned(&blocks);
    mem::forget(pool.sleep(blocks, None)?);
    assert_asleep(&pool);
    assert_eq!(faults.held_bytes(), 0);
    Ok(())
}

#[test]
fn blocks_held_by_address_sleep_and_those_freed_meanwhile_do_not_come_back() -> Result<()> {
    let (pool, faults) = counted(Growth::Pages, |builder| builder.idle_threshold(4 * MIB));
    let allocator = AddressAllocator::new(&pool);
    let block_pool = TensorBlockPool::new(pool.clone(), KIB, 1024)?;
    let mut page = block_pool.alloc("kv")?;
    page.fill_bytes(9)?;
    let [small, large] = [100, 8 * MIB].map(|size| allocator.alloc(Request::new(size)).unwrap());
    let kept = patterned(pool.alloc(MIB)?);
    let outcome = pool.sleep(Vec::new(), None);
    refused(outcome, ErrorKind::InvalidInput, "not among those given");

    // SAFETY: nothing touches a block until the pool has woken.
    let asleep = unsafe { pool.sleep_unchecked(Some(&host())) }?;
    allocator.free(small, None)?;
    assert!(allocator.resize(large, Request::new(MIB)).is_err());
    allocator.free(large, None)?;
    assert_asleep(&pool);
    assert!(asleep.wake(Deadline::NOW)?.is_empty());

    assert_eq!(faults.held_bytes(), pool.stats().reserved_bytes);
    assert!(faults.held_bytes() < 3 * MIB);
    assert_eq!(page.as_bytes()?, [9; KIB]);
    assert_patterned(&[kept]);
    Ok(())
}

#[test]
fn a_pool_that_never_wakes_still_gives_its_addresses_back() -> Result<()> {
    let (pool, faults) = paged();
    let blocks = scattered(&pool);
    // SAFETY: the blocks are only dropped.
    drop(unsafe { pool.sleep_unchecked(None) }?);
    assert_asleep(&pool);
    drop((blocks, pool));
    assert!(faults.is_clean());
    Ok(())
}

#[test]
fn a_request_that_waits_for_room_is_told_of_the_sleep() -> Result<()> {
    let (pool, _) = counted(Growth::Pages, |builder| builder.limit(MIB));
    let all = pool.alloc(MIB)?;
    let mut waiting = start(pool.alloc_async(MIB));
    assert!(waiting.waits());
    let _asleep = pool.sleep(vec![all], None)?;
    assert_eq!(waiting.finish().unwrap_err().kind(), ErrorKind::Unavailable);
    Ok(())
}

#[test]
fn other_threads_either_stop_a_sleep_or_are_refused() {
    let (pool, faults) = counted(Growth::Pages, |builder| builder.idle_threshold(MIB));
    let is_over = AtomicBool::new(false);
    thread::scope(|threads| {
        for size in [200, 700 * KIB] {
            let (pool, is_over) = (&pool, &is_over);
            threads.spawn(move || {
                while !is_over.load(SeqCst) {
                    match pool.alloc(size) {
                        Ok(block) => assert_patterned(&[patterned(block)]),
                        Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable),
                    }
                    thread::sleep(Duration::from_micros(200));
                }
            });
        }
        let (mut blocks, mut held) = (vec![patterned(pool.alloc(KIB).unwrap())], Vec::new());
        while held.len() < 200 {
            blocks = match pool.sleep(blocks, Some(&host())) {
                Ok(asleep) => {
                    held.push(faults.held_bytes());
                    asleep.wake(Deadline::NOW).unwrap()
                }
                Err(failed) => failed.into_buffers().unwrap(),
            };
            thread::sleep(Duration::from_micros(100));
        }
        is_over.store(true, SeqCst);
        assert_eq!(held, [0; 200]);
        assert_patterned(&blocks);
    });
}

#[test]
fn any_layout_of_blocks_survives_sleeps_frees_and_failed_wakes() -> Result<()> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut below = |bound: usize| random.next_u32() as usize % bound;
    for round in 0..12 {
        let upstream = match round % 4 {
            0 => Memory::new(DiskBackend::new(std::env::temp_dir())?).erased(),
            _ => host(),
        };
        let faults = Faults::new();
        let builder = Pool::builder(Faulty::new(upstream, &faults)).growth(Growth::Pages);
        // So small a limit makes small ranges of addresses, and large alignments need several.
        let pool = Memory::new(builder.limit((1 + round % 3) * 2 * MIB).build()?);
        let mut live: Vec<(Block, Vec<u8>)> = Vec::new();
        for _ in 0..10 {
            for _ in 0..below(12) {
                let most = [300, 300 * KIB][below(2)];
                let request = Request::new(1 + below(most));
                if let Ok(block) = pool.alloc_with(request.with_align(1 << below(25))) {
                    let bytes = pattern(&block);
                    live.push((patterned(block), bytes));
                }
            }
            if let Some((block, bytes)) = live.first_mut() {
                bytes.truncate(1 + below(bytes.len()));
                block.resize(bytes.len())?;
            }
            // SAFETY: until the pool has woken, blocks are only dropped.
            let mut asleep = unsafe { pool.sleep_unchecked(Some(&host())) }?;
            live.retain(|_| below(3) > 0);
            faults.fail_nth(below(4) as u64);
            while let Err(failed) = asleep.wake(Deadline::NOW) {
                assert_eq!(faults.held_bytes(), 0);
                asleep = failed.into_buffers().unwrap();
            }
            faults.fail_nth(0);
            assert_eq!(faults.held_bytes(), pool.stats().reserved_bytes);
            for (block, bytes) in &live {
                let mut found = vec![0u8; block.size()];
                block.read_at(0, &mut found)?;
                assert!(found == *bytes, "{block:?} in round {round}");
            }
        }
        drop((live, pool));
        assert!(faults.is_clean());
    }
    Ok(())
}
