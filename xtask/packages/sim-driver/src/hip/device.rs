//! Versions, error texts, device attributes and the current device.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint};

use crate::alike::entry_points;
use crate::call::{LAST_HIP_ERROR, enter};
use crate::error::{Error, describe, require};
use crate::model::Handle;
use crate::pointer::Out;
use crate::pose::POSE;

const hipDeviceAttributeCanMapHostMemory: c_uint = 3;
const hipDeviceAttributeConcurrentManagedAccess: c_uint = 9;
const hipDeviceAttributeIntegrated: c_uint = 16;
const hipDeviceAttributeL2CacheSize: c_uint = 19;
const hipDeviceAttributeComputeCapabilityMajor: c_uint = 23;
const hipDeviceAttributeManagedMemory: c_uint = 24;
const hipDeviceAttributeMemoryBusWidth: c_uint = 59;
const hipDeviceAttributeComputeCapabilityMinor: c_uint = 61;
const hipDeviceAttributeMultiprocessorCount: c_uint = 63;
const hipDeviceAttributePageableMemoryAccess: c_uint = 65;
const hipDeviceAttributePciBusId: c_uint = 67;
const hipDeviceAttributePciDeviceId: c_uint = 68;
const hipDeviceAttributePciDomainID: c_uint = 69;
const hipDeviceAttributeWarpSize: c_uint = 87;
const hipDeviceAttributeMemoryPoolsSupported: c_uint = 88;
const hipDeviceAttributeVirtualMemoryManagementSupported: c_uint = 89;
const hipDeviceAttributeIsLargeBar: c_uint = 10011;

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: c_int) -> *const c_char {
    describe(code).map_or(c"hipErrorUnknown".as_ptr(), |texts| texts[1])
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: c_int) -> *const c_char {
    describe(code).map_or(c"unknown error".as_ptr(), |texts| texts[2])
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> c_int {
    LAST_HIP_ERROR.take()
}

/// Gives the device, or -1, in place of a result code.
#[unsafe(no_mangle)]
extern "C" fn hipGetStreamDeviceId(stream: Handle) -> c_int {
    let mut device = -1;
    enter("hipGetStreamDeviceId", |gpu| {
        gpu.stream(stream)
            .map(|stream| device = gpu.stream_device(stream))
    });
    device
}

entry_points! {
    fn hipRuntimeGetVersion | hipDriverGetVersion(version: Out<c_int>) |_gpu| {
        version.set(POSE.hip_version)
    }

    fn hipDeviceGetAttribute(value: Out<c_int>, attribute: c_uint, device: c_int) |gpu| {
        let card = gpu.device(device)?.card;
        value.set(match attribute {
            hipDeviceAttributeCanMapHostMemory => 1,
            hipDeviceAttributeConcurrentManagedAccess => 1,
            hipDeviceAttributeIntegrated => POSE.unified.into(),
            hipDeviceAttributeL2CacheSize => 8 << 20,
            hipDeviceAttributeComputeCapabilityMajor => 9,
            hipDeviceAttributeManagedMemory => 1,
            hipDeviceAttributeMemoryBusWidth => 8192,
            hipDeviceAttributeComputeCapabilityMinor => 4,
            hipDeviceAttributeMultiprocessorCount => 304,
            hipDeviceAttributePageableMemoryAccess => POSE.unified.into(),
            hipDeviceAttributePciBusId => card.pci_bus().into(),
            hipDeviceAttributePciDeviceId => 0,
            hipDeviceAttributePciDomainID => 0,
            hipDeviceAttributeWarpSize => 64,
            hipDeviceAttributeMemoryPoolsSupported => POSE.pools.into(),
            hipDeviceAttributeVirtualMemoryManagementSupported if POSE.hip_version >= 50_300_000 => {
                gpu.has_virtual_memory().into()
            }
            hipDeviceAttributeIsLargeBar => 1,
            _ => return Err(Error::InvalidValue),
        })
    }

    fn hipGetDevice(device: Out<c_int>) |gpu| {
        device.set(gpu.current_device()?)
    }

    fn hipSetDevice(device: c_int) |gpu| {
        let primary = gpu.device(device)?.primary;
        gpu.set_context(primary)
    }

    fn hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint) |gpu| {
        require(flags == 0)?;
        gpu.enable_peer(peer)
    }

    fn hipStreamCreate(stream: Out<Handle>) |gpu| {
        stream.set(gpu.create_stream(false)?)
    }
}
