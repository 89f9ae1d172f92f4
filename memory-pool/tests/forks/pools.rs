//! Pools, arenas and tiers, each on private memory and on memory that a child shares.

use std::env;
use std::sync::Arc;

use memory_core::Result;
use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_disk::{DiskBackend, DiskStorage, MappedFile};
use memory_host::HostBackend;
use memory_pool::{
    AddressAllocator, ArenaAllocator, BlockPoolStats, Copier, Pool, PoolStats, TensorBlockPool,
    Tiers,
};

use crate::busy_parent::{assert_out_of_reach, assert_refused, fork_during};
use crate::executor::start;
use crate::{KIB, MIB, assert_intact, assert_own_copy, host, mapped, marked};

/// Each upstream, and whether a child has its own copy of it.
fn upstreams() -> Result<[(Memory, bool); 2]> {
    Ok([(host(), true), (mapped()?, false)])
}

#[track_caller]
fn check_bytes(region: &mut (impl RegionMut + std::fmt::Debug), is_private: bool) -> Result<()> {
    if is_private {
        return assert_own_copy(region);
    }
    assert_out_of_reach(region);
    Ok(())
}

fn small_tiers(top: Memory) -> Result<Tiers> {
    let tiers = Tiers::builder().tier(top, MIB);
    tiers
        .tier(DiskBackend::new(env::temp_dir())?, 16 * MIB)
        .build()
}

pub(crate) fn pool() -> Result<()> {
    for (upstream, is_private) in upstreams()? {
        let pool = Memory::new(Pool::builder(upstream).limit(8 * MIB).build()?);
        let blocks = [marked(pool.alloc(100)?)?, marked(pool.alloc(MIB)?)?];
        let work = || {
            let _blocks = [pool.alloc(100)?, pool.alloc(300 * KIB)?];
            TensorBlockPool::builder(pool.clone(), KIB)
                .max_blocks(4)
                .build()
                .map(drop)
        };
        let blocks = fork_during(work, blocks, |mut blocks| {
            (blocks.iter_mut()).try_for_each(|block| check_bytes(block, is_private))?;
            assert_refused(pool.alloc(100));
            assert_refused(blocks[1].resize(2 * MIB));
            assert_eq!((pool.stats(), pool.trim()), (PoolStats::default(), 0));
            assert_refused(Pool::new(pool.clone()).and_then(|it| Memory::new(it).alloc(1)));
            assert_own_copy(&mut marked(Memory::new(Pool::new(host())?).alloc(100)?)?)
        });
        blocks.iter().try_for_each(assert_intact)?;
    }
    Ok(())
}

pub(crate) fn sleeping_pool() -> Result<()> {
    let pool = Memory::new(Pool::new(host())?);
    let asleep = pool.sleep(vec![marked(pool.alloc(MIB)?)?], Some(&host()))?;
    let work = || pool.alloc(1).map(drop).or(Ok(()));
    let asleep = fork_during(work, asleep, |asleep| {
        assert_refused(asleep.wake(Deadline::NOW));
        assert_refused(pool.sleep(Vec::new(), None));
        Ok(())
    });
    asleep
        .wake(Deadline::NOW)?
        .iter()
        .try_for_each(assert_intact)
}

pub(crate) fn futures() -> Result<()> {
    let new_pool = || Pool::builder(host()).limit(MIB).build().map(Memory::new);
    let work = || {
        let pool = new_pool()?;
        let all = pool.alloc(MIB)?;
        let waiting = start(pool.alloc_async(1));
        drop(all);
        waiting.finish().map(drop)
    };
    work()?;
    let pool = new_pool()?;
    let all = pool.alloc(MIB)?;
    let mut waiting = [(); 2].map(|()| Box::pin(pool.alloc_async(1)));
    assert!(waiting.iter_mut().all(|it| start(it).waits()));
    let [first, _] = fork_during(work, waiting, |[polled, dropped]| {
        drop(dropped);
        assert_refused(start(polled).finish());
        assert_refused(start(pool.alloc_async(1)).finish());
        work()
    });
    drop(all);
    start(first).finish().map(drop)
}

