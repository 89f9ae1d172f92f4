//! A cache in memory whose entries have many sizes, and whose keys are skewed.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use foyer::{CacheBuilder, LruConfig};
use memory_core::prelude::*;
use memory_host::{HeapBackend, HostBackend};
use memory_pool::{ArenaAllocator, PinOptions, Retention, TieredBuffer, Tiers};

use crate::Report;
use crate::measure::{Row, Target, alternate_cold};

const CAPACITY: usize = 512 << 20;
/// The entries together are this many times the capacity.
const KEY_SPACE: usize = 8;
const ZIPF_EXPONENT: f64 = 0.9;
const ACCESSES_PER_KEY: usize = 8;

struct Workload {
    sizes: Vec<usize>,
    accesses: Vec<usize>,
}

impl Workload {
    /// Sizes are log-uniform from 4 KiB to `largest`, and unrelated to popularity.
    fn new(largest: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut sizes, mut total) = (Vec::new(), 0);
        while total < KEY_SPACE * CAPACITY {
            sizes.push((4096.0 * (largest as f64 / 4096.0).powf(random.f64())) as usize);
            total += sizes[sizes.len() - 1];
        }
        let weights = (1..=sizes.len()).scan(0.0, |sum, rank| {
            *sum += (rank as f64).powf(-ZIPF_EXPONENT);
            Some(*sum)
        });
        let weights: Vec<f64> = weights.collect();
        let draw = |_| {
            let point = random.f64() * weights[weights.len() - 1];
            weights.partition_point(|&sum| sum < point)
        };
        let accesses = (0..ACCESSES_PER_KEY * sizes.len()).map(draw).collect();
        Self { sizes, accesses }
    }

    /// Runs a cache whose `access` says whether it had a key, and stores it if not.
    fn run(&self, mut access: impl FnMut(usize, usize) -> Result<bool>) -> Result<Run> {
        let (start, mut hits, mut inserted) = (Instant::now(), 0u32, 0);
        for &key in &self.accesses {
            match access(key, self.sizes[key])? {
                true => hits += 1,
                false => inserted += self.sizes[key],
            }
        }
        Ok(Run {
            seconds: start.elapsed().as_secs_f64(),
            percent: 100.0 * f64::from(hits) / self.accesses.len() as f64,
            inserted,
            moved: 0,
        })
    }

    /// LRU that counts bytes and wastes none.
    fn ideal(&self) -> Result<Run> {
        let (mut by_age, mut last_use) = (BTreeMap::new(), vec![None; self.sizes.len()]);
        let (mut used, mut now) = (0, 0u64);
        self.run(|key, size| {
            now += 1;
            let before = last_use[key].replace(now).and_then(|at| by_age.remove(&at));
            by_age.insert(now, size);
            used += size - before.unwrap_or(0);
            while used > CAPACITY {
                used -= by_age.pop_first().map_or(0, |(_, size)| size);
            }
            Ok(before.is_some())
        })
    }

    fn ours(&self, backend: impl Backend) -> Result<Run> {
        let tiers = Tiers::builder().tier(backend, CAPACITY).build()?;
        let mut entries: Vec<Option<TieredBuffer>> = vec![None; self.sizes.len()];
        let mut run = self.run(|key, size| {
            if entries[key].as_ref().is_some_and(|it| it.read().is_ok()) {
                return Ok(true);
            }
            let mut pin = tiers.alloc_with(size, Retention::Discardable, PinOptions::new())?;
            pin.as_bytes_mut()?.fill(1);
            entries[key] = Some(pin.unpin());
            Ok(false)
        })?;
        run.moved = tiers.stats()[0].compacted_bytes;
        Ok(run)
    }

    fn foyer(&self) -> Result<Run> {
        // Shards would divide the capacity, and the default pool of hot entries is not plain LRU.
        let lru = LruConfig {
            high_priority_pool_ratio: 0.0,
        };
        let cache = CacheBuilder::new(CAPACITY)
            .with_shards(1)
            .with_eviction_config(lru);
        let cache = cache
            .with_weighter(|_: &usize, it: &Vec<u8>| it.len())
            .build::<foyer::CacheProperties>();
        self.run(|key, size| {
            let is_hit = cache.get(&key).is_some();
            if !is_hit {
                cache.insert(key, vec![1; size]);
            }
            Ok(is_hit)
        })
    }
}

struct Run {
    seconds: f64,
    percent: f64,
    inserted: usize,
    moved: u64,
}

pub fn run(report: &mut Report) -> Result<()> {
    for largest in [1, 16] {
        let work = Workload::new(largest << 20);
        let huge = HostBackend::new().with_page_type(PageType::TransparentHuge, Need::Preferred);
        let arena = ArenaAllocator::new(Memory::new(HostBackend::new()).alloc(CAPACITY)?, 4096);
        let kinds = [
            ("pages of 4 KiB", work.ours(HostBackend::new())?),
            ("pages of 2 MiB", work.ours(huge)?),
            ("chunks", work.ours(HeapBackend::new())?),
            ("an arena", work.ours(arena.map_err(Error::from)?.memory())?),
        ];
        let figures = kinds.map(|(kind, run)| {
            let moved = run.moved as f64 / run.inserted as f64;
            format!("{:.1}% on {kind} ({moved:.2})", run.percent)
        });
        let name = format!("Cache of entries from 4 KiB to {largest} MiB");
        report.note(format!(
            "{name}: an ideal LRU hits {:.1}% and foyer {:.1}%. We hit {}. In brackets are the bytes \
             that compaction moved for each byte inserted (targets: within 2 points, at most 1).",
            work.ideal()?.percent,
            work.foyer()?.percent,
            figures.join(", "),
        ));
        let ours = || Ok(work.ours(HostBackend::new())?.seconds);
        let rounds = alternate_cold(3, ours, || Ok(work.foyer()?.seconds))?;
        report.add(Row::new(
            &name,
            "foyer, in memory",
            "s",
            Target::None,
            rounds,
        ));
    }
    Ok(())
}
