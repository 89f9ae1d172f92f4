//! The unique handle to allocated memory.
#![allow(unsafe_code)]

pub(crate) mod owners;
pub(crate) mod raw;
mod resize;

use std::any::Any;
use std::mem::ManuallyDrop;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, slice};

use crate::internal::{
    ForkStamp, OnFork, ShardedRef, after_graphs, check_range, drop_retained, is_live_hold,
    wait_for_streams,
};
use crate::{
    Access, Allocation, Backend, Deadline, Error, Failed, Granted, Label, MemoryDescriptor,
    NixlCompatible, NixlDescriptor, Region, RegionMut, Result, Span, StorageKind, StreamSet,
    Transfer,
};

/// A backend, with the answers that every block needs looked up once.
pub(crate) struct BackendState {
    pub(crate) backend: Arc<dyn Backend>,
    kind: StorageKind,
    access: Access,
    orders_streams: bool,
    process: ForkStamp,
    on_fork: OnFork,
    transfer: Option<NonNull<dyn Transfer>>,
}

// SAFETY: the pointer stands for a `&dyn Transfer`, which is `Send`.
unsafe impl Send for BackendState {}
// SAFETY: likewise, it is `Sync`.
unsafe impl Sync for BackendState {}

impl BackendState {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        let transfer = backend.transfer().map(|transfer| {
            // SAFETY: only the lifetime changes. The backend stays in its `Arc`, shared and
            // unmoved, for as long as this state, and the pointer is used no longer than that.
            unsafe { std::mem::transmute::<&dyn Transfer, NonNull<dyn Transfer>>(transfer) }
        });
        Self {
            kind: backend.info().kind(),
            access: backend.info().access(),
            orders_streams: backend.ordering().is_some(),
            process: ForkStamp::now(),
            on_fork: backend.info().on_fork(),
            transfer,
            backend,
        }
    }

    /// Releases `allocation` if nothing has to be waited for here, and says whether it did.
    ///
    /// # Safety
    ///
    /// The caller owns `allocation`, which is live memory of this backend that only `streams` use.
    #[inline(always)]
    unsafe fn try_release(&self, allocation: Allocation, streams: &mut StreamSet) -> bool {
        if streams.is_empty() {
            // SAFETY: nothing uses it, and safe code can have written only initialised bytes.
            unsafe { self.backend.release(allocation, &[]) }
        } else if self.orders_streams
            && let Some(stream) = streams.take_single()
        {
            // SAFETY: likewise, but that the stream still uses it, and the backend orders work.
            unsafe { self.backend.release(allocation, slice::from_ref(&stream)) };
            drop_retained(stream);
        } else {
            return false;
        }
        true
    }
}

/// Memory with one owner, returned to its backend on drop.
///
/// [`RegionExt`](crate::RegionExt) reads and writes it, and [`MemoryDescriptor`] gives its address
/// and size. A slice cannot outlive it:
///
/// ```compile_fail,E0505
/// # use memory_core::prelude::*;
/// let block = Memory::new(memory_host::HostBackend::new()).alloc(64).unwrap();
/// let bytes = block.as_bytes().unwrap();
/// drop(block);
/// println!("{}", bytes[0]);
/// ```
///
/// Nor can it be touched while a copy may be writing it:
///
/// ```compile_fail,E0382
/// # use memory_core::prelude::*;
/// let block = Memory::new(memory_host::HostBackend::new()).alloc(64).unwrap();
/// std::mem::forget(start_copy(vec![0u8; 64], block));
/// block.as_bytes();
/// ```
pub struct Block {
    /// For a piece of a split block, only its own range.
    allocation: Allocation,
    // `drop` empties these two only when they hold something, which keeps its usual path short.
    streams: ManuallyDrop<StreamSet>,
    /// For a piece, the block that was split, which goes back when its last piece does.
    whole: ManuallyDrop<Option<Arc<Block>>>,
    state: ShardedRef<BackendState>,
}

// A backend that panics leaves its blocks whole, and all that a shared borrow can change is the set
// of streams, in one step.
impl RefUnwindSafe for Block {}
impl UnwindSafe for Block {}

impl Block {
    /// # Safety
    ///
    /// `allocation` is empty, or is live memory of `state` that nothing else owns, and that nothing
    /// uses but the work on `streams`.
    #[inline]
    pub(crate) unsafe fn new(
        allocation: Allocation,
        streams: StreamSet,
        state: ShardedRef<BackendState>,
    ) -> Self {
        Self {
            allocation,
            streams: ManuallyDrop::new(streams),
            whole: ManuallyDrop::new(None),
            state,
        }
    }

    /// The properties that the memory really has.
    pub fn granted(&self) -> Granted {
        self.allocation.granted()
    }

    /// The label under which it is counted.
    pub fn label(&self) -> Label {
        self.allocation.label()
    }

