//! What a caller asks of a backend.

use std::time::Duration;

use crate::internal::TimeLimit;
use crate::{Deadline, Error, Label, Result, Stream};

/// How firmly a property, such as a node, huge pages or direct I/O, is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Need {
    /// Fail if it cannot be had.
    Required,
    /// Go on without it; [`Granted`](crate::Granted) says what was got.
    Preferred,
}

/// A request for memory. It passes unchanged through every wrapper.
///
/// ```
/// # use memory_core::prelude::*;
/// # use std::time::Duration;
/// # let host = Memory::new(memory_host::HostBackend::new());
/// let request = Request::new(1 << 20)
///     .with_align(1 << 16)
///     .with_label("scratch")
///     .with_deadline(Duration::from_secs(1))
///     .zeroed();
/// assert_eq!(host.alloc_with(request)?.addr() % (1 << 16), 0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    size: usize,
    align: usize,
    stream: Option<&'a Stream>,
    deadline: Option<Deadline>,
    /// The deadline came from this duration, and is set anew when a call starts.
    wait: Option<Duration>,
    label: Label,
    zeroed: bool,
    populated: bool,
    /// The base-2 logarithm of the step. With two bytes no padding follows the small fields, so
    /// they are copied as one word and not as two that overlap, which would stall.
    step: u16,
}

impl<'a> Request<'a> {
    /// A request for `size` bytes at the backend's own alignment.
    #[inline]
    pub const fn new(size: usize) -> Self {
        Self {
            size,
            align: 1,
            stream: None,
            deadline: None,
            wait: None,
            label: Label::NONE,
            zeroed: false,
            populated: false,
            step: 0,
        }
    }

    /// A request for `count` values of `T`. Fails if their size overflows.
    #[inline]
    pub fn array<T>(count: usize) -> Result<Self> {
        match count.checked_mul(size_of::<T>()) {
            Some(size) => Ok(Self::new(size).with_align(align_of::<T>())),
            None => Err(Error::invalid(
                "allocate",
                format!(
                    "{count} elements of {} bytes overflow the address space",
                    size_of::<T>()
                ),
            )),
        }
    }

    /// Changes the size and keeps the rest.
    #[inline]
    pub const fn with_size(mut self, size: usize) -> Self {
        self.size = size;
        self
    }

    /// Asks for at least this alignment, a power of two.
    #[inline]
    pub const fn with_align(mut self, align: usize) -> Self {
        self.align = align;
        self
    }

    /// Says that the memory will be used on `stream`, so it may be memory that earlier work on
    /// that stream is still using. Every other use, the CPU's included, waits for the stream.
    #[inline]
    pub const fn on_stream(mut self, stream: &'a Stream) -> Self {
        self.stream = Some(stream);
        self
    }

    /// Drops the stream, and so asks for memory that nothing is using.
    #[inline]
    pub const fn without_stream(mut self) -> Self {
        self.stream = None;
        self
    }

    /// Waits until `deadline` for other holders to free memory. With no deadline a request fails
    /// as soon as everything idle has been reclaimed. A `Duration` counts from the start of each
    /// call, so the request can be kept and used again.
    #[inline]
    pub fn with_deadline(mut self, deadline: impl Into<Deadline>) -> Self {
        (self.deadline, self.wait) = match TimeLimit::of(deadline) {
            TimeLimit::Until(deadline) => (Some(deadline), None),
            TimeLimit::For(wait) => (Some(wait.into()), Some(wait)),
        };
        self
    }

    /// Fixes the deadline, for a call that starts now.
    #[inline(always)]
    #[doc(hidden)]
    pub fn started(mut self) -> Self {
        if let Some(wait) = self.wait.take() {
            self.deadline = Some(wait.into());
        }
        self
    }

    /// Counts the memory under `label`. On a hot path pass a [`Label`] rather than text.
    #[inline]
    pub fn with_label(mut self, label: impl Into<Label>) -> Self {
        self.label = label.into();
        self
    }

    /// Asks for zeros in place of unspecified bytes. The allocation returns once they are written.
    #[inline]
    pub const fn zeroed(mut self) -> Self {
        self.zeroed = true;
        self
    }

    /// Asks that host pages newly mapped for this request be faulted in at once.
    #[inline]
    pub const fn populated(mut self) -> Self {
        self.populated = true;
        self
    }

    /// Tells [`VirtualMemory::commit`](crate::VirtualMemory::commit) that these pages will be given
    /// back or moved only in aligned runs of `bytes`, which is rounded down to a power of two. A
    /// GPU then needs one physical handle for each run, and not one for each page.
    #[inline]
    pub const fn with_step(mut self, bytes: usize) -> Self {
        self.step = (bytes | 1).ilog2() as u16;
        self
    }

    /// The bytes asked for.
    #[inline]
    pub const fn size(&self) -> usize {
        self.size
    }

    /// The least alignment.
    #[inline]
    pub const fn align(&self) -> usize {
        self.align
    }

    /// The stream on which the memory will be used.
    #[inline]
    pub const fn stream(&self) -> Option<&'a Stream> {
        self.stream
    }

    /// How long to wait for other holders.
    #[inline]
    pub const fn deadline(&self) -> Option<Deadline> {
        self.deadline
    }

    /// The label.
    #[inline]
    pub const fn label(&self) -> Label {
        self.label
    }

    /// Whether zeros are wanted. A backend may ignore this: `Memory` clears what
    /// the backend does not mark as zeroed.
    #[inline]
    pub const fn is_zeroed(&self) -> bool {
        self.zeroed
    }

    /// Whether new pages should be faulted in.
    #[inline]
    pub const fn is_populated(&self) -> bool {
        self.populated
    }

    /// The unit in which committed pages will be given back or moved; by default one byte.
    #[inline]
    pub const fn step(&self) -> usize {
        1 << self.step
    }

    /// Checks that the alignment is a power of two and that size and alignment are each below
    /// 2⁶², so that a backend can add them and round them up to a page without overflow.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.align.is_power_of_two() && (self.size | self.align) <= usize::MAX >> 2 {
            Ok(())
        } else {
            Err(refusal(self.size, self.align))
        }
    }
}

#[cold]
fn refusal(size: usize, align: usize) -> Error {
    let detail = if align.is_power_of_two() {
        format!("{size} bytes at alignment {align} do not fit any address space")
    } else {
        format!("the alignment {align} is not a power of two")
    };
    Error::invalid("allocate", detail).with_requested(size)
}
