//! Memory that a safe call puts into a graph stays out of other hands while the graph's scope lives.

use gpu_suite::Class;
use memory_core::Result;
use memory_core::prelude::*;
use memory_cuda::Location;
use memory_pool::{TensorBlockPool, Tiers};

use crate::capture::{assert_untouched, capture, launch, take_the_rest};
use crate::case::{Case, LATE, case};
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, on_stream, pattern, patterned};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_capture_with_no_scope_takes_no_work),
        case!(a_scope_for_another_capture_does_not_count),
        case!(an_earlier_block_that_is_freed_after_the_capture_is_held),
        case!(a_block_of_another_pool_is_held),
        case!(a_block_of_a_block_pool_is_held),
        case!(defragment_leaves_a_graphs_block_where_it_is),
        case!(a_tier_does_not_reuse_the_place_of_a_buffer_that_a_graph_uses),
        case!(a_small_block_stays_out_of_the_thread_caches),
        case!(a_block_with_no_pool_is_freed_when_the_scope_ends).only_on(&[LATE]),
        case!(splitting_and_detaching_do_not_end_the_hold),
        case!(two_pools_in_one_capture_each_reuse_their_own_blocks),
        case!(a_read_waits_for_the_stream_on_which_the_graph_is_launched),
    ]
}

fn a_capture_with_no_scope_takes_no_work(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let stream = gpu.create_stream()?;
    let mut device = patterned(&rig.memory(Class::Device)?, 1, MIB)?;
    let mut pinned = patterned(&rig.memory(Class::Pinned)?, 2, MIB)?;
    let unified = rig.memory(Class::Unified)?.alloc(MIB)?;
    let (graph, ()) = capture(rig, &stream, |_| {
        for refused in [
            gpu.copy_on(&stream, &device, &mut pinned),
            gpu.fill_on(&stream, &mut device, 0),
            gpu.prefetch(&stream, &unified, Location::Host),
        ] {
            let error = refused.unwrap_err();
            assert!(error.to_string().contains("begin_capture"), "{error}");
        }
        // A refusal does not tie the block to the stream, which could not be waited for now.
        assert_holds(&pinned, &pattern(2, MIB))
    })?;
    launch(&graph, &stream);
    stream.synchronize(PATIENCE)?;
    assert_holds(&device, &pattern(1, MIB))?;
    assert_holds(&pinned, &pattern(2, MIB))
}

fn a_scope_for_another_capture_does_not_count(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 8 * MIB)?);
    let (stream, other) = (gpu.create_stream()?, gpu.create_stream()?);
    let mut block = pool.alloc(MIB)?;
    let mut ended = pool.begin_capture(&stream);
    ended.end_capture();
    let _elsewhere = pool.begin_capture(&other);
    let (_, outcome) = capture(rig, &stream, |_| Ok(gpu.fill_on(&stream, &mut block, 0)))?;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}

/// Captures a copy into a block of `target`, under a scope of `scoped`, and frees what `keep` makes
/// of that block.
fn held_in_a_pool<T>(
    rig: &Rig,
    target: Class,
    scoped: Class,
    keep: impl Fn(Block) -> Result<T>,
) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(target, 4 * MIB)?);
    let scoped = if scoped == target {
        pool.clone()
    } else {
        rig.pool(scoped, 4 * MIB)?
    };
    let stream = gpu.create_stream()?;
    let source = patterned(&rig.memory(Class::Device)?, 1, MIB)?;
    let mut block = pool.alloc(MIB)?;
    let mut scope = scoped.begin_capture(&stream);
    let (graph, ()) = capture(rig, &stream, |_| gpu.copy_on(&stream, &source, &mut block))?;
    scope.end_capture();
    drop(keep(block)?);
    pool.trim();
    let rest = take_the_rest(&pool)?;
    launch(&graph, &stream);
    stream.synchronize(PATIENCE)?;
    assert_untouched(&rest)?;
    assert_eq!(rest.len(), 3);
    assert_eq!(pool.alloc(MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    // The last launch is still queued when its memory goes back.
    rig.delay(&stream)?;
    launch(&graph, &stream);
    drop(scope);
    let last = take_the_rest(&pool)?;
    assert_eq!(last.len(), 1);
    stream.synchronize(PATIENCE)?;
    assert_untouched(&last)
}

fn an_earlier_block_that_is_freed_after_the_capture_is_held(rig: &Rig) -> Result<()> {
    held_in_a_pool(rig, Class::Device, Class::Device, Ok)?;
    held_in_a_pool(rig, Class::Pinned, Class::Pinned, Ok)
}

fn a_block_of_another_pool_is_held(rig: &Rig) -> Result<()> {
    held_in_a_pool(rig, Class::Pinned, Class::Device, Ok)?;
    held_in_a_pool(rig, Class::Device, Class::Pinned, Ok)
}

fn splitting_and_detaching_do_not_end_the_hold(rig: &Rig) -> Result<()> {
    for scoped in [Class::Device, Class::Pinned] {
        held_in_a_pool(
            rig,
            Class::Device,
            scoped,
            |block| Ok(block.split_at(4096)?),
        )?;
        held_in_a_pool(rig, Class::Device, scoped, |mut block| {
            block.detach_streams(PATIENCE).map(|()| block)
        })?;
    }
    Ok(())
}

fn a_block_of_a_block_pool_is_held(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 4 * MIB)?);
    let stream = gpu.create_stream()?;
    for is_own_scope in [true, false] {
        let builder = TensorBlockPool::builder(rig.memory(Class::Device)?, MIB);
        let blocks = builder.max_blocks(1).build()?;
        let mut block = blocks.alloc("first")?;
        let mut scope = match is_own_scope {
            true => blocks.begin_capture(&stream),
            false => pool.begin_capture(&stream),
        };
        capture(rig, &stream, |_| gpu.fill_on(&stream, &mut block, 1))?;
        scope.end_capture();
        drop(block);
        assert_eq!(
            blocks.alloc("second").unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
        drop(scope);
        blocks.alloc("second")?;
    }
    Ok(())
}

