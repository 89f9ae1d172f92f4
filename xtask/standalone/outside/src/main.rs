//! Checks a third-party backend, and uses it under everything that stacks on one.

mod broken;
mod card;

use memory_core::conformance;
use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{Pool, Tiers};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource, Tracker};

use broken::{Broken, Defect};
use card::Card;

fn main() -> Result<(), Error> {
    let report = conformance::check(Card::new())?;
    println!(
        "the card passed {:?} and skipped {:?}",
        report.passed(),
        report.skipped()
    );

    for (defect, symptom) in [
        (Defect::Overlapping, "overlaps"),
        (Defect::Misaligned, "is not aligned"),
        (Defect::LosingWrites, "is not what was written"),
    ] {
        let error = conformance::check(Broken(Card::new(), defect)).unwrap_err();
        assert!(error.to_string().contains(symptom), "{defect:?}: {error}");
        println!("{defect:?} was caught: {error}");
    }

    let resource = MemoryResource::adaptive_device("card:0", "card");
    let budget = Budget::new(&resource, MemoryBudget::Bytes(32 << 20))?;
    let stack = Memory::new(Tracker::new(Pool::new(budget.wrap("pool", Card::new()))?));
    conformance::check(stack.clone())?;
    assert_eq!(
        stack.alloc(33 << 20).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    assert!(stack.usage().peak_bytes > 0 && stack.leak_report().is_none());

    let tiers = Tiers::builder()
        .tier(budget.wrap("tiers", Card::new()), 4 << 20)
        .tier(HostBackend::new(), 4 << 20)
        .tier(DiskBackend::new(std::env::temp_dir())?, 64 << 20)
        .build()?;
    let mut buffers = Vec::new();
    for byte in 0..64 {
        let mut pin = tiers.alloc(256 << 10)?;
        pin.fill_bytes(byte)?;
        buffers.push((byte, pin.unpin()));
    }
    assert_eq!(buffers[0].1.tier(), Some(2));
    for (byte, buffer) in buffers {
        let mut found = vec![0u8; 256 << 10];
        copy(&buffer.read()?, &mut found)?;
        assert_eq!(found, [byte; 256 << 10]);
    }
    println!("the card works under a budget, a pool, a tracker and tiers");
    Ok(())
}
