//! The memory behind a `Buffer`, which the buffer and its exported views own together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memory_core::{Block, Deadline, Region, RegionExt, RegionMut, Result, Span};
use memory_cuda::Gpu;
use memory_pool::{CacheBlock, CacheBlockMut};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::foreign_work::{self, Consumer};
use crate::wait;

pub(crate) enum Owner {
    Block(Block),
    Published(CacheBlock),
    Unpublished(CacheBlockMut),
}

/// It holds no Python object, so a consumer can drop it on any thread, even after the interpreter
/// has ended.
#[derive(Clone)]
pub(crate) struct SharedRegion(Arc<Shared>);

struct Shared {
    owner: Owner,
    gpu: Option<Gpu>,
    /// A consumer has the address, and holds nothing but the `Buffer` object. The GIL orders it.
    has_untracked_view: AtomicBool,
}

impl SharedRegion {
    /// `gpu` is that of device or pinned memory.
    #[inline(always)]
    pub(crate) fn new(owner: Owner, gpu: Option<Gpu>) -> Self {
        Self(Arc::new(Shared {
            owner,
            gpu,
            has_untracked_view: AtomicBool::new(false),
        }))
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.0.owner, Owner::Published(_))
    }

    /// Whether dropping it may have to wait for a GPU.
    #[inline]
    pub(crate) fn has_gpu(&self) -> bool {
        self.0.gpu.is_some()
    }

    /// Notes a view whose end nobody will report. The buffer must keep the memory while it lives.
    pub(crate) fn note_untracked_view(&self) {
        self.0.has_untracked_view.store(true, Relaxed);
    }

    pub(crate) fn has_untracked_view(&self) -> bool {
        self.0.has_untracked_view.load(Relaxed)
    }

    /// Waits for the work that earlier consumers have queued on it.
    pub(crate) fn settle(&self, py: Python<'_>) -> PyResult<()> {
        self.span().check_process("use a buffer").or_raise()?;
        if !self.span().is_on_a_stream() {
            return Ok(());
        }
        let region = self.clone();
        wait::on_thread(py, move || region.span().settle(Deadline::NEVER))?.or_raise()
    }

    pub(crate) fn note_consumer(&self, consumer: Consumer) -> Result<()> {
        let Some(gpu) = self.0.gpu else {
            return Ok(());
        };
        let is_on_device = !self.access().is_addressable();
        self.use_on(&foreign_work::stream_of(consumer, gpu, is_on_device)?)
    }
}

// SAFETY: the owner vouches for the memory. Python code can write it at any time, so this crate
// never makes a slice of it, and a copy that races with such a write only moves unspecified bytes.
unsafe impl Region for SharedRegion {
    fn span(&self) -> Span<'_> {
        match &self.0.owner {
            Owner::Block(block) => block.span(),
            Owner::Published(block) => block.span(),
            Owner::Unpublished(block) => block.span(),
        }
    }
}

// SAFETY: as above, no reference to the bytes exists. Every writer first checks `is_read_only`.
unsafe impl RegionMut for SharedRegion {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}
