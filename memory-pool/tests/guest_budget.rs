//! Budgets inside a real cgroup, where a mistake is an OOM kill. `cargo xtask test-numa` runs them.
#![cfg(all(feature = "telemetry", not(loom)))]

use std::fs;
use std::hint::black_box;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{Pool, Tiers};
use memory_telemetry::{
    Budget, CapacitySource, MemoryBudget, MemoryResource, Percent, PressureWatcher,
};

const MIB: usize = 1 << 20;
const LIMIT: u64 = 128 << 20;

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).expect("not in the guest").into()
}

fn budget_in_a_small_container(rule: MemoryBudget) -> Budget {
    let cgroup = folder("MEMORY_TEST_CGROUP");
    fs::write(cgroup.join("memory.max"), LIMIT.to_string()).unwrap();
    let host = MemoryResource::host();
    assert_eq!(host.total_bytes, Some(LIMIT));
    assert_eq!(host.capacity_source, CapacitySource::Cgroup);
    Budget::new(&host, rule).unwrap()
}

fn touched_heap(bytes: usize) -> Vec<u8> {
    black_box(vec![1; bytes])
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_an_auto_budget_pushes_a_gibibyte_through_tiers_in_128_mib() -> Result<(), Error> {
    let budget = budget_in_a_small_container(MemoryBudget::Auto);
    let tiers = Tiers::builder()
        .tier(budget.wrap("tiers", HostBackend::new()), usize::MAX)
        .tier(
            DiskBackend::new(folder("MEMORY_TEST_LARGE_DISK"))?,
            1536 * MIB,
        )
        .build()?;
    let mut buffers = Vec::new();
    for value in 1..=1024u64 {
        let mut pin = tiers.alloc(MIB)?;
        pin.as_typed_mut::<u64>()?.fill(value);
        buffers.push(pin.unpin());
    }
    for (value, buffer) in (1..).zip(&buffers) {
        assert!(
            buffer
                .read()?
                .as_typed::<u64>()?
                .iter()
                .all(|&word| word == value)
        );
    }
    let cgroup_peak = fs::read_to_string(folder("MEMORY_TEST_CGROUP").join("memory.peak"));
    println!(
        "{budget:?}, peak {}, cgroup {cgroup_peak:?}",
        budget.peak_bytes()
    );
    assert!((LIMIT / 2..=LIMIT * 4 / 5).contains(&budget.peak_bytes()));
    Ok(())
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_a_refreshed_budget_counts_a_lease_once_whether_or_not_it_is_touched() -> Result<(), Error>
{
    let budget = budget_in_a_small_container("100% available".parse()?);
    let start = budget.limit_bytes();
    let assert_room_fell_by = |mib: u64| {
        budget.refresh().unwrap();
        let room = budget.available_bytes();
        assert!(
            room.abs_diff(start - (mib << 20)) < 6 << 20,
            "{room} of {start}"
        );
    };
    let _lease = budget.lease("heap", 64 << 20)?;
    assert_room_fell_by(64);
    let _half = touched_heap(32 * MIB);
    assert_room_fell_by(64);
    let _rest = touched_heap(32 * MIB);
    assert_room_fell_by(64);
    let _never_leased = touched_heap(32 * MIB);
    assert_room_fell_by(96);
    Ok(())
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_the_watcher_trims_a_pool_for_a_heap_that_no_budget_sees() -> Result<(), Error> {
    let budget = budget_in_a_small_container(MemoryBudget::Auto);
    let pool = Memory::new(Pool::new(budget.wrap("pool", HostBackend::new()))?);
    pool.alloc(64 * MIB)?.fill_bytes(1)?;
    let watcher = PressureWatcher::builder(&budget).usage_threshold(Percent::new(70.0)?);
    let _watcher = watcher.interval(Duration::from_millis(5)).start()?;
    assert!(budget.held_bytes() >= 64 << 20);

    // Together with the idle pool this would be 160 MiB.
    let mut heap = Vec::new();
    for step in 1..=6 {
        heap.push(touched_heap(16 * MIB));
        let began = Instant::now();
        while budget.held_bytes() > (98 - 16 * step) << 20 {
            assert!(began.elapsed() < Duration::from_secs(20), "{budget:?}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    Ok(())
}
