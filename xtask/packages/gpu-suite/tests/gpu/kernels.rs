//! Kernels on the library's memory, and what follows when one of them faults.
#![allow(unsafe_code)]

use gpu_suite::{Class, Kernel, Vendor};
use memory_core::Result;
use memory_core::prelude::*;

use crate::case::{Case, LATE, Pose, RANDOM, case};
use crate::lifecycle::in_a_process_that_leaks;
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, on_stream, pattern, patterned};

const NVLINK: Pose = Pose("error_220", |machine| machine.fault_code(220));
const EXTERNAL_DEVICE: Pose = Pose("error_911", |machine| machine.fault_code(911));

pub(crate) fn cases() -> Vec<Case> {
    let fault = case!(after_a_kernel_faults_everything_fails_and_nothing_hangs);
    vec![
        case!(a_kernel_works_on_pooled_pinned_and_unified_memory).only_for(Vendor::Cuda),
        fault
            .only_for(Vendor::Cuda)
            .on(&[LATE, RANDOM, NVLINK, EXTERNAL_DEVICE]),
        case!(a_blocking_copy_that_meets_a_dead_context_is_an_error)
            .only_for(Vendor::Cuda)
            .only_on(&[LATE, NVLINK, EXTERNAL_DEVICE]),
        // A real AMD device would need a kernel compiled for its architecture.
        fault.only_for(Vendor::Rocm).only_on(&[LATE, RANDOM]),
    ]
}

fn a_kernel_works_on_pooled_pinned_and_unified_memory(rig: &Rig) -> Result<()> {
    let (gpu, count) = (rig.gpu()?, 3 * MIB as u32 / 4);
    let (stream, kernel) = (gpu.create_stream()?, Kernel::load(rig.vendor, c"add_one"));
    for class in [Class::Device, Class::Pinned, Class::Unified] {
        let mut block = on_stream(&rig.pool(class, 64 * MIB)?, &stream, 3 * MIB)?;
        block.fill_bytes(0)?;
        // SAFETY: the block has that many values, and is held back for the stream.
        unsafe { kernel.launch(rig.raw(&stream)?, gpu.device_address(&block)?, count) };
        assert_holds(&block, &1u32.to_ne_bytes().repeat(count as usize))?;
    }
    Ok(())
}

fn after_a_kernel_faults_everything_fails_and_nothing_hangs(rig: &Rig) -> Result<()> {
    // The fault kills the context for the rest of its process.
    in_a_process_that_leaks(rig, || fault_a_kernel(rig))?;
    if rig.role().is_some() {
        return Ok(());
    }
    let block = patterned(&rig.memory(Class::Device)?, 1, MIB)?;
    assert_holds(&block, &pattern(1, MIB))
}

fn fault_a_kernel(rig: &Rig) -> Result<()> {
    let (gpu, device) = (rig.gpu()?, rig.memory(Class::Device)?);
    let (stream, pool) = (gpu.create_stream()?, rig.pool(Class::Device, 4 * MIB)?);
    let (busy, idle) = (on_stream(&pool, &stream, MIB)?, patterned(&pool, 1, MIB)?);
    let (freed, bare) = (
        on_stream(&pool, &stream, 2 * MIB)?,
        on_stream(&device, &stream, MIB)?,
    );
    let target = rig.memory(Class::Pinned)?.alloc(MIB)?;
    let kernel = Kernel::load(rig.vendor, c"fault");

    // The copy is queued before the kernel runs, so that it is in flight at the fault.
    rig.delay(&stream)?;
    // SAFETY: this kernel touches no memory.
    unsafe { kernel.launch(rig.raw(&stream)?, 0, 1) };
    let download = start_copy(busy, target);
    drop(freed);

    let failed = download.wait(PATIENCE).unwrap_err();
    for error in [
        failed.error().clone(),
        stream.synchronize(PATIENCE).unwrap_err(),
        idle.read_at(0, &mut [0u8; 8]).unwrap_err(),
        device.alloc(MIB).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Device, "{error}");
    }
    assert!(
        failed.into_buffers().is_some(),
        "a dead context runs nothing, so the buffers come back"
    );
    // Each of these has a reason to wait for the stream, and must give up.
    assert!(pool.alloc(4 * MIB).is_err());
    drop((idle, bare));
    pool.trim();
    Ok(())
}

fn a_blocking_copy_that_meets_a_dead_context_is_an_error(rig: &Rig) -> Result<()> {
    in_a_process_that_leaks(rig, || {
        let (gpu, device) = (rig.gpu()?, rig.memory(Class::Device)?);
        let (stream, other) = (gpu.create_stream()?, gpu.create_stream()?);
        let source = on_stream(&device, &stream, MIB)?;
        let mut target = on_stream(&rig.memory(Class::Pinned)?, &other, MIB)?;
        // SAFETY: this kernel touches no memory.
        unsafe { Kernel::load(rig.vendor, c"fault").launch(rig.raw(&stream)?, 0, 1) };
        let error = copy(&source, &mut target).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device, "{error}");
        assert!(source.read_at(0, &mut [0u8; 8]).is_err());
        Ok(())
    })
}
