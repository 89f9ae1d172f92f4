//! Our cache in this process, on a disk with added latency.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{PinOptions, Retention, TieredBuffer, Tiers};

use super::slow_disk::SlowDisk;
use super::{BLOCK, DISK, MEMORY, Run, pattern};

/// Does what `memory-replay kv --lookahead 0` does.
pub(super) fn run(requests: &[Vec<u32>], scratch: &Path, latency: Duration) -> Result<Run> {
    let host = HostBackend::new().with_page_type(PageType::TransparentHuge, Need::Preferred);
    let disk = DiskBackend::new(scratch)?;
    let tiers = Tiers::builder().keep_clean_copies().tier(host, MEMORY);
    let tiers = tiers.tier(SlowDisk { disk, latency }, DISK).build()?;
    let blocks = requests
        .iter()
        .flatten()
        .max()
        .map_or(0, |&id| id as usize + 1);
    let mut buffers: Vec<Option<TieredBuffer>> = vec![None; blocks];
    let (mut accesses, mut hits, how) = (0u32, 0u32, PinOptions::new());
    let start = Instant::now();
    for ids in requests {
        tiers.prefetch(
            ids.iter().filter_map(|&id| buffers[id as usize].as_ref()),
            how,
        )?;
        for &id in ids {
            accesses += 1;
            let buffer = &mut buffers[id as usize];
            match buffer.as_ref().map(TieredBuffer::read) {
                Some(Ok(pin)) => {
                    ensure!(
                        pattern::matches(id, pin.as_bytes()?),
                        "block {id} is corrupt"
                    );
                    hits += 1;
                }
                Some(Err(error)) if error.kind() != ErrorKind::Discarded => {
                    return Err(error.into());
                }
                _ => {
                    let mut pin = tiers.alloc_with(BLOCK, Retention::Discardable, how)?;
                    pattern::fill(id, pin.as_bytes_mut()?);
                    *buffer = Some(pin.unpin());
                }
            }
        }
    }
    Ok(Run {
        seconds: start.elapsed().as_secs_f64(),
        hit_share: f64::from(hits) / f64::from(accesses),
    })
}