fn defragment_leaves_a_graphs_block_where_it_is(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let stream = gpu.create_stream()?;
    let builder = TensorBlockPool::builder(rig.memory(Class::Device)?, MIB);
    let pool = builder.chunk_blocks(2).build()?;
    let (mut kept, mut fillers) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        kept.push(pool.alloc("kept")?);
        fillers.push(pool.alloc("filler")?);
    }
    let mut scope = pool.begin_capture(&stream);
    let fill = |block| gpu.fill_on(&stream, block, 1);
    capture(rig, &stream, |_| kept.iter_mut().try_for_each(fill))?;
    scope.end_capture();
    drop(fillers);
    let _handles: Vec<_> = kept.into_iter().map(|block| block.unpin()).collect();
    assert_eq!(pool.defragment()?, 0);
    drop(scope);
    assert_eq!(pool.defragment()?, 1);
    Ok(())
}

fn a_tier_does_not_reuse_the_place_of_a_buffer_that_a_graph_uses(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 4 * MIB)?);
    let stream = gpu.create_stream()?;
    let builder = Tiers::builder().tier(rig.memory(Class::Device)?, 4 * MIB);
    let tiers = builder.tier(rig.memory(Class::Pinned)?, 64 * MIB).build()?;
    let mut pin = tiers.alloc(MIB)?;
    let mut scope = pool.begin_capture(&stream);
    let (graph, ()) = capture(rig, &stream, |_| gpu.fill_on(&stream, &mut pin, 0xee))?;
    scope.end_capture();
    let _spilled = pin.unpin();
    let buffer = |seed| {
        let mut pin = tiers.alloc(MIB)?;
        pin.write_at(0, &pattern(seed, MIB))?;
        launch(&graph, &stream);
        stream.synchronize(PATIENCE).map(|()| pin.unpin())
    };
    let buffers = (0..12).map(buffer).collect::<Result<Vec<_>>>()?;
    for (seed, buffer) in buffers.iter().enumerate() {
        assert_holds(&buffer.read()?, &pattern(seed, MIB))?;
    }
    Ok(())
}

fn a_small_block_stays_out_of_the_thread_caches(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let stream = gpu.create_stream()?;
    let pools = [
        rig.pool(Class::Device, 2 * MIB)?,
        rig.pool(Class::Device, 2 * MIB)?,
    ];
    for (scoped, detaches) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut block = on_stream(&pools[0], &stream, 4096)?;
        let address = block.addr();
        let mut scope = pools[scoped].begin_capture(&stream);
        capture(rig, &stream, |_| gpu.fill_on(&stream, &mut block, 1))?;
        scope.end_capture();
        if detaches {
            block.detach_streams(PATIENCE)?;
        }
        drop(block);
        let take = || on_stream(&pools[0], &stream, 4096).ok();
        let rest: Vec<_> = std::iter::from_fn(take).collect();
        assert_eq!(rest.len(), 2 * MIB / 4096 - 1);
        assert!(rest.iter().all(|other| other.addr() != address));
    }
    Ok(())
}

fn a_block_with_no_pool_is_freed_when_the_scope_ends(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 4 * MIB)?);
    let stream = gpu.create_stream()?;
    let live = || rig.sim().live_memory().len();
    let before = live();
    let mut scope = pool.begin_capture(&stream);
    let mut targets = Vec::new();
    for class in [Class::Pinned, Class::Unified, Class::DriverPool] {
        targets.push(rig.memory(class)?.alloc(MIB)?);
    }
    let source = rig.memory(Class::Device)?.alloc(MIB)?;
    let (graph, ()) = capture(rig, &stream, |_| {
        (targets.iter_mut()).try_for_each(|target| gpu.copy_on(&stream, &source, target))?;
        drop(source);
        Ok(())
    })?;
    scope.end_capture();
    drop(targets);
    assert_eq!(live(), before + 4);
    launch(&graph, &stream);
    drop(scope);
    gpu.trim_driver_pool()?;
    stream.synchronize(PATIENCE)?;
    assert_eq!(live(), before);
    Ok(())
}

fn two_pools_in_one_capture_each_reuse_their_own_blocks(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let stream = gpu.create_stream()?;
    let pools = [
        rig.pool(Class::Device, 2 * MIB)?,
        rig.pool(Class::Device, 2 * MIB)?,
    ];
    let _scopes = pools.each_ref().map(|pool| pool.begin_capture(&stream));
    let fill = |pool| gpu.fill_on(&stream, &mut on_stream(pool, &stream, MIB)?, 1);
    capture(rig, &stream, |_| {
        pools.iter().cycle().take(20).try_for_each(fill)
    })
    .map(drop)
}

fn a_read_waits_for_the_stream_on_which_the_graph_is_launched(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 4 * MIB)?);
    let (origin, side) = (gpu.create_stream()?, gpu.create_stream()?);
    let source = patterned(&pool, 1, MIB)?;
    let mut target = rig.memory(Class::Pinned)?.alloc(MIB)?;
    let mut scope = pool.begin_capture(&origin);
    let (graph, ()) = capture(rig, &origin, |capture| {
        capture.fork(&side);
        gpu.copy_on(&side, &source, &mut target)?;
        capture.join(&side);
        Ok(())
    })?;
    scope.end_capture();
    rig.delay(&origin)?;
    launch(&graph, &origin);
    assert!(target.as_bytes()? == pattern(1, MIB));
    Ok(())
}
