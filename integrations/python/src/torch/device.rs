//! Every tensor of one device, where this library is PyTorch's whole allocator.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memory_core::internal::{ForkStamp, lock};
use memory_core::{ErrorKind, Request, Result, SharedBlock, Stream};
use memory_cuda::Gpu;
use memory_pool::{AddressAllocator, Stack};
use pyo3::prelude::*;

use super::graphs::{GraphPoolId, Graphs};
use super::library::RawStream;
use crate::record::record;

pub(super) struct Device {
    pub(super) gpu: Gpu,
    pub(super) made_in: ForkStamp,
    pub(super) graphs: Graphs,
    stack: Stack,
    blocks: AddressAllocator,
    /// PyTorch has a fixed set of streams, which it never destroys.
    streams: Mutex<BTreeMap<usize, &'static Stream>>,
    live_bytes: AtomicUsize,
    peak_live_bytes: AtomicUsize,
}

record! {
    /// PyTorch's memory on one device. Live bytes are those of tensors, as PyTorch asked for them.
    TorchStats {
        live_bytes: usize,
        peak_live_bytes: usize,
        reserved_bytes: usize,
        peak_reserved_bytes: usize,
    }
}

impl Device {
    pub(super) fn new(gpu: Gpu, stack: Stack) -> Self {
        Self {
            gpu,
            made_in: ForkStamp::now(),
            graphs: Graphs::default(),
            blocks: AddressAllocator::new(stack.memory()),
            stack,
            streams: Mutex::default(),
            live_bytes: AtomicUsize::new(0),
            peak_live_bytes: AtomicUsize::new(0),
        }
    }

    pub(super) fn known_stream(&self, raw: RawStream) -> Option<&'static Stream> {
        lock(&self.streams).get(&raw.addr()).copied()
    }

    /// Fails for a stream of another device.
    pub(super) fn stream(&self, raw: RawStream) -> Result<&'static Stream> {
        if let Some(stream) = self.known_stream(raw) {
            return Ok(stream);
        }
        // SAFETY: PyTorch passes a live stream. Its own last as long as the process, and the manual
        // says how long an `ExternalStream` must.
        let stream = unsafe { self.gpu.wrap_stream(raw, ()) }?;
        let keep = || &*Box::leak(Box::new(stream));
        Ok(lock(&self.streams).entry(raw.addr()).or_insert_with(keep))
    }

    pub(super) fn alloc(&self, size: usize, raw: RawStream) -> Result<usize> {
        let stream = self.stream(raw)?;
        let graph_pool = self.graphs.pool_of(stream)?;
        let alloc = || self.blocks.alloc(Request::new(size).on_stream(stream));
        let addr = alloc().or_else(|error| {
            let can_help = error.kind() == ErrorKind::OutOfMemory && self.graphs.has_retired();
            match can_help && self.collect().is_ok() {
                true => alloc(),
                false => Err(error),
            }
        })?;
        graph_pool.inspect(|&id| self.graphs.add_tensor(addr, id));
        let live = self.live_bytes.fetch_add(size, Relaxed) + size;
        self.peak_live_bytes.fetch_max(live, Relaxed);
        Ok(addr)
    }

    /// Frees behind `also`, as well as behind the streams that the block is known to be used on.
    pub(super) fn free(&self, addr: usize, size: usize, also: Option<RawStream>) {
        self.live_bytes.fetch_sub(size, Relaxed);
        if !self.graphs.retires(addr) {
            let also = also.and_then(|raw| self.stream(raw).ok());
            // PyTorch has checked the address, and a destructor has nobody to tell.
            let _ = self.blocks.free(addr, also);
        }
    }

    pub(super) fn block(&self, addr: usize) -> Option<SharedBlock> {
        self.blocks.get(addr).ok()
    }

    pub(super) fn begin_capture(&self, id: GraphPoolId, raw: RawStream) -> Result<()> {
        self.graphs.begin(id, self.stack.pool(), self.stream(raw)?)
    }

    fn collect(&self) -> Result<()> {
        let mut retired = self.graphs.collect(self.gpu)?.into_iter();
        retired.try_for_each(|addr| self.blocks.free(addr, None))
    }

    /// Programs count on `empty_cache` to wait for the device before memory goes, as `cudaFree`
    /// does. During a capture nothing goes.
    pub(super) fn empty_cache(&self) {
        let pool = self.stack.pool();
        if (self.graphs.has_retired() || pool.stats().idle_bytes > 0) && self.collect().is_ok() {
            pool.trim();
        }
    }

    pub(super) fn stats(&self) -> TorchStats {
        let pool = self.stack.pool().stats();
        TorchStats {
            live_bytes: self.live_bytes.load(Relaxed),
            peak_live_bytes: self.peak_live_bytes.load(Relaxed),
            reserved_bytes: pool.reserved_bytes,
            peak_reserved_bytes: pool.peak_reserved_bytes,
        }
    }

    pub(super) fn reset_peak(&self) {
        (self.peak_live_bytes).store(self.live_bytes.load(Relaxed), Relaxed);
    }
}
