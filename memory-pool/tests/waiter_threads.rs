//! The background threads of futures. It counts the threads of the process, so it is a program of
//! its own.
#![allow(unsafe_code)]

#[path = "budgets/executor.rs"]
#[allow(dead_code)]
mod executor;

use std::fs;

use memory_host::HostBackend;
use memory_pool::{Pool, prelude::*};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, alarm, fork};

use executor::{eventually, start};

fn waiter_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.trim() == "memory-waiter").count()
}

fn full_pool() -> (Memory<Pool>, Block) {
    let pool = Pool::builder(HostBackend::new()).limit(1 << 20);
    let pool = Memory::new(pool.build().unwrap());
    let all = start(pool.alloc_async(1 << 20)).finish().unwrap();
    (pool, all)
}

#[test]
fn a_few_threads_serve_all_pools_and_end_when_idle_and_a_forked_child_starts_its_own() {
    assert_eq!(waiter_threads(), 0);
    let (pools, blocks): (Vec<_>, Vec<_>) = (0..50).map(|_| full_pool()).unzip();
    let tasks: Vec<_> = pools.iter().map(|it| start(it.alloc_async(1))).collect();
    assert!(waiter_threads() <= 4);
    // A waiter that a free will wake needs no thread meanwhile.
    eventually(|| waiter_threads() == 0);
    drop(blocks);
    tasks.into_iter().for_each(|it| drop(it.finish().unwrap()));

    // SAFETY: the child uses only this library and the heap, and exits without returning.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
        }
        ForkResult::Child => {
            alarm::set(60);
            let has_failed = std::panic::catch_unwind(full_pool).is_err();
            // SAFETY: it ends the child without running the test harness's code.
            unsafe { nix::libc::_exit(has_failed.into()) }
        }
    }
}
