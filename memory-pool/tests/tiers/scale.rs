//! What a buffer costs in bookkeeping.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memory_host::HostBackend;
use memory_pool::{PinOptions, Retention, Tiers};

use crate::AMPLE;
use crate::processes::alone;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Heap bytes for each of `count` buffers, handles included, when every one has spilled
/// and the top tier is full of clean copies of `percent` of them.
fn bookkeeping(count: usize, percent: usize) -> usize {
    let top = count * 64 * percent / 100;
    let builder = Tiers::builder().tier(HostBackend::new(), top);
    let builder = builder.tier(HostBackend::new(), count * 128);
    let tiers = builder.watermarks(0.99, 1.0).build().unwrap();
    let before = HEAP_BYTES.load(Relaxed);
    let mut buffers = Vec::with_capacity(count);
    buffers.extend((0..count).map(|_| tiers.alloc(64).unwrap().unpin()));
    drop(
        tiers
            .alloc_with(top, Retention::Discardable, PinOptions::new())
            .unwrap(),
    );
    for batch in buffers[..top / 64].chunks(100) {
        tiers.read_all(batch, PinOptions::new()).unwrap();
    }
    tiers.settle(AMPLE).unwrap();
    let stats = tiers.stats();
    assert_eq!((stats[0].buffers, stats[1].buffers), (top / 64, count));
    (HEAP_BYTES.load(Relaxed) - before).div_ceil(count)
}

#[test]
fn bookkeeping_is_at_most_320_bytes_a_buffer() {
    alone(|| {
        for (count, percent) in [(4100, 10), (8200, 40), (8200, 100)] {
            let bytes = bookkeeping(count, percent);
            println!("{count} buffers, {percent}% with two copies: {bytes} B each");
            assert!(bytes <= 320);
        }
    });
}
