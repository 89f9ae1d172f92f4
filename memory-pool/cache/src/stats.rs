//! What a cache holds and has done.

use memory_core_handles::Metric;
use serde::Serialize;

/// The figures of a cache, from [`PrefixCache::stats`](crate::PrefixCache::stats).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CacheStats {
    /// The different blocks that it holds.
    pub blocks: usize,
    /// The blocks of the top tier that leases hold or have been promised.
    pub leased_blocks: usize,
    /// The blocks that its store held when it was opened.
    pub recovered_blocks: usize,
    /// The requests that wait for other leases to end.
    pub waiting: usize,
    /// Keys that were fetched as part of an unbroken prefix.
    pub hits: u64,
    /// Keys that were asked for and lay beyond that prefix.
    pub misses: u64,
    /// Blocks that were dropped to make room.
    pub evicted_blocks: u64,
    /// The tiers, fastest first.
    pub tiers: Vec<CacheTierStats>,
}

/// The figures of one tier of a cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CacheTierStats {
    /// The name of its backend.
    pub name: String,
    /// The blocks that it has room for.
    pub capacity_blocks: usize,
    /// The blocks in use, with copies of blocks that another tier has too.
    pub used_blocks: usize,
    /// The hits for which it was the fastest tier that had the block.
    pub hits: u64,
    /// Bytes copied in from other tiers.
    pub bytes_in: u64,
    /// Bytes copied out to other tiers.
    pub bytes_out: u64,
    /// Blocks that could not be copied to this tier.
    pub failed_copies: u64,
    /// Blocks read from this tier whose checksum was wrong. None of them was handed out.
    pub corrupt_reads: u64,
}

impl CacheStats {
    #[rustfmt::skip]
    pub(crate) fn measure(&self, report: &mut dyn FnMut(Metric<'_>)) {
        let gauge = |name, help, value: usize| Metric::gauge(name, help, value as u64);
        let counter = Metric::counter;
        [
            gauge("memory_cache_blocks", "The different blocks in a prefix cache.", self.blocks),
            gauge("memory_cache_leased_blocks", "The blocks that leases hold.", self.leased_blocks),
            gauge("memory_cache_recovered_blocks", "The blocks found in the store.", self.recovered_blocks),
            gauge("memory_cache_waiting", "The requests that wait for leases to end.", self.waiting),
            counter("memory_cache_hits", "Keys in a cached prefix.", self.hits),
            counter("memory_cache_misses", "Keys beyond the cached prefix.", self.misses),
            counter("memory_cache_evicted_blocks", "Blocks dropped to make room.", self.evicted_blocks),
        ]
        .into_iter()
        .for_each(&mut *report);
        for (position, tier) in self.tiers.iter().enumerate() {
            let position = position.to_string();
            let labels = [("tier", position.as_str()), ("backend", &tier.name)];
            [
                gauge("memory_cache_tier_capacity_blocks", "The blocks that a tier has room for.", tier.capacity_blocks),
                gauge("memory_cache_tier_used_blocks", "The blocks of a tier that are in use.", tier.used_blocks),
                counter("memory_cache_tier_hits", "Hits that a tier served.", tier.hits),
                counter("memory_cache_tier_in_bytes", "Bytes copied in from other tiers.", tier.bytes_in),
                counter("memory_cache_tier_out_bytes", "Bytes copied out to other tiers.", tier.bytes_out),
                counter("memory_cache_tier_failed_copies", "Copies to a tier that failed.", tier.failed_copies),
                counter("memory_cache_tier_corrupt_reads", "Reads with a wrong checksum.", tier.corrupt_reads),
            ]
            .into_iter()
            .for_each(|metric| report(metric.with_labels(&labels)));
        }
    }
}
