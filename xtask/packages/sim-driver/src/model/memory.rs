//! Allocating, registering and freeing.

use std::ops::Range;

use super::managed::Hints;
use super::store::{CHUNK, JUNK, Store};
use super::{Driver, Handle, Ordinal};
use crate::error::{Error, Result, require};
use crate::os::{self, Addresses};
use crate::report::{refuse, violation};

/// Device memory of at least this size is aligned to it and takes a multiple of it.
pub(super) const LARGE_PAGE: usize = 2 << 20;
/// All that the vendors promise of an allocation's address, and all that a small one gets.
const PROMISED_ALIGNMENT: usize = 256;
/// Host memory holds junk only this far, so that a large allocation stays cheap.
const HOST_JUNK: usize = 16 << 20;
const MOST_PINNED: usize = 1 << 40;
const FREED_RANGES_KEPT: usize = 256;
const FREED_BYTES_KEPT: usize = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Device,
    /// From the stream-ordered pool with this handle.
    Pooled(Handle),
    /// Device memory of another process.
    Imported,
    /// Addresses that physical memory can be mapped into.
    Reserved,
    Pinned,
    Registered,
    Managed,
}

impl Kind {
    pub(crate) fn is_host(self) -> bool {
        matches!(self, Kind::Pinned | Kind::Registered)
    }

    pub(crate) fn cpu_may_touch(self) -> bool {
        self.is_host() || self == Kind::Managed
    }
}

pub(crate) struct Allocation {
    pub(crate) id: Handle,
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) kind: Kind,
    pub(crate) device: Ordinal,
    /// Reserved and pooled memory belongs to no context.
    pub(crate) context: Option<Handle>,
    /// The flags of the call that made it.
    pub(crate) flags: u32,
    pub(crate) hints: Hints,
    pub(crate) read_only: bool,
    pub(super) store: Store,
    /// Made during a capture, so it belongs to the graph.
    pub(super) in_graph: bool,
    pub(super) graph_frees: bool,
    /// For imported memory: the exporter's process and id, and how often it was opened here.
    pub(super) import: Option<((u64, u64), usize)>,
    addresses: Option<Addresses>,
}

impl Allocation {
    pub(super) fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

fn footprint(len: usize) -> Result<usize> {
    let unit = if len < LARGE_PAGE {
        2 * PROMISED_ALIGNMENT
    } else {
        LARGE_PAGE
    };
    len.checked_next_multiple_of(unit).ok_or(Error::OutOfMemory)
}

impl Driver {
    /// Finds addresses for new memory. An `align` of 0 gives the least that a real driver may.
    pub(super) fn add(
        &mut self,
        kind: Kind,
        device: Ordinal,
        len: usize,
        align: usize,
    ) -> Result<&mut Allocation> {
        let (align, skew) = match align {
            0 if kind.cpu_may_touch() => (os::page_size(), 0),
            0 if len < LARGE_PAGE => (os::page_size(), PROMISED_ALIGNMENT),
            0 => (LARGE_PAGE, 0),
            align => (align, 0),
        };
        // The spare room also keeps neighbours apart, so an overrun lands in no allocation.
        let room = len.checked_add(align).ok_or(Error::OutOfMemory)?;
        let addresses = Addresses::new(room, kind.cpu_may_touch())?;
        let start = addresses.start.next_multiple_of(align) + skew;
        if kind.cpu_may_touch() {
            for at in (0..len.min(HOST_JUNK)).step_by(CHUNK) {
                os::write_host(start + at, &JUNK[..CHUNK.min(len - at)]);
            }
        }
        Ok(self.insert(kind, device, start..start + len, Some(addresses)))
    }

    fn insert(
        &mut self,
        kind: Kind,
        device: Ordinal,
        range: Range<usize>,
        addresses: Option<Addresses>,
    ) -> &mut Allocation {
        let allocation = Allocation {
            id: self.new_handle(),
            start: range.start,
            len: range.len(),
            kind,
            device,
            context: self
                .top_context()
                .filter(|_| !matches!(kind, Kind::Reserved | Kind::Pooled(_))),
            flags: 0,
            hints: Hints::default(),
            read_only: false,
            store: Store::default(),
            in_graph: false,
            graph_frees: false,
            import: None,
            addresses,
        };
        self.allocations
            .entry(range.start)
            .insert_entry(allocation)
            .into_mut()
    }

    /// Allocates device, pinned or managed memory in the current context.
    pub(crate) fn allocate(&mut self, kind: Kind, len: usize, flags: u32) -> Result<usize> {
        let device = self.current_device()?;
        self.forbid_during_capture()?;
        require(len > 0)?;
        let free = self.free_bytes(device)?;
        let charge = if kind == Kind::Device {
            footprint(len)?
        } else {
            0
        };
        if charge > free || kind == Kind::Pinned && len > MOST_PINNED {
            return Err(Error::OutOfMemory);
        }
        let allocation = self.add(kind, device, len, 0)?;
        allocation.flags = flags;
        let start = allocation.start;
        if kind == Kind::Managed && len > free {
            violation(format!(
                "{len} bytes of managed memory with {free} free can hang a GPU"
            ));
        }
        self.charge(device, charge).map(|()| start)
    }

