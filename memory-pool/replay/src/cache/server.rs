//! Serves each request: checks its cached prefix, and fills and publishes the rest.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread;

use indicatif::ProgressBar;
use memory_core_handles::prelude::*;
use memory_core_handles::{Access, Result};
use memory_pool_cache::{CacheBlock, CacheBlockMut, FetchOptions, PrefixCache};

use crate::kv::{Workload, pattern};

pub(super) struct Server<'a> {
    cache: &'a PrefixCache,
    workload: &'a Workload,
    block_size: usize,
    top_blocks: usize,
    next_request: AtomicUsize,
    pub(super) accesses: AtomicU64,
    pub(super) hits: AtomicU64,
    pub(super) wrong_blocks: AtomicU64,
    /// What stopped the run.
    pub(super) error: OnceLock<Error>,
}

impl<'a> Server<'a> {
    pub(super) fn new(cache: &'a PrefixCache, workload: &'a Workload, block_size: usize) -> Self {
        Self {
            cache,
            workload,
            block_size,
            top_blocks: cache.stats().tiers[0].capacity_blocks,
            next_request: AtomicUsize::new(0),
            accesses: AtomicU64::new(0),
            hits: AtomicU64::new(0),
            wrong_blocks: AtomicU64::new(0),
            error: OnceLock::new(),
        }
    }

    /// Serves every request. Each of the threads takes the next one in the trace.
    pub(super) fn run(&self, threads: usize, progress: &ProgressBar) {
        let serve = || {
            // Holds a block's bytes where the CPU cannot address the top tier.
            let mut scratch = Vec::new();
            while self.error.get().is_none()
                && let Some(request) = self
                    .workload
                    .request(self.next_request.fetch_add(1, Relaxed))
            {
                let key = |&block: &u32| self.workload.keys[block as usize];
                let keys: Vec<_> = self.workload.accesses[request].iter().map(key).collect();
                if let Err(error) = self.serve(&keys, &mut scratch) {
                    let _ = self.error.set(error);
                }
                progress.inc(keys.len() as u64);
            }
        };
        thread::scope(|scope| {
            for _ in 1..threads {
                if let Err(cause) = thread::Builder::new().spawn_scoped(scope, serve) {
                    let _ = self.error.set(Error::from_io("replay", "a thread", &cause));
                }
            }
            serve();
        });
    }

    /// A request that is longer than the top tier is served in parts. Each part begins with the last
    /// block of the one before, which keeps them one chain.
    fn serve(&self, keys: &[u128], scratch: &mut Vec<u8>) -> Result<()> {
        let (mut done, mut hits) = (0, 0);
        while done < keys.len() {
            let start = done - usize::from(done > 0 && self.top_blocks > 1);
            let part = &keys[start..keys.len().min(start + self.top_blocks)];
            let options = FetchOptions::new().with_blocks(part.len());
            let mut lease =
                (self.cache).fetch_with(part, options.with_deadline(Deadline::NEVER))?;
            let cached = lease.published();
            for (position, &key) in part.iter().enumerate() {
                match position < cached {
                    true => self.check(key, &lease.block(position)?, scratch)?,
                    false => self.fill(key, &mut lease.block_mut(position)?, scratch)?,
                }
            }
            lease.publish(part)?;
            if hits == done {
                hits = done.max(start + cached);
            }
            done = start + part.len();
        }
        self.accesses.fetch_add(keys.len() as u64, Relaxed);
        self.hits.fetch_add(hits as u64, Relaxed);
        Ok(())
    }

    fn check(&self, key: u128, block: &CacheBlock, scratch: &mut Vec<u8>) -> Result<()> {
        let bytes = if block.access() == Access::Direct {
            block.as_bytes()?
        } else {
            scratch.resize(self.block_size, 0);
            block.read_at(0, scratch)?;
            scratch
        };
        if !pattern::matches(seed(key), bytes) {
            self.wrong_blocks.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn fill(&self, key: u128, block: &mut CacheBlockMut, scratch: &mut Vec<u8>) -> Result<()> {
        if block.access() == Access::Direct {
            pattern::fill(seed(key), block.as_bytes_mut()?);
            return Ok(());
        }
        scratch.resize(self.block_size, 0);
        pattern::fill(seed(key), scratch);
        block.write_at(0, scratch)
    }
}

fn seed(key: u128) -> u32 {
    (pattern::mix(pattern::mix((key >> 64) as u64) ^ key as u64) >> 32) as u32
}
