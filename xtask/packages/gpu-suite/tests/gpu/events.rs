//! Fences: the events behind them are reused, and each still stands for its own work.

use gpu_suite::{Class, Vendor};
use memory_core::Result;
use memory_core::internal::queue_of;
use memory_core::prelude::*;

use crate::case::{Case, LATE, case};
use crate::rig::{PATIENCE, Rig, assert_holds, on_stream};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_warm_fence_makes_no_event_and_few_calls).only_on(&[LATE]),
        case!(a_warm_copy_makes_no_event).only_on(&[LATE]),
        case!(an_unfinished_event_is_reused_only_where_that_is_defined).only_on(&[LATE]),
        case!(a_burst_of_fences_leaves_a_bounded_number_of_events).only_on(&[LATE]),
        case!(a_wait_outlasts_the_fence_that_it_was_given),
        case!(a_reused_event_forgets_that_it_had_passed),
    ]
}

fn a_warm_fence_makes_no_event_and_few_calls(rig: &Rig) -> Result<()> {
    let stream = rig.gpu()?.create_stream()?;
    stream.synchronize(Deadline::NEVER)?;
    let (fence, calls) = rig.sim().calls_during(|| stream.record());
    assert!(calls.total() <= 5 && calls.to("Create") == 0, "{calls:?}");
    let fence = fence?;
    fence.wait(Deadline::NEVER)?;
    assert_eq!(rig.sim().calls_during(|| drop(fence)).1.total(), 0);
    let (id, calls) = rig.sim().calls_during(|| queue_of(&stream).capture_id());
    assert!(id?.is_none() && calls.total() <= 3, "{calls:?}");
    Ok(())
}

fn a_warm_copy_makes_no_event(rig: &Rig) -> Result<()> {
    let mut block = rig.memory(Class::Device)?.alloc(4096)?;
    for round in 0..3u8 {
        let (copied, calls) =
            (rig.sim()).calls_during(|| start_copy(vec![round; 4096], block).wait(Deadline::NEVER));
        block = copied?.1;
        let made = calls.to("EventCreate") + calls.to("EventDestroy");
        assert_eq!(made, u64::from(round == 0), "{calls:?}");
    }
    assert_holds(&block, &[2; 4096])
}

fn an_unfinished_event_is_reused_only_where_that_is_defined(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let stream = gpu.create_stream()?;
    let mut block = on_stream(&rig.memory(Class::Device)?, &stream, 4096)?;
    gpu.fill_on(&stream, &mut block, 1)?;
    (0..10).try_for_each(|_| stream.record().map(drop))?;
    let expected = if rig.vendor == Vendor::Cuda { 1 } else { 10 };
    assert_eq!(rig.sim().calls_to("EventCreate"), expected);
    Ok(())
}

fn a_burst_of_fences_leaves_a_bounded_number_of_events(rig: &Rig) -> Result<()> {
    let stream = rig.gpu()?.create_stream()?;
    let before = rig.sim().live_handles();
    let fences: Result<Vec<_>> = (0..1000).map(|_| stream.record()).collect();
    (fences?.into_iter()).try_for_each(|fence| fence.wait(PATIENCE))?;
    assert_eq!(rig.sim().live_handles() - before, 256);
    Ok(())
}

fn a_wait_outlasts_the_fence_that_it_was_given(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let (held, waiting) = (gpu.create_stream()?, gpu.create_stream()?);
    let idle = gpu.create_stream()?;
    let gate = rig.hold(&held)?;
    waiting.wait_for(&held.record()?)?;
    // This may record the same event again.
    let _again = idle.record()?;
    let behind = waiting.record()?;
    assert!((0..10).all(|_| !behind.poll().has_stopped()));
    drop(gate);
    behind.wait(PATIENCE)
}

fn a_reused_event_forgets_that_it_had_passed(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    gpu.create_stream()?.synchronize(PATIENCE)?;
    let stream = gpu.create_stream()?;
    let gate = rig.hold(&stream)?;
    let fence = stream.record()?;
    assert!((0..10).all(|_| !fence.poll().has_stopped()));
    drop(gate);
    fence.wait(PATIENCE)
}
