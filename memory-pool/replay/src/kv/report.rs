//! The figures of a finished run.

use memory_core_handles::internal::ByteSize;
use memory_disk::IoMode;
use memory_pool_tiers::TierStats;
use serde::Serialize;

use crate::outcome::Table;

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) requests: usize,
    pub(super) accesses: u64,
    pub(super) hits: u64,
    pub(super) corrupt_blocks: u64,
    pub(super) seconds: f64,
    pub(super) block_bytes: usize,
    pub(super) threads: usize,
    /// Absent with no disk tier.
    #[serde(flatten)]
    pub(super) disk: Option<DiskReport>,
    pub(super) tiers: Vec<TierStats>,
}

#[derive(Serialize)]
pub(super) struct DiskReport {
    direct_io: bool,
    io_uring: bool,
    io_mode: String,
}

impl From<IoMode> for DiskReport {
    fn from(mode: IoMode) -> Self {
        Self {
            direct_io: mode.is_direct_io(),
            io_uring: mode.is_io_uring(),
            io_mode: mode.to_string(),
        }
    }
}

/// What makes the exit status 1 although the run reached its end, given each tier's name and failed
/// copies.
pub(crate) fn problem<'a>(
    corrupt_blocks: u64,
    mut failed_copies: impl Iterator<Item = (&'a str, u64)>,
) -> Option<String> {
    if corrupt_blocks > 0 {
        return Some(format!("{corrupt_blocks} blocks were corrupt"));
    }
    let (name, count) = failed_copies.find(|&(_, count)| count > 0)?;
    Some(format!("{count} copies to the tier {name} failed"))
}

impl Report {
    pub(super) fn tables(&self) -> Vec<Table> {
        let percent = 100.0 * self.hits as f64 / self.accesses.max(1) as f64;
        let mut summary = Table::default();
        summary
            .row(&[&"requests", &self.requests])
            .row(&[&"accesses", &self.accesses])
            .row(&[&"hits", &format!("{} ({percent:.1}%)", self.hits)])
            .row(&[&"corrupt blocks", &self.corrupt_blocks])
            .row(&[&"seconds", &format!("{:.2}", self.seconds)])
            .row(&[&"block", &ByteSize(self.block_bytes)])
            .row(&[&"threads", &self.threads]);
        if let Some(disk) = &self.disk {
            summary.row(&[&"disk I/O", &disk.io_mode]);
        }
        let mut tiers = Table::default();
        tiers.row(&[
            &"tier",
            &"capacity",
            &"hits",
            &"in",
            &"out",
            &"discarded",
            &"refusals",
        ]);
        for tier in &self.tiers {
            tiers.row(&[
                &tier.name,
                &ByteSize(tier.capacity_bytes),
                &tier.hits,
                &ByteSize(tier.bytes_in as usize),
                &ByteSize(tier.bytes_out as usize),
                &tier.discarded_buffers,
                &tier.refusals,
            ]);
        }
        vec![summary, tiers]
    }
}
