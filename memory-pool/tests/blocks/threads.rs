//! One block pool used by many threads at once.

use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::TensorBlockPool;

use crate::rig::{contents, counted_host, kind_of, pattern};

#[test]
fn owners_never_see_each_others_bytes_while_the_pool_compacts() {
    let (host, faults) = counted_host();
    // Each thread holds at most eight, so no request may ever be refused.
    let pool = TensorBlockPool::builder(host, 64).max_blocks(4 * 8);
    let pool = pool.chunk_blocks(4).build().unwrap();
    let work = |thread: u64| {
        let mut held = Vec::new();
        for round in 0..1500 {
            let seed = round * 4 + thread;
            let mut block = pool.alloc("worker").unwrap();
            block.write_at(0, &pattern(seed, 64)).unwrap();
            held.push((block.unpin(), seed));
            let kept = if round % 29 == 0 { 1 } else { 7 };
            while held.len() > kept {
                let (handle, seed) = held.swap_remove(round as usize % held.len());
                assert_eq!(contents(&pool.pin(handle).unwrap()), pattern(seed, 64));
                pool.free(handle).unwrap();
            }
            if round % 29 == 0 {
                pool.defragment().unwrap();
                pool.shrink_to_fit();
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    assert_eq!(pool.stats().allocations, 4 * 1500);
    drop(pool);
    assert!(faults.is_clean());
}

#[test]
fn the_memory_goes_back_once_whichever_thread_lets_go_last() {
    for _ in 0..100 {
        let (host, faults) = counted_host();
        let pool = TensorBlockPool::new(host, 64, 2).unwrap();
        let blocks = pool.alloc_many("a", 2).unwrap();
        thread::scope(|scope| {
            blocks
                .into_iter()
                .for_each(|block| drop(scope.spawn(|| drop(block))));
            drop(pool);
        });
        assert!(faults.is_clean());
    }
}

#[test]
fn a_request_waits_for_a_block_until_its_deadline() {
    let pool = TensorBlockPool::new(HostBackend::new(), 64, 1).unwrap();
    let block = pool.alloc("first").unwrap();
    let within = |wait| pool.alloc_with(Request::new(64).with_deadline(wait));
    assert_eq!(
        kind_of(within(Duration::from_millis(5))),
        ErrorKind::OutOfMemory
    );
    thread::scope(|scope| {
        let waiter = scope.spawn(|| within(Duration::from_secs(60)));
        thread::sleep(Duration::from_millis(10));
        drop(block);
        assert_eq!(waiter.join().unwrap().unwrap().len(), 1);
    });
}
