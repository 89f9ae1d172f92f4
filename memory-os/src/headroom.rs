//! Checking that pages can be faulted in without triggering the OOM killer.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory_core_handles::internal::PerProcess;
use memory_core_handles::{Error, ErrorKind, Result};

use crate::{HostCapacity, MemInfo, NodeTable, allowed_ids, page_size, sysfs};

/// Left free for thread stacks, and because the kernel's counters lag.
const MARGIN: usize = 2 << 20;
/// Page tables take a five-hundredth of what they map; this allows twice that.
const BYTES_PER_TABLE_BYTE: usize = 256;
/// Other processes grow too, so a long population checks the headroom again this often.
const RECHECK: usize = 256 << 20;

/// Running totals of the bytes that were allowed, and of those since touched or given up. Their
/// difference is memory that the kernel still reports as free but other threads are about to take.
#[derive(Default)]
struct Totals {
    claimed: AtomicUsize,
    released: AtomicUsize,
}

fn totals() -> &'static Totals {
    static TOTALS: PerProcess<Totals> = PerProcess::new();
    TOTALS.get_or_default()
}

/// Headroom that is set aside for pages which are about to be faulted in.
pub(crate) struct HeadroomClaim {
    size: usize,
    left: AtomicUsize,
}

impl HeadroomClaim {
    pub(crate) fn new(size: usize) -> Result<Self> {
        // Read before the headroom, so that bytes touched in between are counted twice, not missed.
        let released = totals().released.load(SeqCst);
        let room = Headroom::now();
        totals()
            .claimed
            .fetch_update(SeqCst, SeqCst, |claimed| {
                let pending = claimed.wrapping_sub(released);
                room.fits(pending.saturating_add(size))
                    .then(|| claimed.wrapping_add(size))
            })
            .map_err(|_| room.refuse(size))?;
        Ok(Self {
            size,
            left: size.into(),
        })
    }

    /// Records that `bytes` of it were touched, and fails if there is no headroom for more.
    pub(crate) fn record_populated(&self, bytes: usize) -> Result<()> {
        totals().released.fetch_add(bytes, SeqCst);
        let left = self.left.fetch_sub(bytes, SeqCst) - bytes;
        if left >= RECHECK && left % RECHECK < bytes {
            let room = Headroom::now();
            if !room.fits(RECHECK / 2) {
                return Err(room.refuse(self.size));
            }
        }
        Ok(())
    }
}

impl Drop for HeadroomClaim {
    fn drop(&mut self) {
        totals().released.fetch_add(*self.left.get_mut(), SeqCst);
    }
}

/// The tightest bound on new pages.
struct Headroom {
    bytes: usize,
    name: String,
}

impl Headroom {
    fn now() -> Self {
        let host = HostCapacity::for_mapped_pages(Path::new("/"));
        let name = match &host.tightest {
            Some(level) if Some(level.headroom()) == host.available => {
                format!("the room left in the cgroup {}", level.folder.display())
            }
            _ => "the machine's available memory".to_owned(),
        };
        let bytes = host.available.map_or(usize::MAX, saturate);
        match cpuset_headroom() {
            Some(room) if room < bytes => Self {
                bytes: room,
                name: "the room left on the cpuset's nodes".to_owned(),
            },
            _ => Self { bytes, name },
        }
    }

    fn fits(&self, bytes: usize) -> bool {
        bytes.saturating_add(bytes / BYTES_PER_TABLE_BYTE + MARGIN) <= self.bytes
    }

    fn refuse(&self, size: usize) -> Error {
        let error = Error::new(ErrorKind::OutOfMemory, "populate", "");
        error
            .with_requested(size)
            .with_limit(&self.name, self.bytes)
    }
}

/// Adds the likely limit to an error from `mmap`, which gives no reason.
pub(crate) fn explain_mmap_error(error: Error, size: usize) -> Error {
    let total = MemInfo::read("/proc/meminfo").total.map(saturate);
    match total.filter(|&total| size > total) {
        Some(total) => error.with_limit("the machine's memory", total),
        None if error.kind() == ErrorKind::OutOfMemory => {
            error.with_context("over `ulimit -v`, `vm.max_map_count` or the commit limit")
        }
        None => error,
    }
}

/// The room on the allowed nodes, if the cpuset excludes any node.
fn cpuset_headroom() -> Option<usize> {
    let root = Path::new("/");
    let table = NodeTable::read(root);
    if table.online().len() < 2 {
        return None;
    }
    let allowed = allowed_ids(root, "Mems")?;
    let (inside, outside): (Vec<u16>, Vec<u16>) =
        (table.online().iter()).partition(|&&node| allowed.contains(&node.into()));
    let narrowed = outside.into_iter().any(|node| table.has_memory(node));
    narrowed.then(|| inside.into_iter().map(node_headroom).sum())?
}

/// The bytes that a node of this machine can still give: its free and reclaimable memory, less what
/// the kernel keeps for itself.
pub fn node_headroom(node: u16) -> Option<usize> {
    // The watermarks hardly change, and the file is long on a machine with many CPUs.
    static RESERVES: PerProcess<BTreeMap<u16, usize>> = PerProcess::new();
    let reserves =
        RESERVES.get_or_init(|| reserved_pages(&sysfs::text("/proc/zoneinfo").unwrap_or_default()));
    let available =
        MemInfo::read(format!("/sys/devices/system/node/node{node}/meminfo")).available?;
    Some(saturate(available).saturating_sub(reserves.get(&node).unwrap_or(&0) * page_size()))
}

/// For each node, the pages that `MemAvailable` leaves out: in every zone, the high watermark and
/// what is kept for allocations that can use no other zone.
fn reserved_pages(zoneinfo: &str) -> BTreeMap<u16, usize> {
    let mut reserves = BTreeMap::new();
    for zone in zoneinfo.split("Node ") {
        let Some(node) = zone.split(',').next().and_then(|id| id.parse().ok()) else {
            continue;
        };
        // The first `high` is the zone's; later ones belong to its per-CPU lists.
        let figure = |name| sysfs::figure(zone, name).map_or(0, saturate);
        let protection = zone.lines().filter(|line| line.contains("protection:"));
        let protection = protection
            .flat_map(|line| line.split(|c: char| !c.is_ascii_digit()))
            .filter_map(|pages| pages.parse::<usize>().ok());
        let reserve = figure("high") + protection.max().unwrap_or(0);
        *reserves.entry(node).or_default() += reserve.min(figure("managed"));
    }
    reserves
}

fn saturate(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_reserve_sums_its_zones_up_to_their_sizes() {
        let zoneinfo = "Node 0, zone DMA\n high 5\n managed 100\n protection: (0, 900, 7)\n\
                        Node 0, zone Normal\n high 40\n managed 9000\n protection: (0, 2)\n high: 999\n\
                        Node 3, zone Movable\n high 32\n managed 0\n protection: (0, 0)";
        assert_eq!(reserved_pages(zoneinfo), [(0, 142), (3, 0)].into());
    }
}
