//! A pool of device memory that sleeps and wakes.

use std::iter;

use gpu_suite::Class;
use memory_core::Result;
use memory_core::prelude::*;

use crate::capture::{capture, launch};
use crate::case::{Case, LATE, Need, case};
use crate::rig::{MIB, Rig, assert_holds, disk, on_stream, pattern, patterned};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_graph_runs_again_after_its_weights_were_offloaded).needs(&[Need::VirtualMemory]),
        case!(a_sleep_waits_for_the_work_on_live_and_freed_blocks).needs(&[Need::VirtualMemory]),
        case!(the_device_gets_its_memory_back_and_a_full_one_delays_the_wake).only_on(&[LATE]),
        case!(an_offload_with_no_route_loses_nothing).needs(&[Need::VirtualMemory]),
    ]
}

fn a_graph_runs_again_after_its_weights_were_offloaded(rig: &Rig) -> Result<()> {
    let (gpu, pinned) = (rig.gpu()?, rig.memory(Class::Pinned)?);
    let model = rig.pool(Class::Device, 16 * MIB)?;
    let cache = rig.pool(Class::Device, 16 * MIB)?;
    let stream = gpu.create_stream()?;
    let (weights, constant) = (patterned(&model, 1, 3 * MIB)?, patterned(&model, 2, MIB)?);
    let mut output = cache.alloc(4 * MIB)?;
    let mut scope = model.begin_capture(&stream);
    let (graph, ()) = capture(rig, &stream, |_| {
        let mut scratch = on_stream(&model, &stream, 4 * MIB)?;
        gpu.copy_on(&stream, &weights, &mut scratch.part_mut(0, 3 * MIB)?)?;
        gpu.copy_on(&stream, &constant, &mut scratch.part_mut(3 * MIB, MIB)?)?;
        gpu.copy_on(&stream, &scratch, &mut output)
    })?;
    scope.end_capture();
    // From here on only the scope holds this block, and the graph still needs its bytes.
    drop(constant);
    rig.delay(&stream)?;
    launch(&graph, &stream);

    let sleeping_cache = cache.sleep(vec![output], None)?;
    let sleeping_model = model.sleep(vec![weights], Some(&pinned))?;
    let _weights = sleeping_model.wake(Deadline::NOW)?;
    let mut output = sleeping_cache.wake(Deadline::NOW)?.remove(0);

    output.fill_bytes(0)?;
    launch(&graph, &stream);
    assert_holds(&output, &[pattern(1, 3 * MIB), pattern(2, MIB)].concat())
}

fn a_sleep_waits_for_the_work_on_live_and_freed_blocks(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 16 * MIB)?);
    let (writer, reader) = (gpu.create_stream()?, gpu.create_stream()?);
    let (mut live, freed) = (pool.alloc(MIB)?, patterned(&pool, 3, MIB)?);
    let mut outside = rig.memory(Class::Device)?.alloc(MIB)?;
    rig.delay(&writer)?;
    gpu.fill_on(&writer, &mut live, 5)?;
    rig.delay(&reader)?;
    gpu.copy_on(&reader, &freed, &mut outside)?;
    drop(freed);

    let asleep = pool.sleep(vec![live], Some(&rig.memory(Class::Pinned)?))?;
    assert_holds(&outside, &pattern(3, MIB))?;
    assert_holds(&asleep.wake(Deadline::NOW)?[0], &[5; MIB])
}

fn the_device_gets_its_memory_back_and_a_full_one_delays_the_wake(rig: &Rig) -> Result<()> {
    let (device, pool) = (
        rig.memory(Class::Device)?,
        rig.pool(Class::Device, 16 * MIB)?,
    );
    let before = rig.used(0);
    let block = patterned(&pool, 4, 9 * MIB)?;
    let addr = block.addr();
    let asleep = pool.sleep(vec![block], Some(&rig.memory(Class::Pinned)?))?;
    assert_eq!(rig.used(0), before);

    let trainer: Vec<_> = iter::from_fn(|| device.alloc(8 * MIB).ok()).collect();
    let full = rig.used(0);
    let failed = asleep.wake(Deadline::NOW).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::OutOfMemory, "{failed}");
    assert_eq!(rig.used(0), full);
    drop(trainer);

    let blocks = failed.into_buffers().unwrap().wake(Deadline::NOW)?;
    assert_eq!(blocks[0].addr(), addr);
    assert_holds(&blocks[0], &pattern(4, 9 * MIB))
}

fn an_offload_with_no_route_loses_nothing(rig: &Rig) -> Result<()> {
    let pool = rig.pool(Class::Device, 16 * MIB)?;
    let blocks = vec![patterned(&pool, 5, MIB)?];
    let failed = pool.sleep(blocks, Some(&disk()?)).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::Unsupported, "{failed}");
    assert_holds(&failed.into_buffers().unwrap()[0], &pattern(5, MIB))
}
