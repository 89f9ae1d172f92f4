//! Changing the size of a block.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use super::Block;
use crate::internal::contain_panic;
use crate::{
    Allocation, ErrorKind, MemoryDescriptor, Move, Region, RegionExt, Request, Result, StreamSet,
    copy,
};

/// Memory with no route to itself, such as a disk's, is copied through the heap in such pieces.
const STAGING_BYTES: usize = 1 << 20;

impl Block {
    /// Changes the size to `size` bytes, at the backend's own alignment. See
    /// [`resize_with`](Self::resize_with).
    ///
    /// ```
    /// # use memory_core::prelude::*;
    /// let mut block = Memory::new(memory_host::HostBackend::new()).alloc(5)?;
    /// block.write_at(0, b"hello")?;
    /// block.resize(1 << 20)?;
    /// block.resize(4)?;
    /// assert_eq!(block.as_bytes()?, b"hell");
    /// # Ok::<(), Error>(())
    /// ```
    pub fn resize(&mut self, size: usize) -> Result<()> {
        self.resize_with(Request::new(size))
    }

    /// Changes the size to the request's, and keeps the label and the bytes that fit. The address
    /// may change. A [zeroed](Request::zeroed) request clears the bytes that are added.
    ///
    /// Where the backend cannot resize the memory, a new block is allocated and the bytes are
    /// copied, which waits for the streams that use them. On failure the address, the size and the
    /// bytes are as they were. Shrinking needs no room if the block has the request's alignment:
    /// when a smaller block cannot be had, it keeps all its memory until it is dropped or resized
    /// again.
    pub fn resize_with(&mut self, request: Request<'_>) -> Result<()> {
        let request = request.started();
        request.check()?;
        self.span().check_process("resize")?;
        let (request, old_size) = (request.with_label(self.label()), self.size());
        let old_addr = self.addr();
        let can_stay = request.size() <= old_size && old_addr.is_multiple_of(request.align());
        if self.resize_without_copy(request) {
            if request.is_zeroed() && request.size() > old_size {
                if self.addr() == old_addr {
                    return self
                        .clear_from(old_size)
                        .inspect_err(|_| self.truncate(old_size));
                }
                // A transfer could fail, and there is no way back to the old address.
                let added = self.span().clamp(old_size, usize::MAX);
                // SAFETY: the block is borrowed uniquely, and a backend moves only memory that the
                // CPU can address and that no stream is using.
                unsafe { added.as_ptr().write_bytes(0, added.size()) };
            }
        } else if !can_stay {
            return self.relocate(request);
        } else if request.size() < old_size {
            // Waiting for a second block would be slower than keeping this one.
            let at_once = Request::new(request.size()).with_align(request.align());
            let at_once = request.stream().map_or(at_once, |it| at_once.on_stream(it));
            match self.relocate(at_once.with_label(self.label())) {
                Err(error) if error.kind() != ErrorKind::Unavailable => {
                    self.truncate(request.size())
                }
                outcome => outcome?,
            }
        }
        request.stream().inspect(|it| self.streams.insert(it));
        Ok(())
    }

    /// Resizes it if the backend can, and returns whether it did. Nothing is cleared.
    #[doc(hidden)]
    pub fn resize_without_copy(&mut self, request: Request<'_>) -> bool {
        let request = request.with_label(self.label());
        if request.check().is_err()
            || self.span().check_process("resize").is_err()
            || request.size() == 0
            || self.size() == 0
            || self.whole.is_some()
            || !self.addr().is_multiple_of(request.align())
            || !(self.streams.is_empty() || self.state.orders_streams)
        {
            return false;
        }
        let streams = self.streams.to_vec();
        // SAFETY: the checks above are the caller's duties. This block owns the allocation, is
        // borrowed uniquely, and takes the result in its place.
        let resized = unsafe {
            self.state
                .backend
                .resize(self.allocation, &request, &streams)
        };
        let Some(resized) = resized else {
            return false;
        };
        self.allocation = resized;
        request.stream().inspect(|it| self.streams.insert(it));
        true
    }

    fn relocate(&mut self, request: Request<'_>) -> Result<()> {
        let backend = &self.state.backend;
        let allocation = if request.size() == 0 {
            Allocation::new(request.align().max(backend.info().alignment()), &request)
        } else {
            // SAFETY: the request has passed its check, and is not empty.
            unsafe { backend.allocate(&request) }?
        };
        let streams = StreamSet::of(request.stream());
        // SAFETY: the allocation is empty, or new and from the backend of this state, and only the
        // request's stream may be using it.
        let mut new = unsafe { Self::new(allocation, streams, self.state.clone()) };
        let kept = self.size().min(new.size());
        self.copy_front(&mut new, kept)?;
        if request.is_zeroed() && !allocation.is_zeroed() {
            new.clear_from(kept)?;
        }
        // The program may queue more work on those streams, as it could if nothing had moved.
        for stream in self.streams.to_vec() {
            new.streams.insert(&stream);
        }
        let old = mem::replace(self, new);
        // A caller that keeps only the address must learn the new one.
        contain_panic(|| drop(old));
        Ok(())
    }

    fn copy_front(&self, to: &mut Self, size: usize) -> Result<()> {
        if Move::new(self.span(), to.span()).has_route() {
            return copy(&self.part(0, size)?, &mut to.part_mut(0, size)?);
        }
        let mut staging = vec![0u8; size.min(STAGING_BYTES)];
        for offset in (0..size).step_by(STAGING_BYTES) {
            let piece = &mut staging[..STAGING_BYTES.min(size - offset)];
            self.read_at(offset, piece)?;
            to.write_at(offset, piece)?;
        }
        Ok(())
    }

    fn clear_from(&mut self, offset: usize) -> Result<()> {
        self.part_mut(offset, self.size() - offset)?.fill_bytes(0)
    }

    /// Makes it the first piece of itself.
    fn truncate(&mut self, size: usize) {
        if self.whole.is_none() {
            let piece = Self {
                allocation: self.allocation,
                streams: self.streams.clone(),
                whole: ManuallyDrop::new(None),
                state: self.state.clone(),
            };
            let whole = mem::replace(self, piece);
            *self.whole = Some(Arc::new(whole));
        }
        self.allocation = self.allocation.narrowed(0, size);
    }
}
