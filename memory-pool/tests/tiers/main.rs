//! The tiers and the copier, through the public API.
#![cfg(not(loom))]

#[cfg(feature = "telemetry")]
mod budgets;
mod contents;
mod copier;
mod device;
mod faults;
mod futures;
mod kinds;
#[cfg(feature = "cli")]
mod kv;
mod misuse;
mod mixed_sizes;
mod model;
mod order;
mod pins;
mod policy;
mod processes;
mod proportion;
mod scale;
mod spilling;
mod stress;

use std::time::Duration;

use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{PinOptions, Tiers, TiersBuilder};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The size of a buffer wherever the size does not matter.
const UNIT: usize = 32 * KIB;
/// Reached only by a test that is about to fail.
const AMPLE: Duration = Duration::from_secs(120);

fn disk() -> DiskBackend {
    DiskBackend::new(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Tiers that spill only on demand, so that a test knows where each buffer is.
fn on_demand() -> TiersBuilder {
    Tiers::builder().watermarks(1.0, 1.0)
}

/// Room for so many units in host memory and on disk.
fn host_and_disk(host: usize, below: usize) -> Tiers {
    let builder = on_demand().tier(HostBackend::new(), host * UNIT);
    builder.tier(disk(), below * UNIT).build().unwrap()
}

fn with_long_deadline() -> PinOptions {
    PinOptions::new().with_deadline(AMPLE)
}

#[track_caller]
fn assert_empty(tiers: &Tiers) {
    tiers.settle(AMPLE).unwrap();
    for tier in tiers.stats() {
        let held = (tier.used_bytes, tier.pinned_bytes, tier.buffers);
        assert_eq!(held, (0, 0, 0), "{tier:?}");
    }
}
