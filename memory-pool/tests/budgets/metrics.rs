//! The figures that pools and block pools report.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_core::{Measure, MetricValue};
use memory_host::HostBackend;
use memory_pool::{Pool, TensorBlockPool};

use crate::MIB;
use crate::executor::{eventually, start};

/// The figures by the ends of their names, with times in milliseconds.
pub(crate) fn figures(source: &impl Measure) -> BTreeMap<&'static str, usize> {
    let mut figures = BTreeMap::new();
    source.measure(&mut |metric| {
        let value = match metric.value {
            MetricValue::Gauge(value) | MetricValue::Counter(value) => value as usize,
            MetricValue::Time(time) => time.as_millis() as usize,
            _ => unreachable!(),
        };
        figures.insert(metric.name.split_once("pool_").unwrap().1, value);
    });
    figures
}

#[test]
fn a_pool_counts_each_request_once_and_the_bytes_that_it_moves() {
    let pool = Pool::builder(HostBackend::new()).limit(4 * MIB).step(MIB);
    let pool = Memory::new(pool.build().unwrap());
    let blocks: Vec<_> = (0..4).map(|_| pool.alloc(MIB).unwrap()).collect();
    let kept: Vec<_> = blocks.into_iter().step_by(2).collect();
    let large = pool.alloc(2 * MIB).unwrap();
    let moved = figures(&pool)["moved_bytes"];
    assert!([MIB, 2 * MIB].contains(&moved), "{moved}");

    let task = start(pool.alloc_async(MIB));
    assert_eq!(figures(&pool)["waiting_requests"], 1);
    thread::sleep(Duration::from_millis(20));
    drop((large, kept));
    drop(task.finish().unwrap());
    for request in [64, 64, 64, MIB].map(Request::new) {
        pool.alloc_with(request).unwrap();
    }
    pool.alloc_with(Request::new(64).with_align(4096)).unwrap();
    pool.trim();

    let figures = figures(&pool);
    let names = [
        "hits",
        "misses",
        "grown_bytes",
        "released_bytes",
        "waiting_requests",
    ];
    assert_eq!(names.map(|name| figures[name]), [5, 6, 4 * MIB, 4 * MIB, 0]);
    assert!(figures["wait_seconds"] >= 20);
}

#[test]
fn a_block_pool_counts_each_block_once_and_the_bytes_that_it_moves() {
    let pool = TensorBlockPool::builder(HostBackend::new(), 4096).chunk_blocks(4);
    let pool = pool.max_blocks(8).build().unwrap();
    let mut blocks: Vec<_> = (0..8).map(|_| pool.alloc("one").unwrap()).collect();
    let task = start(pool.alloc_many_async("three", 3));
    eventually(|| figures(&pool)["waiting_requests"] == 1);
    thread::sleep(Duration::from_millis(20));
    blocks.retain(|block| block.id() % 4 == 0);
    drop(task.finish().unwrap());
    let _handles: Vec<_> = blocks.into_iter().map(|block| block.unpin()).collect();
    pool.defragment().unwrap();
    pool.shrink_to_fit();

    let figures = figures(&pool);
    let names = [
        "hits",
        "misses",
        "grown_bytes",
        "released_bytes",
        "moved_bytes",
    ];
    assert_eq!(
        names.map(|name| figures[name]),
        [6, 2 + 3, 8 * 4096, 4 * 4096, 4096]
    );
    assert!(figures["wait_seconds"] >= 20);
}
