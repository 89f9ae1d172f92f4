//! The rule for forks, for each public type, while threads of the parent are using that type.
//!
//! It is one test, so that the harness starts no thread during a fork. The GPU suite has the rest.
#![cfg(not(loom))]

mod busy_parent;
#[path = "../budgets/executor.rs"]
#[allow(dead_code)]
mod executor;
mod memory;
mod pools;
mod telemetry;

use std::{env, panic};

use memory_core::Result;
use memory_core::prelude::*;
use memory_disk::MappedFile;
use memory_host::HostBackend;
use memory_pool::ArenaAllocator;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The types that an entry covers, and its check.
type Entry = (&'static str, fn() -> Result<()>);

#[rustfmt::skip]
const ENTRIES: &[Entry] = &[
    ("Label", memory::labels),
    ("Memory, the host's backends, Block, SharedBlock, Tensor", memory::host_blocks),
    ("SystemStorage, Allocator, Mem, DerefMem", memory::host_storage),
    ("a backend of huge pages", memory::huge_pages),
    ("Stream, StreamSet", memory::streams),
    ("Operation, Fence", memory::operations),
    ("DiskBackend", memory::disk_backend),
    ("DiskStorage, MappedFile", memory::files),
    ("SafetensorsFile, StoredTensor", memory::safetensors),
    ("NixlBackend, NixlRegistered", memory::registered),
    ("DlpackTensor, ForeignMemory", memory::dlpack),
    ("Pool", pools::pool),
    ("SleepingPool", pools::sleeping_pool),
    ("an awaited allocation", pools::futures),
    ("ArenaAllocator, ArenaBuffer", pools::arena),
    ("TensorBlockPool and its blocks", pools::block_pool),
    ("Tiers, TieredBuffer and its pins", pools::tiers),
    ("the last handles to pools, tiers and a disk", pools::last_handles),
    ("Copier", pools::copier),
    ("AddressAllocator", pools::addresses),
    #[cfg(feature = "stack")]
    ("Stack", pools::stack),
    #[cfg(feature = "allocator-api2")]
    ("HostAllocator", pools::host_allocator),
    ("Budget, Lease, Budgeted, PressureWatcher", telemetry::budget),
    ("Tracker", telemetry::tracker),
    ("a tracker with backtraces", telemetry::backtraces),
    ("MemoryResource, Inventory", telemetry::discovery),
];

#[test]
fn a_child_makes_new_things_drops_inherited_ones_and_is_refused_any_other_use() {
    let fails = |(types, check): &&Entry| {
        eprintln!("{types}");
        panic::catch_unwind(|| check().unwrap()).is_err()
    };
    let failed: Vec<_> = ENTRIES.iter().filter(fails).map(|it| it.0).collect();
    assert_eq!(failed, [""; 0]);
}

fn host() -> Memory {
    Memory::new(HostBackend::new()).erased()
}

/// Memory that gives slices, and whose pages a child shares with its parent.
fn mapped() -> Result<Memory> {
    let file = MappedFile::scratch(env::temp_dir(), 8 * MIB)?;
    Ok(ArenaAllocator::new(file, 4 * KIB)?.memory())
}

/// `region`, with the bytes that [`assert_intact`] expects.
fn marked<R: RegionMut>(mut region: R) -> Result<R> {
    region.fill_bytes(7).map(|()| region)
}

#[track_caller]
fn assert_intact(region: &impl Region) -> Result<()> {
    let mut bytes = vec![0u8; region.span().size()];
    copy(region, &mut bytes)?;
    assert!(bytes == vec![7; bytes.len()]);
    Ok(())
}

/// A child reads and writes its own copy of a marked region.
#[track_caller]
fn assert_own_copy(region: &mut impl RegionMut) -> Result<()> {
    assert_intact(region)?;
    region.as_bytes_mut()?.fill(9);
    Ok(())
}
