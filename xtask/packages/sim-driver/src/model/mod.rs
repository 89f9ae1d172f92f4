//! The devices of one vendor, with no knowledge of either vendor's names for things.

mod capture;
mod context;
mod event;
mod host_function;
mod ipc;
mod kernel;
mod managed;
mod memory;
mod paging;
mod place;
mod pool;
mod schedule;
mod store;
mod stream;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub(crate) use self::capture::{CaptureMode, CaptureStatus};
pub(crate) use self::host_function::HostFunction;
pub(crate) use self::managed::{Advice, HOST, NOWHERE};
pub(crate) use self::memory::Kind;
pub(crate) use self::paging::Access;
pub(crate) use self::pool::PoolFigure;
pub(crate) use self::schedule::{Clock, Work};
pub(crate) use self::transfer::{Side, Transfer};
use crate::cards::{Card, Vendor};
use crate::error::{Error, Result};
use crate::os::Addresses;
use crate::pose::POSE;

/// Names a context, stream, event, graph or the like. None is ever used twice.
pub(crate) type Handle = usize;
pub(crate) type Ordinal = i32;

pub(crate) struct Device {
    pub(crate) card: Card,
    pub(crate) used: usize,
    pub(crate) primary: Handle,
    pub(crate) default_pool: Handle,
}

pub(crate) struct Driver {
    pub(crate) vendor: Vendor,
    pub(crate) initialised: bool,
    pub(crate) devices: Vec<Device>,
    /// How many queries find work unfinished before one lets it run.
    pub(crate) patience: u64,
    /// A part of an entry point's name, and the stream to start capturing when that is next called.
    pub(crate) capture_before: Option<(String, Handle)>,
    random: Option<u64>,
    last_handle: Handle,
    contexts: BTreeMap<Handle, context::Context>,
    threads: BTreeMap<u64, context::Thread>,
    allocations: BTreeMap<usize, memory::Allocation>,
    /// Freed ranges, kept from reuse for a while so that a stale address is recognised.
    freed: VecDeque<Addresses>,
    physicals: BTreeMap<Handle, paging::Physical>,
    mappings: BTreeMap<usize, paging::Mapping>,
    pools: BTreeMap<Handle, pool::Pool>,
    streams: BTreeMap<Handle, stream::Stream>,
    events: BTreeMap<Handle, event::Event>,
    captures: BTreeMap<Handle, capture::Capture>,
    graphs: BTreeMap<Handle, capture::Graph>,
    /// The context of each loaded module.
    modules: BTreeMap<Handle, Handle>,
    /// The contexts in which a kernel has faulted.
    faulted: BTreeSet<Handle>,
}

impl Driver {
    pub(crate) fn new(vendor: Vendor) -> Self {
        let mut driver = Self {
            vendor,
            initialised: false,
            devices: Vec::new(),
            patience: 2,
            capture_before: None,
            random: POSE.seed,
            last_handle: (vendor as usize + 1) << 56,
            contexts: BTreeMap::new(),
            threads: BTreeMap::new(),
            allocations: BTreeMap::new(),
            freed: VecDeque::new(),
            physicals: BTreeMap::new(),
            mappings: BTreeMap::new(),
            pools: BTreeMap::new(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            captures: BTreeMap::new(),
            graphs: BTreeMap::new(),
            modules: BTreeMap::new(),
            faulted: BTreeSet::new(),
        };
        for (ordinal, card) in (0..).zip(Card::visible(vendor)) {
            // HIP keeps every device's context alive by itself.
            let primary = driver.add_context(ordinal, usize::from(vendor == Vendor::Amd));
            let default_pool = driver.add_pool(ordinal, 0);
            driver.devices.push(Device {
                card,
                used: 0,
                primary,
                default_pool,
            });
        }
        driver
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        self.last_handle
    }

    pub(crate) fn device(&self, ordinal: Ordinal) -> Result<&Device> {
        let index = usize::try_from(ordinal).map_err(|_| Error::InvalidDevice)?;
        self.devices.get(index).ok_or(Error::InvalidDevice)
    }

    pub(crate) fn free_bytes(&self, ordinal: Ordinal) -> Result<usize> {
        self.device(ordinal)
            .map(|device| device.card.capacity() - device.used)
    }

    fn charge(&mut self, ordinal: Ordinal, bytes: usize) -> Result {
        if bytes > self.free_bytes(ordinal)? {
            return Err(Error::OutOfMemory);
        }
        self.devices[ordinal as usize].used += bytes;
        Ok(())
    }

    fn refund(&mut self, ordinal: Ordinal, bytes: usize) {
        self.devices[ordinal as usize].used -= bytes;
    }

    /// One line for each piece of memory that has not been given back.
    pub(crate) fn live_memory(&self) -> Vec<String> {
        let allocations = self
            .allocations
            .values()
            .filter(|found| !found.graph_frees)
            .map(|found| {
                format!(
                    "{} bytes of {:?} memory at {:#x}",
                    found.len, found.kind, found.start
                )
            });
        let pages = self.physicals.values().map(|pages| {
            format!(
                "{} bytes of physical memory on device {}",
                pages.len, pages.device
            )
        });
        allocations.chain(pages).collect()
    }

    /// How many streams, events, graphs and pools the caller has made and not destroyed.
    pub(crate) fn live_handles(&self) -> usize {
        let streams = self.streams.values().filter(|stream| stream.is_callers());
        let pools = self.pools.values().filter(|pool| !pool.destroyed).count() - self.devices.len();
        streams.count() + self.events.len() + self.graphs.len() + pools
    }
}
