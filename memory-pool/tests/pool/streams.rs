//! Reuse in stream order, on streams that the test drives by hand.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use memory_core::Access;
use memory_core::conformance::{Faults, Faulty};
use memory_pool::prelude::*;
use memory_pool::{Growth, Pool};
use proptest::prelude::*;

use crate::device::{Device, stream};
use crate::{BOTH, KIB, MIB};

fn pool_of(access: Access, growth: Growth, limit: usize) -> (Memory<Pool>, Faults) {
    let faults = Faults::new();
    let builder = Pool::builder(Faulty::new(Device::new(access), &faults));
    (
        Memory::new(
            builder
                .growth(growth)
                .step(64 * KIB)
                .limit(limit)
                .build()
                .unwrap(),
        ),
        faults,
    )
}

/// A request that does not wait for a fence.
fn at_once(size: usize) -> Request<'static> {
    Request::new(size).with_deadline(Deadline::NOW)
}

#[test]
fn device_memory_is_reused_at_once_on_its_stream_with_no_fence() {
    let (pool, _) = pool_of(Access::Opaque, Growth::Pages, MIB);
    let (stream, work) = stream();
    for size in [MIB, 300, MIB / 2, MIB] {
        drop(pool.alloc_with(at_once(size).on_stream(&stream)).unwrap());
        work.queue();
    }
    assert_eq!(work.calls.load(SeqCst), 0);
    work.finish();
}

#[test]
fn memory_that_the_cpu_can_address_waits_even_on_its_own_stream() {
    let (pool, _) = pool_of(Access::Direct, Growth::Pages, MIB);
    let (stream, work) = stream();
    work.queue();
    drop(pool.alloc_with(at_once(MIB).on_stream(&stream)).unwrap());
    assert!(pool.alloc_with(at_once(MIB).on_stream(&stream)).is_err());
    work.finish();
    pool.alloc_with(at_once(MIB).on_stream(&stream)).unwrap();
}

#[test]
fn g3_a_request_waits_for_the_other_streams_fence_and_succeeds() {
    for growth in BOTH {
        let (pool, _) = pool_of(Access::Opaque, growth, MIB);
        let ((first, work), (second, _)) = (stream(), stream());
        let number = work.queue();
        drop(
            pool.alloc_with(Request::new(MIB).on_stream(&first))
                .unwrap(),
        );

        let error = pool
            .alloc_with(at_once(MIB).on_stream(&second))
            .unwrap_err();
        assert!(error.to_string().contains("waits on a stream"), "{error}");
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(20));
                work.finish();
            });
            pool.alloc_with(Request::new(MIB).on_stream(&second))
                .unwrap();
            assert!(work.has_finished(number));
        });
    }
}

#[test]
fn a_request_waits_for_hundreds_of_fences_that_stop_one_by_one() {
    const BLOCK: usize = 256 * KIB;
    let (pool, _) = pool_of(Access::Direct, Growth::Pages, 400 * BLOCK);
    let (stream, work) = stream();
    for _ in 0..400 {
        let _block = pool.alloc_with(at_once(BLOCK).on_stream(&stream)).unwrap();
        work.queue();
    }
    work.finishes_when_awaited.store(true, SeqCst);
    pool.alloc(400 * BLOCK).unwrap();
    assert!(work.has_finished(400));
}

#[test]
fn memory_behind_a_broken_stream_is_leaked_with_its_backend() {
    let (pool, faults) = pool_of(Access::Opaque, Growth::Pages, MIB);
    let (stream, work) = stream();
    drop(
        pool.alloc_with(Request::new(MIB).on_stream(&stream))
            .unwrap(),
    );
    work.broken.store(true, SeqCst);
    let error = pool.alloc(MIB).unwrap_err();
    assert!(
        error.to_string().contains("the stream is broken"),
        "{error}"
    );
    drop(pool);
    assert_eq!(faults.held_bytes(), MIB);
}

