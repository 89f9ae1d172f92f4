//! Starting up, and describing devices.

use std::ffi::{c_char, c_int, c_uint};

use super::abi::CUuuid;
use super::entry_points;
use crate::error::require;
use crate::pointer::Out;

entry_points! {
    fn cuInit | hipInit(flags: c_uint) |gpu| {
        require(flags == 0)?;
        gpu.initialised = true;
        Ok(())
    }

    fn cuDeviceGetCount | hipGetDeviceCount(count: Out<c_int>) |gpu| {
        count.set(gpu.devices.len() as c_int)
    }

    fn cuDeviceGet | hipDeviceGet(device: Out<c_int>, ordinal: c_int) |gpu| {
        gpu.device(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName | hipDeviceGetName(name: Out<c_char>, room: c_int, device: c_int) |gpu| {
        name.set_text(&gpu.device(device)?.card.name(), room.into())
    }

    fn cuDeviceGetUuid_v2 | hipDeviceGetUuid(uuid: Out<CUuuid>, device: c_int) |gpu| {
        uuid.set(CUuuid { bytes: gpu.device(device)?.card.uuid() })
    }

    fn cuDeviceGetPCIBusId | hipDeviceGetPCIBusId(id: Out<c_char>, room: c_int, device: c_int) |gpu| {
        id.set_text(&gpu.device(device)?.card.pci_address(), room.into())
    }

    fn cuDeviceTotalMem_v2 | hipDeviceTotalMem(bytes: Out<usize>, device: c_int) |gpu| {
        bytes.set(gpu.device(device)?.card.capacity())
    }

    fn cuMemGetInfo_v2 | hipMemGetInfo(free: Out<usize>, total: Out<usize>) |gpu| {
        let device = gpu.current_device()?;
        free.set(gpu.free_bytes(device)?)?;
        total.set(gpu.device(device)?.card.capacity())
    }

    fn cuDeviceCanAccessPeer | hipDeviceCanAccessPeer(can: Out<c_int>, device: c_int, peer: c_int) |gpu| {
        can.set(gpu.can_access_peer(device, peer)?.into())
    }

    fn cuCtxSynchronize | hipDeviceSynchronize() |gpu| {
        let context = gpu.current()?;
        gpu.synchronize_context(context)
    }
}
