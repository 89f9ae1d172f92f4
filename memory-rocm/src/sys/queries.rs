//! Questions whose answers differ between versions of HIP.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;

use memory_gpu::{CallResult, Driver, abi, out_value, tolerate};

use super::table::*;

/// The runtime's functions and its version, by which some numbers differ.
pub(crate) struct Hip {
    pub(super) table: Table,
    pub(super) version: u32,
    pub(super) minor: u32,
}

pub(super) fn page_properties(device: u32) -> hipMemAllocationProp {
    hipMemAllocationProp {
        r#type: hipMemAllocationTypePinned,
        requestedHandleType: 0,
        location: abi::on_device(device),
        win32HandleMetaData: null_mut(),
        allocFlags: AllocFlags::default(),
    }
}

impl Hip {
    /// HIP names a device by its ordinal.
    pub(super) fn device(&self, ordinal: u32) -> CallResult<c_int> {
        Ok(ordinal as c_int)
    }

    /// Learns the version, and returns the number of devices.
    pub(super) fn initialise(&mut self) -> CallResult<u32> {
        // SAFETY: the flags must be zero, and each answer is written to a local.
        unsafe {
            // The count comes first because it says "no device" in every version, and `hipInit` does not.
            let count = out_value(0, |count| self.table.hipGetDeviceCount(count))?;
            if count > 0 {
                self.table.hipInit(0)?;
                let version = out_value(0, |version| self.table.hipRuntimeGetVersion(version))?;
                self.version = version.cast_unsigned() / 10_000_000;
                self.minor = version.cast_unsigned() / 100_000 % 100;
            }
            Ok(count.max(0).cast_unsigned())
        }
    }

    pub(super) fn granularity(&self, device: u32) -> CallResult<Option<usize>> {
        let t = &self.table;
        let complete = t.hipMemGetAllocationGranularity.is_some()
            && t.hipMemAddressReserve.and(t.hipMemAddressFree).is_some()
            && t.hipMemCreate.and(t.hipMemRelease).is_some()
            && t.hipMemMap
                .and(t.hipMemUnmap)
                .and(t.hipMemSetAccess)
                .is_some();
        // HIP 5 changed the layout of the properties along the way. 6.1 maps a whole reservation
        // in place of a page, and hides the failure. On gfx12 a kernel can lose its writes to a page
        // that has just been mapped (github.com/ROCm/rocm-systems/issues/11693).
        if !complete
            || (self.version, self.minor) < (6, 2)
            || self.attribute(device, hipDeviceAttributeVirtualMemoryManagementSupported)? == 0
            || self.attribute(device, hipDeviceAttributeComputeCapabilityMajor)? == 12
        {
            return Ok(None);
        }
        let properties = page_properties(device);
        // SAFETY: it reads and writes locals.
        out_value(0, |unit| unsafe {
            t.hipMemGetAllocationGranularity(
                unit,
                &properties,
                hipMemAllocationGranularityRecommended,
            )
        })
        .map(Some)
    }

    pub(crate) fn version(&self) -> u32 {
        self.version
    }

    /// An attribute of a device, or zero if the runtime is older than the attribute. Attributes keep
    /// their numbers from HIP 5 to 7, which `hipDeviceProp_t` does not do for its layout.
    pub(crate) fn attribute(&self, device: u32, attribute: c_int) -> CallResult<u32> {
        // SAFETY: it writes to a local.
        let value = out_value(0, |value| unsafe {
            self.table
                .hipDeviceGetAttribute(value, attribute, device as c_int)
        });
        self.tolerate(value, hipErrorInvalidValue, 0)
            .map(c_int::cast_unsigned)
    }

    /// What the runtime knows of `address`. HIP 5 fails for an unknown one, and later versions
    /// succeed with no pointers.
    pub(crate) fn pointer(&self, address: usize) -> CallResult<Option<hipPointerAttribute_t>> {
        // SAFETY: the address is looked up, not followed.
        let found = out_value(Default::default(), |found| unsafe {
            self.table.hipPointerGetAttributes(found, address as _)
        });
        let found = self.tolerate(found.map(Some), hipErrorInvalidValue, None)?;
        Ok(found.filter(|found| {
            (self.version < 6 || found.r#type != hipMemoryTypeUnregistered)
                && !(found.devicePointer.is_null() && found.hostPointer.is_null())
        }))
    }

    pub(crate) fn is_device_memory(&self, pointer: &hipPointerAttribute_t) -> bool {
        let device = if self.version < 6 {
            hipMemoryTypeDevice_V5
        } else {
            hipMemoryTypeDevice
        };
        pointer.r#type == device && pointer.isManaged == 0
    }

    /// Takes `code` as `value`, and keeps the application from finding it as the last error.
    pub(super) fn tolerate<T>(
        &self,
        outcome: CallResult<T>,
        code: c_int,
        value: T,
    ) -> CallResult<T> {
        if outcome
            .as_ref()
            .is_err_and(|fault| fault.code == Some(code))
        {
            self.clear_last_error();
        }
        tolerate(outcome, code, value)
    }
}