#[test]
fn a_stream_is_kept_until_its_memory_is_idle_and_no_longer() {
    let (pool, _) = pool_of(Access::Opaque, Growth::Pages, MIB);
    let (stream, work) = stream();
    drop(
        pool.alloc_with(Request::new(KIB).on_stream(&stream))
            .unwrap(),
    );
    drop(stream);
    assert_eq!(Arc::strong_count(&work), 2);
    pool.trim();
    assert_eq!(Arc::strong_count(&work), 1);
}

#[test]
fn a_stalled_stream_keeps_few_fences() {
    let builder = Pool::builder(Device::new(Access::Opaque)).idle_threshold(0);
    let (pool, (stream, work)) = (Memory::new(builder.build().unwrap()), stream());
    work.queue();
    for _ in 0..1000 {
        pool.alloc_with(at_once(MIB).on_stream(&stream)).unwrap();
    }
    // Each fence has a reference to the work.
    assert!((3..100).contains(&Arc::strong_count(&work)));
    work.finish();
}

#[test]
fn a_capture_scope_silences_the_pool_and_holds_its_blocks() {
    let (pool, faults) = pool_of(Access::Opaque, Growth::Pages, 8 * MIB);
    let ((captured, _), (other, other_work)) = (stream(), stream());
    let on_captured = || pool.alloc_with(at_once(MIB).on_stream(&captured));
    let input = on_captured().unwrap();

    let mut scope = pool.begin_capture(&captured);
    drop(pool.alloc_with(at_once(MIB).on_stream(&other)).unwrap());
    drop(pool.alloc(MIB).unwrap());
    let (scratch, output) = (on_captured().unwrap(), on_captured().unwrap());
    let graph = [input.addr(), scratch.addr(), output.addr()];
    drop((input, scratch));
    let held = faults.held_bytes();
    assert!(pool.alloc(8 * MIB).is_err());
    assert_eq!(
        (
            pool.trim(),
            faults.held_bytes(),
            other_work.calls.load(SeqCst)
        ),
        (0, held, 0)
    );

    scope.end_capture();
    drop(output);
    let rest: Vec<_> = std::iter::from_fn(|| on_captured().ok()).collect();
    assert_eq!(rest.len(), 5);
    assert!(rest.iter().all(|block| !graph.contains(&block.addr())));

    drop((rest, scope));
    pool.alloc(8 * MIB).unwrap();
}

#[test]
fn a_shared_scope_waits_for_work_that_was_queued_rather_than_captured() {
    let (pool, _) = pool_of(Access::Opaque, Growth::Pages, MIB);
    let ((first, work), (second, _)) = (stream(), stream());
    work.finishes_when_awaited.store(true, SeqCst);
    let mut scope = pool.begin_capture(&first);
    // A warm-up, before the driver's capture has begun.
    let block = pool.alloc_with(at_once(MIB).on_stream(&first)).unwrap();
    let number = work.queue();
    drop(block);
    scope.end_capture();

    let _shared = scope.begin_shared(&second);
    pool.alloc_with(at_once(MIB).on_stream(&second)).unwrap();
    assert!(work.has_finished(number));
}

#[test]
fn a_scope_that_replaces_another_does_not_inherit_its_blocks() {
    let (pool, _) = pool_of(Access::Opaque, Growth::Pages, 8 * MIB);
    let (captured, _) = stream();
    let mut scope = pool.begin_capture(&captured);
    for _ in 0..20 {
        drop(pool.alloc_with(at_once(MIB).on_stream(&captured)).unwrap());
        scope.end_capture();
        assert_eq!(pool.stats().live_bytes, MIB);
        // The new capture begins before the old scope is dropped.
        scope = pool.begin_capture(&captured);
    }
}

