//! Host memory that is set aside for staged copies and lent to one copy at a time.

use std::sync::{Condvar, Mutex, PoisonError};

use memory_core_handles::internal::lock;
use memory_core_handles::{Access, Backend, Error, Memory, Part, RegionMut, Request, Result, Span};

/// Satisfies direct I/O on every common disk; one that asks for more bounces the bytes itself.
pub(super) const SECTOR: usize = 4096;

/// Large enough for a disk or a GPU to copy at full speed. The last slot of a copy drains while
/// nothing fills, so larger ones would be slower.
const SLOT: usize = 1 << 20;
const MOST_SLOTS: usize = 64;

type StagingBuffer = Box<dyn RegionMut>;

/// Staging buffers. A borrower waits only for devices, so a buffer is always returned.
pub struct Staging {
    buffers: Mutex<Vec<StagingBuffer>>,
    returned: Condvar,
}

impl Staging {
    /// Divides at most `bytes` of `backend` into `buffers` staging buffers.
    pub fn allocate(backend: impl Backend, bytes: usize, buffers: usize) -> Result<Self> {
        let memory = Memory::new(backend);
        let refuse = |detail: String| {
            Error::invalid("set staging memory aside", detail).with_backend(memory.info().name())
        };
        if memory.info().access() != Access::Direct {
            return Err(refuse("it must be private host memory".to_owned()));
        }
        let least = 2 * SECTOR * buffers;
        if bytes < least {
            return Err(refuse(format!("{bytes} bytes are fewer than {least}")));
        }
        let request = Request::new(bytes / least * 2 * SECTOR)
            .with_align(SECTOR)
            .with_label("staging")
            .populated();
        Self::new(buffers, || memory.alloc_with(request))
    }

    /// The same from the global allocator, where it costs nothing until it is used.
    pub fn on_heap(bytes: usize, buffers: usize) -> Result<Self> {
        let size = (bytes / buffers).next_multiple_of(2 * SECTOR);
        Self::new(buffers, || {
            let bytes = vec![0u8; size + SECTOR];
            let skip = bytes.as_ptr().addr().wrapping_neg() % SECTOR;
            Ok(Part::new(bytes, skip, size)?)
        })
    }

    fn new<R: RegionMut + 'static>(count: usize, make: impl Fn() -> Result<R>) -> Result<Self> {
        let buffers = (0..count).map(|_| Ok(Box::new(make()?) as StagingBuffer));
        Ok(Self {
            buffers: Mutex::new(buffers.collect::<Result<_>>()?),
            returned: Condvar::new(),
        })
    }

    pub(super) fn borrow(&self) -> BorrowedBuffer<'_> {
        let buffers = self
            .returned
            .wait_while(lock(&self.buffers), |buffers| buffers.is_empty());
        BorrowedBuffer {
            buffer: buffers.unwrap_or_else(PoisonError::into_inner).pop(),
            staging: self,
        }
    }
}

pub(super) struct BorrowedBuffer<'a> {
    buffer: Option<StagingBuffer>,
    staging: &'a Staging,
}

impl BorrowedBuffer<'_> {
    /// Two or more equal, disjoint spans of whole sectors.
    pub(super) fn slots(&mut self) -> Vec<Span<'_>> {
        let buffer = self.buffer.as_mut().expect("it is held until the drop");
        let buffer = buffer.span_mut();
        let count = (buffer.size() / SLOT).clamp(2, MOST_SLOTS);
        let size = buffer.size() / count / SECTOR * SECTOR;
        let slot = |at: usize| buffer.narrow(at * size, size).expect("a slot is inside");
        (0..count).map(slot).collect()
    }
}

impl Drop for BorrowedBuffer<'_> {
    fn drop(&mut self) {
        lock(&self.staging.buffers).extend(self.buffer.take());
        self.staging.returned.notify_one();
    }
}
