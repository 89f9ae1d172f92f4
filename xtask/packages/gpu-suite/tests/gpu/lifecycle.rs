//! Before there is a working driver, and after it has gone.
#![allow(unsafe_code)]

use std::sync::Mutex;

use gpu_suite::{Class, Vendor};
use memory_core::prelude::*;
use memory_core::{Operation, Result};
use memory_host::HostBackend;
use sim_harness::Machine;

use crate::case::{Case, LATE, NO_DRIVERS, Pose, case};
use crate::rig::{MIB, Rig, assert_holds, on_stream, pattern, patterned};

const NO_DEVICES: Pose = Pose("no_devices", |machine| machine.nvidia(0).amd(0));
const STUB: Pose = Pose("stub", Machine::stub);
const STUB_FOR_LINKING: Pose = Pose("stub_so", |machine| machine.stub_named("libcuda.so"));
const STUB_FOR_RUNNING: Pose = Pose("stub_so_1", |machine| machine.stub_named("libcuda.so.1"));
const WITHOUT_SYMBOLS: Pose = Pose("without_symbols", |machine| {
    let symbols = [
        "cuMemAllocManaged",
        "hipMallocManaged",
        "cuMemCreate",
        "hipMemCreate",
    ];
    symbols.into_iter().fold(machine, Machine::hide)
});

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(g1_a_missing_driver_is_named).only_on(&[NO_DRIVERS]),
        case!(g1_a_missing_device_is_named).only_on(&[NO_DEVICES]),
        case!(g1_the_stub_library_is_named)
            .only_on(&[STUB])
            .only_for(Vendor::Cuda),
        case!(the_stub_does_not_hide_a_driver)
            .only_on(&[STUB_FOR_LINKING, STUB_FOR_RUNNING])
            .only_for(Vendor::Cuda),
        case!(an_exit_handler_does_not_get_a_running_operations_buffers).only_on(&[LATE]),
        case!(a_blocking_copy_that_a_driver_refuses_as_it_shuts_down_is_an_error).only_on(&[LATE]),
        case!(g1_a_missing_symbol_is_named_and_the_rest_works).only_on(&[WITHOUT_SYMBOLS]),
        case!(g1_an_unknown_ordinal_is_named).on(&[LATE]),
        case!(g4_a_static_pool_is_dropped_after_the_driver_has_gone).on(&[LATE]),
        case!(g4_a_driver_that_says_it_has_shut_down_is_not_called_again).only_on(&[LATE]),
    ]
}

/// Every way in says `cause`, every time, and memory that needs no GPU still works.
fn assert_unavailable(rig: &Rig, cause: &str) -> Result<()> {
    let openings = Class::ALL.map(|class| rig.memory(class).unwrap_err());
    for error in openings
        .into_iter()
        .chain([rig.vendor.devices().unwrap_err()])
    {
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_holds(
        &patterned(&Memory::new(HostBackend::new()), 1, 64)?,
        &pattern(1, 64),
    )
}

fn g1_a_missing_driver_is_named(rig: &Rig) -> Result<()> {
    assert_unavailable(
        rig,
        if rig.vendor == Vendor::Cuda {
            "libcuda"
        } else {
            "libamdhip64"
        },
    )
}

fn g1_a_missing_device_is_named(rig: &Rig) -> Result<()> {
    assert_unavailable(rig, "no device")
}

fn g1_the_stub_library_is_named(rig: &Rig) -> Result<()> {
    assert_unavailable(rig, "stub")?;
    Vendor::Rocm.memory(Class::Device, 0)?.alloc(MIB).map(drop)
}

fn the_stub_does_not_hide_a_driver(rig: &Rig) -> Result<()> {
    assert_holds(
        &patterned(&rig.memory(Class::Device)?, 1, 64)?,
        &pattern(1, 64),
    )
}

fn g1_a_missing_symbol_is_named_and_the_rest_works(rig: &Rig) -> Result<()> {
    let error = rig
        .memory(Class::Unified)
        .and_then(|memory| memory.alloc(MIB))
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("Managed"),
        "{error}"
    );
    assert_holds(
        &patterned(&rig.pool(Class::Device, 64 * MIB)?, 1, MIB)?,
        &pattern(1, MIB),
    )
}

