//! The pool during and after the capture of a graph.
#![allow(unsafe_code)]

use std::{iter, thread};

use gpu_suite::{Capture, Class, Graph};
use memory_core::Result;
use memory_core::prelude::*;
use memory_pool::{CaptureScope, Pool, TensorBlockPool};

use crate::case::{Case, LATE, PLAIN, RANDOM, case};
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, on_stream, pattern, patterned};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_graphs_blocks_are_held_until_its_scope_is_dropped).on(&[LATE, RANDOM, PLAIN]),
        case!(the_pool_neither_polls_nor_gives_memory_back_in_a_scope).only_on(&[LATE, PLAIN]),
        case!(another_threads_work_leaves_a_capture_intact),
        case!(a_capture_reuses_its_own_blocks).on(&[LATE, RANDOM, PLAIN]),
        case!(a_temporary_on_a_side_stream_is_held),
        case!(one_graphs_output_is_held_for_the_graph_that_reads_it),
        case!(graphs_that_share_a_scope_share_their_temporaries),
        case!(a_block_pool_reuses_and_holds_blocks_in_a_capture),
    ]
}

/// Captures in the strictest mode. Panics if `work` spoils the capture.
pub(crate) fn capture<T>(
    rig: &Rig,
    stream: &Stream,
    work: impl FnOnce(&Capture) -> Result<T>,
) -> Result<(Graph, T)> {
    let capture = Capture::begin(rig.vendor, stream);
    let outcome = work(&capture);
    Ok((capture.end().expect("the capture is intact"), outcome?))
}

pub(crate) fn launch(graph: &Graph, stream: &Stream) {
    // SAFETY: each case keeps the memory that the graph uses alive, or has the pool hold it.
    unsafe { graph.launch(stream) }
}

/// Every block of 1 MiB that the pool still has, filled with a byte that no graph writes.
pub(crate) fn take_the_rest(pool: &Memory<Pool>) -> Result<Vec<Block>> {
    let mut rest: Vec<_> = iter::from_fn(|| pool.alloc(MIB).ok()).collect();
    rest.iter_mut().try_for_each(|it| it.fill_bytes(0xee))?;
    Ok(rest)
}

pub(crate) fn assert_untouched(rest: &[Block]) -> Result<()> {
    rest.iter()
        .try_for_each(|it| assert_holds(it, &[0xee; MIB]))
}

fn a_graphs_blocks_are_held_until_its_scope_is_dropped(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 8 * MIB)?);
    let stream = gpu.create_stream()?;
    let (mut input, mut output) = (
        on_stream(&pool, &stream, MIB)?,
        on_stream(&pool, &stream, MIB)?,
    );
    let mut scope = pool.begin_capture(&stream);
    let (graph, ()) = capture(rig, &stream, |_| {
        let mut scratch = on_stream(&pool, &stream, 2 * MIB)?;
        gpu.copy_on(&stream, &input, &mut scratch.part_mut(0, MIB)?)?;
        gpu.copy_on(&stream, &scratch.part(0, MIB)?, &mut output)
    })?;
    scope.end_capture();
    pool.trim();
    let mut others = Vec::new();
    while let Ok(mut other) = on_stream(&pool, &stream, MIB) {
        other.fill_bytes(0xee)?;
        others.push(other);
    }
    assert_eq!(
        others.len(),
        4,
        "the scratch block was reused, or more than it was held"
    );
    for seed in 0..2 {
        input.write_at(0, &pattern(seed, MIB))?;
        launch(&graph, &stream);
        assert_holds(&output, &pattern(seed, MIB))?;
    }
    others
        .iter()
        .try_for_each(|other| assert_holds(other, &[0xee; MIB]))?;
    // The last launch is still queued when its memory goes back.
    rig.delay(&stream)?;
    launch(&graph, &stream);
    drop(scope);
    patterned(&pool, 9, 2 * MIB)?;
    assert_holds(&output, &pattern(1, MIB))
}

