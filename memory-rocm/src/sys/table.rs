//! The declarations taken from `hip_runtime_api.h`. `cargo xtask test-abi` compares them with
//! the headers of HIP 5, 6 and 7. A constant that ends in `_V5` is the value before HIP 6.
#![allow(
    unsafe_code,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals
)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_ushort, c_void};

use memory_gpu::abi::{MemAccessDesc, MemLocation};
#[cfg(not(feature = "linked"))]
use memory_gpu::{Library as Source, address_of};

#[cfg(feature = "linked")]
type Source = ();

// Only the addresses are taken: that crate's signatures use the closed enums of HIP 5.4.
#[cfg(feature = "linked")]
macro_rules! address_of {
    ($nothing:ident, $name:ident) => {{
        let () = $nothing;
        hip_runtime_sys::$name as *const ()
    }};
}

pub(crate) type hipStream_t = *mut c_void;
pub(crate) type hipEvent_t = *mut c_void;
pub(crate) type hipMemPool_t = *mut c_void;
pub(crate) type hipMemGenericAllocationHandle_t = *mut c_void;

memory_gpu::function_table! {
    fn hipInit(flags: c_uint) -> c_int;
    fn hipRuntimeGetVersion(version: *mut c_int) -> c_int;
    fn hipGetErrorString(error: c_int) -> *const c_char;
    fn hipGetLastError() -> c_int;
    fn hipGetDeviceCount(count: *mut c_int) -> c_int;
    fn hipGetDevice(device: *mut c_int) -> c_int;
    fn hipSetDevice(device: c_int) -> c_int;
    fn hipDeviceGetName(name: *mut c_char, len: c_int, device: c_int) -> c_int;
    fn hipDeviceGetUuid(uuid: *mut hipUUID, device: c_int) -> c_int;
    fn hipDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int) -> c_int;
    fn hipDeviceTotalMem(bytes: *mut usize, device: c_int) -> c_int;
    fn hipDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int) -> c_int;
    fn hipDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int) -> c_int;
    fn hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint) -> c_int;
    fn hipMemGetInfo(free: *mut usize, total: *mut usize) -> c_int;
    fn hipMalloc(address: *mut *mut c_void, size: usize) -> c_int;
    fn hipExtMallocWithFlags(address: *mut *mut c_void, size: usize, flags: c_uint) -> c_int;
    fn hipFree(address: *mut c_void) -> c_int;
    fn hipHostMalloc(address: *mut *mut c_void, size: usize, flags: c_uint) -> c_int;
    fn hipHostFree(address: *mut c_void) -> c_int;
    fn hipHostRegister(address: *mut c_void, size: usize, flags: c_uint) -> c_int;
    fn hipHostUnregister(address: *mut c_void) -> c_int;
    fn hipHostGetDevicePointer(address: *mut *mut c_void, host: *mut c_void, flags: c_uint) -> c_int;
    fn hipMallocManaged(address: *mut *mut c_void, size: usize, flags: c_uint) -> c_int;
    fn hipMemAdvise(address: *const c_void, size: usize, advice: c_int, device: c_int) -> c_int;
    fn hipMemPrefetchAsync(address: *const c_void, size: usize, device: c_int, stream: hipStream_t) -> c_int;
    fn hipMallocAsync(address: *mut *mut c_void, size: usize, stream: hipStream_t) -> c_int;
    fn hipFreeAsync(address: *mut c_void, stream: hipStream_t) -> c_int;
    fn hipDeviceGetMemPool(pool: *mut hipMemPool_t, device: c_int) -> c_int;
    fn hipMemPoolGetAttribute(pool: hipMemPool_t, attribute: c_int, value: *mut c_void) -> c_int;
    fn hipMemPoolSetAttribute(pool: hipMemPool_t, attribute: c_int, value: *mut c_void) -> c_int;
    fn hipMemPoolTrimTo(pool: hipMemPool_t, keep: usize) -> c_int;
    fn hipMemGetAllocationGranularity(granularity: *mut usize, properties: *const hipMemAllocationProp, option: c_int) -> c_int;
    fn hipMemAddressReserve(address: *mut *mut c_void, size: usize, align: usize, hint: *mut c_void, flags: c_ulonglong) -> c_int;
    fn hipMemAddressFree(address: *mut c_void, size: usize) -> c_int;
    fn hipMemCreate(handle: *mut hipMemGenericAllocationHandle_t, size: usize, properties: *const hipMemAllocationProp, flags: c_ulonglong) -> c_int;
    fn hipMemRelease(handle: hipMemGenericAllocationHandle_t) -> c_int;
    fn hipMemMap(address: *mut c_void, size: usize, offset: usize, handle: hipMemGenericAllocationHandle_t, flags: c_ulonglong) -> c_int;
    fn hipMemUnmap(address: *mut c_void, size: usize) -> c_int;
    fn hipMemSetAccess(address: *mut c_void, size: usize, access: *const MemAccessDesc, count: usize) -> c_int;
    fn hipMemGetAddressRange(base: *mut *mut c_void, size: *mut usize, address: *mut c_void) -> c_int;
    fn hipPointerGetAttributes(attributes: *mut hipPointerAttribute_t, address: *const c_void) -> c_int;
    fn hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint) -> c_int;
    fn hipStreamDestroy(stream: hipStream_t) -> c_int;
    fn hipDeviceSynchronize() -> c_int;
    fn hipStreamSynchronize(stream: hipStream_t) -> c_int;
    fn hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, flags: c_uint) -> c_int;
    fn hipStreamIsCapturing(stream: hipStream_t, status: *mut c_int) -> c_int;
    fn hipStreamGetCaptureInfo(stream: hipStream_t, status: *mut c_int, id: *mut c_ulonglong) -> c_int;
    fn hipGetStreamDeviceId(stream: hipStream_t) -> c_int;
    fn hipThreadExchangeStreamCaptureMode(mode: *mut c_int) -> c_int;
    fn hipEventCreateWithFlags(event: *mut hipEvent_t, flags: c_uint) -> c_int;
    fn hipEventRecord(event: hipEvent_t, stream: hipStream_t) -> c_int;
    fn hipEventQuery(event: hipEvent_t) -> c_int;
    fn hipEventSynchronize(event: hipEvent_t) -> c_int;
    fn hipEventDestroy(event: hipEvent_t) -> c_int;
    fn hipMemcpyAsync(to: *mut c_void, from: *const c_void, size: usize, kind: c_int, stream: hipStream_t) -> c_int;
    fn hipMemcpyPeerAsync(to: *mut c_void, to_device: c_int, from: *const c_void, from_device: c_int, size: usize, stream: hipStream_t) -> c_int;
    fn hipMemsetAsync(address: *mut c_void, value: c_int, size: usize, stream: hipStream_t) -> c_int;
    fn hipIpcGetMemHandle(handle: *mut hipIpcMemHandle_t, address: *mut c_void) -> c_int;
    fn hipIpcOpenMemHandle(address: *mut *mut c_void, handle: hipIpcMemHandle_t, flags: c_uint) -> c_int;
    fn hipIpcCloseMemHandle(address: *mut c_void) -> c_int;
}

