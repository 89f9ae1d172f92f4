//! The same cache on foyer.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use foyer::{
    BlockEngineConfig, DeviceBuilder, FsDeviceBuilder, HybridCache, HybridCacheBuilder, LruConfig,
    PsyncIoEngineConfig,
};

use super::{BLOCK, DISK, MEMORY, Run, pattern};

/// With its defaults foyer drops a third of the hits, because its write queue overflows.
pub(super) async fn build(folder: &Path, latency: Duration) -> Result<HybridCache<u32, Vec<u8>>> {
    let device = FsDeviceBuilder::new(folder)
        .with_capacity(DISK)
        .with_direct(true)
        .build()?;
    let engine = BlockEngineConfig::new(device)
        .with_flushers(2)
        .with_reclaimers(2)
        .with_buffer_pool_size(256 << 20)
        .with_submit_queue_size_threshold(512 << 20);
    let memory = HybridCacheBuilder::new()
        .memory(MEMORY)
        .with_eviction_config(LruConfig::default())
        .with_weighter(|_: &u32, block: &Vec<u8>| block.len());
    let mut io = PsyncIoEngineConfig::new();
    if !latency.is_zero() {
        let range = latency..latency + Duration::from_nanos(1);
        io = io
            .with_read_io_latency(range.clone())
            .with_write_io_latency(range);
    }
    let storage = memory.storage().with_io_engine_config(io);
    Ok(storage.with_engine_config(engine).build().await?)
}

pub(super) fn run(requests: &[Vec<u32>], scratch: &Path, latency: Duration) -> Result<Run> {
    let folder = tempfile::tempdir_in(scratch)?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let cache = build(folder.path(), latency).await?;
        let (mut accesses, mut hits) = (0u32, 0u32);
        let start = Instant::now();
        for ids in requests {
            // Starting a request's look-ups together is foyer's counterpart of our prefetch.
            let lookups: Vec<_> = ids.iter().map(|id| (*id, cache.get(id))).collect();
            for (id, lookup) in lookups {
                accesses += 1;
                if let Some(entry) = lookup.await? {
                    ensure!(
                        pattern::matches(id, entry.value()),
                        "foyer corrupted block {id}"
                    );
                    hits += 1;
                } else {
                    let mut block = vec![0; BLOCK];
                    pattern::fill(id, &mut block);
                    cache.insert(id, block);
                }
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        cache.close().await?;
        Ok(Run {
            seconds,
            hit_share: f64::from(hits) / f64::from(accesses),
        })
    })
}
