//! What a device can do, and how the driver names it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;

use memory_gpu::{CallResult, abi, get_or_try_init, out_value, tolerate};

use super::table::*;

/// The driver's functions, and what is known of each device.
pub(super) struct Cuda {
    pub(super) table: Table,
    pub(super) devices: Box<[DeviceCache]>,
    /// The most copies that go into one call.
    pub(super) max_batch: usize,
}

/// The answers about a device that never change and are needed again and again.
#[derive(Default)]
pub(super) struct DeviceCache {
    handle: OnceLock<CUdevice>,
    has_rdma_pages: OnceLock<bool>,
}

/// Asks only until the driver has answered once. There is no slot for a device that does not exist.
fn cached<T: Copy>(
    slot: Option<&OnceLock<T>>,
    ask: impl FnOnce() -> CallResult<T>,
) -> CallResult<T> {
    match slot {
        Some(slot) => get_or_try_init(slot, ask).copied(),
        None => ask(),
    }
}

impl Cuda {
    pub(super) fn device(&self, ordinal: u32) -> CallResult<CUdevice> {
        let slot = self
            .devices
            .get(ordinal as usize)
            .map(|cache| &cache.handle);
        cached(slot, || {
            // SAFETY: it writes to a local.
            out_value(0, |device| unsafe {
                self.table.cuDeviceGet(device, ordinal as c_int)
            })
        })
    }

    /// A driver refuses an attribute that is newer than itself, and so lacks the feature.
    pub(super) fn has(&self, ordinal: u32, attribute: c_int) -> CallResult<bool> {
        let device = self.device(ordinal)?;
        // SAFETY: it writes to a local.
        let value = out_value(0, |value| unsafe {
            self.table.cuDeviceGetAttribute(value, attribute, device)
        });
        tolerate(value, CUDA_ERROR_INVALID_VALUE, 0).map(|value| value != 0)
    }

    pub(super) fn page_properties(&self, device: u32) -> CallResult<CUmemAllocationProp> {
        // Without this flag, pages silently lose their GPUDirect RDMA path.
        let slot = self
            .devices
            .get(device as usize)
            .map(|cache| &cache.has_rdma_pages);
        let rdma = cached(slot, || {
            self.has(
                device,
                CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
            )
        })?;
        Ok(CUmemAllocationProp {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: 0,
            location: abi::on_device(device),
            win32HandleMetaData: null_mut(),
            allocFlags: AllocFlags {
                gpuDirectRDMACapable: rdma.into(),
                ..Default::default()
            },
        })
    }

    pub(super) fn granularity(&self, device: u32) -> CallResult<Option<usize>> {
        let t = &self.table;
        let complete = t.cuMemGetAllocationGranularity.is_some()
            && t.cuMemAddressReserve.and(t.cuMemAddressFree).is_some()
            && t.cuMemCreate.and(t.cuMemRelease).is_some()
            && t.cuMemMap.and(t.cuMemUnmap).and(t.cuMemSetAccess).is_some();
        if !complete
            || !self.has(
                device,
                CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
            )?
        {
            return Ok(None);
        }
        let properties = self.page_properties(device)?;
        // SAFETY: it reads and writes locals.
        out_value(0, |unit| unsafe {
            t.cuMemGetAllocationGranularity(unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM)
        })
        .map(Some)
    }
}
