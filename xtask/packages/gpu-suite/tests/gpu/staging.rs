//! The copier and the tiers, between GPUs, pinned memory and disk.

use std::fs;

use gpu_suite::Class;
use memory_core::Result;
use memory_core::prelude::*;
use memory_disk::SafetensorsFile;
use memory_pool::{Copier, Tiers};

use crate::case::{Case, LATE, Need, PLAIN, RANDOM, UNIFIED, case};
use crate::rig::{MIB, PATIENCE, Rig, assert_holds, disk, pattern, patterned};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(g2_staging_memory_is_not_refilled_while_the_gpu_reads_it)
            .on(&[LATE, RANDOM, UNIFIED]),
        case!(g2_nor_between_vendors)
            .on(&[LATE, RANDOM, UNIFIED])
            .needs(&[Need::BothVendors]),
        case!(a_safetensors_file_loads_tensor_by_tensor_or_in_one_batch),
        case!(buffers_spill_from_the_gpu_to_disk_and_return).on(&[LATE, RANDOM, PLAIN]),
        case!(buffers_spill_to_disk_with_no_host_tier_between),
        case!(buffers_spill_to_the_other_vendor).needs(&[Need::BothVendors]),
    ]
}

/// Sends one long region and many short ones through a small staging area, both ways.
fn stage_both_ways(rig: &Rig, elsewhere: &Memory) -> Result<()> {
    let (copier, device) = (
        Copier::with_capacity(rig.memory(Class::Pinned)?, 128 << 10)?,
        rig.pool(Class::Device, 64 * MIB)?.erased(),
    );
    let stream = device.create_stream()?;
    for (from, to) in [(elsewhere, &device), (&device, elsewhere)] {
        for sizes in [vec![MIB + 77], (1..24).map(|at| at * 3001).collect()] {
            let pair = |(seed, &size)| Ok((patterned(from, seed, size)?, to.alloc(size)?));
            let mut pairs = sizes
                .iter()
                .enumerate()
                .map(pair)
                .collect::<Result<Vec<_>>>()?;
            if to.info().kind() == device.info().kind() {
                // The first upload now waits, while the source could race ahead.
                pairs[0].1.use_on(&stream)?;
                rig.delay(&stream)?;
            }
            copier.copy_batch(&mut pairs)?;
            for (seed, (_, target)) in pairs.iter().enumerate() {
                assert_holds(target, &pattern(seed, sizes[seed]))?;
            }
        }
    }
    Ok(())
}

fn g2_staging_memory_is_not_refilled_while_the_gpu_reads_it(rig: &Rig) -> Result<()> {
    stage_both_ways(rig, &disk()?)
}

fn g2_nor_between_vendors(rig: &Rig) -> Result<()> {
    stage_both_ways(rig, &rig.vendor.other().memory(Class::Device, 0)?)
}

fn a_safetensors_file_loads_tensor_by_tensor_or_in_one_batch(rig: &Rig) -> Result<()> {
    let sizes = [1, 0, 4096, 9 * MIB + 3, 7, 300_001, 2 * MIB + 1];
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (seed, size) in sizes.into_iter().enumerate() {
        let offsets = [data.len(), data.len() + size];
        let fields = format!(r#""dtype":"U8","shape":[{size}],"data_offsets":{offsets:?}"#);
        entries.push(format!(r#""{seed}":{{{fields}}}"#));
        data.extend(pattern(seed, size));
    }
    let header = format!("{{{}}}", entries.join(","));
    let length = (header.len() as u64).to_le_bytes();
    let model = tempfile::NamedTempFile::new().unwrap();
    fs::write(&model, [&length, header.as_bytes(), &data].concat()).unwrap();

    let (file, device) = (SafetensorsFile::open(&model)?, rig.memory(Class::Device)?);
    let copier = Copier::new(rig.memory(Class::Pinned)?)?;
    let mut pairs = Vec::new();
    for (seed, tensor) in file.tensors().iter().enumerate() {
        let mut block = device.alloc(tensor.size())?;
        copier.copy(tensor, &mut block)?;
        assert_holds(&block, &pattern(seed, sizes[seed]))?;
        block.fill_bytes(0)?;
        pairs.push((tensor, block));
    }
    copier.copy_batch(&mut pairs)?;
    for (seed, size) in sizes.into_iter().enumerate() {
        assert_holds(&pairs[seed].1, &pattern(seed, size))?;
    }

    model.as_file().set_len(5 * MIB as u64).unwrap();
    let error = copier.copy_batch(&mut pairs).unwrap_err();
    assert!(error.to_string().contains("ends early"), "{error}");
    Ok(())
}

/// Writes more than the upper tiers hold, on a stream that is never waited for, and reads it back.
fn spill_and_return(rig: &Rig, lower: Vec<(Memory, usize)>) -> Result<()> {
    const SIZE: usize = 250_000;
    let (gpu, depth) = (rig.gpu()?, lower.len());
    let builder = Tiers::builder().tier(rig.memory(Class::Device)?, 4 * MIB);
    let tiers = lower
        .into_iter()
        .fold(builder, |builder, (memory, size)| {
            builder.tier(memory, size)
        })
        .build()?;
    let (stream, device) = (gpu.create_stream()?, rig.pool(Class::Device, 64 * MIB)?);
    let mut buffers = Vec::new();
    for seed in 0..48 {
        let (source, mut pin) = (patterned(&device, seed, SIZE)?, tiers.alloc(SIZE)?);
        if seed % 16 == 0 {
            rig.delay(&stream)?;
        }
        gpu.copy_on(&stream, &source, &mut pin)?;
        buffers.push(pin.unpin());
    }
    tiers.settle(PATIENCE)?;
    assert!(
        buffers.iter().any(|buffer| buffer.tier() == Some(depth)),
        "nothing reached the last tier"
    );
    // Each buffer is unpinned, and so free to be evicted, while the stream still reads it.
    let mut copies = Vec::new();
    for buffer in &buffers {
        let (pin, mut copied) = (buffer.read()?, device.alloc(SIZE)?);
        assert_eq!(pin.tier(), 0);
        gpu.copy_on(&stream, &pin, &mut copied)?;
        copies.push(copied);
    }
    copies
        .iter()
        .enumerate()
        .try_for_each(|(seed, copied)| assert_holds(copied, &pattern(seed, SIZE)))
}

fn buffers_spill_from_the_gpu_to_disk_and_return(rig: &Rig) -> Result<()> {
    spill_and_return(
        rig,
        vec![(rig.memory(Class::Pinned)?, 2 * MIB), (disk()?, 32 * MIB)],
    )
}

fn buffers_spill_to_disk_with_no_host_tier_between(rig: &Rig) -> Result<()> {
    spill_and_return(rig, vec![(disk()?, 32 * MIB)])
}

fn buffers_spill_to_the_other_vendor(rig: &Rig) -> Result<()> {
    spill_and_return(
        rig,
        vec![(rig.vendor.other().memory(Class::Device, 0)?, 32 * MIB)],
    )
}
