//! The declarations taken from `cuda.h`. `cargo xtask test-abi` compares them with the header.
//!
//! Handles come from cudarc. Its functions are not called: they panic when a symbol is missing,
//! return a closed enum, and change name and shape with the CUDA version that the application picks.
//! The symbols here keep their meaning in every driver that has them.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

pub(crate) use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUipcMemHandle, CUmemGenericAllocationHandle,
    CUmemoryPool, CUstream, CUuuid,
};
use memory_gpu::abi::{MemAccessDesc, MemLocation};
use memory_gpu::{Library as Source, address_of};

memory_gpu::function_table! {
    fn cuInit(flags: c_uint) -> c_int;
    fn cuGetErrorString(error: c_int, text: *mut *const c_char) -> c_int;
    fn cuDeviceGetCount(count: *mut c_int) -> c_int;
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> c_int;
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) -> c_int;
    fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice) -> c_int;
    fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice) -> c_int;
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> c_int;
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: CUdevice) -> c_int;
    fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice) -> c_int;
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> c_int;
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) -> c_int;
    fn cuCtxPushCurrent_v2(context: CUcontext) -> c_int;
    fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> c_int;
    fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) -> c_int;
    fn cuCtxSynchronize() -> c_int;
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> c_int;
    fn cuMemAlloc_v2(address: *mut CUdeviceptr, size: usize) -> c_int;
    fn cuMemFree_v2(address: CUdeviceptr) -> c_int;
    fn cuMemHostAlloc(address: *mut *mut c_void, size: usize, flags: c_uint) -> c_int;
    fn cuMemFreeHost(address: *mut c_void) -> c_int;
    fn cuMemHostRegister_v2(address: *mut c_void, size: usize, flags: c_uint) -> c_int;
    fn cuMemHostUnregister(address: *mut c_void) -> c_int;
    fn cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, host: *mut c_void, flags: c_uint) -> c_int;
    fn cuMemAllocManaged(address: *mut CUdeviceptr, size: usize, flags: c_uint) -> c_int;
    fn cuMemAdvise(address: CUdeviceptr, size: usize, advice: c_int, device: CUdevice) -> c_int;
    fn cuMemPrefetchAsync(address: CUdeviceptr, size: usize, device: CUdevice, stream: CUstream) -> c_int;
    fn cuMemAllocAsync(address: *mut CUdeviceptr, size: usize, stream: CUstream) -> c_int;
    fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) -> c_int;
    fn cuDeviceGetMemPool(pool: *mut CUmemoryPool, device: CUdevice) -> c_int;
    fn cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: c_int, value: *mut c_void) -> c_int;
    fn cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: c_int, value: *mut c_void) -> c_int;
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize) -> c_int;
    fn cuMemGetAllocationGranularity(granularity: *mut usize, properties: *const CUmemAllocationProp, option: c_int) -> c_int;
    fn cuMemAddressReserve(address: *mut CUdeviceptr, size: usize, align: usize, hint: CUdeviceptr, flags: c_ulonglong) -> c_int;
    fn cuMemAddressFree(address: CUdeviceptr, size: usize) -> c_int;
    fn cuMemCreate(handle: *mut CUmemGenericAllocationHandle, size: usize, properties: *const CUmemAllocationProp, flags: c_ulonglong) -> c_int;
    fn cuMemRelease(handle: CUmemGenericAllocationHandle) -> c_int;
    fn cuMemMap(address: CUdeviceptr, size: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: c_ulonglong) -> c_int;
    fn cuMemUnmap(address: CUdeviceptr, size: usize) -> c_int;
    fn cuMemSetAccess(address: CUdeviceptr, size: usize, access: *const MemAccessDesc, count: usize) -> c_int;
    fn cuMemGetAddressRange_v2(base: *mut CUdeviceptr, size: *mut usize, address: CUdeviceptr) -> c_int;
    fn cuPointerGetAttribute(value: *mut c_void, attribute: c_int, address: CUdeviceptr) -> c_int;
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint) -> c_int;
    fn cuStreamDestroy_v2(stream: CUstream) -> c_int;
    fn cuStreamSynchronize(stream: CUstream) -> c_int;
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> c_int;
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) -> c_int;
    fn cuStreamIsCapturing(stream: CUstream, status: *mut c_int) -> c_int;
    fn cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut c_int, id: *mut u64, graph: *mut *mut c_void, dependencies: *mut *const *mut c_void, count: *mut usize) -> c_int;
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int) -> c_int;
    fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> c_int;
    fn cuEventRecord(event: CUevent, stream: CUstream) -> c_int;
    fn cuEventQuery(event: CUevent) -> c_int;
    fn cuEventSynchronize(event: CUevent) -> c_int;
    fn cuEventDestroy_v2(event: CUevent) -> c_int;
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, size: usize, stream: CUstream) -> c_int;
    fn cuMemcpyPeerAsync(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, size: usize, stream: CUstream) -> c_int;
    fn cuMemcpyBatchAsync(to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize, attributes: *mut CUmemcpyAttributes, first_copies: *mut usize, attribute_count: usize, failed: *mut usize, stream: CUstream) -> c_int;
    fn cuMemcpyBatchAsync_v2(to: *mut CUdeviceptr, from: *mut CUdeviceptr, sizes: *mut usize, count: usize, attributes: *mut CUmemcpyAttributes, first_copies: *mut usize, attribute_count: usize, stream: CUstream) -> c_int;
    fn cuMemsetD8Async(address: CUdeviceptr, value: c_uchar, size: usize, stream: CUstream) -> c_int;
    fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr) -> c_int;
    fn cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint) -> c_int;
    fn cuIpcCloseMemHandle(address: CUdeviceptr) -> c_int;
}

