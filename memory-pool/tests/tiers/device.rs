//! Memory that the CPU may not address, whose copies run as late as they can: when waited for.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use memory_core::{
    Access, Allocation, Backend, BackendInfo, Deadline, Fence, Move, Progress, Queue, Request,
    Result, Signal, StorageKind, Stream, Transfer,
};
use memory_host::HeapBackend;

#[derive(Debug, Default)]
pub(crate) struct Controls {
    /// While it is set, no copy ends.
    pub(crate) stalled: AtomicBool,
    pub(crate) panics: AtomicBool,
    pub(crate) batches: AtomicUsize,
    pub(crate) in_flight: AtomicUsize,
    pub(crate) most_in_flight: AtomicUsize,
}

#[derive(Debug)]
pub(crate) struct Device {
    info: BackendInfo,
    heap: HeapBackend,
    pub(crate) controls: Arc<Controls>,
}

impl Device {
    pub(crate) fn new() -> Self {
        Self::with_controls(&Arc::default())
    }

    /// One whose allocations take whole pages, as a GPU's do.
    pub(crate) fn with_granularity(page: usize) -> Self {
        let mut device = Self::new();
        device.info = device.info.with_granularity(page);
        device
    }

    pub(crate) fn with_controls(controls: &Arc<Controls>) -> Self {
        Self {
            info: BackendInfo::new("device", StorageKind::unique(), Access::Opaque),
            heap: HeapBackend::new(),
            controls: Arc::clone(controls),
        }
    }
}

// SAFETY: the memory is the heap backend's, under a kind of its own and with a transfer.
unsafe impl Backend for Device {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.heap.allocate(request) }
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.heap.release(allocation, streams) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }
}

// SAFETY: it copies exactly the moves, after `after`, and says so only once it has. It panics only
// before it has started anything.
unsafe impl Transfer for Device {
    fn supports(&self, step: &Move<'_>) -> bool {
        let known = |kind| kind == self.info.kind() || kind == StorageKind::System;
        known(step.src.kind()) && known(step.dst.kind())
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        let controls = Arc::clone(&self.controls);
        assert!(!controls.panics.load(SeqCst), "the device is set to panic");
        controls.batches.fetch_add(1, SeqCst);
        let in_flight = controls.in_flight.fetch_add(1, SeqCst) + 1;
        controls.most_in_flight.fetch_max(in_flight, SeqCst);
        let addresses = |step: &Move<'_>| (step.src.addr(), step.dst.addr(), step.src.size());
        let moves: Vec<_> = moves.iter().map(addresses).collect();
        let after = Fence::all(after.to_vec());
        Ok(Fence::new(Late::new(&self.controls, move || {
            after.wait(Deadline::NEVER).unwrap();
            for (src, dst, size) in moves {
                // SAFETY: the caller of `submit` holds both ranges until this has run.
                unsafe { std::ptr::copy(src as *const u8, dst as *mut u8, size) };
            }
            controls.in_flight.fetch_sub(1, SeqCst);
        })))
    }
}

/// Work that runs when its fence is first looked at. It is also a stream with only that work.
pub(crate) struct Late {
    work: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    controls: Arc<Controls>,
}

impl Late {
    fn new(controls: &Arc<Controls>, work: impl FnOnce() + Send + 'static) -> Arc<Self> {
        Arc::new(Self {
            work: Mutex::new(Some(Box::new(work))),
            controls: Arc::clone(controls),
        })
    }

    /// A stream that is busy until its controls say otherwise.
    pub(crate) fn stalled_stream() -> (Stream, Arc<Controls>) {
        let controls = Arc::new(Controls::default());
        controls.stalled.store(true, SeqCst);
        (Stream::new(OneJob(Self::new(&controls, || {}))), controls)
    }

    pub(crate) fn stream(work: impl FnOnce() + Send + 'static) -> Stream {
        Stream::new(OneJob(Self::new(&Arc::default(), work)))
    }
}

impl fmt::Debug for Late {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Late")
    }
}

// SAFETY: it reports the end only after the work has run under its lock.
unsafe impl Signal for Late {
    fn poll(&self) -> Progress {
        let mut work = self.work.lock().unwrap();
        if work.is_some() && self.controls.stalled.load(SeqCst) {
            return Progress::Running;
        }
        work.take().into_iter().for_each(|work| work());
        Progress::Done
    }
}

#[derive(Debug)]
struct OneJob(Arc<Late>);

// SAFETY: every fence follows the one job that is queued.
unsafe impl Queue for OneJob {
    fn record(&self) -> Result<Fence> {
        Ok(Fence::new(self.0.clone()))
    }
}

/// A stream with no work, which panics when it is asked for a fence while its controls say so.
#[derive(Debug)]
pub(crate) struct Panicking(pub(crate) Arc<Controls>);

// SAFETY: it has no work.
unsafe impl Queue for Panicking {
    fn record(&self) -> Result<Fence> {
        assert!(!self.0.panics.load(SeqCst), "the stream is set to panic");
        Ok(Fence::all(Vec::new()))
    }
}
