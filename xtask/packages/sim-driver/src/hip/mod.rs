//! The entry points that only HIP has in this shape. A name that ends in `_V5` is the value
//! before HIP 6.
#![allow(non_upper_case_globals, non_snake_case)]

mod device;
mod memory;

use std::ffi::c_uint;

pub(crate) const hipMemRangeAttributeCoherencyMode: c_uint = 100;
const hipEventDisableSystemFence: c_uint = 0x2000_0000;
const hipEventReleaseToDevice: c_uint = 0x4000_0000;
const hipEventReleaseToSystem: c_uint = 0x8000_0000;
pub(crate) const HIP_ONLY_EVENT_FLAGS: c_uint =
    hipEventDisableSystemFence | hipEventReleaseToDevice | hipEventReleaseToSystem;
