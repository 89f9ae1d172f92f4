//! The background threads of futures. It counts the threads of the process, so it is a program of
//! its own.

#[path = "budgets/executor.rs"]
#[allow(dead_code)]
mod executor;

use std::fs;

use memory_host::HostBackend;
use memory_pool::{Pool, prelude::*};

use executor::{eventually, start};

fn waiter_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.trim() == "memory-worker").count()
}

fn full_pool() -> (Memory<Pool>, Block) {
    let pool = Pool::builder(HostBackend::new()).limit(1 << 20);
    let pool = Memory::new(pool.build().unwrap());
    let all = start(pool.alloc_async(1 << 20)).finish().unwrap();
    (pool, all)
}

#[test]
fn a_few_threads_serve_all_pools_and_end_when_idle() {
    assert_eq!(waiter_threads(), 0);
    let (pools, blocks): (Vec<_>, Vec<_>) = (0..50).map(|_| full_pool()).unzip();
    let tasks: Vec<_> = pools.iter().map(|it| start(it.alloc_async(1))).collect();
    assert!(waiter_threads() <= 4);
    // A waiter that a free will wake needs no thread meanwhile.
    eventually(|| waiter_threads() == 0);
    drop(blocks);
    tasks.into_iter().for_each(|it| drop(it.finish().unwrap()));
}
