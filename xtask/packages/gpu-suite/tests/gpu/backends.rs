//! Every backend against the contract, and the sizes that it really takes.

use gpu_suite::{Class, Vendor};
use memory_core::prelude::*;
use memory_core::{Result, conformance};
use memory_pool::{Growth, Pool};
use memory_rocm::{RocmBackend, RocmMemoryType};

use crate::case::{Case, LATE, Need, OLDEST, PLAIN, RANDOM, case};
use crate::rig::{GIB, MIB, Rig};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(every_backend_conforms).on(&[LATE, RANDOM, OLDEST, PLAIN]),
        case!(pools_on_them_conform).on(&[LATE, PLAIN]),
        case!(every_rocm_memory_type_conforms)
            .on(&[LATE])
            .only_for(Vendor::Rocm),
        case!(a_full_device_says_what_was_asked_and_what_is_held).only_on(&[LATE]),
        case!(g6_pinned_memory_is_exact_to_a_page).only_on(&[LATE]),
        case!(g6_pinning_20_4_gib_takes_that_much_of_the_host)
            .on(&[LATE])
            .needs(&[Need::HostMemory(32)]),
    ]
}

const G6_SIZE: usize = GIB * 204 / 10;

fn every_backend_conforms(rig: &Rig) -> Result<()> {
    for (class, memory) in rig.every_memory()? {
        let report = conformance::check(memory)?;
        assert!(
            report.passed().contains(&"ordering"),
            "{class:?} has no streams"
        );
    }
    Ok(())
}

fn pools_on_them_conform(rig: &Rig) -> Result<()> {
    for class in [Class::Device, Class::Pinned, Class::Unified] {
        conformance::check(Pool::new(rig.memory(class)?)?)?;
    }
    conformance::check(
        Pool::builder(rig.memory(Class::Device)?)
            .growth(Growth::Chunks)
            .build()?,
    )
    .map(drop)
}

fn every_rocm_memory_type_conforms(_: &Rig) -> Result<()> {
    RocmMemoryType::ALL
        .iter()
        .try_for_each(|&kind| conformance::check(RocmBackend::of_type(kind, 0)?).map(drop))
}

fn a_full_device_says_what_was_asked_and_what_is_held(rig: &Rig) -> Result<()> {
    let _most = rig.memory(Class::Device)?.alloc(768 * MIB)?;
    for class in [Class::Device, Class::DriverPool, Class::Unified] {
        let memory = rig.memory(class)?;
        let error = memory.alloc(512 * MIB).unwrap_err();
        assert_eq!(
            (error.kind(), error.requested()),
            (ErrorKind::OutOfMemory, Some(512 * MIB)),
            "{error}"
        );
        assert!(error.held().is_some() && error.limit().is_some(), "{error}");
        memory.alloc(MIB)?;
    }
    Ok(())
}

fn g6_pinned_memory_is_exact_to_a_page(rig: &Rig) -> Result<()> {
    // Ordinary pinned memory is touched, so it gets a thousandth of the size that costs nothing
    // when it comes from the simulated driver's allocator.
    for (class, size) in [
        (Class::WriteCombined, G6_SIZE),
        (Class::Pinned, G6_SIZE / 1024),
    ] {
        let memory = rig.memory(class)?;
        for memory in [memory.clone(), Memory::new(Pool::new(memory)?).erased()] {
            let block = memory.alloc(size)?;
            let excess = rig.sim().pinned_bytes() as usize - block.size();
            assert!(
                excess < memory_os::page_size(),
                "{memory:?} pins {excess} bytes too many"
            );
        }
    }
    Ok(())
}

fn g6_pinning_20_4_gib_takes_that_much_of_the_host(rig: &Rig) -> Result<()> {
    let resident = || {
        let figures = std::fs::read_to_string("/proc/self/statm").expect("procfs is mounted");
        figures
            .split(' ')
            .nth(1)
            .and_then(|pages| pages.parse::<usize>().ok())
            .expect("a number")
            * memory_os::page_size()
    };
    let memory = rig.memory(Class::Pinned)?;
    let before = resident();
    let _block = memory.alloc(G6_SIZE)?;
    // The slack is for the driver's own tables.
    assert!((resident() - before).abs_diff(G6_SIZE) < G6_SIZE / 50);
    Ok(())
}
