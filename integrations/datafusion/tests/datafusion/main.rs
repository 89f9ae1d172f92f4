//! The integration, against DataFusion's own operators.

mod buffers;
mod reservations;
mod sort;

use memory_host::HostBackend;
use memory_pool::{PinOptions, Retention, TieredBuffer, Tiers};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource};

const MIB: usize = 1 << 20;
const ENTRY: usize = 64 << 10;

/// With a stated capacity, so that a busy machine cannot be what refuses a request.
fn budget(limit: usize) -> Budget {
    let host = MemoryResource::host().with_capacity(u64::MAX, None);
    Budget::named("test", &host, MemoryBudget::Bytes(limit as u64)).unwrap()
}

/// A cache that only `budget` limits.
fn cache(budget: &Budget) -> Tiers {
    let tiers = Tiers::builder().tier(budget.wrap("cache", HostBackend::new()), usize::MAX);
    tiers.build().unwrap()
}

fn insert(cache: &Tiers, byte: u8) -> memory_core::Result<TieredBuffer> {
    let mut pin = cache.alloc_with(ENTRY, Retention::Discardable, PinOptions::new())?;
    memory_core::RegionExt::fill_bytes(&mut pin, byte)?;
    Ok(pin.unpin())
}

fn held_by(budget: &Budget, name: &str) -> usize {
    let holders = budget.holders().into_iter();
    let named = holders.filter(|holder| holder.name == name);
    named.map(|holder| holder.held_bytes as usize).sum()
}