fn the_pool_neither_polls_nor_gives_memory_back_in_a_scope(rig: &Rig) -> Result<()> {
    let builder = Pool::builder(rig.memory(Class::Device)?)
        .limit(16 * MIB)
        .idle_threshold(0);
    let (gpu, pool) = (rig.gpu()?, Memory::new(builder.build()?));
    let (captured, other) = (gpu.create_stream()?, gpu.create_stream()?);
    let (idle, busy) = (pool.alloc(4 * MIB)?, on_stream(&pool, &other, 4 * MIB)?);
    let mut scope = pool.begin_capture(&captured);
    let forbidden =
        || ["Event", "Query", "Synchronize", "Unmap", "Free"].map(|name| rig.sim().calls_to(name));
    let before = forbidden();
    capture(rig, &captured, |_| {
        drop((idle, busy));
        pool.trim();
        let refusal = on_stream(&pool, &captured, 16 * MIB).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory, "{refusal}");
        gpu.fill_on(&captured, &mut on_stream(&pool, &captured, 6 * MIB)?, 1)
    })?;
    assert_eq!(forbidden(), before);
    scope.end_capture();
    drop(scope);
    pool.trim();
    assert_eq!(rig.used(0), 0);
    Ok(())
}

fn another_threads_work_leaves_a_capture_intact(rig: &Rig) -> Result<()> {
    let (gpu, captured_pool, other_pool) = (
        rig.gpu()?,
        rig.pool(Class::Device, 8 * MIB)?,
        rig.pool(Class::Device, 8 * MIB)?,
    );
    let stream = gpu.create_stream()?;
    let mut output = on_stream(&captured_pool, &stream, MIB)?;
    let mut scope = captured_pool.begin_capture(&stream);
    let elsewhere = || {
        let (_, block) = start_copy(pattern(3, MIB), other_pool.alloc(MIB)?).wait(PATIENCE)?;
        assert_holds(&block, &pattern(3, MIB))
    };
    let (graph, ()) = capture(rig, &stream, |_| {
        gpu.fill_on(&stream, &mut output, 5)?;
        // Its own work cannot be waited for, which must be an error and spoil nothing.
        assert!(output.read_at(0, &mut [0u8]).is_err());
        thread::scope(|scope| scope.spawn(elsewhere).join().expect("no panic"))
    })?;
    scope.end_capture();
    launch(&graph, &stream);
    assert_holds(&output, &[5; MIB])
}

fn a_capture_reuses_its_own_blocks(rig: &Rig) -> Result<()> {
    const SIZE: usize = 64 * MIB;
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, usize::MAX)?);
    let stream = gpu.create_stream()?;
    let mut scope = pool.begin_capture(&stream);
    let (graph, last) = capture(rig, &stream, |_| {
        let mut last = on_stream(&pool, &stream, SIZE)?;
        gpu.fill_on(&stream, &mut last.part_mut(0, 64)?, 7)?;
        for _ in 0..320 {
            let mut next = on_stream(&pool, &stream, SIZE)?;
            gpu.copy_on(&stream, &last.part(0, 64)?, &mut next.part_mut(0, 64)?)?;
            last = next;
        }
        Ok(last)
    })?;
    assert_eq!(pool.stats().live_bytes, 2 * SIZE);
    scope.end_capture();
    let stats = pool.stats();
    assert_eq!(
        (stats.peak_reserved_bytes, stats.live_bytes),
        (2 * SIZE, 2 * SIZE)
    );
    launch(&graph, &stream);
    assert_holds(&last.part(0, 64)?, &[7; 64])
}

fn a_temporary_on_a_side_stream_is_held(rig: &Rig) -> Result<()> {
    // The small one would otherwise go to a thread's cache.
    for size in [MIB, 4096] {
        let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 8 * MIB)?);
        let (origin, side) = (gpu.create_stream()?, gpu.create_stream()?);
        let mut output = on_stream(&pool, &origin, MIB)?;
        drop(on_stream(&pool, &side, size)?);
        let mut scope = pool.begin_capture(&origin);
        let (graph, ()) = capture(rig, &origin, |capture| {
            capture.fork(&side);
            for byte in [1, 2, 3] {
                let mut temporary = on_stream(&pool, &side, size)?;
                gpu.fill_on(&side, &mut temporary, byte)?;
                gpu.copy_on(&side, &temporary, &mut output.part_mut(0, size)?)?;
            }
            capture.join(&side);
            Ok(())
        })?;
        scope.end_capture();
        let rest = take_the_rest(&pool)?;
        assert_eq!(rest.len(), 6);
        launch(&graph, &origin);
        origin.synchronize(PATIENCE)?;
        assert_untouched(&rest)?;
        assert_holds(&output.part(0, size)?, &vec![3; size])?;
    }
    Ok(())
}

