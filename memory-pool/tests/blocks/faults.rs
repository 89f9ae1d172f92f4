//! Every backend call of a block pool's life, failed in turn.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;

use memory_core::Result;
use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{BlockHandle, TensorBlockPool};

use crate::rig::{Pretend, contents, pattern};

const SIZE: usize = 5000;

/// Grows, thins out, compacts and shrinks, noting each block whose bytes were written.
fn churn(pool: &TensorBlockPool, kept: &mut Vec<BlockHandle>) -> Result<()> {
    let mut fillers = Vec::new();
    for _ in 0..3 {
        let mut block = pool.alloc("kept")?;
        block.write_at(0, &pattern(block.id(), SIZE))?;
        kept.push(block.unpin());
        fillers.extend(pool.alloc_many("filler", 2)?);
    }
    drop(fillers);
    if pool.base().is_none() {
        pool.defragment()?;
    }
    pool.shrink_to_fit();
    Ok(())
}

fn sweep<B: Backend>(backend: impl Fn() -> B, contiguous: bool) {
    for nth in 1.. {
        let faults = Faults::new();
        faults.fail_nth(nth);
        let builder = TensorBlockPool::builder(Faulty::new(backend(), &faults), SIZE);
        let builder = builder.initial_blocks(6).max_blocks(30).chunk_blocks(3);
        if let Ok(pool) = builder.contiguous(contiguous).build() {
            let mut kept = Vec::new();
            if let Err(error) = churn(&pool, &mut kept) {
                assert!(error.to_string().contains("injected"), "{error}");
            }
            faults.fail_nth(0);
            assert_eq!(pool.stats().allocated_blocks, kept.len());
            let rest = pool.alloc_many("rest", 30 - kept.len()).unwrap();
            rest.into_iter()
                .for_each(|mut block| block.fill_bytes(0).unwrap());
            for handle in kept {
                assert_eq!(
                    contents(&pool.pin(handle).unwrap()),
                    pattern(handle.id(), SIZE)
                );
            }
        }
        assert!(faults.is_clean(), "call {nth} leaked");
        if faults.injected() == 0 {
            return assert!(nth > 3);
        }
    }
}

#[test]
fn no_failed_call_loses_a_block_on_the_host() {
    sweep(HostBackend::new, false);
    sweep(HostBackend::new, true);
}

#[test]
fn no_failed_call_loses_a_block_on_a_device() {
    sweep(Pretend::device, false);
}

#[test]
fn no_failed_call_loses_a_block_on_disk() {
    sweep(
        || DiskBackend::new(env!("CARGO_TARGET_TMPDIR")).unwrap(),
        false,
    );
}

#[test]
fn a_panic_in_the_copy_of_a_defragment_loses_no_block() {
    let device = Pretend::device();
    let pool = TensorBlockPool::builder(device.clone(), 64).chunk_blocks(2);
    let pool = pool.max_blocks(4).build().unwrap();
    let blocks = pool.alloc_many("owner", 4).unwrap().into_iter();
    let mut blocks: Vec<_> = blocks.filter(|block| block.id() % 2 == 0).collect();
    let mut block = blocks.remove(0);
    block.write_at(0, &pattern(1, 64)).unwrap();
    let handle = block.unpin();

    device.panics.store(true, SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.defragment())).is_err());
    device.panics.store(false, SeqCst);
    assert_eq!(contents(&pool.pin(handle).unwrap()), pattern(1, 64));
    assert_eq!(pool.alloc_many("the holes", 2).unwrap().len(), 2);
}
