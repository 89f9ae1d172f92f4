//! What a tier holds and has done.

use std::time::Duration;

use memory_core_handles::Metric;

/// The figures of one tier, from [`Tiers::stats`](super::Tiers::stats).
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct TierStats {
    /// The name of its backend.
    pub name: String,
    /// The most that it may hold.
    pub capacity_bytes: usize,
    /// What it holds, with padding, clean copies and the room set aside for copies in flight.
    pub used_bytes: usize,
    /// The part of that which is pinned.
    pub pinned_bytes: usize,
    /// What it has taken from its backend, idle bytes included.
    pub reserved_bytes: usize,
    /// The buffers that have a copy here.
    pub buffers: usize,
    /// Pins of buffers that were here. One that was prefetched counts for the tier it came from.
    pub hits: u64,
    /// Pins that wanted a buffer here, and had to fetch it or found it discarded.
    pub misses: u64,
    /// Bytes copied in from other tiers.
    pub bytes_in: u64,
    /// Bytes copied out to other tiers.
    pub bytes_out: u64,
    /// Bytes moved within it, to join its free bytes.
    pub compacted_bytes: u64,
    /// Allocations and pins here that had to wait, for copies, memory or other holders.
    pub waits: u64,
    /// The time that they waited in all.
    pub waiting_time: Duration,
    /// Discardable buffers that were dropped from here to make room.
    pub discarded_buffers: u64,
    /// Times that its backend gave no more memory, as a budget or a full disk does.
    pub refusals: u64,
    /// Copies to this tier that failed. Each left its buffer where it was.
    pub failed_copies: u64,
    /// Reads from this tier whose checksum was wrong.
    pub corrupt_reads: u64,
}

impl TierStats {
    #[rustfmt::skip]
    pub(super) fn metrics(&self) -> impl Iterator<Item = Metric<'static>> {
        let gauge = |name, help, value: usize| Metric::gauge(name, help, value as u64);
        let counter = Metric::counter;
        let capacity = gauge("memory_tier_capacity_bytes", "The most that a tier may hold.", self.capacity_bytes);
        [
            gauge("memory_tier_used_bytes", "The bytes of a tier's buffers.", self.used_bytes),
            gauge("memory_tier_pinned_bytes", "The bytes that are pinned.", self.pinned_bytes),
            gauge("memory_tier_reserved_bytes", "The bytes taken from the backend.", self.reserved_bytes),
            gauge("memory_tier_buffers", "The buffers that have a copy in a tier.", self.buffers),
            counter("memory_tier_hits", "Pins of buffers that a tier had.", self.hits),
            counter("memory_tier_misses", "Pins of buffers that a tier lacked.", self.misses),
            counter("memory_tier_in_bytes", "Bytes copied in from other tiers.", self.bytes_in),
            counter("memory_tier_out_bytes", "Bytes copied out to other tiers.", self.bytes_out),
            counter("memory_tier_compacted_bytes", "Bytes moved within a tier.", self.compacted_bytes),
            counter("memory_tier_waits", "Allocations and pins that waited.", self.waits),
            Metric::time("memory_tier_wait_seconds", "The time that they waited.", self.waiting_time),
            counter("memory_tier_discarded_buffers", "Buffers dropped to make room.", self.discarded_buffers),
            counter("memory_tier_refusals", "Times that the backend gave no more.", self.refusals),
            counter("memory_tier_failed_copies", "Copies to a tier that failed.", self.failed_copies),
            counter("memory_tier_corrupt_reads", "Reads with a wrong checksum.", self.corrupt_reads),
        ]
        .into_iter()
        .chain((self.capacity_bytes != usize::MAX).then_some(capacity))
    }
}