pub(crate) fn arena() -> Result<()> {
    for (upstream, is_private) in upstreams()? {
        let arena = ArenaAllocator::new(upstream.alloc(MIB)?, KIB)?;
        let inherited = (marked(arena.alloc(KIB)?)?, marked(upstream.alloc(KIB)?)?);
        let work = || arena.alloc(KIB).map(drop);
        let (buffer, _) = fork_during(work, inherited, |(mut buffer, storage)| {
            check_bytes(&mut buffer, is_private)?;
            assert_refused(arena.alloc(1));
            assert_eq!(arena.free_bytes(), 0);
            match ArenaAllocator::new(storage, KIB) {
                own if is_private => assert_own_copy(&mut own?.alloc(KIB)?)?,
                refused => assert_refused(refused),
            }
            Ok(())
        });
        assert_intact(&buffer)?;
    }
    Ok(())
}

pub(crate) fn block_pool() -> Result<()> {
    for (upstream, is_private) in upstreams()? {
        let pool = TensorBlockPool::new(upstream, KIB, 64)?;
        let handle = pool.alloc("unpinned")?.unpin();
        let inherited = (
            marked(pool.alloc("block")?)?,
            pool.pin(marked(pool.alloc("pinned")?)?.unpin())?,
            pool.reserve("reserved", 2)?,
        );
        let work = || pool.alloc_many("busy", 8).map(drop);
        let (block, pin, _) = fork_during(work, inherited, |(mut block, mut pin, mut reserved)| {
            check_bytes(&mut block, is_private)?;
            check_bytes(&mut pin, is_private)?;
            assert_refused(pool.alloc("child"));
            assert_refused(pool.alloc_many("child", 2));
            assert_refused(start(pool.alloc_async("child")).finish());
            assert_refused(pool.reserve("child", 1));
            assert_refused(pool.pin(handle));
            assert_refused(pool.free(handle));
            assert_refused(pool.defragment());
            assert_eq!(pool.stats(), BlockPoolStats::default(), "{pool:?}");
            assert_eq!((pool.blocks(), pool.block(0)), (vec![], None));
            assert_eq!((pool.shrink_to_fit(), pool.base()), (0, None));
            memory_core::Measure::measure(&pool, &mut |_| panic!("it has no figures"));
            let _ = (reserved.remove(0).alloc(), block.unpin());
            TensorBlockPool::new(host(), KIB, 1)?
                .alloc("child")
                .map(drop)
        });
        assert_intact(&block)?;
        assert_intact(&pin)?;
    }
    Ok(())
}

pub(crate) fn tiers() -> Result<()> {
    let spilled = |tiers: &Tiers| -> Result<Vec<_>> {
        let buffer = |_| Ok(marked(tiers.alloc(128 * KIB)?)?.unpin());
        (0..10).map(buffer).collect()
    };
    for (upstream, is_private) in upstreams()? {
        let tiers = small_tiers(upstream)?;
        let (busy, buffers) = (spilled(&tiers)?, spilled(&tiers)?);
        let work = || busy.iter().try_for_each(|buffer| buffer.read().map(drop));
        work()?;
        let inherited = (buffers[0].write()?, buffers);
        let (pin, buffers) = fork_during(work, inherited, |(mut pin, buffers)| {
            check_bytes(&mut pin, is_private)?;
            assert_refused(tiers.alloc(1));
            assert_refused(tiers.settle(Deadline::NEVER));
            assert_refused(buffers[1].clone().read());
            assert!(tiers.stats().is_empty(), "{tiers:?}");
            assert_intact(&spilled(&small_tiers(host())?)?[0].read()?)
        });
        drop(pin);
        (buffers.iter()).try_for_each(|buffer| assert_intact(&buffer.read()?))?;
    }
    Ok(())
}

