//! How many driver calls the pool makes.

use std::fs::File;

use gpu_suite::Class;
use memory_core::Result;
use memory_core::prelude::*;
use memory_pool::Pool;
use memory_pool_replay::alloc::Trace;

use crate::binaries::{SHARED, TRACES, shared_traces};
use crate::case::{Case, LARGE, LATE, MEDIUM, Need, PLAIN, case};
use crate::rig::{GIB, MIB, Rig, on_stream};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_warm_pool_below_its_bound_makes_none).only_on(&[LATE, PLAIN]),
        case!(a_warm_replay_of_a_real_trace_makes_none)
            .on(&[LARGE])
            .needs(&[Need::Simulator, Need::Variables(&[SHARED])]),
        case!(each_step_is_one_physical_handle).only_on(&[LATE]),
        case!(a_request_that_the_device_cannot_hold_fails_in_a_few).only_on(&[MEDIUM]),
        case!(pages_that_move_keep_their_handles).only_on(&[LATE]),
        case!(short_lived_streams_cost_the_same_however_many_there_have_been).only_on(&[LATE]),
    ]
}

fn a_warm_pool_below_its_bound_makes_none(rig: &Rig) -> Result<()> {
    let builder = Pool::builder(rig.memory(Class::Device)?).max_waste(1.0);
    let pool = Memory::new(builder.build()?);
    let stream = pool.create_stream()?;
    for stream in [Some(&stream), None] {
        let step = || {
            let mut live: Vec<Option<Block>> = (0..64).map(|_| None).collect();
            (0..2000).try_for_each(|at| {
                let request = Request::new((300 + at % 200) << (at * 7 % 15));
                pool.alloc_with(stream.map_or(request, |stream| request.on_stream(stream)))
                    .map(|block| live[at * 29 % 64] = Some(block))
            })
        };
        let (outcome, cold) = rig.sim().calls_during(|| (0..5).try_for_each(|_| step()));
        assert!(outcome.is_ok() && cold.total() > 0);
        let (outcome, warm) = rig.sim().calls_during(|| (0..20).try_for_each(|_| step()));
        assert!(
            outcome.is_ok() && warm.total() == 0,
            "on {stream:?}: {warm:?}"
        );
    }
    Ok(())
}

fn a_warm_replay_of_a_real_trace_makes_none(rig: &Rig) -> Result<()> {
    for path in shared_traces(TRACES) {
        let file = File::open(&path).expect("a readable trace");
        let trace = Trace::from_reader(&path, file, None).expect("a valid trace");
        let pool = rig.pool(Class::Device, usize::MAX)?;
        let stream = pool.create_stream()?;
        let replay = |_| {
            let mut live: Vec<_> = (0..trace.slots()).map(|_| None).collect();
            for event in trace.events() {
                let allocate = || on_stream(&pool, &stream, event.bytes as usize);
                live[event.slot] = (!event.is_free).then(allocate).transpose()?;
            }
            Ok::<(), Error>(())
        };
        // Blocks that a thread has cached shift the next replay a little.
        (0..3).try_for_each(replay)?;
        let (outcome, calls) = rig.sim().calls_during(|| (0..3).try_for_each(replay));
        assert!(outcome.is_ok() && calls.total() == 0, "{path}: {calls:?}");
    }
    Ok(())
}

fn each_step_is_one_physical_handle(rig: &Rig) -> Result<()> {
    let builder = rig.pool_builder(Class::Device)?.step(128 * MIB);
    let pool = Memory::new(builder.build()?);
    let (block, growth) = rig.sim().calls_during(|| pool.alloc(GIB));
    drop(block?);
    let (trimmed, trim) = rig.sim().calls_during(|| pool.trim());
    assert_eq!((trimmed, growth.to("MemCreate")), (GIB, 8));
    assert!(
        growth.total() < 50 && trim.total() < 50,
        "{growth:?}, {trim:?}"
    );
    Ok(())
}

fn a_request_that_the_device_cannot_hold_fails_in_a_few(rig: &Rig) -> Result<()> {
    let _other = rig.memory(Class::Device)?.alloc(GIB)?;
    let pool = rig.pool(Class::Device, usize::MAX)?;
    let (outcome, calls) = rig.sim().calls_during(|| pool.alloc(15 * GIB / 2));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(calls.total() < 50, "{calls:?}");
    pool.alloc(7 * GIB).map(drop)
}

fn pages_that_move_keep_their_handles(rig: &Rig) -> Result<()> {
    let pool = rig.pool(Class::Device, 256 * MIB)?;
    let stream = pool.create_stream()?;
    let blocks: Result<Vec<_>> = (0..32)
        .map(|_| on_stream(&pool, &stream, 8 * MIB))
        .collect();
    let _kept: Vec<_> = blocks?.into_iter().step_by(2).collect();
    let (block, calls) = rig
        .sim()
        .calls_during(|| on_stream(&pool, &stream, 128 * MIB));
    block?;
    assert_eq!(
        (calls.to("MemCreate"), rig.used(0)),
        (0, 256 * MIB),
        "{calls:?}"
    );
    Ok(())
}

fn short_lived_streams_cost_the_same_however_many_there_have_been(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, usize::MAX)?);
    let serve = |_| {
        let stream = gpu.create_stream()?;
        for size in [1000, MIB] {
            let mut block = on_stream(&pool, &stream, size)?;
            gpu.fill_on(&stream, &mut block.part_mut(0, 64)?, 1)?;
            let address = block.addr();
            drop(block);
            let again = on_stream(&pool, &stream, size)?;
            assert!(size == MIB || again.addr() == address, "it was not reused");
        }
        stream.synchronize(crate::rig::PATIENCE)
    };
    let mut costs = Vec::new();
    for _ in 0..4 {
        let (outcome, calls) = rig.sim().calls_during(|| (0..500).try_for_each(serve));
        outcome?;
        costs.push(calls.total());
        assert!(rig.sim().live_handles() < 100 && pool.stats().reserved_bytes <= 16 * MIB);
    }
    assert!(costs[3] <= costs[0] + costs[0] / 10, "{costs:?}");
    Ok(())
}
