//! A disk whose every read and write ends late, as on a network volume.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use memory_core::prelude::*;
use memory_core::{
    Allocation, BackendInfo, Fence, Move, Progress, Result, Signal, Transfer, VirtualMemory,
};
use memory_disk::DiskBackend;

#[derive(Debug)]
pub(crate) struct SlowDisk {
    pub(crate) disk: DiskBackend,
    pub(crate) latency: Duration,
}

// SAFETY: the memory is the disk's, and so is every answer but the transfer, which wraps its own.
unsafe impl Backend for SlowDisk {
    fn info(&self) -> &BackendInfo {
        self.disk.info()
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.disk.allocate(request) }
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.disk.release(allocation, streams) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.disk.virtual_memory()
    }
}

// SAFETY: the disk does the work, and its end is only reported later.
unsafe impl Transfer for SlowDisk {
    fn supports(&self, step: &Move<'_>) -> bool {
        self.disk.transfer().is_some_and(|it| it.supports(step))
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        let transfer = self.disk.transfer().expect("a disk has one");
        Ok(Fence::new(Arc::new(Delayed {
            // SAFETY: the caller's duties are the same.
            fence: unsafe { transfer.submit(moves, after) }?,
            latency: self.latency,
            end: OnceLock::new(),
        })))
    }
}

#[derive(Debug)]
struct Delayed {
    fence: Fence,
    latency: Duration,
    /// The latency counts from when the real work was first seen to have ended.
    end: OnceLock<Instant>,
}

impl Delayed {
    fn left(&self) -> Duration {
        let end = self.end.get_or_init(|| Instant::now() + self.latency);
        end.saturating_duration_since(Instant::now())
    }
}

// SAFETY: it reports an end only after the real fence has.
unsafe impl Signal for Delayed {
    fn poll(&self) -> Progress {
        match self.fence.poll() {
            Progress::Done if !self.left().is_zero() => Progress::Running,
            progress => progress,
        }
    }

    fn wait(&self, deadline: Deadline) -> Progress {
        if self.fence.wait(deadline).is_ok() {
            std::thread::sleep(
                self.left()
                    .min(deadline.remaining().unwrap_or(Duration::MAX)),
            );
        }
        self.poll()
    }
}
