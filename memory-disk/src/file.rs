//! An open file, and what its file system can do.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use memory_core_handles::internal::{ForkStamp, PerProcess, lock};
use memory_core_handles::{Error, ErrorKind, Need, Result, StorageKind};
use memory_os::page_size;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::mode::Fallback;
use crate::open;
use crate::plan::Geometry;
use crate::sector_locks::SectorLocks;
use crate::sys::{self, Alignment};

/// The name of this backend in errors and reports.
pub(crate) const NAME: &str = "disk";

pub(crate) fn io_error(operation: &'static str, path: &Path, cause: &io::Error) -> Error {
    Error::from_io(operation, path.display(), cause).with_backend(NAME)
}

#[derive(Debug)]
pub(crate) struct DiskFile {
    handle: File,
    /// The same file without `O_DIRECT`, if it has a tail.
    cached: Option<File>,
    /// For a scratch file, its folder.
    path: PathBuf,
    writable: bool,
    geometry: Geometry,
    /// The unit in which the file system gives and takes back space.
    block: usize,
    sector_locks: SectorLocks,
    fallbacks: PerProcess<Mutex<Vec<Fallback>>>,
    stamp: ForkStamp,
}

impl DiskFile {
    pub(crate) fn scratch(folder: &Path, direct_io: Option<Need>) -> Result<Self> {
        let (handle, unnamed) =
            open::scratch(folder).map_err(|cause| io_error("make a file", folder, &cause))?;
        let mut file = Self::buffered(handle, folder)?;
        if !unnamed {
            file.record_fallback(Fallback::NoTmpfile);
        }
        file.enable_direct_io(direct_io)?;
        Ok(file)
    }

    pub(crate) fn buffered(handle: File, path: &Path) -> Result<Self> {
        let status = handle.metadata();
        let status = status.map_err(|cause| io_error("open", path, &cause))?;
        if !status.is_file() {
            let detail = format!("{} is not a regular file", path.display());
            return Err(Error::invalid("open", detail).with_backend(NAME));
        }
        // Network file systems give their transfer size here, which can be megabytes.
        let block = match status.blksize() as usize {
            block @ ..=0x1_0000 if block.is_power_of_two() => block.max(4096),
            _ => page_size(),
        };
        Ok(Self {
            handle,
            cached: None,
            path: path.into(),
            writable: true,
            geometry: Geometry {
                alignment: Alignment::NONE,
                tail: usize::MAX,
            },
            block,
            sector_locks: SectorLocks::default(),
            fallbacks: PerProcess::new(),
            stamp: ForkStamp::now(),
        })
    }

    /// Opens a file that exists, for reading only if it may not be written.
    pub(crate) fn with_any_access(path: &Path) -> Result<Self> {
        use io::ErrorKind::{ExecutableFileBusy, PermissionDenied, ReadOnlyFilesystem};
        match open::existing(path, true) {
            Ok(handle) => Self::buffered(handle, path),
            Err(cause) => match cause.kind() {
                PermissionDenied | ReadOnlyFilesystem | ExecutableFileBusy => Self::read_only(path)
                    .inspect(|file| file.record_fallback(Fallback::NoWriteAccess)),
                _ => Err(io_error("open", path, &cause)),
            },
        }
    }

    pub(crate) fn read_only(path: &Path) -> Result<Self> {
        let handle = open::existing(path, false).map_err(|cause| io_error("open", path, &cause))?;
        Ok(Self {
            writable: false,
            ..Self::buffered(handle, path)?
        })
    }

    /// Turns direct I/O on if it is wanted and can be had. Setting the flag afterwards, and not in
    /// `open`, means that a refusal cannot leave a newly created file behind.
    pub(crate) fn enable_direct_io(&mut self, need: Option<Need>) -> Result<()> {
        let Some(need) = need else { return Ok(()) };
        // Where the kernel cannot say, no device's sector is larger than these.
        let guess = self.block.max(page_size());
        let Alignment { memory, sector } =
            sys::direct_alignment(&self.handle).unwrap_or(Alignment {
                memory: guess,
                sector: guess,
            });
        // A file system that answers zero may take the flag and then use the cache all the same.
        let granted = memory.is_power_of_two()
            && sector.is_power_of_two()
            && fcntl(&self.handle, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok();
        if granted {
            let sector = sector.max(memory);
            self.geometry.alignment = Alignment { memory, sector };
            self.block = self.block.max(sector);
        } else if need == Need::Required {
            let path = self.path.display();
            let detail = format!("{path}: direct I/O is required, and the file system has none");
            return Err(Error::new(ErrorKind::Unsupported, "open", detail).with_backend(NAME));
        } else {
            self.record_fallback(Fallback::NoDirectIo);
        }
        Ok(())
    }

    /// Keeps writes from lengthening a named file of `len` bytes.
    pub(crate) fn open_tail(&mut self, len: usize) -> io::Result<()> {
        let sector = self.geometry.alignment.sector;
        if len.is_multiple_of(sector) {
            return Ok(());
        }
        let cached = open::existing(&self.path, self.writable)?;
        if !self.is_same_file(&cached.metadata()?)? {
            return Err(io::Error::other("it was replaced while being opened"));
        }
        self.cached = Some(cached);
        // A page is either cached or direct, never both.
        self.geometry.tail = len - len % self.block.max(page_size());
        Ok(())
    }

    /// Whether `other` describes this very file.
    pub(crate) fn is_same_file(&self, other: &std::fs::Metadata) -> io::Result<bool> {
        let own = self.handle.metadata()?;
        Ok((own.dev(), own.ino()) == (other.dev(), other.ino()))
    }

    pub(crate) fn handle(&self) -> &File {
        &self.handle
    }

    pub(crate) fn cached(&self) -> &File {
        self.cached.as_ref().unwrap_or(&self.handle)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn kind(&self) -> StorageKind {
        StorageKind::Disk(self.handle.as_raw_fd() as u64)
    }

    pub(crate) fn geometry(&self) -> Geometry {
        self.geometry
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.geometry.alignment != Alignment::NONE
    }

    pub(crate) fn block(&self) -> usize {
        self.block
    }

    pub(crate) fn sector_locks(&self) -> &SectorLocks {
        &self.sector_locks
    }

    /// A forked child shares the file with its parent, and must leave it alone.
    pub(crate) fn is_inherited(&self) -> bool {
        self.stamp.is_inherited()
    }

    pub(crate) fn check_owner(&self, operation: &'static str) -> Result<()> {
        (self.stamp.check(operation)).map_err(|error| error.with_backend(NAME))
    }

    pub(crate) fn process(&self) -> ForkStamp {
        self.stamp
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if !self.writable {
            let detail = format!("{} is open for reading only", self.path.display());
            return Err(Error::new(ErrorKind::PermissionDenied, "write", detail).with_backend(NAME));
        }
        Ok(())
    }

    pub(crate) fn record_fallback(&self, fallback: Fallback) {
        let mut noted = lock(self.fallbacks.get_or_default());
        if !noted.contains(&fallback) {
            noted.push(fallback);
            drop(noted);
            tracing::warn!(path = %self.path.display(), %fallback, "disk fallback");
        }
    }

    pub(crate) fn fell_back(&self, fallback: Fallback) -> bool {
        lock(self.fallbacks.get_or_default()).contains(&fallback)
    }

    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        lock(self.fallbacks.get_or_default()).clone()
    }

    pub(crate) fn error(&self, operation: &'static str, cause: &io::Error) -> Error {
        io_error(operation, &self.path, cause)
    }
}
