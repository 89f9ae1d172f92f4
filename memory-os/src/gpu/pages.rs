//! Virtual memory on a device.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Mutex;

use memory_core::internal::lock;
use memory_core::{Allocation, ErrorKind, Granted, Request, Result, VirtualMemory};

use super::context::Context;
use super::{Call, Class, Driver, Record};

/// HIP allows 4 KiB, but each page costs several driver calls, and GPUs translate 2 MiB at a time.
const SMALLEST_PAGE: usize = 2 << 20;

/// A driver unmaps only what was mapped as a whole, so each page is a physical allocation of its
/// own. A page is mapped exactly if the ledger has a record of it.
#[derive(Debug)]
pub(super) struct Pages {
    context: &'static Context,
    size: usize,
    /// The driver's range behind each reservation.
    ranges: Mutex<HashMap<usize, (usize, usize)>>,
}

impl Pages {
    pub(super) fn of(context: &'static Context) -> Option<Self> {
        let granularity = context
            .abilities
            .granularity
            .filter(|unit| unit.is_power_of_two())?;
        Some(Self {
            context,
            size: granularity.max(SMALLEST_PAGE),
            ranges: Mutex::default(),
        })
    }

    /// # Safety
    ///
    /// The context is entered, and `address` is a reserved page that is not mapped.
    unsafe fn map_page(&self, driver: &dyn Driver, address: usize) -> Call {
        let (platform, device) = (self.context.platform, self.context.ordinal());
        let page = driver.create_page(device, self.size)?;
        // SAFETY: the caller vouches for the address, and the page is new.
        let mapped = unsafe { driver.map(address, self.size, page) };
        // SAFETY: the handle is ours. From here the mapping alone keeps the page.
        let _ = platform.insist(|| unsafe { driver.release_page(page) });
        mapped?;
        platform
            .records()
            .insert(Record::new(address, self.size, Class::Device, device, None));
        Ok(())
    }

    /// Unmaps whichever pages of a range are mapped. Returns whether none is left.
    ///
    /// # Safety
    ///
    /// The range is whole pages of a reservation, and nothing uses them.
    unsafe fn unmap(&self, address: usize, size: usize) -> bool {
        let platform = self.context.platform;
        if !platform.is_usable() {
            return false;
        }
        let mut clear = true;
        for address in (address..address + size).step_by(self.size) {
            let Some(record) = platform.records().remove(address) else {
                continue;
            };
            if !self
                .context
                // SAFETY: the page is mapped and unused.
                .clean_up(|driver| unsafe { driver.unmap(address, self.size) })
            {
                platform.records().insert(record);
                clear = false;
            }
        }
        clear
    }
}

// SAFETY: the driver's reservations are disjoint, and each page is mapped and unmapped on its own.
// Copies are split where a driver needs that, so neighbouring pages act as one range.
unsafe impl VirtualMemory for Pages {
    fn page_size(&self) -> usize {
        self.size
    }

    unsafe fn reserve(&self, request: &Request<'_>) -> Result<Allocation> {
        // HIP does not always honour an alignment, so room is left to align within.
        let align = request.align().max(self.size);
        let size = request.size() + align;
        let base = self
            .context
            .run("reserve", |driver| driver.reserve(size, self.size))
            .map_err(|error| error.with_requested(request.size()))?;
        let address = base.next_multiple_of(align);
        lock(&self.ranges).insert(address, (base, size));
        Ok(Allocation::new(address, request))
    }

    unsafe fn commit(&self, addr: usize, request: &Request<'_>) -> Result<Granted> {
        let (context, size) = (self.context, request.size());
        if size as u64 > context.info.total_bytes {
            return Err(
                context.with_sizes(context.refuse(ErrorKind::OutOfMemory, "commit", ""), size)
            );
        }
        let committed = context.run("commit", |driver| {
            for address in (addr..addr + size).step_by(self.size) {
                // A page that could not be unmapped is still there.
                if context.platform.records().find(address).is_none() {
                    // SAFETY: the caller vouches for the range.
                    unsafe { self.map_page(driver, address) }?;
                }
            }
            // Read after the pages are recorded, so that a peer added meanwhile misses none.
            let peers = lock(&context.peers).clone();
            [context.ordinal()]
                .into_iter()
                .chain(peers.into_keys())
                .try_for_each(|device| {
                    // SAFETY: the whole range is mapped.
                    unsafe { driver.grant(addr, size, device) }
                })
        });
        committed.map(|()| Granted::default()).map_err(|error| {
            // SAFETY: nobody has been given the pages.
            unsafe { self.unmap(addr, size) };
            context.with_sizes(error, size)
        })
    }

    unsafe fn decommit(&self, addr: usize, size: usize) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.unmap(addr, size) };
    }

    unsafe fn unreserve(&self, reservation: Allocation) {
        let (context, range) = (
            self.context,
            reservation.addr()..reservation.addr() + reservation.size(),
        );
        if !context.platform.is_usable() {
            return;
        }
        let Some((base, size)) = lock(&self.ranges).remove(&range.start) else {
            return;
        };
        let left = context.platform.records().addresses_in(range);
        if left
            .into_iter()
            // SAFETY: these pages have been decommitted, so nothing uses them.
            .all(|page| unsafe { self.unmap(page, self.size) })
        {
            // SAFETY: it is the driver's whole range, with nothing mapped in it.
            context.clean_up(|driver| unsafe { driver.unreserve(base, size) });
        }
    }
}

impl Context {
    /// Lets `peer` reach this device's pages, present and future.
    pub(super) fn open_pages_to(&self, peer: u32) -> Result<()> {
        if *lock(&self.peers).entry(peer).or_default() {
            return Ok(());
        }
        let ledger = self.platform.records();
        let pages = ledger.map(|&record| record).into_iter();
        for page in pages.filter(|record| record.base.is_none() && record.device == self.ordinal())
        {
            // SAFETY: it changes no byte, and the driver refuses a page that has gone meanwhile.
            let granted = self.run("enable peer access", |driver| unsafe {
                driver.grant(page.address, page.size, peer)
            });
            let is_live = |now: Record| now.allocated_at == page.allocated_at;
            if granted.is_err() && ledger.find(page.address).is_some_and(is_live) {
                lock(&self.peers).retain(|&known, &mut open| open || known != peer);
                return granted;
            }
        }
        // Only now may another thread's copy take the direct path.
        lock(&self.peers)
            .entry(peer)
            .and_modify(|open| *open = true);
        Ok(())
    }
}
