//! Constants and layouts that HIP took over from CUDA. Each goes by CUDA's name and has HIP's as
//! an alias; `test-abi` holds it against both headers.
#![allow(non_snake_case)]

use std::ffi::{c_int, c_uint};

#[doc(alias = "hipMemAdviseSetReadMostly")]
pub(crate) const CU_MEM_ADVISE_SET_READ_MOSTLY: c_uint = 1;
#[doc(alias = "hipMemAdviseUnsetReadMostly")]
pub(crate) const CU_MEM_ADVISE_UNSET_READ_MOSTLY: c_uint = 2;
#[doc(alias = "hipMemAdviseSetPreferredLocation")]
pub(crate) const CU_MEM_ADVISE_SET_PREFERRED_LOCATION: c_uint = 3;
#[doc(alias = "hipMemAdviseUnsetPreferredLocation")]
pub(crate) const CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION: c_uint = 4;
#[doc(alias = "hipMemAdviseSetAccessedBy")]
pub(crate) const CU_MEM_ADVISE_SET_ACCESSED_BY: c_uint = 5;
#[doc(alias = "hipMemAdviseUnsetAccessedBy")]
pub(crate) const CU_MEM_ADVISE_UNSET_ACCESSED_BY: c_uint = 6;
#[doc(alias = "hipMemRangeAttributeReadMostly")]
pub(crate) const CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY: c_uint = 1;
#[doc(alias = "hipMemRangeAttributePreferredLocation")]
pub(crate) const CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION: c_uint = 2;
#[doc(alias = "hipMemRangeAttributeAccessedBy")]
pub(crate) const CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY: c_uint = 3;
#[doc(alias = "hipMemRangeAttributeLastPrefetchLocation")]
pub(crate) const CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION: c_uint = 4;
#[doc(alias = "hipMemAllocationTypePinned")]
pub(crate) const CU_MEM_ALLOCATION_TYPE_PINNED: c_uint = 1;
#[doc(alias = "hipMemLocationTypeDevice")]
pub(crate) const CU_MEM_LOCATION_TYPE_DEVICE: c_uint = 1;
#[doc(alias = "hipMemAllocationGranularityRecommended")]
pub(crate) const CU_MEM_ALLOC_GRANULARITY_RECOMMENDED: c_uint = 1;
#[doc(alias = "hipMemAccessFlagsProtNone")]
pub(crate) const CU_MEM_ACCESS_FLAGS_PROT_NONE: c_uint = 0;
#[doc(alias = "hipMemAccessFlagsProtRead")]
pub(crate) const CU_MEM_ACCESS_FLAGS_PROT_READ: c_uint = 1;
#[doc(alias = "hipMemAccessFlagsProtReadWrite")]
pub(crate) const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_uint = 3;
#[doc(alias = "hipMemAttachGlobal")]
pub(crate) const CU_MEM_ATTACH_GLOBAL: c_uint = 1;
#[doc(alias = "hipMemAttachHost")]
pub(crate) const CU_MEM_ATTACH_HOST: c_uint = 2;
#[doc(alias = "hipMemPoolAttrReleaseThreshold")]
pub(crate) const CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: c_uint = 4;
#[doc(alias = "hipMemPoolAttrReservedMemCurrent")]
pub(crate) const CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: c_uint = 5;
#[doc(alias = "hipMemPoolAttrUsedMemCurrent")]
pub(crate) const CU_MEMPOOL_ATTR_USED_MEM_CURRENT: c_uint = 7;
#[doc(alias = "hipStreamNonBlocking")]
pub(crate) const CU_STREAM_NON_BLOCKING: c_uint = 1;
#[doc(alias = "hipStreamCaptureModeGlobal")]
pub(crate) const CU_STREAM_CAPTURE_MODE_GLOBAL: c_uint = 0;
#[doc(alias = "hipStreamCaptureModeThreadLocal")]
pub(crate) const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_uint = 1;
#[doc(alias = "hipStreamCaptureModeRelaxed")]
pub(crate) const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
#[doc(alias = "hipStreamCaptureStatusNone")]
pub(crate) const CU_STREAM_CAPTURE_STATUS_NONE: c_uint = 0;
#[doc(alias = "hipStreamCaptureStatusActive")]
pub(crate) const CU_STREAM_CAPTURE_STATUS_ACTIVE: c_uint = 1;
#[doc(alias = "hipStreamCaptureStatusInvalidated")]
pub(crate) const CU_STREAM_CAPTURE_STATUS_INVALIDATED: c_uint = 2;
#[doc(alias = "hipEventBlockingSync")]
pub(crate) const CU_EVENT_BLOCKING_SYNC: c_uint = 1;
#[doc(alias = "hipEventDisableTiming")]
pub(crate) const CU_EVENT_DISABLE_TIMING: c_uint = 2;
#[doc(alias = "hipEventInterprocess")]
pub(crate) const CU_EVENT_INTERPROCESS: c_uint = 4;
#[doc(alias = "hipEventWaitExternal")]
pub(crate) const CU_EVENT_WAIT_EXTERNAL: c_uint = 1;
#[doc(alias = "hipHostMallocPortable")]
pub(crate) const CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
#[doc(alias = "hipHostMallocMapped")]
pub(crate) const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
#[doc(alias = "hipHostMallocWriteCombined")]
pub(crate) const CU_MEMHOSTALLOC_WRITECOMBINED: c_uint = 4;
#[doc(alias = "hipHostRegisterPortable")]
pub(crate) const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
#[doc(alias = "hipHostRegisterMapped")]
pub(crate) const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
#[doc(alias = "hipHostRegisterReadOnly")]
pub(crate) const CU_MEMHOSTREGISTER_READ_ONLY: c_uint = 8;
#[doc(alias = "hipIpcMemLazyEnablePeerAccess")]
pub(crate) const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

#[doc(alias = "hipUUID")]
#[repr(C)]
pub(crate) struct CUuuid {
    pub(crate) bytes: [u8; 16],
}

#[doc(alias = "hipIpcMemHandle_t")]
#[repr(C)]
pub(crate) struct CUipcMemHandle {
    pub(crate) reserved: [u8; 64],
}

#[doc(alias = "hipMemLocation")]
#[repr(C)]
pub(crate) struct CUmemLocation {
    pub(crate) r#type: c_uint,
    pub(crate) id: c_int,
}

#[doc(alias = "hipMemAccessDesc")]
#[repr(C)]
pub(crate) struct CUmemAccessDesc {
    pub(crate) location: CUmemLocation,
    pub(crate) flags: c_uint,
}

/// HIP has this layout from 5.3 on.
#[doc(alias = "hipMemAllocationProp")]
#[repr(C)]
pub(crate) struct CUmemAllocationProp {
    pub(crate) r#type: c_uint,
    _handle_types: c_uint,
    pub(crate) location: CUmemLocation,
    pub(crate) win32HandleMetaData: usize,
    _flags: [u8; 8],
}

#[doc(alias = "hipMemPoolProps")]
#[repr(C)]
pub(crate) struct CUmemPoolProps {
    pub(crate) allocType: c_uint,
    pub(crate) handleTypes: c_uint,
    pub(crate) location: CUmemLocation,
    pub(crate) win32SecurityAttributes: usize,
    pub(crate) maxSize: usize,
    _reserved: [u8; 56],
}
