//! The pool and the arena, through their public API.

mod addresses;
mod arena;
mod device;
#[path = "../budgets/executor.rs"]
#[allow(dead_code)]
mod executor;
mod faults;
mod giving_back;
mod heap;
mod holders;
mod limits;
mod model;
mod panics;
mod resizing;
mod sleep;
mod streams;
mod threads;
mod waste;

use memory_core::conformance::{self, Faults, Faulty};
use memory_host::{HeapBackend, HostBackend};
use memory_pool::prelude::*;
use memory_pool::{Growth, Pool, PoolBuilder};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const BOTH: [Growth; 2] = [Growth::Pages, Growth::Chunks];

/// A pool on host memory, and the counters of its upstream.
fn counted(
    growth: Growth,
    configure: impl FnOnce(PoolBuilder) -> PoolBuilder,
) -> (Memory<Pool>, Faults) {
    let faults = Faults::new();
    let builder = Pool::builder(Faulty::new(HostBackend::new(), &faults)).growth(growth);
    (Memory::new(configure(builder).build().unwrap()), faults)
}

#[test]
fn pools_conform_on_every_kind_of_upstream() {
    let disk = || memory_disk::DiskBackend::new(std::env::temp_dir()).unwrap();
    let mut pools = vec![
        Pool::new(HeapBackend::new()),
        Pool::new(Pool::new(HostBackend::new()).unwrap()),
        Pool::builder(HostBackend::new())
            .limit(32 * MIB)
            .idle_threshold(0)
            .build(),
    ];
    for growth in BOTH {
        pools.push(Pool::builder(HostBackend::new()).growth(growth).build());
        pools.push(Pool::builder(disk()).growth(growth).limit(64 * MIB).build());
    }
    for pool in pools {
        conformance::check(pool.unwrap()).unwrap();
    }
}

#[test]
fn contradictory_settings_are_refused() {
    let host = || Pool::builder(HostBackend::new());
    let kind = |builder: PoolBuilder| builder.build().unwrap_err().kind();
    assert_eq!(
        kind(host().limit(MIB).initial(2 * MIB)),
        ErrorKind::InvalidInput
    );
    assert_eq!(kind(host().step(0)), ErrorKind::InvalidInput);
    assert_eq!(kind(host().step(usize::MAX)), ErrorKind::InvalidInput);
    assert_eq!(kind(host().initial(usize::MAX)), ErrorKind::InvalidInput);
    assert_eq!(
        kind(Pool::builder(HeapBackend::new()).growth(Growth::Pages)),
        ErrorKind::Unsupported
    );
}

#[test]
fn a_block_reports_what_the_upstream_granted() {
    let disk = Memory::new(memory_disk::DiskBackend::new(std::env::temp_dir()).unwrap());
    let granted = disk.alloc(1).unwrap().granted();
    assert_eq!(granted.is_direct_io(), disk.io_mode().is_direct_io());
    let pool = Memory::new(Pool::new(disk).unwrap());
    for size in [100, 100, MIB] {
        let block = pool.alloc(size).unwrap();
        assert_eq!(block.granted(), granted);
        assert_eq!(
            block.as_bytes().unwrap_err().kind(),
            ErrorKind::NotAddressable
        );
    }
}