    /// Splits it into the bytes before `offset` and the rest. The memory goes back to the backend
    /// when every piece is dropped. Fails, giving the block back, if `offset` is beyond the end.
    pub fn split_at(self, offset: usize) -> Result<(Self, Self), Failed<Self>> {
        if let Err(error) = check_range(offset, 0, self.size()) {
            return Err(Failed::new(error, Some(self)));
        }
        let (allocation, streams) = (self.allocation, StreamSet::clone(&self.streams));
        let whole = Option::clone(&self.whole).unwrap_or_else(|| Arc::new(self));
        let piece = |offset: usize, size: usize| Self {
            allocation: allocation.narrowed(offset, size),
            streams: ManuallyDrop::new(streams.clone()),
            whole: ManuallyDrop::new(Some(whole.clone())),
            state: whole.state.clone(),
        };
        Ok((piece(0, offset), piece(offset, allocation.size() - offset)))
    }

    /// Undoes a split. Fails, giving both back, unless `next` is the piece that follows this one.
    // Both blocks come back on failure, so the error is as large as they are.
    #[allow(clippy::result_large_err)]
    pub fn join(mut self, mut next: Self) -> Result<Self, Failed<(Self, Self)>> {
        let related =
            matches!((&*self.whole, &*next.whole), (Some(a), Some(b)) if Arc::ptr_eq(a, b));
        if !related || self.addr() + self.size() != next.addr() {
            let error = Error::invalid(
                "join",
                "the blocks are not neighbouring pieces of one block",
            );
            return Err(Failed::new(error, Some((self, next))));
        }
        self.allocation = self.allocation.narrowed(0, self.size() + next.size());
        next.streams
            .take()
            .iter()
            .for_each(|stream| self.streams.insert(stream));
        Ok(self)
    }

    /// Waits for the streams that use it and then forgets them, so that later access need not
    /// wait. Work queued after this needs [`use_on`](crate::RegionExt::use_on) again. A graph
    /// that can still be launched is not forgotten.
    pub fn detach_streams(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.span().settle(deadline)?;
        for hold in self.streams.take().iter().filter(|it| is_live_hold(it)) {
            self.streams.insert(hold);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn release_after_streams(&mut self) {
        let streams = self.streams.take();
        if let Some(whole) = self.whole.take() {
            streams
                .iter()
                .for_each(|stream| whole.streams.insert(stream));
            return;
        }
        if self.size() == 0 {
            return;
        }
        if self.state.orders_streams {
            // SAFETY: this block owns the allocation and is being dropped. Only the streams still
            // use it, and the backend orders work.
            return unsafe { self.state.backend.release(self.allocation, &streams) };
        }
        // If the memory may still be in use, it and its backend must stay.
        let (allocation, state) = (self.allocation, ManuallyDrop::new(self.state.clone()));
        after_graphs(&streams, move |streams| {
            if wait_for_streams(streams) {
                // SAFETY: the block that owned the allocation is gone, and so is all work on it.
                unsafe { state.backend.release(allocation, &[]) };
                drop(ManuallyDrop::into_inner(state));
            }
        });
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        if self.whole.is_some()
            || self.allocation.size() == 0
            // SAFETY: this block owns the whole allocation, and has all of its streams.
            || !unsafe { self.state.try_release(self.allocation, &mut self.streams) }
        {
            self.release_after_streams();
        }
    }
}

// SAFETY: the backend vouches for the allocation until `drop` releases it behind its streams, and
// safe code can write it only through `&mut self`.
unsafe impl Region for Block {
    #[inline]
    fn span(&self) -> Span<'_> {
        let state = &*self.state;
        // SAFETY: the transfer borrows from the backend, which the state keeps alive.
        let transfer = state.transfer.map(|transfer| unsafe { transfer.as_ref() });
        Span::new(
            self.allocation.addr(),
            self.allocation.size(),
            state.kind,
            state.access,
        )
        .with_transfer(transfer)
        .with_streams(Some(&self.streams))
        .made_by(
            state.process,
            state.on_fork.copies(self.allocation.granted()),
        )
    }
}

// SAFETY: a block cannot be cloned, its pieces are disjoint, and their whole is never accessed.
unsafe impl RegionMut for Block {
    #[inline]
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

// SAFETY: the default range is the span, and allocations do not move with their handle.
unsafe impl NixlCompatible for Block {}

impl MemoryDescriptor for Block {
    #[inline]
    fn addr(&self) -> usize {
        self.allocation.addr()
    }

    #[inline]
    fn size(&self) -> usize {
        self.allocation.size()
    }

    fn storage_kind(&self) -> StorageKind {
        self.state.kind
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        self.state
            .backend
            .registration()?
            .descriptor(self.addr(), self.size())
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({:?})", self.span())
    }
}
