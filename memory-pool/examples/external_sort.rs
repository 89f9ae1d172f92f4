//! Sorts eight times as many keys as its memory budget holds, through a scratch file.
//!
//! Run it with `cargo run --release -p memory-pool --features telemetry --example external_sort`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use memory_core::Result;
use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{PoolBlock, TensorBlockPool};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource};

const BUDGET: u64 = 1 << 20;
const KEY: usize = size_of::<u64>();
const KEYS: usize = 8 * BUDGET as usize / KEY;
/// Windows of whole sectors let the disk use direct I/O.
const SECTOR: usize = 4096;

/// A sorted run on disk, read through a window of memory.
struct Run {
    keys: Block,
    window: PoolBlock,
    /// The bytes that have been consumed.
    position: usize,
}

impl Run {
    fn next(&mut self) -> Result<Option<u64>> {
        let left = self.keys.size() - self.position;
        if left == 0 {
            return Ok(None);
        }
        let at = self.position % self.window.size();
        if at == 0 {
            let size = left.min(self.window.size());
            copy(
                &self.keys.part(self.position, size)?,
                &mut self.window.part_mut(0, size)?,
            )?;
        }
        self.position += KEY;
        Ok(Some(self.window.as_typed::<u64>()?[at / KEY]))
    }
}

/// Sorts as much as the budget holds at a time, and writes each run to disk.
fn write_runs(
    mut input: impl Iterator<Item = u64>,
    mut buffer: Block,
    disk: &Memory<DiskBackend>,
) -> Result<Vec<Block>> {
    let mut runs = Vec::new();
    loop {
        let keys = buffer.as_typed_mut::<u64>()?;
        let count = keys
            .iter_mut()
            .zip(&mut input)
            .map(|(slot, key)| *slot = key)
            .count();
        if count == 0 {
            return Ok(runs);
        }
        keys[..count].sort_unstable();
        let mut run = disk.alloc_array::<u64>(count)?;
        run.write_at(0, &keys[..count])?;
        runs.push(run);
    }
}

fn merge(mut runs: Vec<Run>, mut emit: impl FnMut(u64)) -> Result<()> {
    let mut heads = BinaryHeap::new();
    for (index, run) in runs.iter_mut().enumerate() {
        heads.extend(run.next()?.map(|key| Reverse((key, index))));
    }
    while let Some(Reverse((key, index))) = heads.pop() {
        emit(key);
        heads.extend(runs[index].next()?.map(|key| Reverse((key, index))));
    }
    Ok(())
}

fn scramble(number: u64) -> u64 {
    (number ^ number >> 29)
        .wrapping_mul(0x9E37_79B9_7F4A_7C15)
        .rotate_left(31)
}

fn main() -> Result<()> {
    let budget = Budget::new(&MemoryResource::host(), MemoryBudget::Bytes(BUDGET))?;
    let host = Memory::new(budget.wrap("sort", HostBackend::new()));
    let disk = Memory::new(DiskBackend::new(std::env::temp_dir())?);
    let input = || (0..KEYS as u64).map(scramble);
    let whole = host
        .alloc_array::<u64>(KEYS)
        .expect_err("the input is over budget");
    println!("all at once: {whole}");

    let at_a_time = budget.largest_chunk(0, KEY as u64, KEYS as u64);
    let runs = write_runs(input(), host.alloc_array::<u64>(at_a_time as usize)?, &disk)?;
    println!("{} runs on disk, with {}", runs.len(), disk.io_mode());

    // The run buffer is back, so the whole budget can be shared out as windows.
    let window = budget.available_bytes() as usize / runs.len() / SECTOR * SECTOR;
    let windows = TensorBlockPool::new(host, window, runs.len())?;
    let windows = windows.alloc_many("merge", runs.len())?;
    let open = |(keys, window)| Run {
        keys,
        window,
        position: 0,
    };
    let (mut last, mut count, mut checksum) = (0, 0, 0u64);
    merge(runs.into_iter().zip(windows).map(open).collect(), |key| {
        assert!(key >= last, "the output is out of order");
        (last, count, checksum) = (key, count + 1, checksum.wrapping_add(scramble(key)));
    })?;

    assert_eq!(
        (count, checksum),
        (KEYS, input().map(scramble).fold(0, u64::wrapping_add))
    );
    println!(
        "sorted {} bytes with at most {} in memory",
        KEYS * KEY,
        budget.peak_bytes()
    );
    Ok(())
}
