//! Blocks and pages in one scratch file.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use memory_core_handles::internal::lock;
use memory_core_handles::{
    Access, Allocation, Backend, BackendInfo, Error, ErrorKind, Granted, Request, Result, Stream,
    Transfer, VirtualMemory,
};

use crate::engine::Engine;
use crate::file::{DiskFile, NAME};
use crate::offset_allocator::OffsetAllocator;
use crate::transfer::{FileTransfer, PreparedEngine};
use crate::{DiskOptions, Fallback, IoMode};

/// Memory in a scratch file that has no name, and so vanishes however the process ends.
///
/// Addresses are offsets in the file. Space is reserved when it is allocated or committed, so a
/// full disk is an [`ErrorKind::OutOfMemory`] then, and goes back to the file system on release.
/// That costs a system call each way: put a pool on top for many small blocks.
pub struct DiskBackend {
    info: BackendInfo,
    transfer: FileTransfer,
    offsets: Mutex<Offsets>,
    shortened: Condvar,
}

struct Offsets {
    allocator: OffsetAllocator,
    /// The file is being cut at the end of `allocator`, so nothing may be put there yet.
    shortening: bool,
}

impl DiskBackend {
    /// Makes a scratch file in `folder`, preferring direct I/O and io_uring.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        Self::with_options(folder, DiskOptions::new())
    }

    /// Makes a scratch file in `folder`. Fails if something that is required cannot be had.
    pub fn with_options(folder: impl AsRef<Path>, options: DiskOptions) -> Result<Self> {
        let file = DiskFile::scratch(folder.as_ref(), options.direct_io)?;
        Ok(Self {
            info: BackendInfo::new(NAME, file.kind(), Access::Opaque)
                .with_alignment(file.block())
                .with_granularity(file.block()),
            transfer: PreparedEngine::new(options.io_uring, Engine::with_ring)?.attach(file),
            offsets: Mutex::new(Offsets {
                allocator: OffsetAllocator::default(),
                shortening: false,
            }),
            shortened: Condvar::new(),
        })
    }

    /// How the file is being read and written.
    pub fn io_mode(&self) -> IoMode {
        self.transfer.mode()
    }

    fn file(&self) -> &DiskFile {
        self.transfer.file()
    }

    fn granted(&self) -> Granted {
        Granted::default().with_direct_io(self.file().is_direct())
    }

    fn range(&self, start: usize, size: usize) -> Range<usize> {
        start..start + size.next_multiple_of(self.file().block())
    }

    fn offsets(&self) -> MutexGuard<'_, Offsets> {
        self.shortened
            .wait_while(lock(&self.offsets), |offsets| offsets.shortening)
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn allocate_offsets(
        &self,
        operation: &'static str,
        request: &Request<'_>,
    ) -> Result<Range<usize>> {
        self.file().check_owner(operation)?;
        let len = self.range(0, request.size()).len();
        let align = request.align().max(self.file().block());
        let taken = self.offsets().allocator.allocate(len, align);
        taken.ok_or_else(|| {
            let detail = "the file has no such range of offsets left";
            Error::new(ErrorKind::OutOfMemory, operation, detail)
                .with_backend(NAME)
                .with_requested(request.size())
        })
    }

    fn free_offsets(&self, range: Range<usize>) {
        let must_cut = self.file().fell_back(Fallback::NoHolePunching);
        let mut offsets = self.offsets();
        let at_end = range.end == offsets.allocator.end();
        offsets.allocator.free(range);
        if !(must_cut && at_end) {
            return;
        }
        let end = offsets.allocator.end();
        offsets.shortening = true;
        drop(offsets);
        let _ = self.file().shorten_to(end);
        lock(&self.offsets).shortening = false;
        self.shortened.notify_all();
    }

    fn reserve_space(&self, range: Range<usize>, request: &Request<'_>) -> Result<()> {
        let reserved = self.file().reserve(range);
        reserved.map_err(|error| error.with_requested(request.size()))
    }
}

// SAFETY: `OffsetAllocator` hands out disjoint, aligned ranges, which belong to their holder until
// they have been punched and given back. Every byte of a file is initialised, and a hole reads as
// zeros. The descriptor in the kind stays open as long as the backend, and nothing else can open
// the file.
unsafe impl Backend for DiskBackend {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        let range = self.allocate_offsets("allocate", request)?;
        self.reserve_space(range.clone(), request)
            .inspect_err(|_| self.free_offsets(range.clone()))?;
        Ok(Allocation::new(range.start, request)
            .with_granted(self.granted())
            .with_zeroed(!self.file().fell_back(Fallback::NoHolePunching)))
    }

    unsafe fn release(&self, allocation: Allocation, _: &[Stream]) {
        if !self.file().is_inherited() {
            let range = self.range(allocation.addr(), allocation.size());
            self.file().punch_hole(range.clone());
            self.free_offsets(range);
        }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(&self.transfer)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self)
    }
}

// SAFETY: a reservation is a range from `OffsetAllocator`, and reserving or punching whole blocks
// of a file leaves the others alone.
unsafe impl VirtualMemory for DiskBackend {
    fn page_size(&self) -> usize {
        self.file().block()
    }

    unsafe fn reserve(&self, request: &Request<'_>) -> Result<Allocation> {
        let range = self.allocate_offsets("reserve", request)?;
        // A pool can retry a refused reservation with a smaller one, but not a refused `commit`.
        (self.file().check_max_file_size(range.end))
            .inspect_err(|_| self.free_offsets(range.clone()))
            .map_err(|error| error.with_requested(request.size()))?;
        Ok(Allocation::new(range.start, request).with_granted(self.granted()))
    }

    unsafe fn commit(&self, addr: usize, request: &Request<'_>) -> Result<Granted> {
        self.file().check_owner("commit")?;
        self.reserve_space(self.range(addr, request.size()), request)?;
        Ok(self.granted())
    }

    unsafe fn decommit(&self, addr: usize, size: usize) {
        if !self.file().is_inherited() {
            self.file().punch_hole(self.range(addr, size));
        }
    }

    unsafe fn unreserve(&self, reservation: Allocation) {
        if !self.file().is_inherited() {
            self.free_offsets(self.range(reservation.addr(), reservation.size()));
        }
    }
}

impl fmt::Debug for DiskBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DiskBackend({:?})", self.file().path())
    }
}
