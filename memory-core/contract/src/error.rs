//! The one error type of every crate in the family.

use std::sync::Arc;
use std::{fmt, io};

use crate::internal::ByteSize;

/// A result whose error is [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for matching on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A limit, a budget, a device or a disk has no room.
    OutOfMemory,
    /// An argument or the content of a file is wrong.
    InvalidInput,
    /// This backend, machine or build cannot do what was asked.
    Unsupported,
    /// A driver, library, device or peer is missing or has shut down.
    Unavailable,
    /// The operating system refused for want of a permission.
    PermissionDenied,
    /// The deadline passed while work was still running.
    TimedOut,
    /// The memory gives no slice: the CPU cannot address it, or something else may change it.
    NotAddressable,
    /// The handle refers to memory that has since been freed.
    Stale,
    /// A discardable buffer was dropped to make room.
    Discarded,
    /// Bytes came back different from how they were stored.
    Corrupt,
    /// A read, a write or another system call failed.
    Io,
    /// A driver or a transport reported a failure.
    Device,
}

impl ErrorKind {
    fn summary(self) -> &'static str {
        match self {
            Self::OutOfMemory => "out of memory",
            Self::InvalidInput => "invalid input",
            Self::Unsupported => "not supported",
            Self::Unavailable => "unavailable",
            Self::PermissionDenied => "permission denied",
            Self::TimedOut => "timed out",
            Self::NotAddressable => "not addressable",
            Self::Stale => "stale handle",
            Self::Discarded => "discarded",
            Self::Corrupt => "corrupt data",
            Self::Io => "I/O error",
            Self::Device => "device error",
        }
    }
}

/// A failure, with the backend, the operation and the sizes that explain it.
///
/// ```
/// use memory_core::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::OutOfMemory, "allocate", "")
///     .with_backend("host")
///     .with_requested(3 << 20)
///     .with_usage(7 << 20, 0)
///     .with_limit("the pool's limit", 8 << 20);
/// assert_eq!(
///     error.to_string(),
///     "host: allocate: out of memory (asked for 3 MiB; 7 MiB held, 0 B idle; the pool's limit is 8 MiB)",
/// );
/// ```
#[derive(Clone)]
pub struct Error(Arc<Facts>);

#[derive(Clone)]
struct Facts {
    kind: ErrorKind,
    operation: &'static str,
    detail: String,
    backend: Option<String>,
    requested: Option<usize>,
    usage: Option<(usize, usize)>,
    limit: Option<(String, usize)>,
    ceiling: Option<usize>,
    native_code: Option<i64>,
    index: Option<usize>,
}

impl Error {
    /// An error of `operation`, such as `"allocate"`. `detail` names the cause and may be empty.
    #[cold]
    pub fn new(kind: ErrorKind, operation: &'static str, detail: impl Into<String>) -> Self {
        Self(Arc::new(Facts {
            kind,
            operation,
            detail: detail.into(),
            backend: None,
            requested: None,
            usage: None,
            limit: None,
            ceiling: None,
            native_code: None,
            index: None,
        }))
    }

