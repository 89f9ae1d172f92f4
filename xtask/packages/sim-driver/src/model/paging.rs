//! Virtual memory: reserved addresses, physical memory, and the mappings between them.

use std::collections::BTreeMap;
use std::fs::File;

use super::memory::LARGE_PAGE;
use super::store::Store;
use super::{Driver, Handle, Kind, Ordinal};
use crate::cards::Vendor;
use crate::error::{Error, Result, require, supported};
use crate::os;
use crate::pose::POSE;
use crate::report::refuse;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Access {
    None,
    Read,
    ReadWrite,
}

pub(super) struct Physical {
    pub(super) device: Ordinal,
    pub(super) len: usize,
    pub(super) store: Store,
    /// The memory lives until its handle is released and its last mapping is gone.
    released: bool,
    mappings: usize,
    /// The reservation that keeps it alive as well, in the releases of HIP that have that fault.
    kept_by: Option<usize>,
    /// HIP 7.14 spends one on each handle: github.com/ROCm/rocm-systems/issues/10604.
    _descriptor: Option<File>,
}

pub(super) struct Mapping {
    pub(super) len: usize,
    pub(super) physical: Handle,
    pub(super) access: BTreeMap<Ordinal, Access>,
}

fn insist(condition: bool, complaint: &str) -> Result {
    if condition {
        Ok(())
    } else {
        Err(refuse(Error::InvalidValue, complaint))
    }
}

impl Driver {
    pub(crate) fn has_virtual_memory(&self) -> bool {
        POSE.virtual_memory && (self.vendor == Vendor::Nvidia || POSE.hip_version >= 50_300_000)
    }

    fn is_hip(&self, release: (i32, i32)) -> bool {
        self.vendor == Vendor::Amd && POSE.hip_release() == release
    }

    pub(crate) fn granularity(&self) -> Result<usize> {
        supported(self.has_virtual_memory())?;
        Ok(if self.vendor == Vendor::Nvidia {
            LARGE_PAGE
        } else {
            os::page_size()
        })
    }

    fn granular(&self, values: &[usize]) -> Result {
        let unit = self.granularity()?;
        insist(
            values.iter().all(|value| value % unit == 0),
            "not a multiple of the granularity",
        )
    }

    pub(crate) fn reserve(&mut self, len: usize, align: usize, flags: u64) -> Result<usize> {
        self.granular(&[len])?;
        require(len > 0 && flags == 0 && (align == 0 || align.is_power_of_two()))?;
        let align = align.max(self.granularity()?);
        Ok(self.add(Kind::Reserved, 0, len, align)?.start)
    }

    pub(crate) fn unreserve(&mut self, start: usize, len: usize) -> Result {
        let found = self.to_free(start, |kind| kind == Kind::Reserved)?;
        insist(found.len == len, "the size is not that of the reservation")?;
        insist(
            self.mappings.range(found.range()).next().is_none(),
            "the reservation still has mappings",
        )?;
        self.remove(start);
        let kept = self.physicals.iter_mut().filter_map(|(&handle, memory)| {
            memory.kept_by.take_if(|by| *by == start).map(|_| handle)
        });
        for handle in kept.collect::<Vec<_>>() {
            self.collect(handle);
        }
        Ok(())
    }

    pub(crate) fn create_physical(
        &mut self,
        device: Ordinal,
        len: usize,
        flags: u64,
    ) -> Result<Handle> {
        self.granular(&[len])?;
        require(len > 0 && flags == 0)?;
        let descriptor = self.is_hip((7, 14)).then(|| os::anonymous_file("dmabuf"));
        let descriptor = descriptor.transpose()?;
        self.charge(device, len)?;
        let handle = self.new_handle();
        let store = Store::default();
        self.physicals.insert(
            handle,
            Physical {
                device,
                len,
                store,
                released: false,
                mappings: 0,
                kept_by: None,
                _descriptor: descriptor,
            },
        );
        Ok(handle)
    }

