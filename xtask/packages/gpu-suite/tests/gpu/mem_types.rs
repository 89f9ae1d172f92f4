//! Every `MemType`, the GPU variants among them.

use gpu_suite::Vendor;
use memory_core::prelude::*;
use memory_core::{NodeLen, NodeRatio, Ratio, Result, StorageKind};
use memory_pool::{Allocator, DerefMemType, MemType};

use crate::case::{Case, LATE, NO_DRIVERS, Need, case};
use crate::rig::{Rig, assert_holds, pattern};

const LEN: usize = 70_001;
const BYTES: usize = LEN * 4;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(every_type_of_one_vendor_copies_to_every_other),
        case!(every_type_copies_between_the_vendors).needs(&[Need::BothVendors]),
        case!(the_allocator_uses_the_gpu_that_it_was_built_with).needs(&[Need::TwoDevices]),
        case!(memory_pinned_on_a_node_is_pinned_for_the_gpu).on(&[LATE]),
        case!(with_no_driver_only_the_gpu_types_are_refused).only_on(&[NO_DRIVERS]),
    ]
}

/// Pinned, unified and device memory.
fn of(vendor: Vendor) -> [MemType; 3] {
    match vendor {
        Vendor::Cuda => [
            MemType::CudaPinnedMem,
            MemType::CudaUniMem,
            MemType::CudaDevMem,
        ],
        Vendor::Rocm => [
            MemType::RocmPinnedMem,
            MemType::RocmUniMem,
            MemType::RocmDevMem,
        ],
    }
}

fn without_gpu() -> Result<Vec<MemType>> {
    let (node, page_type) = (memory_numa::local_node()?, PageType::Default);
    let ratio = Ratio::new(1, 2)?;
    Ok(vec![
        MemType::SysMem,
        MemType::AlignedSysMem {
            align_bytes: 1 << 16,
        },
        MemType::NumaMem { node, page_type },
        MemType::NumaPinnedMem { node, page_type },
        MemType::DistributedNumaMem {
            nodes: [NodeRatio { node, ratio }; 2].into(),
            page_type,
        },
        MemType::DistributedNumaMemWithLen {
            nodes: [NodeLen {
                node,
                len: BYTES / 2,
            }; 2]
                .into(),
            page_type,
        },
        MemType::DiskMem {
            folder: std::env::temp_dir(),
        },
    ])
}

fn copy_each_to_each(sources: &[MemType], destinations: &[MemType]) -> Result<()> {
    let allocator = Allocator::new(0);
    for (seed, from) in sources.iter().enumerate() {
        let (mut src, bytes) = (allocator.alloc::<u32>(from, LEN)?, pattern(seed, BYTES));
        assert_holds(&src, &vec![0; BYTES])?;
        src.copy_from(&bytes)?;
        for to in destinations {
            let mut dst = allocator.alloc::<u32>(to, LEN)?;
            dst.copy_from(&src)
                .map_err(|error| error.with_context(format!("{from:?} to {to:?}")))?;
            assert_holds(&dst, &bytes)?;
        }
    }
    Ok(())
}

fn every_type_of_one_vendor_copies_to_every_other(rig: &Rig) -> Result<()> {
    let types = [without_gpu()?, of(rig.vendor).into()].concat();
    copy_each_to_each(&types, &types)
}

fn every_type_copies_between_the_vendors(rig: &Rig) -> Result<()> {
    copy_each_to_each(&of(rig.vendor), &of(rig.vendor.other()))
}

fn the_allocator_uses_the_gpu_that_it_was_built_with(rig: &Rig) -> Result<()> {
    let kinds = match rig.vendor {
        Vendor::Cuda => [
            StorageKind::Pinned,
            StorageKind::Unified(1),
            StorageKind::Device(1),
        ],
        Vendor::Rocm => [
            StorageKind::Pinned,
            StorageKind::RocmManaged(1),
            StorageKind::RocmDevice(1),
        ],
    };
    for (mem_type, kind) in of(rig.vendor).iter().zip(kinds) {
        assert_eq!(
            Allocator::new(1).alloc::<u8>(mem_type, 1)?.storage_kind(),
            kind
        );
        assert!(Allocator::new(1000).alloc::<u8>(mem_type, 1).is_err());
    }
    Ok(())
}

fn pinned_on_a_node() -> Result<DerefMemType> {
    Ok(DerefMemType::NumaPinnedMem {
        node: memory_numa::local_node()?,
        page_type: PageType::Default,
    })
}

fn memory_pinned_on_a_node_is_pinned_for_the_gpu(rig: &Rig) -> Result<()> {
    let [pinned, ..] = of(rig.vendor);
    for mem_type in [pinned_on_a_node()?, pinned.try_into()?] {
        let mut values = Allocator::new(0).alloc_deref::<u8>(&mem_type, BYTES)?;
        values.copy_from_slice(&pattern(1, BYTES));
        assert_eq!(values.storage_kind(), StorageKind::Pinned);
        assert_holds(&values, &pattern(1, BYTES))?;
    }
    Ok(())
}

fn with_no_driver_only_the_gpu_types_are_refused(rig: &Rig) -> Result<()> {
    for mem_type in of(rig.vendor) {
        let error = Allocator::new(0).alloc::<u8>(&mem_type, 1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
    let locked = Allocator::new(0).alloc_deref::<u8>(&pinned_on_a_node()?, 1)?;
    assert_eq!(locked.storage_kind(), StorageKind::System);
    Ok(())
}
