//! Pinning a tiered buffer, and the guards through which it is then used.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use memory_core_handles::internal::after_graphs;
use memory_core_handles::{
    Deadline, Error, ErrorKind, MemoryDescriptor, NixlCompatible, NixlDescriptor, Region,
    RegionMut, Result, Span, StorageKind,
};

use super::engine;
use super::options::TierSet;
use super::plan::Subject;
use super::runtime::Runtime;
use super::state::{Grant, Mode};
use super::{PinOptions, TieredBuffer};

impl TieredBuffer {
    /// Pins it in the top tier for reading.
    pub fn read(&self) -> Result<ReadPin> {
        self.read_with(PinOptions::new())
    }

    /// Pins it for reading. Whatever the error, the buffer is as it was:
    ///
    /// | Kind | Cause |
    /// |---|---|
    /// | `Discarded` | It was discardable, and is gone |
    /// | `OutOfMemory` | No room can be made; the message says how much is pinned |
    /// | `TimedOut` | Another pin is in the way, or a copy was still running at the deadline |
    /// | `Corrupt` | Its bytes changed on disk |
    /// | others | A copy failed |
    pub fn read_with(&self, options: PinOptions) -> Result<ReadPin> {
        let accepted = self.tiers.accepted(&options)?;
        self.pin(Mode::Read, accepted, &options).map(ReadPin)
    }

    /// [`read_with`](Self::read_with) as a future, which dropping cancels.
    pub async fn read_async(&self, options: PinOptions) -> Result<ReadPin> {
        self.pin_async(Mode::Read, options).await.map(ReadPin)
    }

    /// Pins it in the top tier for writing.
    pub fn write(&self) -> Result<WritePin> {
        self.write_with(PinOptions::new())
    }

    /// Pins it for writing, which drops any clean copy below. It fails as
    /// [`read_with`](Self::read_with) does.
    pub fn write_with(&self, options: PinOptions) -> Result<WritePin> {
        let accepted = self.tiers.accepted(&options)?;
        self.pin(Mode::Write, accepted, &options).map(WritePin)
    }

    /// [`write_with`](Self::write_with) as a future, which dropping cancels.
    pub async fn write_async(&self, options: PinOptions) -> Result<WritePin> {
        self.pin_async(Mode::Write, options).await.map(WritePin)
    }

    /// Copies it to `dst` from wherever it is. This needs no room in any tier, so it works however
    /// full they are. Meanwhile it counts as a read pin. An error may leave `dst` partly written.
    pub fn copy_to<D: RegionMut + ?Sized>(&self, dst: &mut D) -> Result<()> {
        let (from, to) = (self.size, dst.span().size());
        if from != to {
            let detail = format!("the buffer has {from} bytes and the destination {to}");
            return Err(Error::invalid("copy", detail));
        }
        let engine = self.tiers.engine();
        let pin = ReadPin(self.pin(Mode::Read, TierSet::ALL, &PinOptions::new())?);
        let checksum = engine.lock()?.state.checksum(&pin.0.grant);
        let copied = (engine.backends).copy_out((pin.tier(), &pin), checksum, dst);
        if matches!(&copied, Err(error) if error.kind() == ErrorKind::Corrupt) {
            engine.lock()?.state.tiers[pin.tier()].stats.corrupt_reads += 1;
        }
        copied
    }

    fn pin(&self, mode: Mode, accepted: TierSet, options: &PinOptions) -> Result<Pinned> {
        let mut guard = self.tiers.engine().lock()?;
        if let Some(grant) = guard.try_pin(self.id, mode, accepted) {
            return Ok(Pinned::new(&self.tiers, grant));
        }
        let subject = Subject::Existing(vec![self.id], mode);
        let grants = engine::acquire(&mut guard, subject, accepted, options.deadline());
        Pinned::only(&self.tiers, grants)
    }

    async fn pin_async(&self, mode: Mode, options: PinOptions) -> Result<Pinned> {
        let (engine, accepted) = (self.tiers.engine(), self.tiers.accepted(&options)?);
        if let Some(grant) = engine.lock()?.try_pin(self.id, mode, accepted) {
            return Ok(Pinned::new(&self.tiers, grant));
        }
        let subject = Subject::Existing(vec![self.id], mode);
        let deadline = options.deadline().unwrap_or(Deadline::NEVER);
        let grants = engine::acquire_async(engine, subject, accepted, deadline).await;
        Pinned::only(&self.tiers, grants)
    }
}

/// A grant, which ends when this is dropped. It keeps the buffer alive even when it has no handle.
pub(super) struct Pinned {
    tiers: Arc<Runtime>,
    grant: Grant,
}

