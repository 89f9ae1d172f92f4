//! Versions, error texts, device attributes and contexts.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint};
use std::ptr;

use crate::alike::abi::CUuuid;
use crate::alike::entry_points;
use crate::error::{Error, describe, require};
use crate::model::Handle;
use crate::pointer::Out;
use crate::pose::POSE;

const CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_uint = 1;
const CU_DEVICE_ATTRIBUTE_WARP_SIZE: c_uint = 10;
const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_uint = 16;
const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_uint = 18;
const CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: c_uint = 19;
const CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: c_uint = 33;
const CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: c_uint = 34;
const CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: c_uint = 41;
const CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: c_uint = 50;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_uint = 76;
const CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY: c_uint = 83;
const CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: c_uint = 88;
const CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: c_uint = 89;
const CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: c_uint = 91;
const CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED: c_uint = 99;
const CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES: c_uint = 100;
const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_uint = 102;
const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_uint = 110;
const CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED: c_uint = 113;
const CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: c_uint = 115;

/// The texts need no working driver, so these calls are neither counted nor failed.
fn error_text(code: c_int, which: usize, text: Out<*const c_char>) -> c_int {
    let found = describe(code).map(|texts| texts[which]);
    let set = text.set(found.unwrap_or(ptr::null()));
    if set.is_ok() && found.is_some() {
        0
    } else {
        Error::InvalidValue as c_int
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: c_int, name: Out<*const c_char>) -> c_int {
    error_text(code, 0, name)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: c_int, text: Out<*const c_char>) -> c_int {
    error_text(code, 2, text)
}

entry_points! {
    fn cuDriverGetVersion(version: Out<c_int>) |_gpu| {
        version.set(POSE.cuda_version)
    }

    /// The first form knows nothing of MIG, and names the whole card.
    fn cuDeviceGetUuid(uuid: Out<CUuuid>, device: c_int) |gpu| {
        uuid.set(CUuuid { bytes: gpu.device(device)?.card.whole().uuid() })
    }

    fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_uint, device: c_int) |gpu| {
        let card = gpu.device(device)?.card;
        value.set(match attribute {
            CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK => 1024,
            CU_DEVICE_ATTRIBUTE_WARP_SIZE => 32,
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 132,
            CU_DEVICE_ATTRIBUTE_INTEGRATED => POSE.unified.into(),
            CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY => 1,
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => card.pci_bus().into(),
            CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID => 0,
            CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING => 1,
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID => 0,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 9,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => 0,
            CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY => 1,
            CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS => POSE.unified.into(),
            CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS => 1,
            CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM => POSE.host_pointers.into(),
            CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED => 1,
            CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES => POSE.unified.into(),
            CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => gpu.has_virtual_memory().into(),
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => gpu.has_virtual_memory().into(),
            CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED => 1,
            CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => POSE.pools.into(),
            _ => return Err(Error::InvalidValue),
        })
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) |gpu| {
        context.set(gpu.retain_primary(device)?)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: c_int) |gpu| {
        let primary = gpu.device(device)?.primary;
        gpu.release_context(primary)
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<c_uint>, active: Out<c_int>) |gpu| {
        flags.set(0)?;
        active.set(gpu.is_active(gpu.device(device)?.primary).into())
    }

    fn cuCtxCreate_v2(context: Out<Handle>, _flags: c_uint, device: c_int) |gpu| {
        gpu.device(device)?;
        let created = gpu.add_context(device, 1);
        gpu.push_context(created)?;
        context.set(created)
    }

    fn cuCtxDestroy_v2(context: Handle) |gpu| {
        require(gpu.devices.iter().all(|device| device.primary != context))?;
        if gpu.top_context() == Some(context) {
            gpu.pop_context()?;
        }
        gpu.release_context(context)
    }

    fn cuCtxGetCurrent(context: Out<Handle>) |gpu| {
        context.set(gpu.top_context().unwrap_or(0))
    }

    fn cuCtxSetCurrent(context: Handle) |gpu| {
        gpu.set_context(context)
    }

    fn cuCtxPushCurrent_v2(context: Handle) |gpu| {
        gpu.push_context(context)
    }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) |gpu| {
        gpu.pop_context().map(|popped| context.set_if_wanted(popped))
    }

    /// A fair way to ask whether there is a context at all, so having none is no violation.
    fn cuCtxGetDevice(device: Out<c_int>) |gpu| {
        device.set(gpu.device_of(gpu.top_context().ok_or(Error::InvalidContext)?)?)
    }

    fn cuCtxEnablePeerAccess(peer: Handle, flags: c_uint) |gpu| {
        require(flags == 0)?;
        let peer = gpu.device_of(peer)?;
        gpu.enable_peer(peer)
    }

    fn cuStreamGetCtx(stream: Handle, context: Out<Handle>) |gpu| {
        let stream = gpu.stream(stream)?;
        context.set(gpu.stream_context(stream))
    }
}