#[derive(Clone, Debug)]
enum Step {
    Alloc(usize, Option<usize>),
    UseOn(prop::sample::Index, usize),
    Free(prop::sample::Index),
    FinishOne(usize),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (stream, index) = (|| 0..3usize, any::<prop::sample::Index>);
    let size = prop_oneof![1..5000usize, 1..400 * KIB];
    let step = prop_oneof![
        5 => (size, prop::option::weighted(0.8, stream())).prop_map(|(size, on)| Step::Alloc(size, on)),
        1 => (index(), stream()).prop_map(|(block, on)| Step::UseOn(block, on)),
        4 => index().prop_map(Step::Free),
        4 => stream().prop_map(Step::FinishOne),
    ];
    prop::collection::vec(step, 1..200)
}

fn run(access: Access, growth: Growth, steps: &[Step]) {
    let (pool, faults) = pool_of(access, growth, 2 * MIB);
    let streams = [stream(), stream(), stream()];
    let mut live: Vec<(Block, Vec<usize>)> = Vec::new();
    // Freed ranges, each with a stream and the number of its last work on them.
    let mut in_flight: Vec<(Range<usize>, usize, u64)> = Vec::new();
    let overlap = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
    let range_of = |block: &Block| block.addr()..block.addr() + block.size();
    for step in steps {
        match *step {
            Step::Alloc(size, on) => {
                let request =
                    on.map_or(at_once(size), |on| at_once(size).on_stream(&streams[on].0));
                if let Ok(block) = pool.alloc_with(request) {
                    let range = range_of(&block);
                    assert!(
                        live.iter()
                            .all(|(other, _)| !overlap(&range, &range_of(other)))
                    );
                    for (busy, stream, _) in &in_flight {
                        assert!(
                            !overlap(&range, busy)
                                || (on == Some(*stream) && access == Access::Opaque)
                        );
                    }
                    live.push((block, on.into_iter().collect()));
                }
            }
            Step::UseOn(index, on) if !live.is_empty() => {
                let (block, users) = index.get_mut(&mut live);
                block.use_on(&streams[on].0).unwrap();
                users.push(on);
            }
            Step::Free(index) if !live.is_empty() => {
                let (block, users) = live.swap_remove(index.index(live.len()));
                in_flight.extend(
                    users
                        .into_iter()
                        .map(|on| (range_of(&block), on, streams[on].1.queue())),
                );
            }
            Step::FinishOne(on) => {
                streams[on].1.finish_one();
                in_flight.retain(|(_, stream, number)| !streams[*stream].1.has_finished(*number));
            }
            Step::UseOn(..) | Step::Free(_) => {}
        }
        let committed = pool.ranges();
        for (busy, ..) in &in_flight {
            assert!(
                committed
                    .iter()
                    .any(|range| range.start <= busy.start && busy.end <= range.end)
            );
        }
    }
    drop(live);
    streams.iter().for_each(|(_, work)| work.finish());
    drop(pool.alloc(2 * MIB).unwrap());
    drop(pool);
    assert!(faults.is_clean());
}

proptest! {
    #![proptest_config(crate::model::seeded(200))]

    #[test]
    fn memory_in_use_on_a_stream_is_neither_handed_to_another_nor_decommitted(device: bool, pages: bool, steps in steps()) {
        let access = if device { Access::Opaque } else { Access::Direct };
        run(access, if pages { Growth::Pages } else { Growth::Chunks }, &steps);
    }
}

#[test]
fn a_future_waits_for_a_busy_stream_without_blocking_its_poll() {
    let pool = Pool::builder(Device::new(Access::Direct)).limit(MIB);
    let pool = Memory::new(pool.build().unwrap());
    let (stream, work) = stream();
    let block = pool
        .alloc_with(Request::new(MIB).on_stream(&stream))
        .unwrap();
    work.queue();
    drop(block);
    let mut task = crate::executor::start(pool.alloc_async(MIB));
    assert!(task.waits());
    work.finish();
    task.finish().unwrap();
}
