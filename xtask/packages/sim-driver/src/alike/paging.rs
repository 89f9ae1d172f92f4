//! Virtual memory.

use std::ffi::{c_int, c_uint};

use super::abi::*;
use super::entry_points;
use crate::error::{Error, Result, require};
use crate::model::{Access, Handle};
use crate::pointer::{In, Out};

impl CUmemLocation {
    pub(crate) fn device(&self) -> Result<c_int> {
        require(self.r#type == CU_MEM_LOCATION_TYPE_DEVICE).map(|()| self.id)
    }
}

impl CUmemAllocationProp {
    fn device(&self) -> Result<c_int> {
        require(self.r#type == CU_MEM_ALLOCATION_TYPE_PINNED && self.win32HandleMetaData == 0)?;
        self.location.device()
    }
}

fn grant(wanted: &CUmemAccessDesc) -> Result<(c_int, Access)> {
    let access = match wanted.flags {
        CU_MEM_ACCESS_FLAGS_PROT_NONE => Access::None,
        CU_MEM_ACCESS_FLAGS_PROT_READ => Access::Read,
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE => Access::ReadWrite,
        _ => return Err(Error::InvalidValue),
    };
    Ok((wanted.location.device()?, access))
}

entry_points! {
    fn cuMemGetAllocationGranularity | hipMemGetAllocationGranularity(bytes: Out<usize>, properties: In<CUmemAllocationProp>, which: c_uint) |gpu| {
        let granularity = gpu.granularity()?;
        require(which <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)?;
        gpu.device(properties.get()?.device()?)?;
        bytes.set(granularity)
    }

    fn cuMemAddressReserve | hipMemAddressReserve(start: Out<usize>, len: usize, align: usize, _hint: usize, flags: u64) |gpu| {
        start.set(gpu.reserve(len, align, flags)?)
    }

    fn cuMemAddressFree | hipMemAddressFree(start: usize, len: usize) |gpu| {
        gpu.unreserve(start, len)
    }

    fn cuMemCreate | hipMemCreate(memory: Out<Handle>, len: usize, properties: In<CUmemAllocationProp>, flags: u64) |gpu| {
        gpu.granularity()?;
        memory.set(gpu.create_physical(properties.get()?.device()?, len, flags)?)
    }

    fn cuMemRelease | hipMemRelease(memory: Handle) |gpu| {
        gpu.release_physical(memory)
    }

    fn cuMemMap | hipMemMap(start: usize, len: usize, offset: usize, memory: Handle, flags: u64) |gpu| {
        gpu.map(start, len, offset, memory, flags)
    }

    fn cuMemUnmap | hipMemUnmap(start: usize, len: usize) |gpu| {
        gpu.unmap(start, len)
    }

    fn cuMemSetAccess | hipMemSetAccess(start: usize, len: usize, wanted: In<CUmemAccessDesc>, count: usize) |gpu| {
        let grants = wanted.array(count)?.iter().map(grant).collect::<Result<Vec<_>>>()?;
        gpu.set_access(start, len, &grants)
    }
}
