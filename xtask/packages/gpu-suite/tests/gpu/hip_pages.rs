//! The releases of HIP whose virtual memory has faults.
#![allow(unsafe_code)]

use gpu_suite::{Class, Vendor};
use memory_core::Result;
use memory_core::prelude::*;
use memory_pool::{Growth, Pool, Tiers};

use crate::case::{Case, LATE, Pose, case};
use crate::rig::{MIB, Rig, assert_holds, disk, pattern, patterned};

const HIP_6_1: Pose = Pose("hip_6_1", |machine| machine.hip_version(6, 1));
const HIP_6_4: Pose = Pose("hip_6_4", |machine| machine.hip_version(6, 4));
const HIP_7_2: Pose = Pose("hip_7_2", |machine| machine.hip_version(7, 2));
const HIP_7_14: Pose = Pose("hip_7_14", |machine| machine.hip_version(7, 14));
const FAULTY: &[Pose] = &[HIP_6_1, HIP_6_4, HIP_7_2, HIP_7_14];

pub(crate) fn cases() -> Vec<Case> {
    let cases = [
        case!(a_default_pool_fills_the_device_and_gives_it_all_back).only_on(FAULTY),
        case!(tiers_map_no_pages).only_on(&[LATE, HIP_6_1]),
        case!(a_pool_grows_by_pages_on_request).only_on(&[LATE, HIP_7_14]),
        case!(pages_are_refused_where_a_failed_mapping_is_hidden).only_on(&[HIP_6_1]),
    ];
    cases.map(|case| case.only_for(Vendor::Rocm)).into()
}

fn a_default_pool_fills_the_device_and_gives_it_all_back(rig: &Rig) -> Result<()> {
    let few = libc::rlimit {
        rlim_cur: 32,
        rlim_max: 32,
    };
    // SAFETY: it reads a local, and the case has its process to itself.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &few) }, 0);
    assert!(fills_and_empties(
        rig,
        Pool::new(rig.memory(Class::Device)?)?
    )?);
    // That shows something only if the fault is there for a pool that grows by pages.
    let paged = paged_pool(rig).and_then(|pool| fills_and_empties(rig, pool));
    assert!(!paged.unwrap_or(false));
    Ok(())
}

/// Takes most of the device, and returns whether `trim` gives back all that is no longer used.
fn fills_and_empties(rig: &Rig, pool: Pool) -> Result<bool> {
    let pool = Memory::new(pool);
    let kept = patterned(&pool, 1, MIB)?;
    let blocks: Result<Vec<_>> = (0..384).map(|_| pool.alloc(2 * MIB)).collect();
    drop(blocks?);
    pool.trim();
    assert_holds(&kept, &pattern(1, MIB))?;
    Ok(rig.used(0) <= 64 * MIB)
}

fn tiers_map_no_pages(rig: &Rig) -> Result<()> {
    let builder = Tiers::builder().tier(rig.memory(Class::Device)?, 8 * MIB);
    let tiers = builder.tier(disk()?, 64 * MIB).build()?;
    let buffer = |seed| {
        let mut pin = tiers.alloc(MIB)?;
        pin.write_at(0, &pattern(seed, MIB)).map(|()| pin.unpin())
    };
    let buffers = (0..16).map(buffer).collect::<Result<Vec<_>>>()?;
    for (seed, buffer) in buffers.iter().enumerate() {
        assert_holds(&buffer.read()?, &pattern(seed, MIB))?;
    }
    assert_eq!(rig.sim().calls_to("MemMap"), 0);
    Ok(())
}

fn paged_pool(rig: &Rig) -> Result<Pool> {
    Pool::builder(rig.memory(Class::Device)?)
        .growth(Growth::Pages)
        .build()
}

fn a_pool_grows_by_pages_on_request(rig: &Rig) -> Result<()> {
    let block = patterned(&Memory::new(paged_pool(rig)?), 1, 4 * MIB)?;
    assert!(rig.sim().calls_to("MemMap") > 0);
    assert_holds(&block, &pattern(1, 4 * MIB))
}

fn pages_are_refused_where_a_failed_mapping_is_hidden(rig: &Rig) -> Result<()> {
    assert_eq!(paged_pool(rig).unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}
