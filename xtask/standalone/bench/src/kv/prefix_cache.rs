//! The prefix cache and foyer, each serving the same number of requests at once on tokio.
//!
//! A request checks every byte of its unbroken prefix, and fills and inserts the rest.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use foyer::HybridCache;
use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{FetchOptions, PrefixCache};
use tokio::runtime::Runtime;

use super::{BLOCK, DISK, MEMORY, Run, foyer_cache, pattern};

type Requests = Arc<[Vec<u32>]>;

trait Server: Clone + Send + Sync + 'static {
    /// Returns the hits.
    fn serve(&self, ids: &[u32]) -> impl Future<Output = Result<usize>> + Send;
}

impl Server for PrefixCache {
    async fn serve(&self, ids: &[u32]) -> Result<usize> {
        let keys: Vec<u128> = ids.iter().map(|&id| id.into()).collect();
        let options = FetchOptions::new().with_blocks(keys.len());
        let mut lease = self.fetch_async(&keys, options).await?;
        let hits = lease.published();
        for (position, &id) in ids.iter().enumerate() {
            if position < hits {
                let is_right = pattern::matches(id, lease.block(position)?.as_bytes()?);
                ensure!(is_right, "block {id} is corrupt");
            } else {
                pattern::fill(id, lease.block_mut(position)?.as_bytes_mut()?);
            }
        }
        lease.publish(&keys)?;
        Ok(hits)
    }
}

impl Server for HybridCache<u32, Vec<u8>> {
    async fn serve(&self, ids: &[u32]) -> Result<usize> {
        // Like ours, it reads nothing beyond the prefix, and starts all of those reads together.
        let cached = ids.iter().take_while(|id| self.contains(*id));
        let lookups: Vec<_> = cached.map(|id| (*id, self.get(id))).collect();
        let mut hits = 0;
        for (id, lookup) in lookups {
            let Some(entry) = lookup.await? else { break };
            ensure!(
                pattern::matches(id, entry.value()),
                "foyer corrupted block {id}"
            );
            hits += 1;
        }
        for &id in &ids[hits..] {
            let mut block = vec![0; BLOCK];
            pattern::fill(id, &mut block);
            self.insert(id, block);
        }
        Ok(hits)
    }
}

/// Returns the share of accesses that hit.
async fn serve_all(server: &impl Server, requests: &Requests, in_flight: usize) -> Result<f64> {
    let next = Arc::new(AtomicUsize::new(0));
    let spawn = |_| {
        let (server, requests, next) = (server.clone(), requests.clone(), next.clone());
        tokio::spawn(async move {
            let mut hits = 0;
            while let Some(ids) = requests.get(next.fetch_add(1, Relaxed)) {
                hits += server.serve(ids).await?;
                tokio::task::yield_now().await;
            }
            anyhow::Ok(hits)
        })
    };
    let mut hits = 0;
    for task in (0..in_flight).map(spawn).collect::<Vec<_>>() {
        hits += task.await??;
    }
    Ok(hits as f64 / requests.iter().map(Vec::len).sum::<usize>() as f64)
}

pub(super) fn ours(requests: &Requests, scratch: &Path, in_flight: usize) -> Result<Run> {
    let host = HostBackend::new().with_page_type(PageType::TransparentHuge, Need::Preferred);
    let cache = PrefixCache::builder(1, BLOCK).tier(host, MEMORY);
    let cache = cache.tier(DiskBackend::new(scratch)?, DISK).build()?;
    let (runtime, start) = (Runtime::new()?, Instant::now());
    let hit_share = runtime.block_on(serve_all(&cache, requests, in_flight))?;
    cache.settle(Deadline::NEVER)?;
    let seconds = start.elapsed().as_secs_f64();
    Ok(Run { seconds, hit_share })
}

pub(super) fn foyer(requests: &Requests, scratch: &Path, in_flight: usize) -> Result<Run> {
    let folder = tempfile::tempdir_in(scratch)?;
    Runtime::new()?.block_on(async {
        let cache = foyer_cache::build(folder.path(), Duration::ZERO).await?;
        let start = Instant::now();
        let hit_share = serve_all(&cache, requests, in_flight).await?;
        let seconds = start.elapsed().as_secs_f64();
        cache.close().await?;
        Ok(Run { seconds, hit_share })
    })
}
