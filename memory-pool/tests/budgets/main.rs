//! Pools and tiers that share a budget.
#![cfg(all(feature = "telemetry", not(loom)))]

mod callbacks;
#[cfg(feature = "stack")]
mod configs;
mod executor;
mod futures;
mod metrics;
mod order;
mod pools;
mod queries;
mod resizing;
mod stacks;
mod starvation;
mod subscribers;
mod tiers;
mod tracking;

use memory_telemetry::{Budget, MemoryBudget, MemoryResource};

const MIB: usize = 1 << 20;

/// With a stated capacity, so that a busy machine cannot be what refuses a request.
fn budget(limit: usize) -> Budget {
    let host = MemoryResource::host().with_capacity(u64::MAX, None);
    Budget::named("test", &host, MemoryBudget::Bytes(limit as u64)).unwrap()
}
