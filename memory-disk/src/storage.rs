//! One whole file as a region.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::path::Path;
use std::{fmt, io};

use memory_core_handles::{
    Access, Error, ErrorKind, NixlCompatible, Region, RegionMut, Request, Result, Span,
};

use crate::engine::Engine;
use crate::file::{DiskFile, NAME, io_error};
use crate::syncs::Syncs;
use crate::sys::retry_on_eintr;
use crate::transfer::{FileTransfer, PreparedEngine};
use crate::{DiskOptions, IoMode, open};

/// A file whose space is reserved up front: an unnamed scratch file, or a named one that holds
/// your bytes and nothing else.
///
/// Read and write it with [`RegionExt`](memory_core_handles::RegionExt) and [`copy`](memory_core_handles::copy),
/// at any offset and length.
///
/// ```
/// use memory_disk::DiskStorage;
/// use memory_disk::prelude::*;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("weights");
/// let mut file = DiskStorage::named(&path, 5)?;
/// file.write_at(0, b"hello")?;
/// file.sync()?;
/// drop(file);
/// assert_eq!(std::fs::read(&path)?, b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct DiskStorage {
    transfer: FileTransfer,
    size: usize,
    named: bool,
    syncs: Syncs,
}

impl DiskStorage {
    /// `size` zero bytes in a file in `folder` that has no name, and so vanishes however the
    /// process ends.
    pub fn scratch(folder: impl AsRef<Path>, size: usize) -> Result<Self> {
        Self::scratch_with(folder, size, DiskOptions::new())
    }

    /// [`scratch`](Self::scratch), with options.
    pub fn scratch_with(
        folder: impl AsRef<Path>,
        size: usize,
        options: DiskOptions,
    ) -> Result<Self> {
        Request::new(size).check()?;
        let file = DiskFile::scratch(folder.as_ref(), options.direct_io)?;
        let engine = PreparedEngine::new(options.io_uring, Engine::with_shared_ring)?;
        file.reserve(0..size.next_multiple_of(file.block()))
            .map_err(|error| error.with_requested(size))?;
        Ok(Self {
            transfer: engine.attach(file),
            size,
            named: false,
            syncs: Syncs::default(),
        })
    }

    /// The file at `path`, which is made if it is missing and padded with zeros if it is shorter
    /// than `size`. A longer file is opened whole. It stays after drop.
    ///
    /// After a failure a new file is gone again and an old one is as it was.
    pub fn named(path: impl AsRef<Path>, size: usize) -> Result<Self> {
        Self::named_with(path, size, DiskOptions::new())
    }