#[repr(C)]
pub(crate) struct CUmemAllocationProp {
    pub(crate) r#type: c_int,
    pub(crate) requestedHandleTypes: c_int,
    pub(crate) location: MemLocation,
    pub(crate) win32HandleMetaData: *mut c_void,
    pub(crate) allocFlags: AllocFlags,
}

/// The header leaves this struct unnamed.
#[repr(C)]
#[derive(Default)]
pub(crate) struct AllocFlags {
    pub(crate) compressionType: c_uchar,
    pub(crate) gpuDirectRDMACapable: c_uchar,
    pub(crate) usage: c_ushort,
    pub(crate) reserved: [c_uchar; 4],
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct CUmemcpyAttributes {
    pub(crate) srcAccessOrder: c_int,
    pub(crate) srcLocHint: MemLocation,
    pub(crate) dstLocHint: MemLocation,
    pub(crate) flags: c_uint,
}

pub(crate) const CUDA_ERROR_INVALID_VALUE: c_int = 1;
pub(crate) const CUDA_ERROR_OUT_OF_MEMORY: c_int = 2;
pub(crate) const CUDA_ERROR_DEINITIALIZED: c_int = 4;
pub(crate) const CUDA_ERROR_STUB_LIBRARY: c_int = 34;
pub(crate) const CUDA_ERROR_ECC_UNCORRECTABLE: c_int = 214;
pub(crate) const CUDA_ERROR_NVLINK_UNCORRECTABLE: c_int = 220;
pub(crate) const CUDA_ERROR_CONTAINED: c_int = 226;
pub(crate) const CUDA_ERROR_NOT_READY: c_int = 600;
pub(crate) const CUDA_ERROR_ILLEGAL_ADDRESS: c_int = 700;
pub(crate) const CUDA_ERROR_LAUNCH_TIMEOUT: c_int = 702;
pub(crate) const CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: c_int = 704;
pub(crate) const CUDA_ERROR_CONTEXT_IS_DESTROYED: c_int = 709;
pub(crate) const CUDA_ERROR_ASSERT: c_int = 710;
pub(crate) const CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: c_int = 712;
pub(crate) const CUDA_ERROR_HARDWARE_STACK_ERROR: c_int = 714;
pub(crate) const CUDA_ERROR_LAUNCH_FAILED: c_int = 719;
pub(crate) const CUDA_ERROR_TENSOR_MEMORY_LEAK: c_int = 721;
pub(crate) const CUDA_ERROR_NOT_SUPPORTED: c_int = 801;
pub(crate) const CUDA_ERROR_MPS_CLIENT_TERMINATED: c_int = 810;
pub(crate) const CUDA_ERROR_EXTERNAL_DEVICE: c_int = 911;

pub(crate) const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_int = 18;
pub(crate) const CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY: c_int = 83;
pub(crate) const CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: c_int = 89;
pub(crate) const CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: c_int = 91;
pub(crate) const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
pub(crate) const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_int = 110;
pub(crate) const CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: c_int = 115;
pub(crate) const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub(crate) const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub(crate) const CU_MEMORYTYPE_DEVICE: c_uint = 2;

pub(crate) const CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub(crate) const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
pub(crate) const CU_MEMHOSTALLOC_WRITECOMBINED: c_uint = 4;
pub(crate) const CU_MEM_ATTACH_GLOBAL: c_uint = 1;
pub(crate) const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

pub(crate) const CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub(crate) const CU_MEM_ALLOC_GRANULARITY_MINIMUM: c_int = 0;
pub(crate) const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_int = 1;

pub(crate) const CU_EVENT_DISABLE_TIMING: c_uint = 2;
