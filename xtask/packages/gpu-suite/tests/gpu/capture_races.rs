//! A capture that begins while the library has business with its stream.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use gpu_suite::{Capture, Class, Vendor};
use memory_core::prelude::*;
use memory_core::{Fence, Progress, Queue, Result, Signal};

use crate::capture::{capture, launch};
use crate::case::{Case, LATE, OLDER, Pose, case};
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, on_stream, pattern, patterned};

const NEWEST: Pose = Pose("hip_7_14", |machine| machine.hip_version(7, 14));

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_blocking_copy_stays_out_of_the_graph).only_on(&[LATE]),
        case!(a_queued_copy_that_no_scope_holds_makes_no_graph).only_on(&[LATE]),
        case!(a_captured_event_is_never_a_fence).only_on(&[LATE]),
        case!(the_drivers_pool_hands_out_no_memory_of_a_graphs).only_on(&[LATE]),
        case!(polling_an_earlier_fence_leaves_the_capture_intact).on(&[LATE, OLDER, NEWEST]),
        case!(an_earlier_fence_can_be_waited_for_where_the_driver_allows).only_on(&[LATE, NEWEST]),
        case!(a_scope_begins_only_when_no_thread_waits_for_the_pools_fences).only_on(&[LATE]),
    ]
}

fn a_blocking_copy_stays_out_of_the_graph(rig: &Rig) -> Result<()> {
    let stream = rig.gpu()?.create_stream()?;
    let block = patterned(&rig.memory(Class::Device)?, 1, MIB)?;
    block.use_on(&stream)?;
    let capture = Capture::begin_before(rig.vendor, &stream, rig.sim(), "Memcpy");
    let mut bytes = vec![0u8; MIB];
    copy(&block, &mut bytes)?;
    assert!(bytes == pattern(1, MIB));
    bytes.fill(0);
    launch(&capture.end().expect("the capture is intact"), &stream);
    stream.synchronize(PATIENCE)?;
    assert!(bytes == [0; MIB]);
    Ok(())
}

fn a_queued_copy_that_no_scope_holds_makes_no_graph(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let stream = gpu.create_stream()?;
    let source = rig.memory(Class::Device)?.alloc(MIB)?;
    let mut target = rig.memory(Class::Pinned)?.alloc(MIB)?;
    let capture = Capture::begin_before(rig.vendor, &stream, rig.sim(), "Memcpy");
    assert!(gpu.copy_on(&stream, &source, &mut target).is_err());
    assert!(capture.end().is_err());
    // That is the call which invalidated the capture.
    assert_eq!(rig.sim().take_violations().len(), 1);
    Ok(())
}

fn a_captured_event_is_never_a_fence(rig: &Rig) -> Result<()> {
    let stream = rig.gpu()?.create_stream()?;
    let capture = Capture::begin_before(rig.vendor, &stream, rig.sim(), "EventRecord");
    assert_eq!(stream.record().unwrap_err().kind(), ErrorKind::Unsupported);
    capture.end().expect("the capture is intact");
    stream.synchronize(PATIENCE)
}

fn the_drivers_pool_hands_out_no_memory_of_a_graphs(rig: &Rig) -> Result<()> {
    crate::lifecycle::in_a_process_that_leaks(rig, || {
        let (stream, memory) = (rig.gpu()?.create_stream()?, rig.memory(Class::DriverPool)?);
        let capture = Capture::begin_before(rig.vendor, &stream, rig.sim(), "llocAsync");
        let error = on_stream(&memory, &stream, MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        capture.end().expect("the capture is intact");
        Ok(())
    })
}

fn polling_an_earlier_fence_leaves_the_capture_intact(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let (stream, other) = (gpu.create_stream()?, gpu.create_stream()?);
    let pool = rig.pool(Class::Device, 2 * MIB)?;
    let mut block = on_stream(&pool, &stream, MIB)?;
    gpu.fill_on(&stream, &mut block, 1)?;
    let fences = [stream.record()?, stream.record()?, stream.record()?];
    capture(rig, &stream, |_| {
        assert!(matches!(
            fences[0].poll(),
            Progress::Running | Progress::Done
        ));
        // Where these cannot be answered, they must neither hang nor be remembered.
        let _ = fences[0].wait(Duration::from_millis(2));
        let _ = fences[1].wait(Deadline::NEVER);
        let _ = other.wait_for(&fences[2]);
        Ok(())
    })?;
    fences.iter().try_for_each(|fence| fence.wait(PATIENCE))?;
    assert_holds(&block, &[1; MIB])
}

fn an_earlier_fence_can_be_waited_for_where_the_driver_allows(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let (stream, other) = (gpu.create_stream()?, gpu.create_stream()?);
    let (first, second) = (stream.record()?, stream.record()?);
    let is_new_hip = std::env::var_os("MEMORY_SIM_HIP_VERSION").is_some();
    let waits = |_: &_| Ok([first.wait(Deadline::NEVER), other.wait_for(&second)]);
    for outcome in capture(rig, &stream, waits)?.1 {
        let expected =
            (rig.vendor == Vendor::Rocm && !is_new_hip).then_some(ErrorKind::Unsupported);
        assert_eq!(outcome.err().map(|error| error.kind()), expected);
    }
    Ok(())
}

/// A queue whose work runs until it is told to end, and whose first wait is a long driver call.
#[derive(Clone, Debug, Default)]
struct Stalled {
    has_ended: Arc<AtomicBool>,
    is_in_call: Arc<AtomicBool>,
    was_called: Arc<AtomicBool>,
}

// SAFETY: it has no work, so nothing can overtake any.
unsafe impl Queue for Stalled {
    fn record(&self) -> Result<Fence> {
        Ok(Fence::new(Arc::new(self.clone())))
    }
}

// SAFETY: likewise, and once it has ended it stays so.
unsafe impl Signal for Stalled {
    fn poll(&self) -> Progress {
        match self.has_ended.load(SeqCst) {
            true => Progress::Done,
            false => Progress::Running,
        }
    }

    fn wait(&self, _deadline: Deadline) -> Progress {
        if !self.was_called.load(SeqCst) {
            self.is_in_call.store(true, SeqCst);
            self.was_called.store(true, SeqCst);
            thread::sleep(Duration::from_millis(300));
            self.is_in_call.store(false, SeqCst);
        }
        self.poll()
    }
}

fn a_scope_begins_only_when_no_thread_waits_for_the_pools_fences(rig: &Rig) -> Result<()> {
    let (pool, queue) = (rig.pool(Class::Device, 2 * MIB)?, Stalled::default());
    let stream = Stream::new(queue.clone());
    drop(on_stream(&pool, &stream, 2 * MIB)?);
    thread::scope(|threads| {
        threads.spawn(|| pool.alloc(2 * MIB).map(drop));
        while !queue.was_called.load(SeqCst) {
            thread::yield_now();
        }
        queue.has_ended.store(true, SeqCst);
        let _scope = pool.begin_capture(&stream);
        assert!(!queue.is_in_call.load(SeqCst));
    });
    Ok(())
}
