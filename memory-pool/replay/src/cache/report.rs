//! The figures of a finished run.

use memory_core_handles::internal::ByteSize;
use memory_pool_cache::CacheTierStats;
use serde::Serialize;

use crate::outcome::Table;

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) requests: usize,
    pub(super) accesses: u64,
    pub(super) hits: u64,
    pub(super) corrupt_blocks: u64,
    pub(super) recovered_blocks: usize,
    pub(super) evicted_blocks: u64,
    pub(super) seconds: f64,
    pub(super) block_bytes: usize,
    pub(super) threads: usize,
    pub(super) tiers: Vec<CacheTierStats>,
}

impl Report {
    pub(super) fn tables(&self) -> Vec<Table> {
        let percent = 100.0 * self.hits as f64 / self.accesses.max(1) as f64;
        let mut summary = Table::default();
        summary
            .row(&[&"requests", &self.requests])
            .row(&[&"accesses", &self.accesses])
            .row(&[&"prefix hits", &format!("{} ({percent:.1}%)", self.hits)])
            .row(&[&"corrupt blocks", &self.corrupt_blocks])
            .row(&[&"recovered blocks", &self.recovered_blocks])
            .row(&[&"evicted blocks", &self.evicted_blocks])
            .row(&[&"seconds", &format!("{:.2}", self.seconds)])
            .row(&[&"block", &ByteSize(self.block_bytes)])
            .row(&[&"threads", &self.threads]);
        let mut tiers = Table::default();
        tiers.row(&[&"tier", &"blocks", &"hits", &"in", &"out", &"bad checksums"]);
        for tier in &self.tiers {
            tiers.row(&[
                &tier.name,
                &tier.capacity_blocks,
                &tier.hits,
                &ByteSize(tier.bytes_in as usize),
                &ByteSize(tier.bytes_out as usize),
                &tier.corrupt_reads,
            ]);
        }
        vec![summary, tiers]
    }
}