fn g1_an_unknown_ordinal_is_named(rig: &Rig) -> Result<()> {
    let error = rig.vendor.memory(Class::Device, 999).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("999"),
        "{error}"
    );
    rig.memory(Class::Device)?.alloc(MIB).map(drop)
}

/// One of everything that calls the driver when it is dropped, with work still queued.
fn belongings(rig: &Rig) -> Result<Box<dyn Send>> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 64 * MIB)?);
    let stream = gpu.create_stream()?;
    let mut blocks = rig
        .every_memory()?
        .iter()
        .map(|(_, memory)| memory.alloc(MIB))
        .collect::<Result<Vec<_>>>()?;
    let pinned = gpu.pin(vec![0u8; MIB])?;
    blocks.push(pool.alloc(256)?);
    for _ in 0..2 {
        let mut busy = on_stream(&pool, &stream, MIB)?;
        gpu.fill_on(&stream, &mut busy, 1)?;
        blocks.push(busy);
    }
    blocks.pop();
    Ok(Box::new((blocks, pinned, stream.record()?, stream, pool)))
}

/// Runs the case again, where it has to leave memory behind, and checks all else that it did.
pub(crate) fn in_a_process_that_leaks(rig: &Rig, body: impl FnOnce() -> Result<()>) -> Result<()> {
    if rig.role().is_some() {
        return body();
    }
    assert!(
        rig.again("leaker")
            .status()
            .expect("the suite starts again")
            .success()
    );
    rig.forgive_leaks();
    Ok(())
}

fn g4_a_static_pool_is_dropped_after_the_driver_has_gone(rig: &Rig) -> Result<()> {
    static KEPT: Mutex<Option<Box<dyn Send>>> = Mutex::new(None);
    extern "C" fn drop_static() {
        KEPT.lock()
            .expect("no panic")
            .take()
            .expect("the case filled it");
    }
    in_a_process_that_leaks(rig, || {
        // SAFETY: the handler may run at exit. Being older than the driver's, it runs after them.
        unsafe { libc::atexit(drop_static) };
        *KEPT.lock().expect("no panic") = Some(belongings(rig)?);
        Ok(())
    })
}

fn an_exit_handler_does_not_get_a_running_operations_buffers(rig: &Rig) -> Result<()> {
    static RUNNING: Mutex<Option<Operation<(Block, Block)>>> = Mutex::new(None);
    extern "C" fn wait_for_it() {
        let download = RUNNING.lock().expect("no panic").take();
        let outcome = download.expect("the case started it").wait(Deadline::NEVER);
        let failed = outcome.unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Unavailable);
        assert!(failed.into_buffers().is_none());
    }
    in_a_process_that_leaks(rig, || {
        // SAFETY: the handler may run at exit. Being older than the library's, it runs after them.
        unsafe { libc::atexit(wait_for_it) };
        let source = rig.memory(Class::Device)?.alloc(MIB)?;
        let download = start_copy(source, rig.memory(Class::Pinned)?.alloc(MIB)?);
        assert!(rig.sim().pending() > 0);
        *RUNNING.lock().expect("no panic") = Some(download);
        Ok(())
    })
}

fn a_blocking_copy_that_a_driver_refuses_as_it_shuts_down_is_an_error(rig: &Rig) -> Result<()> {
    in_a_process_that_leaks(rig, || {
        let mut block = patterned(&rig.memory(Class::Device)?, 1, MIB)?;
        rig.sim().shut_down();
        // Nothing was queued, so there is nothing to hold the borrowed memory for.
        assert_eq!(
            block.fill_bytes(0).unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        assert!(block.read_at(0, &mut [0u8; 8]).is_err());
        Ok(())
    })
}

fn g4_a_driver_that_says_it_has_shut_down_is_not_called_again(rig: &Rig) -> Result<()> {
    in_a_process_that_leaks(rig, || {
        let (kept, memory) = (belongings(rig)?, rig.memory(Class::Device)?);
        rig.sim().shut_down();
        let error = memory.alloc(MIB).unwrap_err();
        assert!(error.to_string().contains("shut down"), "{error}");
        let calls = rig.sim().calls_by_name();
        drop(kept);
        assert_eq!(rig.sim().calls_by_name(), calls);
        Ok(())
    })
}
