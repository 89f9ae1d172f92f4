//! What a block pool reports about itself.

use memory_core_handles::Metric;
use memory_core_handles::internal::wait::WaitStats;
use serde::{Deserialize, Serialize};

/// What a block is being used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum BlockStatus {
    /// Nobody holds it. Work queued before it was freed may still be running.
    Free,
    /// It holds an owner's data.
    Allocated,
    /// It is set aside for a later allocation.
    Reserved,
}

/// A snapshot of one block of a [`TensorBlockPool`](crate::TensorBlockPool). It owns nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryBlock {
    /// The block's number in its pool.
    pub id: u64,
    /// Its size in bytes.
    pub size: usize,
    /// What it is being used for.
    pub status: BlockStatus,
    /// Who holds it; `None` if it is free or its owner has no name.
    pub owner: Option<String>,
    /// How often it has been freed.
    pub generation: u64,
}

/// The counts of a [`TensorBlockPool`](crate::TensorBlockPool), in blocks, at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockPoolStats {
    /// Those that have memory: the free, the allocated and the reserved.
    pub total_blocks: usize,
    /// Those that nobody holds.
    pub free_blocks: usize,
    /// Those that hold data, pinned or not.
    pub allocated_blocks: usize,
    /// Those that are set aside.
    pub reserved_blocks: usize,
    /// The most that were allocated or reserved at once.
    pub peak_blocks: usize,
    /// Allocations so far, those made from reservations included.
    pub allocations: u64,
    /// Allocated blocks freed so far.
    pub deallocations: u64,
}

impl BlockPoolStats {
    /// The share of the blocks that are allocated or reserved, from 0 to 1.
    pub fn utilization(&self) -> f64 {
        (self.allocated_blocks + self.reserved_blocks) as f64 / self.total_blocks.max(1) as f64
    }
}

/// What a pool has done off its fast paths, in blocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    /// Asked for by requests that could not be served at once, and got by them in the end.
    pub(super) misses: u64,
    pub(super) late_takes: u64,
    pub(super) grown: u64,
    pub(super) moved: u64,
}

#[rustfmt::skip]
pub(super) fn metrics(
    stats: BlockPoolStats,
    (hits, counts): (u64, Counts),
    waits: WaitStats,
    stride: usize,
) -> [Metric<'static>; 11] {
    let gauge = |name, help, value: usize| Metric::gauge(name, help, value as u64);
    let bytes = |name, help, blocks: u64| Metric::counter(name, help, blocks * stride as u64);
    let released = counts.grown - stats.total_blocks as u64;
    [
        gauge("memory_block_pool_free_blocks", "Held by nobody.", stats.free_blocks),
        gauge("memory_block_pool_allocated_blocks", "Holding data.", stats.allocated_blocks),
        gauge("memory_block_pool_reserved_blocks", "Set aside.", stats.reserved_blocks),
        gauge("memory_block_pool_peak_blocks", "The most that were taken.", stats.peak_blocks),
        gauge("memory_block_pool_waiting_requests", "In the queue now.", waits.waiting),
        Metric::counter("memory_block_pool_hits", "Blocks that were taken at once.", hits),
        Metric::counter("memory_block_pool_misses", "All others asked for.", counts.misses),
        bytes("memory_block_pool_grown_bytes", "Taken from the upstream.", counts.grown),
        bytes("memory_block_pool_released_bytes", "Given back to it.", released),
        bytes("memory_block_pool_moved_bytes", "Moved to defragment.", counts.moved),
        Metric::time("memory_block_pool_wait_seconds", "Waited for blocks.", waits.waited),
    ]
}
