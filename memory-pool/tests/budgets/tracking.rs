//! What a tracker learns from the pool beneath it.

use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Pool;
use memory_telemetry::Tracker;

use crate::{MIB, budget};

#[test]
fn a_tracker_reports_the_reserved_bytes_and_the_history_of_the_pool_beneath_it() {
    let pool = Pool::builder(HostBackend::new()).limit(256 * MIB);
    let pool = Memory::new(pool.build().unwrap());
    let memory = Memory::new(Tracker::new(
        budget(256 * MIB).wrap("between", pool.erased()),
    ));
    for size in [64 * MIB, 16 * MIB] {
        drop(memory.alloc(size).unwrap());
        pool.trim();
        thread::sleep(Duration::from_millis(25));
    }
    let _live = memory.alloc(4 * MIB).unwrap();

    let snapshot = memory.snapshot();
    let figures = [
        snapshot.reserved_bytes,
        snapshot.peak_reserved_bytes,
        snapshot.limit_bytes,
    ];
    assert_eq!(figures, [4, 64, 256].map(|mib| Some(mib << 20)));
    let samples = snapshot.timeline.samples().iter();
    let mut peaks: Vec<_> = (samples.filter(|it| it.most_live_bytes > 0))
        .map(|it| (it.most_live_bytes >> 20, it.reserved_bytes.unwrap() >> 20))
        .collect();
    peaks.dedup();
    assert_eq!(peaks, [(64, 64), (16, 16), (4, 4)]);
}

#[test]
fn a_tracker_beneath_a_pool_reports_no_reserved_bytes() {
    let tracker = Memory::new(Tracker::new(HostBackend::new()));
    let _block = Memory::new(Pool::new(tracker.clone()).unwrap())
        .alloc(1)
        .unwrap();
    assert_eq!(tracker.snapshot().reserved_bytes, None);
}
