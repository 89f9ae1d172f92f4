//! The state that a block pool shares with its blocks, and the chunks of memory that it owns.
//!
//! This file holds a deliberate cycle of ownership: the pool's table owns each [`Chunk`], and each
//! chunk owns a reference to the pool. A block can then reach its pool through a plain pointer to
//! its chunk, so allocating and freeing it changes no reference count. [`tear_down`] breaks the cycle
//! once the last `TensorBlockPool` and the last block are gone.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use memory_core_handles::internal::ordering::{Fences, lock_for};
use memory_core_handles::internal::spin::{Guard, SpinLock};
use memory_core_handles::internal::wait::{self, WaitQueue};
use memory_core_handles::internal::{ForkStamp, OnFork, contain_panic, wait_for_streams};
use memory_core_handles::{
    Access, Deadline, Error, ErrorKind, Reclaim, Region, RegionExt, Result, StorageKind, Stream,
};

use super::backing::{Backing, Extent};
use super::maintenance::{MaintenanceGuard, may_wait};
use super::table::{Remains, Table};

pub(super) type PoolTable = Table<Arc<Chunk>>;

/// A block pool has one limit, so its queue has one line.
pub(super) const LINE: usize = 0;

/// How long a reclaim waits for another thread to stop growing a pool that has free blocks. It is
/// short, because that thread may itself be waiting for the one that reclaims.
const GROWTH_WAIT: Duration = Duration::from_millis(125);

/// Neighbouring blocks that are allocated from the backend and released together.
pub(super) struct Chunk {
    pub(super) pool: Arc<Shared>,
    pub(super) number: u32,
    pub(super) blocks: usize,
    pub(super) extent: Extent,
    pub(super) is_copied_by_fork: bool,
}

/// The checked settings. `max_blocks * stride` does not overflow.
#[derive(Clone, Copy, Debug)]
pub(super) struct Config {
    pub(super) block_size: usize,
    pub(super) stride: usize,
    pub(super) initial_blocks: usize,
    pub(super) max_blocks: usize,
    pub(super) chunk_blocks: usize,
    pub(super) contiguous: bool,
    pub(super) resizable: bool,
}

pub(super) struct Shared {
    pub(super) table: SpinLock<PoolTable>,
    pub(super) waiters: WaitQueue,
    /// Tells this pool's handles from those of any other.
    pub(super) serial: u64,
    pub(super) config: Config,
    pub(super) kind: StorageKind,
    pub(super) access: Access,
    pub(super) backing: Backing,
    pub(super) fork_stamp: ForkStamp,
}

impl Shared {
    /// Polls the fences, and makes idle the blocks whose fence has completed.
    pub(super) fn collect_idle(&self) {
        // A stream in error keeps its blocks, and the request that misses them will say so.
        let _ = Fences(&self.table).poll(None);
    }

    /// How many more blocks its limit allows.
    pub(super) fn room_to_grow(&self) -> usize {
        self.config.max_blocks - self.table.lock().total
    }

    /// Adds one chunk towards `missing` blocks, unless that many more would pass the limit.
    pub(super) fn grow(
        self: &Arc<Self>,
        guard: &MaintenanceGuard<'_, Arc<Chunk>>,
        missing: usize,
        by: Option<Deadline>,
    ) -> Result<()> {
        let room = self.room_to_grow();
        if missing > room {
            return Err(self.full(missing));
        }
        let blocks = self.config.chunk_blocks.min(room);
        match self.add_chunk(guard, blocks, by) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && missing < blocks => {
                self.add_chunk(guard, missing, by)
            }
            outcome => outcome,
        }
    }

    pub(super) fn add_chunk(
        self: &Arc<Self>,
        _guard: &MaintenanceGuard<'_, Arc<Chunk>>,
        blocks: usize,
        by: Option<Deadline>,
    ) -> Result<()> {
        let (total, stride) = (self.table.lock().total, self.config.stride);
        assert!(blocks <= self.config.max_blocks - total);
        // SAFETY: the guard excludes other changes, the live chunks hold `total` blocks, a reserved
        // range shrinks only from its end, and it has room for `max_blocks`.
        let extent = unsafe { self.backing.acquire(total * stride, blocks * stride, by) }?;
        let prepared = self.table.lock().prepare_chunk(blocks);
        let Ok(number) = prepared else {
            // SAFETY: the extent is the newest, and was never handed out.
            unsafe { self.backing.release(extent) };
            let detail = format!("the host has no room to keep track of {blocks} more blocks");
            return Err(Error::new(ErrorKind::OutOfMemory, "grow", detail));
        };
        let is_copied_by_fork = match &extent.block {
            Some(block) => block.span().is_copied_by_fork(),
            None => self.backing.memory.info().on_fork() == OnFork::Copied,
        };
        let chunk = Arc::new(Chunk {
            is_copied_by_fork,
            pool: self.clone(),
            number,
            blocks,
            extent,
        });
        self.table.lock().add_chunk(chunk, number, blocks);
        contain_panic(|| tracing::debug!(blocks, total = total + blocks, "a block pool grew"));
        Ok(())
    }

    /// Gives back free chunks until `enough` blocks are gone, down to `floor`. Returns the bytes.
    pub(super) fn shrink(
        &self,
        _guard: &MaintenanceGuard<'_, Arc<Chunk>>,
        enough: usize,
        floor: usize,
    ) -> usize {
        self.collect_idle();
        let in_place = self.backing.base().is_some();
        let chunks = self
            .table
            .lock()
            .remove_free_chunks(enough, floor, in_place, |chunk| chunk.blocks);
        let blocks: usize = chunks.iter().map(|chunk| chunk.blocks).sum();
        // SAFETY: every block of these chunks was free and idle, they come last first from the
        // end of a reserved range, and the guard excludes other changes.
        unsafe { release_chunks(chunks) };
        if blocks > 0 {
            contain_panic(|| tracing::debug!(blocks, "a block pool shrank"));
        }
        blocks * self.config.stride
    }

    /// Locks the table for something that `streams` use. It is `None` in a forked child, which may
    /// have inherited the lock from a thread that it does not have.
    #[inline]
    pub(super) fn own_table(&self, streams: &[Stream]) -> Option<Guard<'_, PoolTable>> {
        (!self.fork_stamp.is_inherited()).then(|| lock_for(&self.table, streams))
    }

    #[cold]
    pub(super) fn full(&self, count: usize) -> Error {
        let (stats, stride) = (self.table.lock().stats(), self.config.stride);
        let detail = format!(
            "of at most {} blocks, {} are allocated and {} reserved",
            self.config.max_blocks, stats.allocated_blocks, stats.reserved_blocks
        );
        Error::new(ErrorKind::OutOfMemory, "allocate blocks", detail)
            .with_backend(self.backing.memory.info().name())
            .with_requested(count.saturating_mul(stride))
            .with_usage(stats.total_blocks * stride, stats.free_blocks * stride)
            .with_limit("the block pool's limit", self.config.max_blocks * stride)
    }
}