    fn physical(&mut self, handle: Handle) -> Result<&mut Physical> {
        let found = self
            .physicals
            .get_mut(&handle)
            .filter(|physical| !physical.released);
        found.ok_or_else(|| {
            refuse(
                Error::InvalidValue,
                "the physical memory is released or unknown",
            )
        })
    }

    pub(crate) fn release_physical(&mut self, handle: Handle) -> Result {
        self.physical(handle)?.released = true;
        self.collect(handle);
        Ok(())
    }

    fn collect(&mut self, handle: Handle) {
        if let Physical {
            released: true,
            mappings: 0,
            kept_by: None,
            device,
            len,
            ..
        } = self.physicals[&handle]
        {
            self.physicals.remove(&handle);
            // HIP 6.4.0 never gives the memory back: github.com/ROCm/hip/issues/3781.
            if !self.is_hip((6, 4)) {
                self.refund(device, len);
            }
        }
    }

    pub(crate) fn map(
        &mut self,
        start: usize,
        len: usize,
        offset: usize,
        physical: Handle,
        flags: u64,
    ) -> Result {
        self.granular(&[start, len])?;
        insist(
            len > 0 && offset == 0 && flags == 0,
            "the offset and flags must be 0, and the size not",
        )?;
        let reserved = self
            .find(start)
            .filter(|found| found.kind == Kind::Reserved);
        insist(
            reserved.is_some_and(|found| len <= found.range().end - start),
            "the range is not reserved",
        )?;
        // HIP 6.1 tries to map the whole reservation, and does not say when that fails.
        if self.is_hip((6, 1)) && reserved.is_some_and(|found| found.len != len) {
            return Ok(());
        }
        // HIP 7.2 keeps a page until its addresses are freed:
        // github.com/ROCm/legacy-rocm-build/issues/6021.
        let kept_by = reserved
            .filter(|_| self.is_hip((7, 2)))
            .map(|found| found.start);
        let before = self.mappings.range(..start + len).next_back();
        insist(
            before.is_none_or(|(at, mapping)| at + mapping.len <= start),
            "the range is already mapped",
        )?;
        let memory = self.physical(physical)?;
        insist(
            len == memory.len,
            "the size is not that of the physical memory",
        )?;
        memory.mappings += 1;
        memory.kept_by = kept_by;
        self.mappings.insert(
            start,
            Mapping {
                len,
                physical,
                access: BTreeMap::new(),
            },
        );
        Ok(())
    }

    pub(super) fn mapping_at(&self, address: usize) -> Option<(usize, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.len).then_some((start, mapping))
    }

    /// The starts of the whole mappings that make up exactly this range.
    fn tiling(&self, start: usize, len: usize) -> Result<Vec<usize>> {
        let (mut starts, mut at) = (Vec::new(), start);
        while let Some(mapping) = self.mappings.get(&at).filter(|_| at - start < len) {
            starts.push(at);
            at += mapping.len;
        }
        insist(
            len > 0 && at - start == len,
            "the range is not made of whole mappings",
        )?;
        Ok(starts)
    }

    pub(crate) fn unmap(&mut self, start: usize, len: usize) -> Result {
        self.forbid_during_capture()?;
        let starts = self.tiling(start, len)?;
        self.cancel_uses(start..start + len);
        for start in starts {
            let Some(Mapping { physical, .. }) = self.mappings.remove(&start) else {
                continue;
            };
            self.physicals
                .entry(physical)
                .and_modify(|memory| memory.mappings -= 1);
            self.collect(physical);
        }
        Ok(())
    }

    pub(crate) fn set_access(
        &mut self,
        start: usize,
        len: usize,
        grants: &[(Ordinal, Access)],
    ) -> Result {
        require(!grants.is_empty())?;
        let starts = self.tiling(start, len)?;
        for start in &starts {
            let owner = self.physicals[&self.mappings[start].physical].device;
            for &(device, _) in grants {
                if device != owner && !self.can_access_peer(device, owner)? {
                    return Err(Error::InvalidDevice);
                }
            }
        }
        for start in starts {
            self.mappings
                .entry(start)
                .and_modify(|mapping| mapping.access.extend(grants.iter().copied()));
        }
        Ok(())
    }
}
