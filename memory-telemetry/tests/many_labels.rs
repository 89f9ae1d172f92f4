//! What a tracker costs in a process that has made very many labels. It counts the whole heap, so
//! it is a program of its own.
#![allow(unsafe_code)]
#![cfg(not(loom))]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use memory_core::prelude::*;
use memory_host::HeapBackend;
use memory_telemetry::Tracker;

const THREADS: usize = 64;

struct Counting;

static HEAP: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call reaches the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The heap that a new tracker keeps after every thread has used each of `labels`.
fn cost_of_seeing(labels: &[Label]) -> usize {
    let before = HEAP.load(Relaxed);
    let memory = Memory::new(Tracker::new(HeapBackend::new()));
    let all_alive = Barrier::new(THREADS);
    let alloc = |label| {
        memory
            .alloc_with(Request::new(100).with_label(label))
            .unwrap()
    };
    let work = || {
        let kept = alloc(labels[0]);
        labels.iter().for_each(|&label| drop(alloc(label)));
        all_alive.wait();
        kept
    };
    let kept: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    });
    let cost = HEAP.load(Relaxed) - before;

    let (first, all, threads) = (memory.usage_of(labels[0]), memory.usage(), THREADS as u64);
    assert_eq!(
        (first.live_bytes, first.allocations),
        (100 * threads, 2 * threads)
    );
    assert_eq!(all.allocations, (1 + labels.len() as u64) * threads);
    drop(kept);
    assert_eq!(
        (
            memory.usage().live_bytes,
            memory.usage_of(labels[0]).live_blocks
        ),
        (0, 0)
    );
    assert_eq!(memory.snapshot().labels.len(), labels.len());
    cost
}

#[test]
fn a_tracker_costs_a_little_for_each_thread_and_each_label_that_it_sees() {
    let labels: Vec<_> = (0..100_000)
        .map(|n| Label::new(&format!("request {n}")))
        .collect();
    let (for_one, for_many) = (
        cost_of_seeing(&labels[99_999..]),
        cost_of_seeing(&labels[97_000..]),
    );
    println!("{for_one} bytes for one label, and {for_many} for 3,000");
    assert!(for_one < THREADS * (16 << 10));
    assert!(for_many < THREADS * (80 << 10) + 3000 * 200);
}
