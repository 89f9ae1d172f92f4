//! The block pool, and handing memory to other libraries.

mod addresses;
#[cfg(feature = "allocator-api2")]
mod collections;
mod dlpack;
#[path = "../budgets/executor.rs"]
#[allow(dead_code)]
mod executor;
mod faults;
mod gather;
#[cfg(feature = "bytes")]
mod into_bytes;
#[cfg(all(feature = "host", feature = "numa", feature = "disk"))]
mod mem_type;
mod model;
mod ownership;
mod rig;
mod sizing;
mod streams;
mod threads;
