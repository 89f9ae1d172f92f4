//! The rule for forks, for each GPU type, while threads of the parent are using the device.

#[path = "../../../../../memory-pool/tests/forks/busy_parent.rs"]
mod busy_parent;

use std::panic::{self, AssertUnwindSafe};

use gpu_suite::{Class, Vendor};
use memory_core::prelude::*;
use memory_core::{Fence, Result};
use memory_cuda::{DeviceStorage, PinnedStorage};
use memory_host::HostBackend;
use memory_pool::{Allocator, ArenaAllocator, DerefMemType, Pool, TensorBlockPool, Tiers};
use memory_telemetry::{CapacitySource, Inventory};

use crate::case::{Case, LATE, case};
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, disk, on_stream, pattern, patterned};
use busy_parent::{assert_out_of_reach, assert_refused, fork_during, in_child};

const SIZE: usize = 4096;

pub(crate) fn cases() -> Vec<Case> {
    let cases = [
        case!(a_child_cannot_reach_blocks_of_any_class),
        case!(a_child_cannot_reach_memory_that_is_pinned_in_place),
        case!(a_child_cannot_reach_pinned_memory_through_any_pool),
        case!(a_child_cannot_reach_single_buffers).only_for(Vendor::Cuda),
        case!(a_child_cannot_use_a_gpu_or_its_streams_and_fences),
        case!(a_child_cannot_start_the_driver_again),
        case!(a_child_reads_capacities_through_nvml)
            .only_on(&[LATE])
            .only_for(Vendor::Cuda),
        case!(a_child_starts_a_driver_that_its_parent_has_not),
    ];
    cases.map(|case| case.on(&[LATE])).into()
}

/// Work that takes the locks of a device, of its streams and of its allocations.
fn device_work(rig: &Rig) -> Result<impl Fn() -> Result<()> + Sync + use<>> {
    let (gpu, memory) = (rig.gpu()?, rig.memory(Class::Device)?);
    let stream = gpu.create_stream()?;
    Ok(move || {
        let (src, mut dst) = (memory.alloc(SIZE)?, memory.alloc(SIZE)?);
        gpu.copy_on(&stream, &src, &mut dst)?;
        stream.synchronize(PATIENCE)
    })
}

/// A child has no way to the bytes of `region`, and drops it without harm to the parent's.
fn check_region(rig: &Rig, mut region: impl RegionMut + std::fmt::Debug) -> Result<()> {
    region.write_at(0, &pattern(1, SIZE))?;
    let region = fork_during(device_work(rig)?, region, |mut region| {
        assert_out_of_reach(&mut region);
        Ok(())
    });
    assert_holds(&region, &pattern(1, SIZE))
}

fn a_child_cannot_reach_blocks_of_any_class(rig: &Rig) -> Result<()> {
    for (_, memory) in rig.every_memory()? {
        check_region(rig, memory.alloc(SIZE)?)?;
        let work = || memory.alloc(SIZE).map(drop);
        fork_during(work, (), |()| {
            assert_refused(work());
            Ok(())
        });
    }
    Ok(())
}

fn a_child_cannot_reach_memory_that_is_pinned_in_place(rig: &Rig) -> Result<()> {
    check_region(rig, rig.gpu()?.pin(vec![0u8; SIZE])?)
}

fn a_child_cannot_reach_pinned_memory_through_any_pool(rig: &Rig) -> Result<()> {
    let pinned = rig.memory(Class::Pinned)?;
    let arena = ArenaAllocator::new(pinned.alloc(MIB)?, SIZE)?;
    let blocks = TensorBlockPool::new(pinned.clone(), SIZE, 4)?;
    let tiers = Tiers::builder().tier(pinned, 4 * MIB);
    let tiers = tiers.tier(disk()?, 32 * MIB).build()?;
    check_region(rig, rig.pool(Class::Pinned, 64 * MIB)?.alloc(SIZE)?)?;
    check_region(rig, arena.alloc(SIZE)?)?;
    check_region(rig, blocks.alloc("block")?)?;
    check_region(rig, tiers.alloc(SIZE)?)
}

fn a_child_cannot_reach_single_buffers(rig: &Rig) -> Result<()> {
    check_region(rig, DeviceStorage::new(SIZE, 0)?)?;
    check_region(rig, PinnedStorage::new(SIZE)?)?;
    let values = Allocator::new(0).alloc_deref::<u8>(&DerefMemType::CudaPinnedMem, SIZE)?;
    let outcome = in_child(|| {
        panic::set_hook(Box::new(|_| {}));
        assert!(panic::catch_unwind(AssertUnwindSafe(|| values[0])).is_err());
        Ok(())
    });
    assert_eq!(outcome, Ok(()));
    check_region(rig, values)
}

fn a_child_cannot_use_a_gpu_or_its_streams_and_fences(rig: &Rig) -> Result<()> {
    let (gpu, pool) = (rig.gpu()?, rig.pool(Class::Device, 64 * MIB)?);
    let stream = gpu.create_stream()?;
    let (source, mut block) = (patterned(&pool, 1, SIZE)?, on_stream(&pool, &stream, SIZE)?);
    drop(on_stream(&pool, &stream, MIB)?);
    gpu.copy_on(&stream, &source, &mut block)?;
    let inherited = (stream.record()?, stream, pool, block);
    let check = |(fence, stream, pool, mut block): (Fence, Stream, Memory<Pool>, Block)| {
        assert_refused(fence.wait(PATIENCE));
        assert_refused(stream.synchronize(PATIENCE));
        assert_refused(gpu.create_stream());
        assert_refused(gpu.copy_on(&stream, &source, &mut block));
        assert_refused(gpu.fill_on(&stream, &mut block, 0));
        assert_refused(gpu.device_address(&block));
        assert_refused(gpu.pin(vec![0u8; SIZE]));
        assert_refused(gpu.trim_driver_pool());
        assert_refused(block.detach_streams(PATIENCE));
        assert_refused(pool.alloc(SIZE));
        Ok(())
    };
    let (.., block) = fork_during(device_work(rig)?, inherited, check);
    assert_holds(&block, &pattern(1, SIZE))
}

fn a_child_cannot_start_the_driver_again(rig: &Rig) -> Result<()> {
    fork_during(device_work(rig)?, (), |()| {
        assert_refused(rig.gpu());
        assert_refused(rig.vendor.devices());
        assert_refused(rig.memory(Class::Pinned));
        let host = patterned(&Memory::new(HostBackend::new()), 1, SIZE)?;
        assert_holds(&host, &pattern(1, SIZE))
    });
    Ok(())
}

fn a_child_starts_a_driver_that_its_parent_has_not(rig: &Rig) -> Result<()> {
    let round_trip = || {
        let block = patterned(&rig.memory(Class::Device)?, 1, SIZE)?;
        assert_holds(&block, &pattern(1, SIZE))
    };
    assert_eq!(in_child(round_trip), Ok(()));
    round_trip()
}

fn a_child_reads_capacities_through_nvml(_: &Rig) -> Result<()> {
    let totals = || {
        let found = Inventory::discover();
        let cards =
            (found.resources().iter()).filter(|it| it.capacity_source == CapacitySource::Nvml);
        cards.map(|card| card.total_bytes).collect::<Vec<_>>()
    };
    let in_parent = totals();
    assert!(!in_parent.is_empty());
    // The simulated NVML shares one lock with the simulated CUDA, so the parent uses neither.
    let work = || Memory::new(HostBackend::new()).alloc(SIZE).map(drop);
    fork_during(work, (), |()| {
        assert_eq!(totals(), in_parent);
        Ok(())
    });
    Ok(())
}
