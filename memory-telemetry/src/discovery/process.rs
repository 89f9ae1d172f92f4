//! The process's own use of host memory.

use std::path::Path;

use memory_os::{Cgroup, sysfs};
use serde::{Deserialize, Serialize};

/// The process's own use of host memory. A figure that cannot be read is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessUsage {
    /// Its pages in memory, mapped files included and reserved huge pages not.
    pub resident_bytes: Option<u64>,
    /// The most that `resident_bytes` has been.
    pub peak_resident_bytes: Option<u64>,
    /// The part of `resident_bytes` that no file on disk backs, so the kernel cannot drop it.
    pub anonymous_bytes: Option<u64>,
    /// Its pages in swap.
    pub swapped_bytes: Option<u64>,
    /// Its pages that are locked in memory.
    pub locked_bytes: Option<u64>,
    /// The reserved huge pages that it uses.
    pub huge_page_bytes: Option<u64>,
    /// What its cgroup is charged, page cache and the group's other processes included.
    pub cgroup_bytes: Option<u64>,
}

impl ProcessUsage {
    /// Reads the running process.
    pub fn current() -> Self {
        Self::read(Path::new("/"))
    }

    pub(super) fn read(root: &Path) -> Self {
        let status = sysfs::text(root.join("proc/self/status")).unwrap_or_default();
        let figure = |name| sysfs::figure(&status, name);
        let shared = figure("RssShmem").unwrap_or(0);
        Self {
            resident_bytes: figure("VmRSS"),
            peak_resident_bytes: figure("VmHWM"),
            anonymous_bytes: figure("RssAnon").map(|private| private.saturating_add(shared)),
            swapped_bytes: figure("VmSwap"),
            locked_bytes: figure("VmLck"),
            huge_page_bytes: figure("HugetlbPages"),
            cgroup_bytes: Cgroup::find(root, "memory").and_then(|cgroup| cgroup.usage()),
        }
    }
}