/// No other thread has a handle, so a child runs the destructors. It frees nothing.
pub(crate) fn last_handles() -> Result<()> {
    let faults = Faults::new();
    let upstream = Faulty::new(memory_host::HostBackend::new(), &faults);
    let upstream = Memory::new(upstream).erased();
    let (pool, tiers) = (
        Memory::new(Pool::new(upstream.clone())?),
        small_tiers(upstream.clone())?,
    );
    let blocks = TensorBlockPool::new(upstream, KIB, 4)?;
    let buffer = |_| Ok(marked(tiers.alloc(128 * KIB)?)?.unpin());
    let buffers = (0..20).map(buffer).collect::<Result<Vec<_>>>()?;
    let inherited = (
        buffers,
        pool.alloc(100)?,
        blocks.alloc("block")?,
        pool,
        blocks,
        tiers,
    );
    let (buffers, ..) = fork_during(
        || host().alloc(KIB).map(drop),
        inherited,
        |inherited| {
            let held = faults.held_bytes();
            drop(inherited);
            assert_eq!(faults.held_bytes(), held);
            Ok(())
        },
    );
    (buffers.iter()).try_for_each(|buffer| assert_intact(&buffer.read()?))
}

pub(crate) fn copier() -> Result<()> {
    let file = || DiskStorage::scratch(env::temp_dir(), 4 * KIB);
    let staged = |copier: &Copier| copier.copy(&file()?, &mut file()?);
    let (copier, source) = (Copier::new(host())?, marked(file()?)?);
    let targets = std::sync::Mutex::new(vec![file()?, file()?, file()?]);
    let work = || {
        let mut target = targets.lock().unwrap().pop().unwrap();
        copier.copy(&source, &mut target)?;
        targets.lock().unwrap().push(target);
        Ok(())
    };
    work()?;
    let shared = MappedFile::scratch(env::temp_dir(), 4 * KIB)?;
    fork_during(work, shared, |shared| {
        assert_refused(staged(&copier));
        let own = Copier::with_capacity(host(), 8 * KIB)?;
        assert_refused(own.copy(&shared, &mut file()?));
        staged(&own)
    });
    Ok(())
}

#[cfg(feature = "allocator-api2")]
pub(crate) fn host_allocator() -> Result<()> {
    use allocator_api2::vec::Vec;

    let heap = Memory::new(memory_host::HeapBackend::new()).erased();
    for upstream in [heap, mapped()?] {
        let allocator = memory_pool::HostAllocator::new(upstream)?;
        let vector = |_| {
            let mut bytes = Vec::new_in(allocator.clone());
            bytes.resize(100, 7u8);
            bytes
        };
        let work = || {
            drop([(); 32].map(vector));
            Ok(())
        };
        let vectors = fork_during(work, [(); 32].map(vector), |mut vectors| {
            assert!(vectors[0].try_reserve(KIB).is_err());
            Ok(())
        });
        assert!(vectors.iter().all(|bytes| bytes[..] == [7; 100]));
    }
    Ok(())
}

pub(crate) fn addresses() -> Result<()> {
    let new = || Ok::<_, Error>(AddressAllocator::new(&Memory::new(Pool::new(host())?)));
    let (allocator, backend) = (new()?, Arc::new(HostBackend::new()));
    let idle = AddressAllocator::new(&Memory::new(backend.clone()));
    let (addr, request) = (allocator.alloc(Request::new(100))?, Request::new(1));
    idle.alloc(request)?;
    let work = || allocator.get(addr).map(drop);
    fork_during(work, idle, |inherited| {
        // Its block is leaked, and so the backend of that block must stay.
        drop(inherited);
        assert_eq!(Arc::strong_count(&backend), 2);
        assert_refused(allocator.alloc(request));
        assert_refused(allocator.resize(addr, request));
        assert_refused(allocator.get(addr));
        allocator.free(addr, None)?;
        new()?.alloc(request).map(drop)
    });
    allocator.free(addr, None)
}

#[cfg(feature = "stack")]
pub(crate) fn stack() -> Result<()> {
    let mut config = memory_pool::StackConfig::default();
    config.budget = Some("64MiB".parse()?);
    let stack = config.build()?;
    let work = || config.build()?.memory().alloc(MIB).map(drop);
    fork_during(work, stack, |inherited| {
        assert_refused(inherited.memory().alloc(1));
        work()
    });
    Ok(())
}
