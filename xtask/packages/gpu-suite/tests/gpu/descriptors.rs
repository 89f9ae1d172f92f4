//! Every implementor of `MemoryDescriptor`, behind `Arc<dyn MemoryDescriptor>`.
#![allow(unsafe_code)]

use std::any::type_name;
use std::sync::Arc;

use gpu_suite::{Class, Vendor};
use memory_core::prelude::*;
use memory_core::{
    Buffer, DType, NixlDescriptor, NixlMemory, OffsetBuffer, Result, StorageKind, Tensor,
    TensorDescriptor,
};
use memory_cuda::{DeviceStorage, PinnedStorage};
use memory_disk::{DiskStorage, MappedFile};
use memory_host::{HostBackend, SystemStorage};
use memory_nixl::{NixlBackend, NixlRegistered, NixlRegistrar};
use memory_pool::{
    Allocator, ArenaAllocator, DerefMemType, DlpackTensor, MemType, TensorBlockPool, Tiers,
};
use memory_rocm::{RocmMemoryType, RocmStorage};

use crate::case::{Case, LATE, case};
use crate::rig::Rig;

const SIZE: usize = 8192;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(host_and_disk_handles_are_descriptors_and_downcast).on(&[LATE]),
        case!(gpu_handles_are_descriptors_and_downcast).on(&[LATE]),
        case!(wrappers_reach_the_concrete_type_and_forward_its_registration).on(&[LATE]),
    ]
}

/// A transport with no peers.
#[derive(Debug)]
struct Nowhere;

// SAFETY: it never touches the memory.
unsafe impl NixlRegistrar for Nowhere {
    unsafe fn register(&self, _: &NixlDescriptor) -> Result<()> {
        Ok(())
    }

    unsafe fn deregister(&self, _: &NixlDescriptor) -> Result<()> {
        Ok(())
    }
}

/// Checks that `handle`, erased, has `SIZE` bytes of `kind` and downcasts to the `Concrete` there.
#[track_caller]
fn reaches<Concrete: MemoryDescriptor + 'static>(
    handle: impl MemoryDescriptor + 'static,
    kind: StorageKind,
    registered: bool,
) {
    let (addr, name) = (handle.addr(), type_name::<Concrete>());
    let named = registered.then(|| NixlDescriptor::of(kind, addr, SIZE).unwrap());
    let erased: Arc<dyn MemoryDescriptor> = Arc::new(handle);
    let buffer: Arc<dyn MemoryDescriptor> = Arc::new(Buffer::new(erased.clone()));
    for erased in [erased, buffer] {
        let facts = (erased.addr(), erased.size(), erased.storage_kind());
        assert_eq!(facts, (addr, SIZE, kind), "{name}");
        assert_eq!(erased.nixl_descriptor(), named, "{name}");
        let concrete = erased.as_any().downcast_ref::<Concrete>();
        assert_eq!(concrete.map(Concrete::addr), Some(addr), "{name}");
    }
}

#[track_caller]
fn plain<D: MemoryDescriptor + 'static>(handle: D, kind: StorageKind) {
    reaches::<D>(handle, kind, false);
}

#[track_caller]
fn registered<D: MemoryDescriptor + 'static>(handle: D, kind: StorageKind) {
    reaches::<D>(handle, kind, true);
}

/// The handles that any backend can be had through.
fn handles_on(memory: &Memory) -> Result<()> {
    let (kind, named) = (memory.info().kind(), memory.registration().is_some());
    macro_rules! check {
        ($($handle:expr),*) => {$(
            if named { registered($handle, kind) } else { plain($handle, kind) }
        )*};
    }
    let pool = TensorBlockPool::new(memory.clone(), SIZE, 2)?;
    let arena = ArenaAllocator::new(memory.alloc(2 * SIZE)?, SIZE)?;
    let _first_page = arena.alloc(1)?;
    check!(
        memory.alloc(SIZE)?,
        memory.alloc(2 * SIZE)?.freeze().slice(100, SIZE)?,
        OffsetBuffer::new(memory.alloc(2 * SIZE)?, 100, SIZE)?,
        arena.alloc(SIZE)?,
        pool.alloc("owner")?,
        pool.alloc("owner")?.freeze(),
        pool.pin(pool.alloc("owner")?.unpin())?,
        Tensor::new(memory.alloc(2 * SIZE)?, DType::U8, &[2, SIZE])?.select(0, 1)?
    );
    Ok(())
}

