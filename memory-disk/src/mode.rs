//! How a file is really being read and written.

use std::fmt;

/// Something that the kernel or the file system refused, and that is being worked around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fallback {
    /// No `O_DIRECT`: I/O goes through the page cache.
    NoDirectIo,
    /// No io_uring: threads do blocking I/O.
    NoIoUring,
    /// No `O_TMPFILE`: the scratch file was made under a random name and unlinked at once.
    NoTmpfile,
    /// No `fallocate`: space is reserved by writing zeros.
    NoFallocate,
    /// No hole punching: freed space is reused, but goes back to the file system only from the
    /// end of the file.
    NoHolePunching,
    /// No permission to write: the file is open for reading only, and a write is an error.
    NoWriteAccess,
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoDirectIo => "no O_DIRECT",
            Self::NoIoUring => "no io_uring",
            Self::NoTmpfile => "no O_TMPFILE",
            Self::NoFallocate => "no fallocate",
            Self::NoHolePunching => "no hole punching",
            Self::NoWriteAccess => "no write access",
        })
    }
}

/// How a file is being read and written, whatever was preferred. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IoMode {
    pub(crate) direct_io: bool,
    pub(crate) io_uring: bool,
    pub(crate) alignment: usize,
    pub(crate) fallbacks: Vec<Fallback>,
}

impl IoMode {
    /// Whether I/O bypasses the page cache.
    pub fn is_direct_io(&self) -> bool {
        self.direct_io
    }

    /// Whether batches go through io_uring, and not through threads.
    pub fn is_io_uring(&self) -> bool {
        self.io_uring
    }

    /// Copies whose address, offset and length are multiples of this need no bounce buffer.
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// What has been refused so far. Whatever [`DiskOptions`](crate::DiskOptions) turned off is
    /// not listed.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }
}

impl fmt::Display for IoMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cache = if self.direct_io { "direct" } else { "buffered" };
        let engine = if self.io_uring { "io_uring" } else { "threads" };
        write!(f, "{cache} I/O through {engine}")?;
        self.fallbacks
            .iter()
            .try_for_each(|fallback| write!(f, ", {fallback}"))
    }
}
