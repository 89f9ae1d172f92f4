//! NUMA topology, placement, migration and thread affinity.

mod topology;

pub use topology::{HugePagePool, Node, Topology};
