//! Allocation, pointer attributes and copies.

use std::ffi::{c_int, c_uint};

use crate::alike::abi::*;
use crate::alike::entry_points;
use crate::call::Call;
use crate::error::{Error, Result, require};
use crate::model::{Advice, Handle, Kind, NOWHERE, Side, Transfer};
use crate::pointer::{In, Out};
use crate::pose::POSE;

const hipDeviceMallocFinegrained: c_uint = 1;
const hipDeviceMallocUncached: c_uint = 3;
const hipHostMallocNumaUser: c_uint = 0x2000_0000;
const hipHostMallocCoherent: c_uint = 0x4000_0000;
const hipHostMallocNonCoherent: c_uint = 0x8000_0000;
const hipIpcMemLazyEnablePeerAccess_V5: c_uint = 0;
const hipMemAdviseSetCoarseGrain: c_uint = 100;
const hipMemAdviseUnsetCoarseGrain: c_uint = 101;
const hipMemcpyHostToHost: c_uint = 0;
const hipMemcpyHostToDevice: c_uint = 1;
const hipMemcpyDeviceToHost: c_uint = 2;
const hipMemcpyDeviceToDevice: c_uint = 3;
const hipMemcpyDefault: c_uint = 4;
const hipMemoryTypeHost_V5: c_uint = 0;
const hipMemoryTypeDevice_V5: c_uint = 1;
const hipMemoryTypeUnregistered: c_uint = 0;
const hipMemoryTypeHost: c_uint = 1;
const hipMemoryTypeDevice: c_uint = 2;
const hipMemoryTypeManaged: c_uint = 3;

#[repr(C)]
#[derive(Default)]
struct hipPointerAttribute_t {
    r#type: c_uint,
    device: c_int,
    devicePointer: usize,
    hostPointer: usize,
    isManaged: c_int,
    allocationFlags: c_uint,
}

fn is_hip_5() -> bool {
    POSE.hip_version < 60_000_000
}

/// Unlike CUDA, HIP answers a request for nothing with a null pointer.
fn allocate(gpu: &mut Call, kind: Kind, len: usize, flags: c_uint) -> Result<usize> {
    if len == 0 {
        Ok(0)
    } else {
        gpu.allocate(kind, len, flags)
    }
}

/// HIP promises that a free first waits for the current device.
fn free(gpu: &mut Call, start: usize, host: bool) -> Result {
    gpu.wait_for_device()?;
    gpu.free(start, host)
}

fn sides(kind: c_uint) -> Result<[Side; 2]> {
    Ok(match kind {
        hipMemcpyHostToHost => [Side::Host; 2],
        hipMemcpyHostToDevice => [Side::Device, Side::Host],
        hipMemcpyDeviceToHost => [Side::Host, Side::Device],
        hipMemcpyDeviceToDevice => [Side::Device; 2],
        hipMemcpyDefault => [Side::Any; 2],
        _ => return Err(Error::Direction),
    })
}

entry_points! {
    fn hipMalloc(start: Out<usize>, len: usize) |gpu| {
        start.set(allocate(gpu, Kind::Device, len, 0)?)
    }

    fn hipExtMallocWithFlags(start: Out<usize>, len: usize, flags: c_uint) |gpu| {
        require(flags <= hipDeviceMallocFinegrained || flags == hipDeviceMallocUncached && !is_hip_5())?;
        start.set(allocate(gpu, Kind::Device, len, flags)?)
    }

    fn hipFree(start: usize) |gpu| {
        free(gpu, start, false)
    }

    fn hipHostMalloc(start: Out<usize>, len: usize, flags: c_uint) |gpu| {
        let coherence = hipHostMallocCoherent | hipHostMallocNonCoherent;
        let alike = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
        require(flags & !(alike | coherence | hipHostMallocNumaUser) == 0 && flags & coherence != coherence)?;
        start.set(allocate(gpu, Kind::Pinned, len, flags)?)
    }

    fn hipHostFree(start: usize) |gpu| {
        free(gpu, start, true)
    }

    fn hipMemAdvise(start: usize, len: usize, advice: c_uint, device: c_int) |gpu| {
        gpu.advise(start, len, match advice {
            hipMemAdviseSetCoarseGrain => Advice::CoarseGrained(true),
            hipMemAdviseUnsetCoarseGrain => Advice::CoarseGrained(false),
            _ => Advice::new(advice, device)?,
        })
    }

    fn hipPointerGetAttributes(attributes: Out<hipPointerAttribute_t>, address: usize) |gpu| {
        let Some((found, device)) = gpu.locate(address) else {
            require(!is_hip_5())?;
            let (r#type, device) = (hipMemoryTypeUnregistered, NOWHERE);
            return attributes.set(hipPointerAttribute_t { r#type, device, ..Default::default() });
        };
        attributes.set(hipPointerAttribute_t {
            r#type: match (is_hip_5(), found.kind) {
                (true, kind) if kind.cpu_may_touch() => hipMemoryTypeHost_V5,
                (true, _) => hipMemoryTypeDevice_V5,
                (false, Kind::Managed) => hipMemoryTypeManaged,
                (false, kind) if kind.is_host() => hipMemoryTypeHost,
                (false, _) => hipMemoryTypeDevice,
            },
            device,
            devicePointer: address,
            hostPointer: if found.kind.cpu_may_touch() { address } else { 0 },
            isManaged: (found.kind == Kind::Managed).into(),
            allocationFlags: found.flags,
        })
    }

    fn hipIpcOpenMemHandle(start: Out<usize>, handle: CUipcMemHandle, flags: c_uint) |gpu| {
        let lazy = if is_hip_5() { hipIpcMemLazyEnablePeerAccess_V5 } else { CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS };
        require(flags == lazy)?;
        start.set(gpu.import(handle.reserved)?)
    }

    fn hipMemcpy(to: usize, from: usize, len: usize, kind: c_uint) |gpu| {
        gpu.copy(Transfer { to, from, len }, sides(kind)?, None)
    }

    fn hipMemcpyAsync(to: usize, from: usize, len: usize, kind: c_uint, stream: Handle) |gpu| {
        gpu.copy(Transfer { to, from, len }, sides(kind)?, Some(stream))
    }

    fn hipMemcpyPeerAsync(to: usize, to_device: c_int, from: usize, from_device: c_int, len: usize, stream: Handle) |gpu| {
        gpu.device(to_device).and(gpu.device(from_device))?;
        gpu.copy(Transfer { to, from, len }, [Side::On(to_device), Side::On(from_device)], Some(stream))
    }

    /// HIP documents the attributes as not supported.
    fn hipMemcpyBatchAsync(
        to: In<usize>, from: In<usize>, lens: In<usize>, count: usize,
        _attributes: usize, _firsts: In<usize>, _sets: usize, failed: Out<usize>, stream: Handle,
    ) |gpu| {
        failed.set_if_wanted(usize::MAX);
        gpu.copy_batch(&Transfer::list([to, from, lens], count)?, stream)
    }

    fn hipMemset(start: usize, value: c_int, len: usize) |gpu| {
        gpu.fill(start, &[value as u8], len, None)
    }

    fn hipMemsetAsync(start: usize, value: c_int, len: usize, stream: Handle) |gpu| {
        gpu.fill(start, &[value as u8], len, Some(stream))
    }
}
