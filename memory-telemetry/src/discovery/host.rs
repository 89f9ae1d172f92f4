//! The host's memory and its NUMA nodes.

use std::path::Path;

use memory_core_handles::Result;
use memory_os::{HostCapacity, MemInfo, NodeTable, allowed_ids};

use super::probe::unavailable;
use super::resource::{Capacity, CapacitySource, MemoryResource, MemoryResourceKind};

pub(super) fn read(root: &Path) -> MemoryResource {
    let mut host = HostCapacity::read(root);
    if let Some((total, available)) = allowed_nodes(root) {
        host.limited_by_cgroup |= host.total.is_none_or(|whole| total < whole);
        let total = total.min(host.total.unwrap_or(u64::MAX));
        host.available = Some(host.cap_available(available).min(total));
        host.total = Some(total);
    }
    let capacity = Capacity {
        total: host.total,
        available: host.available,
        source: if host.limited_by_cgroup {
            CapacitySource::Cgroup
        } else {
            CapacitySource::OperatingSystem
        },
    };
    MemoryResource::new("host", "Host memory", MemoryResourceKind::Host, capacity)
}

/// The total and available bytes of the nodes to which a cpuset confines the process. `None` if it
/// may use all the memory, or a node's figures are unknown.
fn allowed_nodes(root: &Path) -> Option<(u64, u64)> {
    let (ids, table) = (allowed_ids(root, "Mems")?, NodeTable::read(root));
    let (allowed, others): (Vec<u16>, Vec<u16>) =
        (table.online().iter()).partition(|&&node| ids.contains(&node.into()));
    if allowed.is_empty() || !others.into_iter().any(|node| table.has_memory(node)) {
        return None;
    }
    allowed.into_iter().try_fold((0_u64, 0_u64), |sums, node| {
        let node = MemInfo::read(table.folder(node).join("meminfo"));
        Some((
            sums.0.saturating_add(node.total?),
            sums.1.saturating_add(node.available?),
        ))
    })
}

pub(super) fn live_capacity() -> Capacity {
    read(Path::new("/")).capacity()
}

/// The nodes that have memory.
#[cfg(feature = "numa")]
pub(super) fn nodes(root: &Path) -> Result<Vec<MemoryResource>> {
    let topology = memory_numa::Topology::read(root);
    let nodes = topology.nodes().iter().filter(|node| node.has_memory());
    let resources = nodes.map(|node| {
        let capacity = Capacity {
            total: node.total_bytes,
            available: node.available_bytes,
            source: CapacitySource::OperatingSystem,
        };
        let (id, name) = (format!("numa:{}", node.id), format!("Node {}", node.id));
        MemoryResource::new(id, name, MemoryResourceKind::Host, capacity)
    });
    Ok(resources.collect())
}

#[cfg(not(feature = "numa"))]
pub(super) fn nodes(_root: &Path) -> Result<Vec<MemoryResource>> {
    Err(super::probe::feature_is_off("numa"))
}

pub(super) fn live_node(node: u16) -> Result<MemoryResource> {
    let id = format!("numa:{node}");
    let nodes = nodes(Path::new("/"))?;
    let found = nodes.iter().find(|node| node.id == id).cloned();
    found.ok_or_else(|| {
        let ids: Vec<&str> = nodes.iter().map(|node| node.id.as_str()).collect();
        unavailable(format!("the nodes with memory are {}", ids.join(", "))).with_backend(id)
    })
}
