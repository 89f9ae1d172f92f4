//! Allocation, pointer attributes and copies.
#![allow(non_snake_case)]

use std::ffi::{c_int, c_uint, c_void};

use crate::alike::abi::*;
use crate::alike::entry_points;
use crate::call::Call;
use crate::error::{Error, Result, require};
use crate::model::{Advice, HOST, Handle, Kind, Side, Transfer};
use crate::pointer::{In, Out};
use crate::report::refuse;

const CU_POINTER_ATTRIBUTE_CONTEXT: c_uint = 1;
const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
const CU_POINTER_ATTRIBUTE_DEVICE_POINTER: c_uint = 3;
const CU_POINTER_ATTRIBUTE_HOST_POINTER: c_uint = 4;
const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_uint = 7;
const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_uint = 8;
const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_uint = 11;
const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_uint = 12;
const CU_MEMORYTYPE_HOST: c_uint = 1;
const CU_MEMORYTYPE_DEVICE: c_uint = 2;
const CU_MEM_LOCATION_TYPE_HOST: c_uint = 2;
const CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT: c_uint = 4;
const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_uint = 1;
const CU_MEMCPY_SRC_ACCESS_ORDER_ANY: c_uint = 3;

#[repr(C)]
struct CUmemcpyAttributes {
    srcAccessOrder: c_uint,
    srcLocHint: CUmemLocation,
    dstLocHint: CUmemLocation,
    flags: c_uint,
}

fn place(location: &CUmemLocation) -> Result<c_int> {
    match location.r#type {
        CU_MEM_LOCATION_TYPE_HOST..=CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Ok(HOST),
        _ => location.device(),
    }
}

fn check_batch(
    count: usize,
    attributes: &[CUmemcpyAttributes],
    firsts: &[usize],
    stream: Handle,
) -> Result {
    // Reading the source during the call is not modelled, so that order is refused.
    let orders = [
        CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
        CU_MEMCPY_SRC_ACCESS_ORDER_ANY,
    ];
    let complaint = if stream <= 1 {
        "a batch cannot go on the legacy stream"
    } else if firsts.first() != Some(&0)
        || !firsts.is_sorted_by(|a, b| a < b)
        || firsts.last() >= Some(&count)
    {
        "the attribute indices must rise from 0 and stay below the count"
    } else if !attributes
        .iter()
        .all(|set| orders.contains(&set.srcAccessOrder))
    {
        "no valid source access order"
    } else {
        return Ok(());
    };
    Err(refuse(Error::InvalidValue, complaint))
}

fn pointer_attribute(gpu: &Call, value: Out<c_void>, attribute: c_uint, address: usize) -> Result {
    let (found, device) = gpu.locate(address).ok_or(Error::InvalidValue)?;
    let memory_type = if found.kind.is_host() {
        CU_MEMORYTYPE_HOST
    } else {
        CU_MEMORYTYPE_DEVICE
    };
    match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => value.typed().set(found.context.unwrap_or(0)),
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => value.typed().set(memory_type),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => value.typed().set(address),
        CU_POINTER_ATTRIBUTE_HOST_POINTER if found.kind.cpu_may_touch() => {
            value.typed().set(address)
        }
        CU_POINTER_ATTRIBUTE_BUFFER_ID => value.typed().set(found.id),
        CU_POINTER_ATTRIBUTE_IS_MANAGED => {
            value.typed().set(c_uint::from(found.kind == Kind::Managed))
        }
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => value.typed().set(device),
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => value.typed().set(found.start),
        CU_POINTER_ATTRIBUTE_RANGE_SIZE => value.typed().set(found.len),
        _ => Err(Error::InvalidValue),
    }
}

entry_points! {
    fn cuMemAlloc_v2(start: Out<usize>, len: usize) |gpu| {
        start.set(gpu.allocate(Kind::Device, len, 0)?)
    }

    /// It "may" wait for the device, so here it does not.
    fn cuMemFree_v2(start: usize) |gpu| {
        gpu.free(start, false)
    }

    fn cuMemHostAlloc(start: Out<usize>, len: usize, flags: c_uint) |gpu| {
        let known = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
        require(flags & !known == 0)?;
        start.set(gpu.allocate(Kind::Pinned, len, flags)?)
    }

    fn cuMemFreeHost(start: usize) |gpu| {
        gpu.free(start, true)
    }

    fn cuMemAdvise(start: usize, len: usize, advice: c_uint, device: c_int) |gpu| {
        gpu.advise(start, len, Advice::new(advice, device)?)
    }

    fn cuMemAdvise_v2(start: usize, len: usize, advice: c_uint, location: CUmemLocation) |gpu| {
        // Advice that names no place ignores the location, whatever it holds.
        gpu.advise(start, len, Advice::new(advice, place(&location).unwrap_or(c_int::MIN))?)
    }

    fn cuMemPrefetchAsync_v2(start: usize, len: usize, to: CUmemLocation, flags: c_uint, stream: Handle) |gpu| {
        require(flags == 0)?;
        gpu.prefetch(start, len, place(&to)?, stream)
    }

    fn cuPointerGetAttribute(value: Out<c_void>, attribute: c_uint, address: usize) |gpu| {
        pointer_attribute(gpu, value, attribute, address)
    }

    fn cuIpcOpenMemHandle_v2(start: Out<usize>, handle: CUipcMemHandle, flags: c_uint) |gpu| {
        require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)?;
        start.set(gpu.import(handle.reserved)?)
    }

    fn cuMemcpy(to: usize, from: usize, len: usize) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Any; 2], None)
    }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: Handle) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Any; 2], Some(stream))
    }

    fn cuMemcpyPeerAsync(to: usize, to_context: Handle, from: usize, from_context: Handle, len: usize, stream: Handle) |gpu| {
        let sides = [Side::On(gpu.device_of(to_context)?), Side::On(gpu.device_of(from_context)?)];
        gpu.copy(Transfer { to, from, len }, sides, Some(stream))
    }

    fn cuMemcpyBatchAsync(
        to: In<usize>, from: In<usize>, lens: In<usize>, count: usize,
        attributes: In<CUmemcpyAttributes>, firsts: In<usize>, sets: usize,
        failed: Out<usize>, stream: Handle,
    ) |gpu| {
        failed.set_if_wanted(usize::MAX);
        check_batch(count, &attributes.array(sets)?, &firsts.array(sets)?, stream)?;
        gpu.copy_batch(&Transfer::list([to, from, lens], count)?, stream)
    }

    fn cuMemcpyBatchAsync_v2(
        to: In<usize>, from: In<usize>, lens: In<usize>, count: usize,
        attributes: In<CUmemcpyAttributes>, firsts: In<usize>, sets: usize, stream: Handle,
    ) |gpu| {
        check_batch(count, &attributes.array(sets)?, &firsts.array(sets)?, stream)?;
        gpu.copy_batch(&Transfer::list([to, from, lens], count)?, stream)
    }
}
