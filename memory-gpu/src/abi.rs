//! The constants and layouts that `cuda.h` and `hip_runtime_api.h` agree on.
//!
//! The aliases of an item are its names in those headers, which document it. `cargo xtask test-abi`
//! compares the item with both.
#![allow(missing_docs)]

use std::ffi::{c_int, c_uint};

use crate::hints::{Advice, Location};

#[doc(alias = "CUDA_ERROR_NO_DEVICE", alias = "hipErrorNoDevice")]
pub const ERROR_NO_DEVICE: c_int = 100;
#[doc(alias = "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")]
#[doc(alias = "hipErrorStreamCaptureInvalidated")]
pub const ERROR_CAPTURE_INVALIDATED: c_int = 901;
#[doc(alias = "CUDA_ERROR_STREAM_CAPTURE_ISOLATION")]
#[doc(alias = "hipErrorStreamCaptureIsolation")]
pub const ERROR_CAPTURE_ISOLATION: c_int = 905;

#[doc(alias = "CU_MEMHOSTREGISTER_PORTABLE")]
#[doc(alias = "hipHostRegisterPortable")]
pub const HOST_REGISTER_PORTABLE: c_uint = 1;
#[doc(alias = "CU_MEMHOSTREGISTER_DEVICEMAP")]
#[doc(alias = "hipHostRegisterMapped")]
pub const HOST_REGISTER_MAPPED: c_uint = 2;
#[doc(alias = "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD")]
#[doc(alias = "hipMemPoolAttrReleaseThreshold")]
pub const POOL_RELEASE_THRESHOLD: c_int = 4;
#[doc(alias = "CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT")]
#[doc(alias = "hipMemPoolAttrReservedMemCurrent")]
pub const POOL_RESERVED_BYTES: c_int = 5;
#[doc(alias = "CU_MEM_LOCATION_TYPE_DEVICE")]
#[doc(alias = "hipMemLocationTypeDevice")]
const LOCATION_DEVICE: c_int = 1;
#[doc(alias = "CU_MEM_ACCESS_FLAGS_PROT_READWRITE")]
#[doc(alias = "hipMemAccessFlagsProtReadWrite")]
const ACCESS_READ_WRITE: c_int = 3;

#[doc(alias = "CU_DEVICE_CPU", alias = "hipCpuDeviceId")]
pub const CPU_DEVICE: c_int = -1;
#[doc(alias = "CU_MEM_ADVISE_SET_READ_MOSTLY")]
#[doc(alias = "hipMemAdviseSetReadMostly")]
const SET_READ_MOSTLY: c_int = 1;
#[doc(alias = "CU_MEM_ADVISE_UNSET_READ_MOSTLY")]
#[doc(alias = "hipMemAdviseUnsetReadMostly")]
const UNSET_READ_MOSTLY: c_int = 2;
#[doc(alias = "CU_MEM_ADVISE_SET_PREFERRED_LOCATION")]
#[doc(alias = "hipMemAdviseSetPreferredLocation")]
const SET_PREFERRED_LOCATION: c_int = 3;
#[doc(alias = "CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION")]
#[doc(alias = "hipMemAdviseUnsetPreferredLocation")]
const UNSET_PREFERRED_LOCATION: c_int = 4;
#[doc(alias = "CU_MEM_ADVISE_SET_ACCESSED_BY")]
#[doc(alias = "hipMemAdviseSetAccessedBy")]
const SET_ACCESSED_BY: c_int = 5;
#[doc(alias = "CU_MEM_ADVISE_UNSET_ACCESSED_BY")]
#[doc(alias = "hipMemAdviseUnsetAccessedBy")]
const UNSET_ACCESSED_BY: c_int = 6;

#[doc(alias = "CU_STREAM_NON_BLOCKING", alias = "hipStreamNonBlocking")]
pub const STREAM_NON_BLOCKING: c_uint = 1;
#[doc(alias = "CU_STREAM_PER_THREAD", alias = "hipStreamPerThread")]
pub const STREAM_PER_THREAD: usize = 2;
#[doc(alias = "CU_STREAM_CAPTURE_STATUS_NONE")]
#[doc(alias = "hipStreamCaptureStatusNone")]
pub const CAPTURE_NONE: c_int = 0;
#[doc(alias = "CU_STREAM_CAPTURE_STATUS_ACTIVE")]
#[doc(alias = "hipStreamCaptureStatusActive")]
pub const CAPTURE_ACTIVE: c_int = 1;
#[doc(alias = "CU_STREAM_CAPTURE_MODE_RELAXED")]
#[doc(alias = "hipStreamCaptureModeRelaxed")]
pub const CAPTURE_MODE_RELAXED: c_int = 2;

#[doc(alias = "CUmemLocation", alias = "hipMemLocation")]
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MemLocation {
    r#type: c_int,
    id: c_int,
}

#[doc(alias = "CUmemAccessDesc", alias = "hipMemAccessDesc")]
#[repr(C)]
#[derive(Debug)]
pub struct MemAccessDesc {
    location: MemLocation,
    flags: c_int,
}

pub fn on_device(ordinal: u32) -> MemLocation {
    MemLocation {
        r#type: LOCATION_DEVICE,
        id: ordinal as c_int,
    }
}

pub fn read_write(ordinal: u32) -> MemAccessDesc {
    MemAccessDesc {
        location: on_device(ordinal),
        flags: ACCESS_READ_WRITE,
    }
}

/// The driver's number for `advice`, and the place that the advice names.
pub fn advice_code(advice: Advice) -> (c_int, Option<Location>) {
    match advice {
        Advice::ReadMostly => (SET_READ_MOSTLY, None),
        Advice::NotReadMostly => (UNSET_READ_MOSTLY, None),
        Advice::PreferredLocation(place) => (SET_PREFERRED_LOCATION, Some(place)),
        Advice::NoPreferredLocation => (UNSET_PREFERRED_LOCATION, None),
        Advice::AccessedBy(place) => (SET_ACCESSED_BY, Some(place)),
        Advice::NotAccessedBy(place) => (UNSET_ACCESSED_BY, Some(place)),
    }
}
