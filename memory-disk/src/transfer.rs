//! The `Transfer` of a file, which turns moves into reads and writes for an engine.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use memory_core_handles::{Error, ErrorKind, Fence, Move, Need, Result, Span, Stream, Transfer};

use crate::bounce::aligned;
use crate::engine::{Caller, Engine};
use crate::file::{DiskFile, NAME};
use crate::mode::{Fallback, IoMode};
use crate::plan::Extent;

#[derive(Debug)]
pub(crate) struct FileTransfer {
    file: Arc<DiskFile>,
    engine: Arc<Engine>,
    ring_wanted: bool,
}

/// An engine that is started before its file is changed, because starting it can fail.
pub(crate) struct PreparedEngine {
    engine: Arc<Engine>,
    ring_wanted: bool,
}

impl PreparedEngine {
    pub(crate) fn new(
        io_uring: Option<Need>,
        with_ring: fn() -> io::Result<Arc<Engine>>,
    ) -> Result<Self> {
        let engine = match io_uring.map(|need| (need, with_ring())) {
            Some((_, Ok(engine))) => engine,
            Some((Need::Required, Err(cause))) => {
                let detail = format!("io_uring is required, and cannot be used: {cause}");
                return Err(Error::new(ErrorKind::Unsupported, "open", detail).with_backend(NAME));
            }
            Some((_, Err(_))) | None => Engine::with_threads(),
        };
        Ok(Self {
            engine,
            ring_wanted: io_uring.is_some(),
        })
    }

    pub(crate) fn attach(self, file: DiskFile) -> FileTransfer {
        if self.ring_wanted && !self.engine.has_ring() {
            file.record_fallback(Fallback::NoIoUring);
        }
        FileTransfer {
            file: Arc::new(file),
            engine: self.engine,
            ring_wanted: self.ring_wanted,
        }
    }
}

impl FileTransfer {
    pub(crate) fn file(&self) -> &DiskFile {
        &self.file
    }

    pub(crate) fn mode(&self) -> IoMode {
        let io_uring = self.engine.has_ring();
        if self.ring_wanted && !io_uring {
            self.file.record_fallback(Fallback::NoIoUring);
        }
        IoMode {
            direct_io: self.file.is_direct(),
            io_uring,
            alignment: self.file.geometry().alignment.sector,
            fallbacks: self.file.fallbacks(),
        }
    }

    fn owns(&self, span: &Span<'_>) -> bool {
        span.kind() == self.file.kind() && !span.access().is_addressable()
    }

    /// # Safety
    ///
    /// As for [`Transfer::submit`].
    unsafe fn start(&self, moves: &[Move<'_>], after: &[Fence], caller: Caller) -> Result<Fence> {
        self.file.check_owner("copy")?;
        let extent = |memory: &Span<'_>, disk: &Span<'_>| Extent {
            memory: memory.addr(),
            offset: disk.addr(),
            len: disk.size(),
        };
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        for Move { src, dst, .. } in moves {
            if self.owns(src) {
                reads.push(extent(dst, src));
            } else {
                writes.push(extent(src, dst));
            }
        }
        if let Some(end) = writes.iter().map(|write| write.offset + write.len).max() {
            self.file.check_writable()?;
            // The limit applies inside a file too, and may have been lowered since it grew.
            let geometry = self.file.geometry();
            let sector = if end > geometry.tail {
                1
            } else {
                geometry.alignment.sector
            };
            self.file
                .check_size_limit("write", end.next_multiple_of(sector))?;
        }
        // SAFETY: the caller holds the memory of the moves until the fence has stopped.
        Ok(unsafe { self.engine.submit(&self.file, reads, writes, after, caller) })
    }
}

// SAFETY: each move becomes reads or writes of exactly its spans. A partial sector is rewritten
// with the bytes that it had, under a lock that its other writers take. The engine waits for
// `after`, runs without being polled, and completes the fence only when every operation has
// stopped.
unsafe impl Transfer for FileTransfer {
    fn supports(&self, Move { src, dst, .. }: &Move<'_>) -> bool {
        (self.owns(src) && dst.access().is_addressable())
            || (self.owns(dst) && src.access().is_addressable())
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        // SAFETY: the duties are the same.
        unsafe { self.start(moves, after, Caller::MustNotBlock) }
    }

    unsafe fn copy_blocking(&self, moves: &[Move<'_>], streams: &[Stream]) -> Option<Result<()>> {
        // SAFETY: the caller holds the memory until this returns, which is after the wait.
        let copy = || unsafe { self.start(moves, &[], Caller::MayBlock) }?.wait_until_stopped();
        streams.is_empty().then(copy)
    }

    unsafe fn fill(&self, dst: Span<'_>, byte: u8, after: &[Fence]) -> Result<Fence> {
        const STEP: usize = 1 << 20;
        let mut buffer = Vec::new();
        let pattern = aligned(&mut buffer, dst.size().min(STEP), self.file.block())
            .map_err(|cause| self.file.error("fill", &cause))?;
        pattern.fill(byte);
        let pattern = memory_core_handles::Region::span(&*pattern);
        let moves = (0..dst.size()).step_by(STEP).map(|offset| {
            let size = STEP.min(dst.size() - offset);
            Ok(Move::new(
                pattern.narrow(0, size)?,
                dst.narrow(offset, size)?,
            ))
        });
        let moves = moves.collect::<Result<Vec<_>>>()?;
        // SAFETY: the destinations are disjoint parts of `dst`, and `buffer` outlives the wait.
        unsafe { self.start(&moves, after, Caller::MayBlock) }?.wait_until_stopped()?;
        Ok(Fence::done())
    }
}
