//! Host memory that poses as a device, with streams whose work the test starts and finishes.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use memory_core::internal::Backoff;
use memory_core::{
    Access, Allocation, Backend, BackendInfo, Deadline, Error, ErrorKind, Fence, Progress, Queue,
    Request, Result, Signal, StorageKind, Stream, StreamOrder, Transfer, VirtualMemory,
};
use memory_host::HostBackend;

/// The work of one stream, numbered from one.
#[derive(Debug, Default)]
pub(crate) struct Work {
    queued: AtomicU64,
    finished: AtomicU64,
    /// Fences recorded and polled.
    pub(crate) calls: AtomicU64,
    pub(crate) broken: AtomicBool,
    pub(crate) panics: AtomicBool,
    /// Each wait for a fence finishes one piece of work.
    pub(crate) finishes_when_awaited: AtomicBool,
}

impl Work {
    pub(crate) fn queue(&self) -> u64 {
        self.queued.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn finish(&self) {
        self.finished.store(self.queued.load(SeqCst), SeqCst);
    }

    pub(crate) fn finish_one(&self) {
        self.finished.store(
            (self.finished.load(SeqCst) + 1).min(self.queued.load(SeqCst)),
            SeqCst,
        );
    }

    pub(crate) fn has_finished(&self, number: u64) -> bool {
        self.finished.load(SeqCst) >= number
    }
}

#[derive(Debug)]
struct Manual(Arc<Work>);

// SAFETY: a fence stops only when the work queued before it has been finished.
unsafe impl Queue for Manual {
    fn record(&self) -> Result<Fence> {
        self.0.calls.fetch_add(1, SeqCst);
        if self.0.broken.load(SeqCst) {
            return Err(Error::new(
                ErrorKind::Device,
                "record",
                "the stream is broken",
            ));
        }
        Ok(Fence::new(Arc::new(Mark(
            self.0.clone(),
            self.0.queued.load(SeqCst),
        ))))
    }
}

#[derive(Debug)]
struct Mark(Arc<Work>, u64);

// SAFETY: finished work stays finished.
unsafe impl Signal for Mark {
    fn poll(&self) -> Progress {
        self.0.calls.fetch_add(1, SeqCst);
        assert!(!self.0.panics.load(SeqCst), "the fence is set to panic");
        if self.0.has_finished(self.1) {
            Progress::Done
        } else {
            Progress::Running
        }
    }

    fn wait(&self, deadline: Deadline) -> Progress {
        if self.0.finishes_when_awaited.load(SeqCst) {
            self.0.finish_one();
        }
        let mut backoff = Backoff::new();
        while !self.0.has_finished(self.1) && backoff.pause(deadline) {}
        self.poll()
    }
}

pub(crate) fn stream() -> (Stream, Arc<Work>) {
    let work = Arc::new(Work::default());
    (Stream::new(Manual(work.clone())), work)
}

#[derive(Debug)]
pub(crate) struct Device(HostBackend, BackendInfo);

impl Device {
    /// `Access::Opaque` poses as device memory, and `Access::Direct` as pinned memory.
    pub(crate) fn new(access: Access) -> Self {
        Self(
            HostBackend::new(),
            BackendInfo::new("device", StorageKind::unique(), access).with_alignment(256),
        )
    }
}

// SAFETY: the memory is the host backend's. The tests put a pool on it, which passes no stream
// down, and never copy to or from it.
unsafe impl Backend for Device {
    fn info(&self) -> &BackendInfo {
        &self.1
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.allocate(request) }
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        assert!(streams.is_empty());
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.release(allocation, streams) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        self.0.transfer()
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.0.virtual_memory()
    }

    fn ordering(&self) -> Option<&dyn StreamOrder> {
        Some(self)
    }
}

impl StreamOrder for Device {
    fn create_stream(&self) -> Result<Stream> {
        Ok(stream().0)
    }
}
