//! The block pool and tensors on a GPU.

use gpu_suite::{Class, Vendor};
use memory_core::prelude::*;
use memory_core::{DType, Result, Tensor};
use memory_pool::{DlpackTensor, TensorBlockPool, gather, scatter};

use crate::case::{Case, EVERY_POSE, LATE, case};
use crate::rig::{MIB, Rig, assert_holds, pattern, patterned};

const SIZE: usize = MIB + 1000;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(g3_a_block_is_not_reused_shrunk_or_freed_under_a_reader),
        case!(blocks_are_reused_on_their_stream_with_no_driver_call).only_on(&[LATE]),
        case!(defragment_carries_what_a_stream_has_yet_to_write).on(EVERY_POSE),
        case!(a_contiguous_pool_grows_in_place_and_is_gathered_in_order),
        case!(a_dlpack_consumer_sees_the_producers_last_write),
    ]
}

fn g3_a_block_is_not_reused_shrunk_or_freed_under_a_reader(rig: &Rig) -> Result<()> {
    let (device, gpu) = (rig.memory(Class::Device)?, rig.gpu()?);
    let stream = device.create_stream()?;
    for (class, contiguous) in [
        (Class::Device, false),
        (Class::Device, true),
        (Class::Pinned, false),
    ] {
        let builder = TensorBlockPool::builder(rig.memory(class)?, SIZE).max_blocks(1);
        let pool = builder.contiguous(contiguous).build()?;
        let free_under_a_reader = |seed| -> Result<Block> {
            let (mut block, mut witness) = (pool.alloc("read")?, device.alloc(SIZE)?);
            block.write_at(0, &pattern(seed, SIZE))?;
            rig.delay(&stream)?;
            gpu.copy_on(&stream, &block, &mut witness)?;
            Ok(witness)
        };
        let reused = free_under_a_reader(1)?;
        pool.alloc("next")?.fill_bytes(0)?;
        let shrunk = free_under_a_reader(2)?;
        pool.shrink_to_fit();
        let dropped = free_under_a_reader(3)?;
        drop(pool);
        for (seed, witness) in (1..).zip([reused, shrunk, dropped]) {
            assert_holds(&witness, &pattern(seed, SIZE))?;
        }
    }
    Ok(())
}

fn blocks_are_reused_on_their_stream_with_no_driver_call(rig: &Rig) -> Result<()> {
    let device = rig.memory(Class::Device)?;
    let stream = device.create_stream()?;
    let pool = TensorBlockPool::new(device, SIZE, 8)?;
    let before = rig.sim().calls_by_name();
    for _ in 0..100 {
        pool.alloc_with(Request::new(8 * SIZE).on_stream(&stream))?;
    }
    assert_eq!(rig.sim().calls_by_name(), before);
    Ok(())
}

fn defragment_carries_what_a_stream_has_yet_to_write(rig: &Rig) -> Result<()> {
    let device = rig.memory(Class::Device)?;
    let stream = device.create_stream()?;
    let pool = TensorBlockPool::builder(device.clone(), SIZE)
        .chunk_blocks(3)
        .build()?;
    let sources = [1, 2, 3].map(|seed| patterned(&device, seed, SIZE));
    let (mut handles, mut fillers) = (Vec::new(), Vec::new());
    for source in &sources {
        let mut block = pool.alloc("kept")?;
        fillers.push(pool.alloc_many("filler", 2)?);
        rig.delay(&stream)?;
        rig.gpu()?
            .copy_on(&stream, source.as_ref().unwrap(), &mut block)?;
        handles.push(block.unpin());
    }
    drop(fillers);
    assert_eq!(pool.defragment()?, 2);
    assert_eq!(pool.shrink_to_fit(), 6 * pool.stride());
    (1..)
        .zip(handles)
        .try_for_each(|(seed, handle)| assert_holds(&pool.pin(handle)?, &pattern(seed, SIZE)))
}

fn a_contiguous_pool_grows_in_place_and_is_gathered_in_order(rig: &Rig) -> Result<()> {
    let builder = TensorBlockPool::builder(rig.memory(Class::Device)?, SIZE);
    let pool = builder
        .max_blocks(1000)
        .chunk_blocks(3)
        .contiguous(true)
        .build()?;
    let pinned = rig.memory(Class::Pinned)?;
    for seed in [1, 2] {
        let mut blocks = pool.alloc_many("sequence", 8)?;
        for block in &blocks {
            assert_eq!(
                Some(block.addr() - block.id() as usize * pool.stride()),
                pool.base()
            );
        }
        scatter(&patterned(&pinned, seed, 8 * SIZE)?, &mut blocks)?;
        let mut back = pinned.alloc(8 * SIZE)?;
        gather(&blocks, &mut back)?;
        assert_holds(&back, &pattern(seed, 8 * SIZE))?;
        drop(blocks);
        assert_eq!(pool.shrink_to_fit(), 9 * pool.stride());
    }
    Ok(())
}

fn a_dlpack_consumer_sees_the_producers_last_write(rig: &Rig) -> Result<()> {
    let device = rig.memory(Class::Device)?;
    let (producer, consumer) = (device.create_stream()?, device.create_stream()?);
    let (source, mut block) = (patterned(&device, 1, 64 * 64)?, device.alloc(64 * 64)?);
    rig.delay(&producer)?;
    rig.gpu()?.copy_on(&producer, &source, &mut block)?;

    let columns = Tensor::new(block, DType::U8, &[64, 64])?.narrow(1, 8, 4)?;
    let exported = DlpackTensor::export(columns, Some(&consumer))?;
    let device_type = if rig.vendor == Vendor::Cuda { 2 } else { 10 };
    assert_eq!(exported.device()?, (device_type, 0));
    let expected: Vec<u8> = pattern(1, 64 * 64)
        .chunks(64)
        .flat_map(|row| &row[8..12])
        .copied()
        .collect();
    assert_eq!(exported.import(Some(&device))?.to_vec::<u8>()?, expected);
    Ok(())
}
