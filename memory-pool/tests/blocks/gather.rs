//! Many blocks to and from one region.

use std::sync::atomic::Ordering;

use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_pool::{TensorBlockPool, gather, scatter, start_gather, start_scatter};

use crate::rig::{Pretend, contents, kind_of, pattern};

#[test]
fn scatter_and_gather_are_one_batch_each_in_the_order_given() {
    let device = Pretend::device();
    let pool = TensorBlockPool::new(device.clone(), 100, 30).unwrap();
    let mut blocks = pool.alloc_many("a", 30).unwrap();
    let (source, mut back) = (pattern(1, 3000), vec![0u8; 3000]);
    scatter(&source, &mut blocks).unwrap();
    blocks.reverse();
    gather(&blocks, &mut back).unwrap();
    assert_eq!(device.batches.load(Ordering::SeqCst), 2);
    assert!(back.chunks(100).eq(source.chunks(100).rev()));
}

#[test]
fn operations_on_disk_blocks_give_their_regions_back() {
    let disk = DiskBackend::new(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let pool = TensorBlockPool::new(disk, 5000, 4).unwrap();
    let writing = start_scatter(pattern(2, 20_000), pool.alloc_many("a", 4).unwrap());
    let (source, blocks) = writing.wait(Deadline::NEVER).unwrap();
    let reading = start_gather(blocks, vec![0u8; 20_000]);
    assert_eq!(reading.wait(Deadline::NEVER).unwrap().1, source);
}

#[test]
fn sizes_that_do_not_add_up_copy_nothing() {
    let mut blocks = [[1u8; 4], [2; 4]];
    assert_eq!(
        kind_of(scatter(&[9u8; 7], &mut blocks)),
        ErrorKind::InvalidInput
    );
    assert_eq!(contents(&blocks), [1, 1, 1, 1, 2, 2, 2, 2]);
    let failed = start_gather(blocks.to_vec(), vec![0u8; 9]).wait(Deadline::NEVER);
    assert_eq!(failed.unwrap_err().into_buffers().unwrap().1, [0; 9]);
}