    pub(crate) fn register(
        &mut self,
        start: usize,
        len: usize,
        flags: u32,
        read_only: bool,
    ) -> Result {
        let device = self.current_device()?;
        self.forbid_during_capture()?;
        let end = start.checked_add(len).ok_or(Error::InvalidValue)?;
        require(len > 0 && os::is_mapped(start, len))?;
        match self.allocations.range(..end).next_back() {
            Some((_, before)) if before.range().end <= start => {}
            Some((_, other)) if other.kind == Kind::Registered => {
                return Err(Error::AlreadyRegistered);
            }
            Some(_) => return Err(Error::InvalidValue),
            None => {}
        }
        let allocation = self.insert(Kind::Registered, device, start..end, None);
        (allocation.flags, allocation.read_only) = (flags, read_only);
        Ok(())
    }

    pub(crate) fn unregister(&mut self, start: usize) -> Result {
        self.current()?;
        self.forbid_during_capture()?;
        let found = self
            .allocations
            .get(&start)
            .filter(|found| found.kind == Kind::Registered);
        let len = found
            .ok_or_else(|| {
                refuse(
                    Error::NotRegistered,
                    format!("{start:#x} is not registered"),
                )
            })?
            .len;
        if !os::is_mapped(start, len) {
            violation(format!("{start:#x} was unmapped while it was registered"));
        }
        self.cancel_uses(start..start + len);
        self.remove(start);
        Ok(())
    }

    /// Frees memory at once, with the call for host memory or the one for the rest.
    pub(crate) fn free(&mut self, start: usize, host: bool) -> Result {
        let device = self.current_device()?;
        self.forbid_during_capture()?;
        if start == 0 {
            return Ok(());
        }
        let found = self.to_free(start, |kind| match kind {
            Kind::Pinned => host,
            Kind::Device | Kind::Managed | Kind::Pooled(_) => !host,
            _ => false,
        })?;
        if found.kind == Kind::Device && found.device != device {
            violation(format!(
                "memory of device {} is freed on device {device}",
                found.device
            ));
        }
        self.cancel_uses(found.range());
        self.remove(start);
        Ok(())
    }

    /// The allocation that starts at `start`, if it is of a kind that this call can free.
    pub(super) fn to_free(&self, start: usize, fits: impl Fn(Kind) -> bool) -> Result<&Allocation> {
        let complaint = match self.allocations.get(&start) {
            Some(found) if fits(found.kind) => return Ok(found),
            Some(found) => format!("the wrong call to free {:?} memory", found.kind),
            None if self.was_freed(start) => format!("double free of {start:#x}"),
            None => format!("{start:#x} is not the start of an allocation"),
        };
        Err(refuse(Error::InvalidValue, complaint))
    }

    pub(super) fn remove(&mut self, start: usize) {
        let Some(allocation) = self.allocations.remove(&start) else {
            return;
        };
        match allocation.kind {
            Kind::Device => self.refund(allocation.device, footprint(allocation.len).unwrap_or(0)),
            Kind::Pooled(pool) => self.return_to_pool(pool, allocation.len),
            _ => {}
        }
        let Some(addresses) = allocation.addresses else {
            return;
        };
        if allocation.kind.cpu_may_touch() {
            addresses.revoke();
        }
        self.freed.push_back(addresses);
        while self.freed.len() > FREED_RANGES_KEPT
            || self.freed.iter().map(|range| range.len).sum::<usize>() > FREED_BYTES_KEPT
        {
            if let Some(old) = self.freed.pop_front() {
                self.forget_addresses(old.start..old.start + old.len);
            }
        }
    }

    pub(super) fn was_freed(&self, address: usize) -> bool {
        self.freed.iter().any(|range| range.contains(address))
    }

    pub(crate) fn find(&self, address: usize) -> Option<&Allocation> {
        let (_, before) = self.allocations.range(..=address).next_back()?;
        before.range().contains(&address).then_some(before)
    }

    /// As `find`, and the device that holds the byte. Reserved addresses count only if mapped.
    pub(crate) fn locate(&self, address: usize) -> Option<(&Allocation, Ordinal)> {
        let found = self.find(address)?;
        match found.kind {
            Kind::Reserved => Some((
                found,
                self.physicals[&self.mapping_at(address)?.1.physical].device,
            )),
            _ => Some((found, found.device)),
        }
    }

    /// The allocation around `address`; in a reservation, only the one mapping.
    pub(crate) fn extent(&self, address: usize) -> Option<Range<usize>> {
        match self.find(address)? {
            found if found.kind != Kind::Reserved => Some(found.range()),
            _ => self
                .mapping_at(address)
                .map(|(start, mapping)| start..start + mapping.len),
        }
    }

    pub(crate) fn pinned_bytes(&self) -> usize {
        self.allocations
            .values()
            .filter(|found| found.kind.is_host())
            .map(|found| found.len)
            .sum()
    }
}
