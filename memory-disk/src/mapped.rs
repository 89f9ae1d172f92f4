//! Files that the CPU addresses.
#![allow(unsafe_code)]

use std::path::Path;

use memmap2::{MmapOptions, MmapRaw};
use memory_core_handles::{
    Access, MemoryDescriptor, NixlCompatible, Region, RegionMut, Result, Span, StorageKind,
};

use crate::{DiskOptions, DiskStorage, IoMode};

/// A mapped file, which the kernel pages in and out. Its space is reserved first, so touching it
/// on a full disk does not raise `SIGBUS`.
///
/// A scratch file is host memory like any other, and gives slices.
///
/// ```
/// use memory_disk::MappedFile;
/// use memory_disk::prelude::*;
///
/// let mut table = MappedFile::scratch(std::env::temp_dir(), 8 << 20)?;
/// table.as_typed_mut::<u64>()?[1000] = 7;
/// # Ok::<(), Error>(())
/// ```
///
/// Any program may change or shorten a named file, so it gives no slice, and safe copies go
/// through the file and not the mapping: past a new end they fail where a pointer would fault.
/// As a descriptor it is the file. [`as_ptr`](Self::as_ptr) is the mapping.
#[derive(Debug)]
pub struct MappedFile {
    map: MmapRaw,
    storage: DiskStorage,
}

/// Copies go through the page cache, so that they and the mapping see the same bytes.
const CACHED: DiskOptions = DiskOptions {
    direct_io: None,
    io_uring: None,
    truncate: false,
};

impl MappedFile {
    /// Maps a [`DiskStorage::scratch`] file.
    pub fn scratch(folder: impl AsRef<Path>, size: usize) -> Result<Self> {
        Self::map(DiskStorage::scratch_with(folder, size, CACHED)?)
    }

    /// Maps a [`DiskStorage::named`] file.
    pub fn named(path: impl AsRef<Path>, size: usize) -> Result<Self> {
        Self::map(DiskStorage::named_with(path, size, CACHED)?)
    }

    /// Maps a [`DiskStorage::open`] file. If this process may not write it, the mapping is
    /// read-only.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::map(DiskStorage::open_with(path, CACHED)?)
    }

    fn map(storage: DiskStorage) -> Result<Self> {
        let file = storage.file();
        let mut options = MmapOptions::new();
        options.len(storage.size());
        let map = if file.is_writable() {
            options.map_raw(file.handle())
        } else {
            options.map_raw_read_only(file.handle())
        };
        let map = map.map_err(|cause| file.error("map", &cause))?;
        Ok(Self { map, storage })
    }

    /// The first byte of the mapping. Following it into a named file is sound only while you know
    /// that nothing else changes those bytes or shortens the file. Never write through it if
    /// [`io_mode`](Self::io_mode) lists [`NoWriteAccess`](crate::Fallback::NoWriteAccess).
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// The absolute path of a named file.
    pub fn path(&self) -> Option<&Path> {
        self.storage.path()
    }

    /// What the file system refused. Its I/O is always buffered.
    pub fn io_mode(&self) -> IoMode {
        self.storage.io_mode()
    }

    /// Returns when every write, through the mapping too, would survive a power failure.
    pub fn sync(&self) -> Result<()> {
        // On Linux a shared mapping is the page cache, so syncing the file covers it.
        self.storage.sync()
    }
}

// SAFETY: a named file is its storage. A scratch file is reachable only through this value, whose
// mapping covers it, has space behind every page and lives as long as the value. A forked
// child, which shares the pages, gets no access to them.
unsafe impl Region for MappedFile {
    fn span(&self) -> Span<'_> {
        if self.path().is_some() {
            return self.storage.span();
        }
        let (addr, size) = (self.as_ptr().expose_provenance(), self.storage.size());
        Span::new(addr, size, StorageKind::System, Access::Direct)
            .made_by(self.storage.file().process(), false)
    }
}

// SAFETY: as above; the value cannot be cloned.
unsafe impl RegionMut for MappedFile {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

// SAFETY: the default range is the span, and neither the file nor the mapping moves with the value.
unsafe impl NixlCompatible for MappedFile {}

memory_core_handles::describe_by_span!([] MappedFile);