fn host_and_disk_handles_are_descriptors_and_downcast(_: &Rig) -> Result<()> {
    let (system, folder) = (StorageKind::System, std::env::temp_dir());
    handles_on(&Memory::new(HostBackend::new()).erased())?;
    handles_on(&Memory::new(NixlBackend::new(HostBackend::new(), Nowhere)).erased())?;
    plain(SystemStorage::new(SIZE)?, system);
    registered(
        NixlRegistered::new(SystemStorage::new(SIZE)?, Nowhere)?,
        system,
    );
    plain(MappedFile::scratch(&folder, SIZE)?, system);
    let file = DiskStorage::scratch(&folder, SIZE)?;
    let kind @ StorageKind::Disk(_) = file.storage_kind() else {
        panic!("{file:?} is not on disk");
    };
    plain(file, kind);

    let allocator = Allocator::default();
    plain(allocator.alloc::<u8>(&MemType::SysMem, SIZE)?, system);
    plain(
        allocator.alloc_deref::<u8>(&DerefMemType::SysMem, SIZE)?,
        system,
    );
    let export = || -> Result<DlpackTensor> {
        let tensor = Tensor::new(vec![0u8; SIZE], DType::U8, &[SIZE])?;
        Ok(DlpackTensor::export(tensor, None)?)
    };
    plain(export()?.import(None)?.into_region(), system);
    plain(export()?.import_mut(None)?.into_region(), system);

    let tiers = Tiers::builder().tier(HostBackend::new(), 8 << 20).build()?;
    plain(tiers.alloc(SIZE)?, system);
    plain(tiers.alloc(SIZE)?.unpin().read()?, system);
    Ok(())
}

fn gpu_handles_are_descriptors_and_downcast(rig: &Rig) -> Result<()> {
    let (gpu, device) = (rig.gpu()?, rig.memory(Class::Device)?);
    let kind = if rig.vendor == Vendor::Cuda {
        let kind = StorageKind::Device(0);
        plain(DeviceStorage::new(SIZE, 0)?, kind);
        plain(PinnedStorage::new(SIZE)?, StorageKind::Pinned);
        registered(
            NixlRegistered::new(DeviceStorage::new(SIZE, 0)?, Nowhere)?,
            kind,
        );
        kind
    } else {
        let kind = StorageKind::RocmDevice(0);
        plain(RocmStorage::new(SIZE, RocmMemoryType::Device, 0)?, kind);
        kind
    };
    handles_on(&device)?;
    handles_on(&Memory::new(NixlBackend::new(device.clone(), Nowhere)).erased())?;
    plain(gpu.pin(SystemStorage::new(SIZE)?)?, StorageKind::Pinned);
    let owner = device.alloc(SIZE)?;
    // SAFETY: the range is all of `owner`, which nothing else can reach.
    plain(unsafe { gpu.external(owner.addr(), SIZE, owner) }?, kind);
    Ok(())
}

fn wrappers_reach_the_concrete_type_and_forward_its_registration(_: &Rig) -> Result<()> {
    type Registered = NixlRegistered<SystemStorage>;
    let system = StorageKind::System;
    let storage =
        || -> Result<Registered> { Ok(NixlRegistered::new(SystemStorage::new(SIZE)?, Nowhere)?) };
    let tensor = || -> Result<_> { Ok(Arc::new(Tensor::new(storage()?, DType::F16, &[64, 64])?)) };

    let described: Arc<dyn TensorDescriptor> = tensor()?;
    let facts = (
        described.numel(),
        described.ndim(),
        described.element_size(),
    );
    assert_eq!((facts, described.is_contiguous()), ((4096, 2, 2), true));
    reaches::<Tensor<Registered>>(described, system, true);
    reaches::<Tensor<Registered>>(
        tensor()? as Arc<dyn TensorDescriptor + Send + Sync>,
        system,
        true,
    );
    let memory: Arc<dyn NixlMemory + Send + Sync> = Arc::new(SystemStorage::new(SIZE)?);
    reaches::<SystemStorage>(memory, system, false);
    let memory = Memory::new(NixlBackend::new(HostBackend::new(), Nowhere));
    let memory: Arc<dyn NixlMemory + Send + Sync> = Arc::new(memory.alloc(SIZE)?);
    reaches::<Block>(memory, system, true);
    reaches::<Registered>(Buffer::new(storage()?), system, true);
    Ok(())
}
