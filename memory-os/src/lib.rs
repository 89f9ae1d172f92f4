//! What the memory crates need from Linux and the CPU, written once.
//!
//! This crate is internal: any release may change any of it.
//!
//! ```
//! let host = memory_os::HostCapacity::live();
//! assert!(host.available <= host.total);
//! ```

pub mod asymmetric;
mod capacity;
mod copy;
mod extent;
mod headroom;
mod mapping;
mod mlockall;
mod mmap_backend;
mod nodes;
mod pages;
mod parallel;
mod policy;
mod range_set;
mod raw_threads;
pub mod sysfs;
mod transfer;

pub use capacity::{Cgroup, CgroupLimit, CgroupVersion, HostCapacity, MemInfo, address_room};
pub use copy::{copy_raw, fill_raw};
pub use extent::Extent;
pub use headroom::node_headroom;
pub use mapping::Mapping;
pub use mmap_backend::{CACHE_LINE, DefaultPlacer, MmapBackend, Placer};
pub use nodes::{NodeTable, allowed_ids, memory_node_near_pci, nearest_node, pci_name};
pub use pages::{page_size, page_size_of};
pub use policy::{Mbind, MovePages, NumaCalls, Policy};
pub use range_set::RangeSet;
pub use transfer::CpuTransfer;
