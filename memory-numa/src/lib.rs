//! NUMA topology, placement, migration and thread affinity.
