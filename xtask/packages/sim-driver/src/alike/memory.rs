//! Host, managed, pooled and shared memory, and the copies that name their direction.

use std::ffi::{c_int, c_uint, c_void};

use super::abi::*;
use super::entry_points;
use crate::error::{Error, Result, require};
use crate::model::{Advice, Handle, Kind, NOWHERE, PoolFigure, Side, Transfer};
use crate::pointer::{In, Out};

impl Advice {
    pub(crate) fn new(advice: c_uint, place: c_int) -> Result<Self> {
        Ok(match advice {
            CU_MEM_ADVISE_SET_READ_MOSTLY => Advice::ReadMostly(true),
            CU_MEM_ADVISE_UNSET_READ_MOSTLY => Advice::ReadMostly(false),
            CU_MEM_ADVISE_SET_PREFERRED_LOCATION => Advice::Prefer(Some(place)),
            CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => Advice::Prefer(None),
            CU_MEM_ADVISE_SET_ACCESSED_BY => Advice::AccessedBy(place, true),
            CU_MEM_ADVISE_UNSET_ACCESSED_BY => Advice::AccessedBy(place, false),
            _ => return Err(Error::InvalidValue),
        })
    }
}

entry_points! {
    fn cuMemHostRegister_v2 | hipHostRegister(start: usize, len: usize, flags: c_uint) |gpu| {
        let known = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY;
        require(flags & !known == 0)?;
        gpu.register(start, len, flags, flags & CU_MEMHOSTREGISTER_READ_ONLY != 0)
    }

    fn cuMemHostUnregister | hipHostUnregister(start: usize) |gpu| {
        gpu.unregister(start)
    }

    fn cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(mapped: Out<usize>, host: usize, flags: c_uint) |gpu| {
        gpu.current()?;
        require(flags == 0 && gpu.find(host).is_some_and(|found| found.kind.is_host()))?;
        mapped.set(host)
    }

    fn cuMemHostGetFlags | hipHostGetFlags(flags: Out<c_uint>, host: usize) |gpu| {
        let found = gpu.find(host).filter(|found| found.kind == Kind::Pinned);
        flags.set(found.ok_or(Error::InvalidValue)?.flags)
    }

    fn cuMemGetAddressRange_v2 | hipMemGetAddressRange(start: Out<usize>, len: Out<usize>, address: usize) |gpu| {
        gpu.current()?;
        let range = gpu.extent(address).ok_or(Error::NotFound)?;
        start.set_if_wanted(range.start);
        len.set_if_wanted(range.len());
        Ok(())
    }

    fn cuMemAllocManaged | hipMallocManaged(start: Out<usize>, len: usize, flags: c_uint) |gpu| {
        require(matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))?;
        start.set(gpu.allocate(Kind::Managed, len, flags)?)
    }

    fn cuMemPrefetchAsync | hipMemPrefetchAsync(start: usize, len: usize, to: c_int, stream: Handle) |gpu| {
        gpu.prefetch(start, len, to, stream)
    }

    fn cuMemRangeGetAttribute | hipMemRangeGetAttribute(value: Out<c_void>, room: usize, attribute: c_uint, start: usize, len: usize) |gpu| {
        require(room == size_of::<c_int>())?;
        let hints = gpu.hints(start, len)?;
        value.typed::<c_int>().set(match attribute {
            CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => hints.read_mostly.into(),
            CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION => hints.preferred.unwrap_or(NOWHERE),
            CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY => hints.accessed_by.unwrap_or(NOWHERE),
            CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION => hints.last_prefetch.unwrap_or(NOWHERE),
            crate::hip::hipMemRangeAttributeCoherencyMode => hints.coarse_grained.into(),
            _ => return Err(Error::InvalidValue),
        })
    }

    fn cuMemAllocAsync | hipMallocAsync(start: Out<usize>, len: usize, stream: Handle) |gpu| {
        start.set(gpu.allocate_on(stream, None, len)?)
    }

    fn cuMemAllocFromPoolAsync | hipMallocFromPoolAsync(start: Out<usize>, len: usize, pool: Handle, stream: Handle) |gpu| {
        start.set(gpu.allocate_on(stream, Some(pool), len)?)
    }

    fn cuMemFreeAsync | hipFreeAsync(start: usize, stream: Handle) |gpu| {
        gpu.free_on(stream, start)
    }

    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool | hipDeviceGetDefaultMemPool | hipDeviceGetMemPool(pool: Out<Handle>, device: c_int) |gpu| {
        pool.set(gpu.default_pool(device)?)
    }

    fn cuMemPoolCreate | hipMemPoolCreate(pool: Out<Handle>, properties: In<CUmemPoolProps>) |gpu| {
        let properties = properties.get()?;
        require(properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED)?;
        pool.set(gpu.create_pool(properties.location.device()?, properties.maxSize)?)
    }

    fn cuMemPoolDestroy | hipMemPoolDestroy(pool: Handle) |gpu| {
        gpu.destroy_pool(pool)
    }

    fn cuMemPoolTrimTo | hipMemPoolTrimTo(pool: Handle, keep: usize) |gpu| {
        gpu.trim_pool(pool, keep)
    }

    fn cuMemPoolSetAttribute | hipMemPoolSetAttribute(pool: Handle, attribute: c_uint, value: In<c_void>) |gpu| {
        require(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)?;
        gpu.set_pool_threshold(pool, value.typed().get()?)
    }

    fn cuMemPoolGetAttribute | hipMemPoolGetAttribute(pool: Handle, attribute: c_uint, value: Out<c_void>) |gpu| {
        let figure = match attribute {
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => PoolFigure::Threshold,
            CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => PoolFigure::Reserved,
            CU_MEMPOOL_ATTR_USED_MEM_CURRENT => PoolFigure::Used,
            _ => return Err(Error::InvalidValue),
        };
        value.typed().set(gpu.pool_figure(pool, figure)?)
    }

    fn cuIpcGetMemHandle | hipIpcGetMemHandle(handle: Out<CUipcMemHandle>, start: usize) |gpu| {
        handle.set(CUipcMemHandle { reserved: gpu.export(start)? })
    }

    fn cuIpcCloseMemHandle | hipIpcCloseMemHandle(start: usize) |gpu| {
        gpu.close_import(start)
    }

    fn cuMemcpyHtoD_v2 | hipMemcpyHtoD(to: usize, from: usize, len: usize) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Device, Side::Host], None)
    }

    fn cuMemcpyDtoH_v2 | hipMemcpyDtoH(to: usize, from: usize, len: usize) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Host, Side::Device], None)
    }

    fn cuMemcpyDtoD_v2 | hipMemcpyDtoD(to: usize, from: usize, len: usize) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Device; 2], None)
    }

    fn cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(to: usize, from: usize, len: usize, stream: Handle) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Device, Side::Host], Some(stream))
    }

    fn cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(to: usize, from: usize, len: usize, stream: Handle) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Host, Side::Device], Some(stream))
    }

    fn cuMemcpyDtoDAsync_v2 | hipMemcpyDtoDAsync(to: usize, from: usize, len: usize, stream: Handle) |gpu| {
        gpu.copy(Transfer { to, from, len }, [Side::Device; 2], Some(stream))
    }

    fn cuMemsetD8_v2 | hipMemsetD8(start: usize, value: u8, count: usize) |gpu| {
        gpu.fill(start, &[value], count, None)
    }

    fn cuMemsetD8Async | hipMemsetD8Async(start: usize, value: u8, count: usize, stream: Handle) |gpu| {
        gpu.fill(start, &[value], count, Some(stream))
    }

    fn cuMemsetD32Async | hipMemsetD32Async(start: usize, value: c_uint, count: usize, stream: Handle) |gpu| {
        gpu.fill(start, &value.to_ne_bytes(), count, Some(stream))
    }
}
