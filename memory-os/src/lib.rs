//! Internal Linux and CPU support for the memory crates.
