use std::path::Path;

use crate::sysfs;

/// The two figures that matter in the host's or a node's `meminfo`, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemInfo {
    /// `MemTotal`.
    pub total: Option<u64>,
    /// `MemAvailable`. Nodes and old kernels lack it: then free plus reclaimable memory.
    pub available: Option<u64>,
}

impl MemInfo {
    /// Reads a `meminfo` file.
    pub fn read(path: impl AsRef<Path>) -> Self {
        let text = sysfs::text(path).unwrap_or_default();
        let total = sysfs::figure(&text, "MemTotal");
        let available = sysfs::figure(&text, "MemAvailable").or_else(|| estimate(&text));
        Self {
            total,
            available: available.map(|bytes| bytes.min(total.unwrap_or(u64::MAX))),
        }
    }
}

fn estimate(text: &str) -> Option<u64> {
    let sum = |names: &[&str]| {
        let figures = names.iter().filter_map(|name| sysfs::figure(text, name));
        figures.reduce(u64::saturating_add)
    };
    // Before Linux 2.6.28 file pages had no lists of their own.
    let cache = sum(&["Active(file)", "Inactive(file)"]).unwrap_or_else(|| {
        let cache = sum(&["Buffers", "Cached", "FilePages"]).unwrap_or(0);
        cache.saturating_sub(sum(&["Shmem"]).unwrap_or(0))
    });
    let slab = sum(&["SReclaimable"]).unwrap_or(0);
    Some(
        sum(&["MemFree"])?
            .saturating_add(cache)
            .saturating_add(slab),
    )
}
