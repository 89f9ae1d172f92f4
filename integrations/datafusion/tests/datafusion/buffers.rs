//! Arrow buffers from blocks.

use arrow::array::Int64Array;
use hetmem_datafusion::{into_buffer, into_scalar_buffer};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Pool;

#[test]
fn an_array_uses_the_blocks_bytes_and_its_last_slice_frees_them() {
    let pool = Memory::new(Pool::new(HostBackend::new()).unwrap());
    let mut block = pool.alloc_array::<i64>(8).unwrap();
    block.write_at(0, &[1i64, 2, 3, 4, 5, 6, 7, 8]).unwrap();
    let addr = block.addr();
    let array = Int64Array::new(into_scalar_buffer(block).unwrap(), None);
    assert_eq!(array.values().as_ptr().addr(), addr);

    let slice = array.slice(6, 2);
    drop(array);
    assert_eq!(
        (&slice.values()[..], pool.stats().live_bytes),
        (&[7, 8][..], 64)
    );
    drop(slice);
    assert_eq!(pool.stats().live_bytes, 0);
}

#[test]
fn an_empty_block_makes_an_empty_array() {
    let host = Memory::new(HostBackend::new());
    let buffer = into_buffer(host.alloc(0).unwrap()).unwrap();
    assert!(Int64Array::new(buffer.into(), None).is_empty());
    let (_, odd) = host.alloc(1).unwrap().split_at(1).unwrap();
    assert!(into_scalar_buffer::<i64, _>(odd).unwrap().is_empty());
}

#[test]
fn bytes_that_are_not_whole_aligned_values_come_back_with_an_error() {
    let block = Memory::new(HostBackend::new()).alloc(17).unwrap();
    let (front, back) = block.split_at(9).unwrap();
    for block in [front, back] {
        let addr = block.addr();
        let failed = into_scalar_buffer::<i64, _>(block).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::InvalidInput);
        assert_eq!(failed.into_buffers().unwrap().addr(), addr);
    }
}