fn one_graphs_output_is_held_for_the_graph_that_reads_it(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 8 * MIB)?);
    let stream = gpu.create_stream()?;
    let mut result = on_stream(&pool, &stream, MIB)?;
    let mut first_scope = pool.begin_capture(&stream);
    let (first, between) = capture(rig, &stream, |_| {
        let mut between = on_stream(&pool, &stream, MIB)?;
        gpu.fill_on(&stream, &mut between, 4).map(|()| between)
    })?;
    first_scope.end_capture();
    let mut second_scope = pool.begin_capture(&stream);
    let (second, ()) = capture(rig, &stream, |_| {
        gpu.copy_on(&stream, &between, &mut result)?;
        drop(between);
        gpu.fill_on(&stream, &mut on_stream(&pool, &stream, MIB)?, 5)
    })?;
    second_scope.end_capture();
    launch(&first, &stream);
    drop(first_scope);
    let rest = take_the_rest(&pool)?;
    assert_eq!(rest.len(), 5);
    for _ in 0..2 {
        launch(&second, &stream);
        assert_holds(&result, &[4; MIB])?;
    }
    drop(second_scope);
    assert_eq!(take_the_rest(&pool)?.len(), 2);
    Ok(())
}

fn graphs_that_share_a_scope_share_their_temporaries(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 8 * MIB)?);
    let (mut scopes, mut graphs) = (Vec::<CaptureScope>::new(), Vec::new());
    for byte in 1..=3 {
        let stream = gpu.create_stream()?;
        let mut output = on_stream(&pool, &stream, MIB)?;
        let mut scope = match scopes.last() {
            Some(earlier) => earlier.begin_shared(&stream),
            None => pool.begin_capture(&stream),
        };
        let (graph, ()) = capture(rig, &stream, |_| {
            let mut temporary = on_stream(&pool, &stream, 3 * MIB)?;
            gpu.fill_on(&stream, &mut temporary, byte)?;
            gpu.copy_on(&stream, &temporary.part(0, MIB)?, &mut output)
        })?;
        scope.end_capture();
        scopes.push(scope);
        graphs.push((graph, stream, output));
    }
    scopes.drain(..2);
    let rest = take_the_rest(&pool)?;
    assert_eq!(rest.len(), 2);
    for (byte, (graph, stream, output)) in (1..).zip(&graphs) {
        launch(graph, stream);
        assert_holds(output, &[byte; MIB])?;
    }
    assert_untouched(&rest)?;
    drop(scopes);
    assert_eq!(take_the_rest(&pool)?.len(), 3);
    Ok(())
}

fn a_block_pool_reuses_and_holds_blocks_in_a_capture(rig: &Rig) -> Result<()> {
    let (gpu, device) = (rig.gpu()?, rig.memory(Class::Device)?);
    let builder = TensorBlockPool::builder(device.clone(), MIB).max_blocks(4);
    let pool = builder.chunk_blocks(1).build()?;
    let (origin, side) = (gpu.create_stream()?, gpu.create_stream()?);
    let take = |stream| -> Result<_> {
        Ok(pool
            .alloc_with(Request::new(MIB).on_stream(stream))?
            .remove(0))
    };
    let mut output = on_stream(&device, &origin, MIB)?;
    drop(take(&origin)?);
    let mut scope = pool.begin_capture(&origin);
    let (graph, ()) = capture(rig, &origin, |capture| {
        capture.fork(&side);
        for (byte, stream) in (1..=20).zip([&origin, &side].into_iter().cycle()) {
            let mut temporary = take(stream)?;
            gpu.fill_on(stream, &mut temporary, byte)?;
            gpu.copy_on(stream, &temporary, &mut output)?;
        }
        capture.join(&side);
        assert_eq!(pool.shrink_to_fit(), 0);
        Ok(())
    })?;
    scope.end_capture();
    assert_eq!((pool.shrink_to_fit(), pool.stats().total_blocks), (0, 2));
    let mut rest = pool.alloc_many("others", 2)?;
    assert_eq!(
        pool.alloc("one more").unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    rest.iter_mut().try_for_each(|it| it.fill_bytes(0xee))?;
    rig.delay(&origin)?;
    launch(&graph, &origin);
    drop(scope);
    for mut block in pool.alloc_many("after", 2)? {
        block.fill_bytes(0)?;
    }
    assert_holds(&output, &[20; MIB])?;
    rest.iter()
        .try_for_each(|it| assert_holds(it, &[0xee; MIB]))
}