    /// [`named`](Self::named), with options.
    pub fn named_with(path: impl AsRef<Path>, size: usize, options: DiskOptions) -> Result<Self> {
        Request::new(size).check()?;
        let path = absolute(path.as_ref())?;
        let from_handle =
            |handle| Self::from_file(DiskFile::buffered(handle, &path)?, Some(size), options);
        match File::create_new(&path) {
            Ok(handle) => from_handle(handle).inspect_err(|_| {
                let _ = fs::remove_file(&path);
            }),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                let handle = open::existing(&path, true);
                from_handle(handle.map_err(|cause| io_error("open", &path, &cause))?)
            }
            Err(cause) => Err(io_error("make a file", &path, &cause)),
        }
    }

    /// The whole of the file at `path`, which must exist. It stays after drop.
    ///
    /// A file that this process may not write is opened for reading, and a write to it then fails
    /// with [`ErrorKind::PermissionDenied`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, DiskOptions::new())
    }

    /// [`open`](Self::open), with options. It never truncates.
    pub fn open_with(path: impl AsRef<Path>, options: DiskOptions) -> Result<Self> {
        let file = DiskFile::with_any_access(&absolute(path.as_ref())?)?;
        Self::from_file(file, None, options)
    }

    /// Unlike [`open`](Self::open), it reserves nothing, and so leaves the file's times alone.
    #[cfg(feature = "safetensors")]
    pub(crate) fn open_read_only(path: &Path, options: DiskOptions) -> Result<Self> {
        Self::from_file(DiskFile::read_only(&absolute(path)?)?, None, options)
    }

    fn from_file(mut file: DiskFile, size: Option<usize>, options: DiskOptions) -> Result<Self> {
        let engine = PreparedEngine::new(options.io_uring, Engine::with_shared_ring)?;
        let (before, _) = file.sizes()?;
        let size = match size {
            Some(size) if options.truncate => size,
            size => before.max(size.unwrap_or(0)),
        };
        let mut prepare = || {
            if file.is_writable() {
                file.reserve_whole(size)
                    .map_err(|error| error.with_requested(size))?;
            }
            file.enable_direct_io(options.direct_io)?;
            file.open_tail(size)
                .map_err(|cause| file.error("open", &cause))?;
            // Last, because it cannot be undone. Otherwise the length is left alone, since another
            // program may be appending.
            if size < before {
                file.shorten_to(size)
                    .map_err(|cause| file.error("truncate", &cause))?;
            }
            Ok(())
        };
        if let Err(error) = prepare() {
            if size > before {
                let _ = file.shorten_to(before);
            }
            return Err(error);
        }
        Ok(Self {
            transfer: engine.attach(file),
            size,
            named: true,
            syncs: Syncs::default(),
        })
    }

    /// The absolute path of a named file.
    pub fn path(&self) -> Option<&Path> {
        self.named.then(|| self.file().path())
    }

    /// How the file is being read and written.
    pub fn io_mode(&self) -> IoMode {
        self.transfer.mode()
    }

    /// Returns when every finished write, and the file's name, would survive a power failure.
    ///
    /// Once it has failed, written bytes may have been lost, and every later call fails too.
    pub fn sync(&self) -> Result<()> {
        let file = self.file();
        // A child shares the descriptor, so it could take the report of an error from its parent.
        file.check_owner("sync")?;
        if !file.is_writable() {
            return Ok(());
        }
        let folder = self.path().and_then(Path::parent);
        self.syncs.run(|| {
            retry_on_eintr(|| file.handle().sync_all())
                .and_then(|()| folder.map_or(Ok(()), sync_folder))
                .map_err(|cause| file.error("sync", &cause))
        })
    }

    /// Closes the file and deletes it. Fails, deleting nothing, if its path now names another.
    pub fn remove(self) -> Result<()> {
        let (file, Some(path)) = (self.file(), self.path()) else {
            return Ok(());
        };
        file.check_owner("remove")?;
        let failed = |cause| file.error("remove", &cause);
        let found = fs::metadata(path).map_err(failed)?;
        if !file.is_same_file(&found).map_err(failed)? {
            let detail = format!("{} is now another file", path.display());
            return Err(Error::new(ErrorKind::Stale, "remove", detail).with_backend(NAME));
        }
        fs::remove_file(path).map_err(failed)
    }

    pub(crate) fn file(&self) -> &DiskFile {
        self.transfer.file()
    }
}

/// The working folder may change before the path is used again.
fn absolute(path: &Path) -> Result<std::path::PathBuf> {
    std::path::absolute(path).map_err(|cause| io_error("open", path, &cause))
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // A folder may be unreadable, and some file systems do not sync folders.
        Err(cause) if matches!(cause.kind(), InvalidInput | PermissionDenied) => Ok(()),
        outcome => outcome,
    }
}

// SAFETY: the span is the open file, served by its transfer. It gives no slice, so whatever else
// does to a named file can only change the bytes that a copy sees, or fail it.
unsafe impl Region for DiskStorage {
    fn span(&self) -> Span<'_> {
        Span::new(0, self.size, self.file().kind(), Access::Opaque)
            .with_transfer(Some(&self.transfer))
            .made_by(self.file().process(), false)
    }
}

// SAFETY: as above; the storage cannot be cloned.
unsafe impl RegionMut for DiskStorage {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

// SAFETY: the default range is the span, and the descriptor does not change when the value moves.
unsafe impl NixlCompatible for DiskStorage {}

memory_core_handles::describe_by_span!([] DiskStorage);

impl fmt::Debug for DiskStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, path) = (self.size, self.file().path());
        write!(f, "DiskStorage({size} bytes in {path:?})")
    }
}
