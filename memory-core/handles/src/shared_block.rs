//! The shared, read-only handle to allocated memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::internal::check_range;
use crate::{Block, MemoryDescriptor, NixlCompatible, Region, Result, Span};

/// A read-only view of a frozen [`Block`], which goes back when the last view is dropped.
///
/// It cannot be a destination:
///
/// ```compile_fail,E0277
/// # use memory_core::prelude::*;
/// let mut shared = Memory::new(memory_host::HostBackend::new()).alloc(4).unwrap().freeze();
/// copy(&[0u8; 4], &mut shared);
/// ```
#[derive(Clone, Debug)]
pub struct SharedBlock {
    block: Arc<Block>,
    offset: usize,
    size: usize,
}

impl Block {
    /// Makes it read-only and cloneable.
    pub fn freeze(self) -> SharedBlock {
        SharedBlock {
            offset: 0,
            size: self.size(),
            block: Arc::new(self),
        }
    }
}

impl SharedBlock {
    /// A view of the `size` bytes at `offset` in this one.
    pub fn slice(&self, offset: usize, size: usize) -> Result<Self> {
        check_range(offset, size, self.size)?;
        Ok(Self {
            block: self.block.clone(),
            offset: self.offset + offset,
            size,
        })
    }

    /// The bytes of this view as a block that can be written, if no other view is left; otherwise
    /// this view again. The rest of a sliced block goes back together with the result.
    pub fn thaw(self) -> Result<Block, Self> {
        let whole = Arc::try_unwrap(self.block).map_err(|block| Self { block, ..self })?;
        if self.size == whole.size() {
            return Ok(whole);
        }
        let slice = (whole.split_at(self.offset)).and_then(|(_, rest)| rest.split_at(self.size));
        Ok(slice.expect("a view lies inside its block").0)
    }
}

// SAFETY: the span lies inside the block, which nothing can write while a view of it exists.
unsafe impl Region for SharedBlock {
    #[inline]
    fn span(&self) -> Span<'_> {
        self.block.span().clamp(self.offset, self.size)
    }
}

// SAFETY: the default range is the span, and the block stays where it is.
unsafe impl NixlCompatible for SharedBlock {}

crate::describe_as_part!([] SharedBlock, |self| (self.block, self.offset, self.size));
