//! Random direct reads and writes, beside fio on the same file.

use std::collections::VecDeque;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use memory_core::internal::ByteSize;
use memory_core::prelude::*;
use memory_core::{Operation, start_batch};
use memory_disk::DiskStorage;
use memory_host::HostBackend;
use memory_pool::ArenaAllocator;
use serde_json::Value;

use crate::Report;
use crate::measure::{Row, Target, alternate};

const FILE: usize = 512 << 20;
/// Each side is tried with this many bytes in flight, and keeps its best.
const IN_FLIGHT: [usize; 4] = [2 << 20, 4 << 20, 8 << 20, 32 << 20];
const BATCHES: usize = 4;

#[derive(Clone, Copy)]
struct Job {
    block: usize,
    write: bool,
}

/// Microseconds for each MiB, over every block of the file once, in random order.
fn ours(path: &Path, Job { block, write }: Job, in_flight: usize) -> Result<f64> {
    let file = ArenaAllocator::new(DiskStorage::open(path)?, block)?.memory();
    let mut on_disk = (0..FILE / block)
        .map(|_| file.alloc(block))
        .collect::<Result<Vec<_>, _>>()?;
    fastrand::Rng::with_seed(0).shuffle(&mut on_disk);
    let host = Memory::new(HostBackend::new());
    let filled = |_| {
        let mut buffer = host.alloc(block)?;
        fastrand::fill(buffer.as_bytes_mut()?);
        Ok(buffer)
    };
    let mut idle = (0..in_flight / block)
        .map(filled)
        .collect::<Result<Vec<_>>>()?;
    let batch = (idle.len() / BATCHES).max(1);

    let start = Instant::now();
    let mut running: VecDeque<Operation<Vec<(Block, Block)>>> = VecDeque::new();
    while !(on_disk.is_empty() && running.is_empty()) {
        if idle.is_empty() || on_disk.is_empty() {
            let done = running
                .pop_front()
                .context("no batch is running")?
                .wait(Deadline::NEVER)?;
            idle.extend(
                done.into_iter()
                    .map(|(src, dst)| if write { src } else { dst }),
            );
        } else {
            let pairs = idle
                .drain(..batch)
                .zip(on_disk.drain(on_disk.len() - batch..));
            running.push_back(start_batch(
                pairs
                    .map(|(host, disk)| if write { (host, disk) } else { (disk, host) })
                    .collect(),
            ));
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / (FILE >> 20) as f64)
}

/// Microseconds for each MiB of the first `size` bytes. `pattern` is fio's `rw`, such as `randread`.
pub fn fio(
    path: &Path,
    pattern: &str,
    block: usize,
    size: usize,
    in_flight: usize,
    huge_pages: bool,
) -> Result<f64> {
    let direction = pattern.trim_start_matches("rand");
    let output = Command::new("fio")
        .args([
            "--name=peer",
            "--ioengine=io_uring",
            "--direct=1",
            "--output-format=json",
        ])
        .args([
            format!("--rw={pattern}"),
            format!("--bs={block}"),
            format!("--size={size}"),
        ])
        .arg(format!("--iodepth={}", in_flight / block))
        // fio's buffers come from `malloc`, which this makes ask for transparent huge pages.
        .envs(huge_pages.then_some(("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")))
        .arg("--filename")
        .arg(path)
        .output()?;
    ensure!(
        output.status.success(),
        "fio failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let figures: Value = serde_json::from_slice(&output.stdout)?;
    let bytes_a_second = figures["jobs"][0][direction]["bw_bytes"]
        .as_f64()
        .context("fio gave no bandwidth")?;
    Ok(1e6 * f64::from(1 << 20) / bytes_a_second)
}

/// The depth at which `run` is fastest, by the median of three sweeps. A disk's speed drifts, so
/// the tries of one depth are spread out.
pub fn best_depth(run: impl Fn(usize) -> Result<f64>) -> Result<usize> {
    let mut times = IN_FLIGHT.map(|bytes| ([0.0; 3], bytes));
    for sweep in 0..3 {
        for (tries, bytes) in &mut times {
            tries[sweep] = run(*bytes)?;
        }
    }
    times
        .iter_mut()
        .for_each(|(tries, _)| tries.sort_by(f64::total_cmp));
    times.sort_by(|a, b| a.0[1].total_cmp(&b.0[1]));
    Ok(times[0].1)
}

/// If not, it reports `benchmark` as skipped.
pub fn has_fio(report: &mut Report, benchmark: &str) -> bool {
    let is_installed = Command::new("fio").arg("--version").output().is_ok();
    if !is_installed {
        report.skip(benchmark, "fio is not installed");
    }
    is_installed
}

pub fn run(report: &mut Report) -> Result<()> {
    if !has_fio(report, "disk") {
        return Ok(());
    }
    let folder = tempfile::tempdir_in(&report.scratch)?;
    let path = &folder.path().join("file");
    // Extents that were never written read as zeros without any I/O.
    let mut storage = DiskStorage::named(path, FILE)?;
    storage.fill_bytes(1)?;
    report.note(format!("The disk rows used {}.", storage.io_mode()));
    drop(storage);

    for block in [64 << 10, 1 << 20] {
        for (write, name) in [(true, "writes"), (false, "reads")] {
            let job = Job { block, write };
            let our_depth = best_depth(|bytes| ours(path, job, bytes))?;
            let pattern = if write { "randwrite" } else { "randread" };
            let peer = |in_flight| fio(path, pattern, block, FILE, in_flight, false);
            let fio_depth = best_depth(peer)?;
            let rounds = alternate(15, || ours(path, job, our_depth), || peer(fio_depth))?;
            let work = format!(
                "Disk {name} of {}, depth {}",
                ByteSize(block),
                our_depth / block
            );
            let peer = format!("fio, depth {}", fio_depth / block);
            report.add(Row::new(&work, &peer, "µs/MiB", Target::Speed(0.9), rounds));
        }
    }
    Ok(())
}