    /// An error from the operating system while working on `subject`, such as a path or a system
    /// call. A full disk, quota or file size limit counts as [`ErrorKind::OutOfMemory`].
    #[cold]
    pub fn from_io(operation: &'static str, subject: impl fmt::Display, cause: &io::Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match cause.kind() {
            Io::OutOfMemory | Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge => {
                ErrorKind::OutOfMemory
            }
            Io::PermissionDenied | Io::ReadOnlyFilesystem => ErrorKind::PermissionDenied,
            Io::Unsupported => ErrorKind::Unsupported,
            Io::TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::Io,
        };
        Self::new(kind, operation, format!("{subject}: {cause}"))
            .edit(|facts| facts.native_code = cause.raw_os_error().map(i64::from))
    }

    #[cold]
    #[doc(hidden)]
    pub fn invalid(operation: &'static str, detail: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, operation, detail)
    }

    fn edit(mut self, change: impl FnOnce(&mut Facts)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Names the backend.
    #[must_use]
    pub fn with_backend(self, name: impl Into<String>) -> Self {
        self.edit(|facts| facts.backend = Some(name.into()))
    }

    /// Records how many bytes were asked for.
    #[must_use]
    pub fn with_requested(self, bytes: usize) -> Self {
        self.edit(|facts| facts.requested = Some(bytes))
    }

    /// Records how many bytes are held, and how many of those are idle.
    #[must_use]
    pub fn with_usage(self, held: usize, idle: usize) -> Self {
        self.edit(|facts| facts.usage = Some((held, idle)))
    }

    /// Records the limit that was hit, named as in "the pool's limit".
    #[must_use]
    pub fn with_limit(self, name: impl Into<String>, bytes: usize) -> Self {
        self.edit(|facts| facts.limit = Some((name.into(), bytes)))
    }

    /// Like [`with_limit`](Self::with_limit), for a limit on all that may ever be held.
    #[doc(hidden)]
    #[must_use]
    pub fn with_ceiling(self, name: impl Into<String>, bytes: usize) -> Self {
        (self.with_limit(name, bytes)).edit(|facts| facts.ceiling = Some(bytes))
    }

    #[doc(hidden)]
    pub fn ceiling(&self) -> Option<usize> {
        self.0.ceiling
    }

    /// Records the `errno` or the driver's result code.
    #[must_use]
    pub fn with_native_code(self, code: i64) -> Self {
        self.edit(|facts| facts.native_code = Some(code))
    }

    /// Sets or clears [`index`](Self::index).
    #[must_use]
    #[doc(hidden)]
    pub fn with_index(self, index: impl Into<Option<usize>>) -> Self {
        self.edit(|facts| facts.index = index.into())
    }

    /// Puts `context` in front of the cause.
    #[must_use]
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        self.edit(|facts| {
            let colon = if facts.detail.is_empty() { "" } else { ": " };
            facts.detail = format!("{context}{colon}{}", facts.detail);
        })
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What was being done.
    pub fn operation(&self) -> &'static str {
        self.0.operation
    }

    /// The backend that failed.
    pub fn backend(&self) -> Option<&str> {
        self.0.backend.as_deref()
    }

    /// The bytes that were asked for.
    pub fn requested(&self) -> Option<usize> {
        self.0.requested
    }

    /// The bytes that were held.
    pub fn held(&self) -> Option<usize> {
        self.0.usage.map(|(held, _)| held)
    }

    /// The bytes that were held but idle.
    pub fn idle(&self) -> Option<usize> {
        self.0.usage.map(|(_, idle)| idle)
    }

    /// The name and the size of the limit that was hit.
    pub fn limit(&self) -> Option<(&str, usize)> {
        self.0
            .limit
            .as_ref()
            .map(|(name, bytes)| (name.as_str(), *bytes))
    }

    /// For a call that was given a set, the position in it of the member that this is about.
    pub fn index(&self) -> Option<usize> {
        self.0.index
    }

    /// The `errno` or the driver's result code.
    pub fn native_code(&self) -> Option<i64> {
        self.0.native_code
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facts = &*self.0;
        if let Some(backend) = &facts.backend {
            write!(f, "{backend}: ")?;
        }
        write!(f, "{}: {}", facts.operation, facts.kind.summary())?;
        if let Some(index) = facts.index {
            write!(f, ": at index {index} of the set")?;
        }
        if !facts.detail.is_empty() {
            write!(f, ": {}", facts.detail)?;
        }
        let sizes: Vec<String> = [
            facts
                .requested
                .map(|bytes| format!("asked for {}", ByteSize(bytes))),
            facts
                .usage
                .map(|(held, idle)| format!("{} held, {} idle", ByteSize(held), ByteSize(idle))),
            self.limit()
                .map(|(name, bytes)| format!("{name} is {}", ByteSize(bytes))),
        ]
        .into_iter()
        .flatten()
        .collect();
        if !sizes.is_empty() {
            write!(f, " ({})", sizes.join("; "))?;
        }
        Ok(())
    }
}

// `main` and `unwrap` print this form, so it is the readable one.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({self})", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Corrupt => io::ErrorKind::InvalidData,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Checks that `size` bytes at `offset` lie within `whole` bytes.
#[inline]
pub fn check_range(offset: usize, size: usize, whole: usize) -> Result<()> {
    if offset <= whole && size <= whole - offset {
        return Ok(());
    }
    let detail = format!("{size} bytes at offset {offset} are outside a region of {whole} bytes");
    Err(Error::invalid("take a range", detail))
}
