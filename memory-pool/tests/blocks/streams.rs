//! Reuse of blocks that work on a stream may still be using.

use std::time::Duration;

use memory_core::prelude::*;
use memory_core::{Access, StorageKind};
use memory_pool::TensorBlockPool;

use crate::rig::{Lazy, Pretend, counted_host, kind_of};

fn on(stream: &Stream) -> Request<'_> {
    Request::new(64)
        .on_stream(stream)
        .with_deadline(Deadline::NOW)
}

#[test]
fn device_memory_is_reused_on_its_own_stream_without_a_fence() {
    let pool = TensorBlockPool::new(Pretend::device(), 64, 1).unwrap();
    let (lazy, stream) = Lazy::with_stream();
    for _ in 0..3 {
        pool.alloc_with(on(&stream)).unwrap();
    }
    assert_eq!(lazy.recorded(), 0);
}

#[test]
fn g3_another_stream_gets_the_only_block_after_its_fence() {
    let pool = TensorBlockPool::new(Pretend::device(), 64, 1).unwrap();
    let ((lazy, first), (_, second)) = (Lazy::with_stream(), Lazy::with_stream());
    pool.alloc_with(on(&first)).unwrap();
    assert_eq!(kind_of(pool.alloc_with(on(&second))), ErrorKind::TimedOut);
    assert_eq!((lazy.recorded(), lazy.passed()), (1, 0));

    pool.alloc("anyone").unwrap();
    assert_eq!((lazy.recorded(), lazy.passed()), (1, 1));
}

#[test]
fn a_block_freed_again_after_a_fence_needs_a_later_one() {
    let pool = TensorBlockPool::new(Pretend::device(), 64, 1).unwrap();
    let (lazy, stream) = Lazy::with_stream();
    let now = Request::new(64).with_deadline(Deadline::NOW);
    pool.alloc_with(on(&stream)).unwrap();
    assert!(pool.alloc_with(now).is_err());
    pool.alloc_with(on(&stream)).unwrap();
    lazy.pass_one();
    assert!(pool.alloc_with(now).is_err());
    lazy.catch_up();
    assert!(pool.alloc_with(now).is_ok());
}

#[test]
fn no_stream_waits_again_and_again_for_one_that_gives_no_new_fence() {
    let pool = TensorBlockPool::new(Pretend::device(), 64, 1).unwrap();
    let ((lazy, first), (asker, second)) = (Lazy::with_stream(), Lazy::with_stream());
    pool.alloc_with(on(&first)).unwrap();
    assert_eq!(kind_of(pool.alloc_with(on(&second))), ErrorKind::TimedOut);
    lazy.refuse_fences(true);
    // The fence that is running does not cover this use.
    pool.alloc_with(on(&first)).unwrap();
    asker.allow_device_waits(100);
    assert_eq!(kind_of(pool.alloc_with(on(&second))), ErrorKind::TimedOut);
    assert_eq!(asker.allow_device_waits(1), 100);

    lazy.refuse_fences(false);
    pool.alloc_with(on(&second)).unwrap();
    assert_eq!(lazy.passed(), 0);
}

#[test]
fn pinned_memory_and_blocks_on_two_streams_always_wait() {
    let pinned = Pretend::new(StorageKind::Pinned, Access::Direct);
    let ((lazy, stream), (other_lazy, other)) = (Lazy::with_stream(), Lazy::with_stream());
    for (backend, also_on) in [(pinned, &stream), (Pretend::device(), &other)] {
        let pool = TensorBlockPool::new(backend, 64, 1).unwrap();
        pool.alloc_with(on(&stream)).unwrap()[0]
            .use_on(also_on)
            .unwrap();
        assert_eq!(kind_of(pool.alloc_with(on(&stream))), ErrorKind::TimedOut);
        lazy.catch_up();
        other_lazy.catch_up();
        assert!(pool.alloc_with(on(&stream)).is_ok());
    }
}

#[test]
fn an_unpinned_block_remembers_its_streams() {
    let pool = TensorBlockPool::new(Pretend::device(), 64, 1).unwrap();
    let (lazy, stream) = Lazy::with_stream();
    let handle = pool.alloc_with(on(&stream)).unwrap().remove(0).unpin();
    drop(pool.pin(handle).unwrap());
    pool.free(handle).unwrap();
    let soon = Request::new(64).with_deadline(Duration::from_millis(1));
    assert_eq!(kind_of(pool.alloc_with(soon)), ErrorKind::TimedOut);
    assert_eq!(lazy.passed(), 0);
}

#[test]
fn moving_shrinking_and_dropping_wait_for_the_streams() {
    for contiguous in [false, true] {
        let ((host, faults), (lazy, stream)) = (counted_host(), Lazy::with_stream());
        let pool = TensorBlockPool::builder(host, 64).max_blocks(4);
        let pool = pool.chunk_blocks(2).contiguous(contiguous).build().unwrap();
        pool.alloc_with(on(&stream)).unwrap();
        assert_eq!(pool.shrink_to_fit(), 0);
        lazy.catch_up();
        assert_eq!(pool.shrink_to_fit(), 128);

        let mut blocks: Vec<_> = (0..3).map(|_| pool.alloc("a").unwrap()).collect();
        blocks[2].use_on(&stream).unwrap();
        let _handle = blocks.pop().unwrap().unpin();
        blocks.pop();
        let mut passed = lazy.passed();
        if !contiguous {
            assert_eq!(pool.defragment().unwrap(), 1);
            assert!(lazy.passed() > passed);
            passed = lazy.passed();
        }
        drop((pool, blocks));
        assert!(lazy.passed() > passed && faults.is_clean());
    }
}

#[test]
fn a_future_waits_for_a_busy_stream_without_blocking_its_poll() {
    let pool = TensorBlockPool::new(Pretend::device(), 64, 1).unwrap();
    let (lazy, stream) = Lazy::with_stream();
    drop(
        pool.alloc_with(Request::new(64).on_stream(&stream))
            .unwrap(),
    );
    let mut task = crate::executor::start(pool.alloc_async("next"));
    crate::executor::eventually(|| lazy.recorded() > 0);
    assert!(task.waits());
    lazy.catch_up();
    task.finish().unwrap();
}