impl Pinned {
    pub(super) fn new(tiers: &Arc<Runtime>, grant: Grant) -> Self {
        let tiers = Arc::clone(tiers);
        Self { tiers, grant }
    }

    /// The outcome of a request for one buffer.
    pub(super) fn only(tiers: &Arc<Runtime>, grants: Result<Vec<Grant>>) -> Result<Self> {
        let grant = grants.map_err(|error| error.with_index(None))?.pop();
        Ok(Self::new(tiers, grant.expect("one was asked for")))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Ok(mut guard) = self.tiers.engine().lock() else {
            return;
        };
        let (id, graphs) = (self.grant.id, guard.state.new_graphs(&self.grant));
        if graphs.is_empty() {
            return guard.state.release(&self.grant);
        }
        // A graph has the address built in, so the buffer stays pinned while it can be launched.
        guard.state.add_handle(id);
        guard.state.pin(id);
        guard.state.release(&self.grant);
        drop(guard);
        let tiers = Arc::clone(&self.tiers);
        after_graphs(&graphs, move |_| {
            if let Ok(mut guard) = tiers.engine().lock() {
                guard.state.unpin(id);
                guard.state.drop_handle(id);
                guard.state.note_release();
            }
        });
    }
}

/// Holds a buffer in place for reading, until it is dropped.
///
/// It is a [`Region`], so it gives slices and is a source of copies. Name the streams that use it
/// with [`use_on`](memory_core_handles::RegionExt::use_on): the pin can then be dropped at once, and
/// spills, reuse and later access by the CPU wait for their work. It cannot be written:
///
/// ```compile_fail,E0277
/// # use memory_core::prelude::*;
/// fn scribble(buffer: &memory_pool::TieredBuffer) -> Result<(), Error> {
///     copy(&[0u8; 4], &mut buffer.read()?)
/// }
/// ```
///
/// Nor does a slice outlive it:
///
/// ```compile_fail,E0515
/// # use memory_core::prelude::*;
/// fn peek(buffer: &memory_pool::TieredBuffer) -> Result<&[u8], Error> {
///     buffer.read()?.as_bytes()
/// }
/// ```
pub struct ReadPin(pub(super) Pinned);

/// Holds a buffer in place for its one writer, until it is dropped.
///
/// It is a [`RegionMut`], and respects streams as a [`ReadPin`] does.
pub struct WritePin(pub(super) Pinned);

macro_rules! pin {
    ($($pin:ident),*) => {$(
        impl $pin {
            /// The tier in which the buffer is held, counted from zero at the top.
            pub fn tier(&self) -> usize {
                self.0.grant.tier
            }

            /// A handle to the buffer.
            pub fn buffer(&self) -> TieredBuffer {
                TieredBuffer::new_handle(&self.0.tiers, self.0.grant.id, self.0.grant.size)
            }

            /// Ends the pin and keeps the buffer.
            #[must_use = "a buffer is freed when it has no handle and no pin"]
            pub fn unpin(self) -> TieredBuffer {
                self.buffer()
            }
        }

        // SAFETY: the planner neither moves nor frees a pinned buffer, and gives no writer a buffer
        // that has another pin or a job. When the pin ends, the buffer takes over its streams.
        unsafe impl Region for $pin {
            #[inline]
            fn span(&self) -> Span<'_> {
                let Pinned { tiers, grant } = &self.0;
                let memory = &tiers.engine().backends.memories[grant.tier];
                memory.span(grant.addr, grant.size).with_streams(Some(&grant.streams))
            }
        }

        // SAFETY: the default range is the span, and the memory does not move with the pin.
        unsafe impl NixlCompatible for $pin {}

        impl MemoryDescriptor for $pin {
            fn addr(&self) -> usize {
                self.0.grant.addr
            }

            fn size(&self) -> usize {
                self.0.grant.size
            }

            fn storage_kind(&self) -> StorageKind {
                self.span().kind()
            }

            fn as_any(&self) -> &dyn Any {
                self
            }

            fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
                let memory = &self.0.tiers.engine().backends.memories[self.tier()];
                memory.backend.registration()?.descriptor(self.addr(), self.size())
            }
        }

        impl fmt::Debug for $pin {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:?})", stringify!($pin), self.span())
            }
        }
    )*};
}

pin!(ReadPin, WritePin);

// SAFETY: a write pin is the buffer's only pin, and no job has the buffer meanwhile.
unsafe impl RegionMut for WritePin {
    #[inline]
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}
