//! The NUMA nodes as sysfs lists them.

use std::path::{Path, PathBuf};

use crate::{MemInfo, sysfs};

/// The online nodes of the `sys` tree under some root. Empty on a kernel without NUMA.
#[derive(Clone, Debug)]
pub struct NodeTable {
    root: PathBuf,
    online: Vec<u16>,
}

const NODES: &str = "sys/devices/system/node";

impl NodeTable {
    /// Lists the nodes under `root`.
    pub fn read(root: &Path) -> Self {
        let online = node_list(root.join(NODES).join("online"))
            .filter(|online| !online.is_empty())
            .unwrap_or_else(|| sysfs::numbered(root.join(NODES), "node", ""));
        Self {
            root: root.to_owned(),
            online,
        }
    }

    /// The online nodes, in rising order.
    pub fn online(&self) -> &[u16] {
        &self.online
    }

    /// A node's folder.
    pub fn folder(&self, node: u16) -> PathBuf {
        self.root.join(NODES).join(format!("node{node}"))
    }

    /// Whether a node has memory. One about which nothing is known is taken to have some.
    pub fn has_memory(&self, node: u16) -> bool {
        match MemInfo::read(self.folder(node).join("meminfo")).total {
            Some(total) => total > 0,
            None => node_list(self.root.join(NODES).join("has_memory"))
                .is_none_or(|nodes| nodes.contains(&node)),
        }
    }

    /// The distance from `node` to each online node. Empty if it is unknown, which includes a row
    /// whose columns cannot be matched with the online nodes.
    pub fn distances(&self, node: u16) -> Vec<(u16, u32)> {
        let row = sysfs::text(self.folder(node).join("distance")).unwrap_or_default();
        match row
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<Vec<u32>, _>>()
        {
            Ok(row) if row.len() == self.online.len() => {
                self.online.iter().copied().zip(row).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The online node that a PCI device is attached to, if the firmware says.
    pub fn pci_node(&self, address: &str) -> Option<u16> {
        let device = self
            .root
            .join("sys/bus/pci/devices")
            .join(pci_name(address)?);
        // "Unknown" is written as -1, which is no `u16`.
        sysfs::value(device.join("numa_node")).filter(|node| self.online.contains(node))
    }
}

/// `node` itself if it is `usable`, and otherwise the nearest of `distances` that is.
pub fn nearest_node(
    node: u16,
    distances: impl IntoIterator<Item = (u16, u32)>,
    usable: impl Fn(u16) -> bool,
) -> Option<u16> {
    if usable(node) {
        return Some(node);
    }
    let candidates = distances.into_iter().filter(|&(other, _)| usable(other));
    let nearest = candidates.min_by_key(|&(other, distance)| (distance, other));
    nearest.map(|(other, _)| other)
}

/// The nearest node with memory that the process may use, for a PCI address such as
/// `0000:3b:00.0`. `None` if the device's node is unknown.
pub fn memory_node_near_pci(root: &Path, address: &str) -> Option<u16> {
    let table = NodeTable::read(root);
    let node = table.pci_node(address)?;
    let allowed = allowed_ids(root, "Mems");
    nearest_node(node, table.distances(node), |node| {
        let permitted = allowed
            .as_ref()
            .is_none_or(|ids| ids.contains(&node.into()));
        permitted && table.has_memory(node)
    })
}

/// What `proc/self/status` says the process may use; `kind` is `Mems` or `Cpus`.
pub fn allowed_ids(root: &Path, kind: &str) -> Option<Vec<u32>> {
    let status = sysfs::text(root.join("proc/self/status"))?;
    let label = format!("{kind}_allowed_list:");
    sysfs::id_list(status.lines().find_map(|line| line.strip_prefix(&label))?)
}

fn node_list(path: PathBuf) -> Option<Vec<u16>> {
    let ids = sysfs::id_list(&sysfs::text(path)?)?;
    ids.into_iter().map(|id| id.try_into().ok()).collect()
}

/// The name that sysfs gives a PCI address. Drivers write capitals, and a domain of four digits,
/// eight digits or none.
pub fn pci_name(address: &str) -> Option<String> {
    let hex = |digits| u32::from_str_radix(digits, 16).ok();
    let address = address.trim();
    let (slot, function) = address.split_once('.').unwrap_or((address, "0"));
    let (domain, bus, device) = match slot.split(':').collect::<Vec<_>>()[..] {
        [bus, device] => (0, hex(bus)?, hex(device)?),
        [domain, bus, device] => (hex(domain)?, hex(bus)?, hex(device)?),
        _ => return None,
    };
    Some(format!(
        "{domain:04x}:{bus:02x}:{device:02x}.{:x}",
        hex(function)?
    ))
}
