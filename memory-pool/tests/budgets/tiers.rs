//! Tiers that spill because a budget asks them to.

use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{Pool, TieredBuffer, Tiers};
use memory_telemetry::{Budget, MemoryBudget};

use crate::executor::{eventually, start};
use crate::stacks::{Source, UNIT};
use crate::{MIB, budget};

const BUFFER: usize = MIB / 4;

fn over_disk(budget: &Budget) -> Tiers {
    let builder = Tiers::builder()
        .tier(budget.wrap("tiers", HostBackend::new()), usize::MAX)
        .tier(DiskBackend::new(std::env::temp_dir()).unwrap(), 64 * MIB);
    builder.build().unwrap()
}

fn store(tiers: &Tiers, value: u8) -> Result<TieredBuffer, Error> {
    let mut pin = tiers.alloc(BUFFER)?;
    pin.fill_bytes(value)?;
    Ok(pin.unpin())
}

fn assert_intact(buffers: &[TieredBuffer]) {
    let mut bytes = vec![0u8; BUFFER];
    for (value, buffer) in (0..).zip(buffers) {
        buffer.copy_to(&mut bytes).unwrap();
        assert!(bytes == [value; BUFFER], "buffer {value} changed");
    }
}

#[test]
fn tiers_spill_for_a_neighbouring_pool_and_lose_nothing() {
    let budget = budget(16 * MIB);
    let tiers = over_disk(&budget);
    let buffers: Vec<_> = (0..48).map(|value| store(&tiers, value).unwrap()).collect();
    assert!(buffers.iter().all(|buffer| buffer.tier() == Some(0)));

    let pool = Memory::new(Pool::new(budget.wrap("pool", HostBackend::new())).unwrap());
    let request = Request::new(12 * MIB).with_deadline(Duration::from_secs(60));
    let _block = pool.alloc_with(request).unwrap();
    let spilled = buffers.iter().filter(|buffer| buffer.tier() == Some(1));
    assert!(spilled.count() >= 32);
    assert!(budget.peak_bytes() <= 16 << 20);
    assert_intact(&buffers);
}

#[test]
fn two_sets_of_tiers_push_far_more_than_their_one_budget() {
    let budget = budget(12 * MIB);
    let work = || {
        let tiers = over_disk(&budget);
        let buffers: Vec<_> = (0..128)
            .map(|value| store(&tiers, value).unwrap())
            .collect();
        assert_intact(&buffers);
    };
    thread::scope(|scope| drop([scope.spawn(work), scope.spawn(work)]));
    assert!(budget.peak_bytes() <= 12 << 20);
    assert_eq!(budget.held_bytes(), 0);
}

#[test]
fn tiers_that_spill_within_one_budget_fill_it_and_then_fail_cleanly() {
    let budget = budget(16 * MIB);
    let upper = budget.nested("upper", MemoryBudget::Bytes(4 << 20));
    let builder = Tiers::builder()
        .tier(upper.wrap("upper", HostBackend::new()), usize::MAX)
        .tier(budget.wrap("lower", HostBackend::new()), usize::MAX);
    let tiers = builder.build().unwrap();
    let mut buffers = Vec::new();
    let error = loop {
        match store(&tiers, buffers.len() as u8) {
            Ok(buffer) => buffers.push(buffer),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    assert!((48..=64).contains(&buffers.len()), "{}", buffers.len());
    assert!(budget.lease("neighbour", 8 << 20).is_err());
    assert_intact(&buffers);
}

#[test]
fn a_request_gives_up_its_place_in_the_budget_once_only_pins_are_in_its_way() {
    let budget = budget(32 * MIB);
    let tiers = Tiers::builder().tier(budget.wrap("tiers", HostBackend::new()), 16 * MIB);
    let tiers = tiers.build().unwrap();
    let (_first, lease) = (tiers.alloc(6 * MIB), budget.lease("other", 20 << 20));
    let source = Source::Tiers(tiers.clone(), budget);
    let _waiting = start(source.take_async(10 * MIB / UNIT));
    eventually(|| source.has_waiter());
    let _second = tiers.alloc(MIB).unwrap();
    drop(lease);
    eventually(|| !source.has_waiter());
    // A line in which somebody still waited would let others pass too, but only for a second.
    thread::sleep(Duration::from_millis(1200));
    assert!(!source.has_waiter());
}
