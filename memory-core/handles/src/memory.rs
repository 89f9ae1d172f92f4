//! The safe handle to a backend.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::block::BackendState;
use crate::internal::ShardedArc;
use crate::{
    Allocation, Backend, Block, Error, ErrorKind, RegionExt, Request, Result, Stream, StreamSet,
};

/// The safe, cloneable handle through which a [`Backend`] is used.
///
/// It derefs to the backend, for methods such as a pool's `trim`, and is itself a backend, so a
/// clone can serve as the upstream of a wrapper. The backend lives until the last handle and the
/// last [`Block`] are gone; keeping it alive touches no cache line shared between threads.
///
/// The backend cannot be swapped for another under its blocks:
///
/// ```compile_fail,E0594
/// # use memory_host::HostBackend;
/// let mut memory = memory_core::Memory::new(HostBackend::new());
/// *memory = HostBackend::new();
/// ```
pub struct Memory<B: ?Sized = dyn Backend> {
    backend: Arc<B>,
    pub(crate) state: ShardedArc<BackendState>,
}

impl<B: Backend> Memory<B> {
    /// Takes ownership of `backend`.
    pub fn new(backend: B) -> Self {
        let backend = Arc::new(backend);
        Self {
            state: ShardedArc::new(BackendState::new(backend.clone())),
            backend,
        }
    }
}

impl<B: Backend + ?Sized> Memory<B> {
    /// A handle to the same backend that does not name its type.
    pub fn erased(&self) -> Memory {
        Memory {
            backend: self.state.backend.clone(),
            state: self.state.clone(),
        }
    }

    /// Allocates `size` bytes, which are initialised but unspecified.
    #[inline(always)]
    pub fn alloc(&self, size: usize) -> Result<Block> {
        self.alloc_with(Request::new(size))
    }

    /// Allocates room for `count` values of `T`.
    #[inline]
    pub fn alloc_array<T>(&self, count: usize) -> Result<Block> {
        self.alloc_with(Request::array::<T>(count)?)
    }

    /// Allocates as `request` says. A request for zero bytes does not reach the backend.
    #[inline(always)]
    pub fn alloc_with(&self, request: Request<'_>) -> Result<Block> {
        let request = request.started();
        request.check()?;
        let allocation = if request.size() == 0 {
            Allocation::new(
                request.align().max(self.backend.info().alignment()),
                &request,
            )
        } else {
            // SAFETY: the request passed its check and is not empty.
            unsafe { self.backend.allocate(&request) }?
        };
        let streams = StreamSet::of(request.stream());
        // SAFETY: the allocation is empty, or new and from the backend of this state, and only the
        // request's stream may be using it.
        let block = unsafe { Block::new(allocation, streams, self.state.to_ref()) };
        if request.is_zeroed() && !allocation.is_zeroed() {
            return cleared(block);
        }
        Ok(block)
    }

    /// Makes a stream on the backend's device. Fails for a backend that has no streams.
    pub fn create_stream(&self) -> Result<Stream> {
        let ordering = self.backend.ordering().ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "create a stream",
                "this memory has no streams",
            )
            .with_backend(self.backend.info().name())
        })?;
        ordering.create_stream()
    }
}

/// Kept out of line, and given the block by value, so that a plain block is built in registers.
#[inline(never)]
fn cleared(mut block: Block) -> Result<Block> {
    block.fill_bytes(0)?;
    Ok(block)
}

impl<B: ?Sized> Clone for Memory<B> {
    fn clone(&self) -> Self {
        Self {
            backend: self.backend.clone(),
            state: self.state.clone(),
        }
    }
}

impl<B: ?Sized> Deref for Memory<B> {
    type Target = B;

    #[inline]
    fn deref(&self) -> &B {
        &self.backend
    }
}

impl<B: fmt::Debug + ?Sized> fmt::Debug for Memory<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.backend.fmt(f)
    }
}

crate::forward_backend!([B: Backend + ?Sized] Memory<B> => backend);
