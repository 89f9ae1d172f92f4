//! A block without its reference to the backend, for tables that hold many blocks of one backend.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use super::Block;
use crate::memory::Memory;
use crate::{Allocation, Backend, Request, Result, Stream, StreamSet};

/// Memory that its owner must give back to the right [`Memory`]. Dropping it leaks.
#[derive(Debug)]
pub struct RawBlock {
    allocation: Allocation,
    streams: ManuallyDrop<StreamSet>,
}

impl RawBlock {
    /// Whether [`alloc`](Self::alloc) takes `request`.
    #[inline(always)]
    pub fn can_serve(request: &Request<'_>) -> bool {
        request.size() > 0 && !request.is_zeroed()
    }

    /// Allocates for a request that has been [started](Request::started).
    #[inline(always)]
    pub fn alloc(memory: &Memory, request: &Request<'_>) -> Result<Self> {
        assert!(Self::can_serve(request));
        request.check()?;
        Ok(Self {
            // SAFETY: the request passed its check and is not empty.
            allocation: unsafe { memory.allocate(request) }?,
            streams: ManuallyDrop::new(StreamSet::of(request.stream())),
        })
    }

    /// The address of its first byte.
    #[inline(always)]
    pub fn addr(&self) -> usize {
        self.allocation.addr()
    }

    /// # Safety
    ///
    /// It came from `memory`.
    #[inline(always)]
    pub unsafe fn into_block(self, memory: &Memory) -> Block {
        let streams = ManuallyDrop::into_inner(self.streams);
        // SAFETY: this value owned the allocation, which only its streams use.
        unsafe { Block::new(self.allocation, streams, memory.state.to_ref()) }
    }

    /// Frees it behind its streams and `stream`.
    ///
    /// # Safety
    ///
    /// It came from `memory`.
    #[inline(always)]
    pub unsafe fn free(mut self, memory: &Memory, stream: Option<&Stream>) {
        if let Some(stream) = stream {
            self.streams.insert(stream);
        }
        // SAFETY: this value owns the allocation, which is not empty and is that of `memory`.
        unsafe {
            if !memory.state.try_release(self.allocation, &mut self.streams) {
                drop(self.into_block(memory));
            }
        }
    }
}