#[repr(C)]
pub(crate) struct hipUUID {
    pub(crate) bytes: [c_char; 16],
}

#[repr(C)]
pub(crate) struct hipIpcMemHandle_t {
    pub(crate) reserved: [c_char; 64],
}

/// HIP 5 calls the first field `memoryType`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct hipPointerAttribute_t {
    pub(crate) r#type: c_int,
    pub(crate) device: c_int,
    pub(crate) devicePointer: *mut c_void,
    pub(crate) hostPointer: *mut c_void,
    pub(crate) isManaged: c_int,
    pub(crate) allocationFlags: c_uint,
}

/// HIP 5.2 orders the fields differently, so this is passed only to HIP 6 and later.
#[repr(C)]
pub(crate) struct hipMemAllocationProp {
    pub(crate) r#type: c_int,
    pub(crate) requestedHandleType: c_int,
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
}

pub(crate) const hipErrorInvalidValue: c_int = 1;
pub(crate) const hipErrorOutOfMemory: c_int = 2;
pub(crate) const hipErrorDeinitialized: c_int = 4;
pub(crate) const hipErrorECCNotCorrectable: c_int = 214;
pub(crate) const hipErrorNotReady: c_int = 600;
pub(crate) const hipErrorIllegalAddress: c_int = 700;
pub(crate) const hipErrorLaunchTimeOut: c_int = 702;
pub(crate) const hipErrorPeerAccessAlreadyEnabled: c_int = 704;
pub(crate) const hipErrorContextIsDestroyed: c_int = 709;
pub(crate) const hipErrorAssert: c_int = 710;
pub(crate) const hipErrorHostMemoryAlreadyRegistered: c_int = 712;
pub(crate) const hipErrorLaunchFailure: c_int = 719;
pub(crate) const hipErrorNotSupported: c_int = 801;

pub(crate) const hipDeviceAttributeConcurrentManagedAccess: c_int = 9;
pub(crate) const hipDeviceAttributeIntegrated: c_int = 16;
pub(crate) const hipDeviceAttributeL2CacheSize: c_int = 19;
pub(crate) const hipDeviceAttributeComputeCapabilityMajor: c_int = 23;
pub(crate) const hipDeviceAttributeManagedMemory: c_int = 24;
pub(crate) const hipDeviceAttributeMemoryBusWidth: c_int = 59;
pub(crate) const hipDeviceAttributeComputeCapabilityMinor: c_int = 61;
pub(crate) const hipDeviceAttributeMultiprocessorCount: c_int = 63;
pub(crate) const hipDeviceAttributeWarpSize: c_int = 87;
pub(crate) const hipDeviceAttributeMemoryPoolsSupported: c_int = 88;
pub(crate) const hipDeviceAttributeVirtualMemoryManagementSupported: c_int = 89;
pub(crate) const hipDeviceAttributeIsLargeBar: c_int = 10011;

pub(crate) const hipMemoryTypeDevice_V5: c_int = 1;
pub(crate) const hipMemoryTypeUnregistered: c_int = 0;
pub(crate) const hipMemoryTypeDevice: c_int = 2;

pub(crate) const hipDeviceMallocDefault: c_uint = 0;
pub(crate) const hipDeviceMallocFinegrained: c_uint = 1;
pub(crate) const hipHostMallocPortable: c_uint = 1;
pub(crate) const hipHostMallocMapped: c_uint = 2;
pub(crate) const hipHostMallocWriteCombined: c_uint = 4;
pub(crate) const hipHostMallocCoherent: c_uint = 0x4000_0000;
pub(crate) const hipHostMallocNonCoherent: c_uint = 0x8000_0000;
pub(crate) const hipMemAttachGlobal: c_uint = 1;
pub(crate) const hipIpcMemLazyEnablePeerAccess_V5: c_uint = 0;
pub(crate) const hipIpcMemLazyEnablePeerAccess: c_uint = 1;

pub(crate) const hipMemAllocationTypePinned: c_int = 1;
pub(crate) const hipMemAllocationGranularityRecommended: c_int = 1;
pub(crate) const hipMemcpyDefault: c_int = 4;

pub(crate) const hipEventDisableTiming: c_uint = 2;
pub(crate) const hipEventReleaseToSystem: c_uint = 0x8000_0000;
