//! What an allocator asks of a stream: a wait on the device, and which capture it is in.
#![allow(unsafe_code)]

use gpu_suite::{Capture, Class};
use memory_core::internal::queue_of;
use memory_core::prelude::*;
use memory_core::{Fence, Result};

use crate::case::{Case, LATE, Need, OLDEST, RANDOM, case};
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, on_stream};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(the_device_waits_for_a_fence_and_the_thread_does_not),
        case!(the_device_cannot_wait_for_another_drivers_fence).needs(&[Need::BothVendors]),
        case!(a_capture_cannot_wait_for_unfinished_work_outside_it),
        case!(streams_in_one_capture_share_its_id).on(&[LATE, OLDEST]),
        case!(a_block_passes_between_the_streams_of_a_capture).on(&[LATE, RANDOM]),
    ]
}

fn the_device_waits_for_a_fence_and_the_thread_does_not(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let (first, second) = (gpu.create_stream()?, gpu.create_stream()?);
    let gate = rig.hold(&first)?;
    assert!(queue_of(&second).try_wait_for(&first.record()?)?);
    let behind = second.record()?;
    assert!((0..10).all(|_| !behind.poll().has_stopped()));
    drop(gate);
    behind.wait(PATIENCE)
}

fn the_device_cannot_wait_for_another_drivers_fence(rig: &Rig) -> Result<()> {
    let stream = rig.gpu()?.create_stream()?;
    let foreign = rig.vendor.other().open(0)?.create_stream()?.record()?;
    let failed = Fence::failed(Error::new(ErrorKind::Device, "copy", "it failed"));
    for fence in [foreign, failed] {
        assert!(!queue_of(&stream).try_wait_for(&fence)?);
    }
    Ok(())
}

fn a_capture_cannot_wait_for_unfinished_work_outside_it(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let (captured, other) = (gpu.create_stream()?, gpu.create_stream()?);
    let (finished, unseen) = (other.record()?, other.record()?);
    finished.wait(PATIENCE)?;
    let capture = Capture::begin(rig.vendor, &captured);
    assert!(!queue_of(&captured).try_wait_for(&unseen)?);
    assert!(queue_of(&captured).try_wait_for(&finished)?);
    capture.end().expect("the capture is intact");
    Ok(())
}

fn streams_in_one_capture_share_its_id(rig: &Rig) -> Result<()> {
    let gpu = rig.gpu()?;
    let (origin, side) = (gpu.create_stream()?, gpu.create_stream()?);
    // SAFETY: the default stream always exists.
    let default = unsafe { gpu.wrap_stream(std::ptr::null_mut(), ()) }?;
    let id = |stream| queue_of(stream).capture_id();
    let mut seen = Vec::new();
    for _ in 0..2 {
        assert_eq!((id(&origin)?, id(&side)?), (None, None));
        let capture = Capture::begin(rig.vendor, &origin);
        let own = id(&origin)?.expect("the origin is in the capture");
        assert_eq!((id(&side)?, id(&default)?), (None, None));
        capture.fork(&side);
        assert_eq!(id(&side)?, Some(own));
        capture.join(&side);
        capture.end().expect("the capture is intact");
        seen.push(own);
    }
    assert_ne!(seen[0], seen[1]);
    Ok(())
}

fn a_block_passes_between_the_streams_of_a_capture(rig: &Rig) -> Result<()> {
    let (gpu, memory) = (rig.gpu()?, rig.memory(Class::Device)?);
    let (origin, side) = (gpu.create_stream()?, gpu.create_stream()?);
    let mut first = on_stream(&memory, &origin, MIB)?;
    let mut second = on_stream(&memory, &origin, MIB)?;
    let capture = Capture::begin(rig.vendor, &origin);
    capture.fork(&side);
    // SAFETY: both blocks outlive the one launch.
    unsafe { gpu.allow_unscoped_capture(&origin) }?;
    assert!(gpu.fill_on(&side, &mut first, 0).is_err());
    // SAFETY: likewise.
    unsafe { gpu.allow_unscoped_capture(&side) }?;
    gpu.fill_on(&origin, &mut first, 1)?;
    gpu.copy_on(&side, &first, &mut second)?;
    gpu.fill_on(&origin, &mut first, 2)?;
    capture.join(&side);
    let graph = capture.end().expect("the capture is intact");
    // SAFETY: both blocks are held back for this stream.
    unsafe { graph.launch(&origin) };
    assert_holds(&first, &[2; MIB])?;
    assert_holds(&second, &[1; MIB])?;
    // SAFETY: it is refused, since there is no capture.
    assert!(unsafe { gpu.allow_unscoped_capture(&origin) }.is_err());
    // The promise was for that capture only.
    let capture = Capture::begin(rig.vendor, &origin);
    assert!(gpu.fill_on(&origin, &mut first, 3).is_err());
    capture.end().expect("the capture is intact");
    Ok(())
}
