//! Taking disk space before it is written, and giving it back.

use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use memory_core_handles::{Error, ErrorKind, Result};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::{Whence, lseek};

use crate::blocking::move_sectors;
use crate::bounce::aligned;
use crate::file::{DiskFile, NAME};
use crate::mode::Fallback;
use crate::plan::Direction;
use crate::sys::retry_on_eintr;

const RESERVE: &str = "reserve space";

impl DiskFile {
    /// Reserves whole blocks of a scratch file that hold nothing: all of them or none.
    pub(crate) fn reserve(&self, range: Range<usize>) -> Result<()> {
        let mut new = range.len();
        if self.fell_back(Fallback::NoHolePunching) {
            new = new.min(range.end.saturating_sub(self.sizes()?.0));
        }
        self.check_free_space(range.end, new)?;
        // A failed `fallocate` keeps what it got.
        self.allocate_space(range.clone(), || self.write_zeros(range.clone()))
            .inspect_err(|_| self.punch_hole(range))
    }

    /// Reserves the first `len` bytes of a file that is not yet direct, keeping what they hold.
    /// After a failure the file may be longer than it was.
    pub(crate) fn reserve_whole(&self, len: usize) -> Result<()> {
        let (before, taken) = self.sizes()?;
        // Neither test is enough alone: the space may lie past `len`, and some file systems do not
        // say where their holes are.
        if len <= before.min(taken) && self.next_hole(0, len) == len {
            // A copy-on-write or compressing file system may yet need more, but it would after
            // `fallocate` too.
            return Ok(());
        }
        // The limit on a file's size does not stop anyone from reading a longer file.
        if len > before.min(taken) {
            self.check_free_space(len, len.saturating_sub(taken))?;
        }
        let modified = self.handle().metadata().and_then(|old| old.modified());
        self.allocate_space(0..len, || {
            self.fill_holes(before.min(len))?;
            self.write_zeros(before..len)
        })?;
        // No byte has changed, and backups and caches go by this time. Only an owner can set it.
        if len == before {
            let _ = modified.and_then(|time| self.handle().set_modified(time));
        }
        Ok(())
    }

    /// Cuts the file down to `len` bytes if it is longer.
    pub(crate) fn shorten_to(&self, len: usize) -> io::Result<()> {
        if self.handle().metadata()?.len() > len as u64 {
            self.handle().set_len(len as u64)?;
        }
        Ok(())
    }

    /// Gives whole blocks back to the file system. If it refuses, they keep their bytes.
    pub(crate) fn punch_hole(&self, range: Range<usize>) {
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let (start, len) = (range.start as _, range.len() as _);
        if retry_on_eintr(|| fallocate(self.handle(), hole, start, len)).is_err() {
            self.record_fallback(Fallback::NoHolePunching);
        }
    }

    /// The file's length, and the space that it takes.
    pub(crate) fn sizes(&self) -> Result<(usize, usize)> {
        let status = self.handle().metadata();
        let status = status.map_err(|cause| self.error("measure", &cause))?;
        Ok((status.len() as usize, status.blocks() as usize * 512))
    }

    /// Past the process's limit the kernel would not only refuse, but send `SIGXFSZ`.
    pub(crate) fn check_size_limit(&self, operation: &'static str, end: usize) -> Result<()> {
        let limit = getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft);
        let limit = limit.min(isize::MAX as u64) as usize;
        if end <= limit {
            return Ok(());
        }
        let detail = format!(
            "{}: the file would reach {end} bytes",
            self.path().display()
        );
        Err(Error::new(ErrorKind::OutOfMemory, operation, detail)
            .with_backend(NAME)
            .with_limit("the file size limit", limit))
    }

    /// Checks that the process and the file system would let the file grow to `end` bytes.
    pub(crate) fn check_max_file_size(&self, end: usize) -> Result<()> {
        self.check_size_limit("reserve", end)?;
        // A seek past the largest file is refused, and nothing here uses the position.
        match lseek(self.handle(), end as _, Whence::SeekSet) {
            Err(Errno::EINVAL) => Err(self.error("reserve", &Errno::EFBIG.into())),
            _ => Ok(()),
        }
    }

    fn allocate_space(
        &self,
        range: Range<usize>,
        by_writing: impl FnOnce() -> io::Result<()>,
    ) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let (start, len) = (range.start as _, range.len() as _);
        match retry_on_eintr(|| fallocate(self.handle(), FallocateFlags::empty(), start, len)) {
            Err(cause) if is_unsupported(&cause) => {
                self.record_fallback(Fallback::NoFallocate);
                by_writing()
            }
            outcome => outcome,
        }
        .map_err(|cause| self.error(RESERVE, &cause))
    }

    /// An `fallocate` that cannot succeed fills the disk before it fails, which harms others.
    fn check_free_space(&self, end: usize, len: usize) -> Result<()> {
        self.check_size_limit(RESERVE, end)?;
        // Some file systems have no figures, and say that their size is zero.
        let figures = fstatvfs(self.handle()).ok().filter(|all| all.blocks() > 0);
        let free = figures.map_or(usize::MAX, |all| {
            (all.blocks_available() as usize).saturating_mul(all.fragment_size() as usize)
        });
        if len <= free {
            return Ok(());
        }
        let full = self.error(RESERVE, &Errno::ENOSPC.into());
        Err(full.with_limit("the free disk space", free))
    }

    /// Where the first hole from `from` on begins, or `len` if none does before that.
    fn next_hole(&self, from: usize, len: usize) -> usize {
        lseek(self.handle(), from as _, Whence::SeekHole).map_or(len, |at| len.min(at as usize))
    }

    fn fill_holes(&self, len: usize) -> io::Result<()> {
        let mut hole = self.next_hole(0, len);
        while hole < len {
            let data = match lseek(self.handle(), hole as _, Whence::SeekData) {
                Err(Errno::ENXIO) => len,
                found => len.min(found? as usize),
            };
            self.write_zeros(hole..data)?;
            hole = self.next_hole(data.max(hole + 1), len);
        }
        Ok(())
    }

    fn write_zeros(&self, range: Range<usize>) -> io::Result<()> {
        const STEP: usize = 1 << 20;
        let mut buffer = Vec::new();
        let zeros = aligned(&mut buffer, range.len().min(STEP), self.block())?;
        range.clone().step_by(STEP).try_for_each(|offset| {
            let len = STEP.min(range.end - offset);
            move_sectors(self, Direction::Write, offset, &mut zeros[..len])
        })
    }
}

/// Whether the call is not offered at all, by the file system, the kernel or a filter.
fn is_unsupported(cause: &io::Error) -> bool {
    matches!(
        cause.raw_os_error(),
        Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL | libc::EPERM)
    )
}