impl Reclaim for Shared {
    fn reclaim(&self, bytes: usize, deadline: Deadline) -> usize {
        let enough = bytes.div_ceil(self.config.stride);
        // This thread may hold the guard already, if the pool's own growth caused the reclaim.
        let guard = match self.idle_bytes() {
            0 => MaintenanceGuard::try_take(&self.table),
            _ => MaintenanceGuard::take(&self.table, deadline.min(GROWTH_WAIT.into())),
        };
        let is_busy_elsewhere = guard.is_none() && may_wait();
        let released = guard.map_or(0, |it| self.shrink(&it, enough, self.config.initial_blocks));
        let mut table = self.table.lock();
        let has_streams = table.pending.streams().next().is_some();
        let (could_give, remains) = (
            table.total > self.config.initial_blocks,
            table.take_remains(),
        );
        drop(table);
        tear_down(remains);
        if released < bytes && could_give {
            self.waiters.join_from_reclaim(LINE);
            if is_busy_elsewhere || has_streams {
                wait::poll_again(wait::UPSTREAM_POLL);
            }
        }
        released
    }

    fn idle_bytes(&self) -> usize {
        self.table.lock().stats().free_blocks * self.config.stride
    }
}

/// Releases the chunks of an unreachable pool, or leaks them if a stream may still be using them.
///
/// That may free the pool, as may another thread once the table is unlocked. So a caller that owns
/// no reference to the pool must hold the table's guard only in a local variable, whose scope ends
/// first: a reference that is an argument, even of `drop`, has to stay valid for the whole call.
#[inline]
pub(super) fn tear_down(remains: Option<Remains<Arc<Chunk>>>) {
    if let Some(remains) = remains {
        release_remains(remains);
    }
}

#[cold]
fn release_remains(Remains { chunks, streams }: Remains<Arc<Chunk>>) {
    let defers_its_free = |chunk: &Arc<Chunk>| {
        let block = chunk.extent.block.as_ref();
        block.is_some_and(|block| streams.iter().all(|on| block.use_on(on).is_ok()))
    };
    if chunks.iter().all(defers_its_free) || wait_for_streams(&streams) {
        // SAFETY: no handle is left, each stream is noted on the blocks or has been waited for,
        // the last chunk comes first, and no maintenance can start again.
        unsafe { release_chunks(ManuallyDrop::into_inner(chunks)) }
    }
}

/// # Safety
///
/// The duties of [`Backing::release`] are met for each chunk in turn.
unsafe fn release_chunks(chunks: Vec<Arc<Chunk>>) {
    // Should the backend panic, the chunks that are left must keep their range reserved.
    let mut chunks = ManuallyDrop::new(chunks.into_iter());
    for chunk in chunks.by_ref().filter_map(Arc::into_inner) {
        let pool = ManuallyDrop::new(chunk.pool);
        // SAFETY: the caller's duty.
        unsafe { pool.backing.release(chunk.extent) };
        drop(ManuallyDrop::into_inner(pool));
    }
    drop(ManuallyDrop::into_inner(chunks));
}
