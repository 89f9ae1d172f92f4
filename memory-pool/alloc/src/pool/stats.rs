//! What a pool reports about itself.

use memory_core_handles::Metric;
use memory_core_handles::internal::wait::WaitStats;

/// A pool's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct PoolStats {
    /// Bytes held from the upstream: the live ones and the idle ones, or none while it sleeps.
    pub reserved_bytes: usize,
    /// The most bytes ever held from the upstream.
    pub peak_reserved_bytes: usize,
    /// Bytes in blocks that are in use or held by a capture scope, as rounded by the pool.
    pub live_bytes: usize,
    /// Bytes that are free, cached by a thread or waiting for a fence.
    pub idle_bytes: usize,
}

/// What a pool has done so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    /// Leaves out those of the thread caches.
    pub(super) hits: u64,
    pub(super) misses: u64,
    pub(super) grown_bytes: u64,
    pub(super) released_bytes: u64,
    pub(super) moved_bytes: u64,
}

#[rustfmt::skip]
pub(super) fn metrics(stats: PoolStats, counts: Counts, waits: WaitStats) -> [Metric<'static>; 11] {
    let gauge = |name, help, value: usize| Metric::gauge(name, help, value as u64);
    let counter = Metric::counter;
    [
        gauge("memory_pool_reserved_bytes", "Held from the upstream.", stats.reserved_bytes),
        gauge("memory_pool_peak_reserved_bytes", "The most held.", stats.peak_reserved_bytes),
        gauge("memory_pool_live_bytes", "In blocks that are in use.", stats.live_bytes),
        gauge("memory_pool_idle_bytes", "Held but not in use.", stats.idle_bytes),
        gauge("memory_pool_waiting_requests", "In the queue now.", waits.waiting),
        counter("memory_pool_hits", "Requests served at once from idle memory.", counts.hits),
        counter("memory_pool_misses", "All other requests.", counts.misses),
        counter("memory_pool_grown_bytes", "Taken from the upstream.", counts.grown_bytes),
        counter("memory_pool_released_bytes", "Given back to it.", counts.released_bytes),
        counter("memory_pool_moved_bytes", "Idle pages that were moved.", counts.moved_bytes),
        Metric::time("memory_pool_wait_seconds", "Waited for owners and streams.", waits.waited),
    ]
}
