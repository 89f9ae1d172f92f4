//! The settings of a block pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memory_core_handles::internal::ForkStamp;
use memory_core_handles::internal::spin::SpinLock;
use memory_core_handles::internal::wait::WaitQueue;
use memory_core_handles::{Access, Backend, Error, Label, Memory, Result};

use super::TensorBlockPool;
use super::backing::Backing;
use super::shared::{Config, Shared};
use super::table::Table;

/// Ids fit the `int32` block tables of attention kernels.
const MAX_BLOCKS: usize = i32::MAX as usize;
/// What a request may ask for.
const MAX_BYTES: usize = usize::MAX >> 2;
const MAX_DEFAULT_CHUNK: usize = 64 << 20;

/// Configures a [`TensorBlockPool`]. By default it starts empty and grows without a limit.
#[derive(Debug)]
#[must_use]
pub struct TensorBlockPoolBuilder {
    memory: Memory,
    block_size: usize,
    initial_blocks: usize,
    max_blocks: Option<usize>,
    chunk_blocks: Option<usize>,
    growable: bool,
    contiguous: bool,
    label: Label,
}

impl TensorBlockPool {
    /// A contiguous pool of exactly `blocks` blocks of `block_size` bytes.
    pub fn new(upstream: impl Backend, block_size: usize, blocks: usize) -> Result<Self> {
        Self::builder(upstream, block_size)
            .initial_blocks(blocks)
            .growable(false)
            .contiguous(true)
            .build()
    }

    /// Starts to configure a pool of blocks of `block_size` bytes.
    pub fn builder(upstream: impl Backend, block_size: usize) -> TensorBlockPoolBuilder {
        TensorBlockPoolBuilder {
            memory: Memory::new(upstream).erased(),
            block_size,
            initial_blocks: 0,
            max_blocks: None,
            chunk_blocks: None,
            growable: true,
            contiguous: false,
            label: Label::NONE,
        }
    }
}

impl TensorBlockPoolBuilder {
    /// The blocks to start with. A budget beneath the pool never reclaims below this many.
    pub fn initial_blocks(mut self, blocks: usize) -> Self {
        self.initial_blocks = blocks;
        self
    }

    /// The most blocks that it may have, below 2³¹.
    pub fn max_blocks(mut self, blocks: usize) -> Self {
        self.max_blocks = Some(blocks);
        self
    }

    /// Whether it may grow. If not, it has its initial blocks for life, in one allocation.
    pub fn growable(mut self, growable: bool) -> Self {
        self.growable = growable;
        self
    }

    /// The blocks by which it grows and shrinks. By default, as many as it starts with but at
    /// least 64, within 64 MiB.
    pub fn chunk_blocks(mut self, blocks: usize) -> Self {
        self.chunk_blocks = Some(blocks);
        self
    }

    /// Keeps block `i` at `base + i * stride` for life, with ids from zero and no gaps. To grow,
    /// such a pool needs [`max_blocks`](Self::max_blocks) and a backend with virtual memory.
    pub fn contiguous(mut self, contiguous: bool) -> Self {
        self.contiguous = contiguous;
        self
    }

    /// The label under which the backend counts the pool's memory.
    pub fn label(mut self, label: impl Into<Label>) -> Self {
        self.label = label.into();
        self
    }

    /// Checks the settings and allocates the initial blocks.
    pub fn build(self) -> Result<TensorBlockPool> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let config = self
            .config()
            .map_err(|detail| Error::invalid("build a block pool", detail))?;
        let (kind, access) = (self.memory.info().kind(), self.memory.info().access());
        let mut backing = Backing::new(self.memory, self.label);
        if config.contiguous && config.resizable {
            backing.reserve(config.max_blocks * config.stride)?;
        }
        TensorBlockPool::start(Arc::new(Shared {
            table: SpinLock::new(Table::new(config.stride, access == Access::Opaque)),
            waiters: WaitQueue::new(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            config,
            kind,
            access,
            backing,
            fork_stamp: ForkStamp::now(),
        }))
    }

    fn config(&self) -> Result<Config, String> {
        let (block_size, initial_blocks) = (self.block_size, self.initial_blocks);
        if !(1..=MAX_BYTES / 2).contains(&block_size) {
            return Err(format!("a block cannot have {block_size} bytes"));
        }
        let stride = block_size.next_multiple_of(self.memory.info().alignment());
        let possible = MAX_BLOCKS.min(MAX_BYTES / stride);
        let limit = self.max_blocks.unwrap_or(possible);
        if limit.max(initial_blocks) > possible {
            return Err(format!(
                "a pool cannot have more than {possible} blocks of {block_size} bytes"
            ));
        }
        if initial_blocks > limit {
            return Err(format!(
                "{initial_blocks} initial blocks are more than the most, {limit}"
            ));
        }
        let max_blocks = if self.growable { limit } else { initial_blocks };
        if max_blocks == 0 || self.chunk_blocks == Some(0) {
            return Err("the pool and its chunks need room for at least one block".into());
        }
        if self.contiguous && self.growable && self.max_blocks.is_none() {
            return Err("a contiguous pool that may grow needs `max_blocks`".into());
        }
        let resizable = self.growable && !(self.contiguous && initial_blocks == max_blocks);
        let chunk_blocks = if resizable {
            let fitting = (MAX_DEFAULT_CHUNK / stride).max(1);
            self.chunk_blocks
                .unwrap_or(initial_blocks.max(64).min(fitting))
        } else {
            max_blocks
        };
        Ok(Config {
            block_size,
            stride,
            initial_blocks,
            max_blocks,
            chunk_blocks,
            contiguous: self.contiguous,
            resizable,
        })
    }
}
