//! A prefix cache of a million blocks: its lookups, its bookkeeping and the opening of its store.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use memory_host::HostBackend;
use memory_pool::{FetchOptions, PrefixCache};

use crate::measure::{Row, Target, alternate, time};
use crate::{Report, heap};

const BLOCKS: usize = 1_000_000;
const BLOCK: usize = 64;
const CHAIN: usize = 20;

fn fill(cache: &PrefixCache, keys: &[u128], chain: usize) -> Result<()> {
    for keys in keys.chunks(chain) {
        let options = FetchOptions::new().with_blocks(keys.len());
        cache.fetch_with(keys, options)?.publish(keys)?;
    }
    Ok(())
}

fn in_memory() -> Result<PrefixCache> {
    Ok(PrefixCache::builder(1, BLOCK)
        .tier(HostBackend::new(), BLOCKS * BLOCK)
        .build()?)
}

pub fn run(report: &mut Report) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let keys: Vec<u128> = (0..3 * BLOCKS).map(|_| random.u128(..)).collect();
    // Chains of one are the worst case, since every block is then a candidate for eviction.
    let mut bookkeeping = [CHAIN, 1].into_iter().map(|chain| {
        let before = heap::live_bytes();
        let cache = in_memory()?;
        fill(&cache, &keys, chain)?;
        // The blocks themselves are mapped, and not on the heap.
        anyhow::Ok((heap::live_bytes() - before) / BLOCKS)
    });
    let mut next = || bookkeeping.next().unwrap_or(Ok(0));
    let (usual, worst) = (next()?, next()?);

    let keys = &keys[..BLOCKS];
    let cache = in_memory()?;
    fill(&cache, keys, CHAIN)?;
    let map: HashMap<u128, u32> = keys.iter().copied().zip(0..).collect();
    let mut chains: Vec<_> = keys.chunks(CHAIN).collect();
    random.shuffle(&mut chains);
    let look_up = |prefix: &dyn Fn(&[u128]) -> usize| {
        let mut found = 0;
        let each = time(BLOCKS, || {
            found = chains.iter().map(|it| prefix(black_box(it))).sum()
        });
        ensure!(found == BLOCKS, "only {found} blocks were found");
        Ok(each)
    };
    let rounds = alternate(
        9,
        || look_up(&|keys| cache.lookup(keys).unwrap_or(0)),
        || look_up(&|keys| keys.iter().take_while(|key| map.contains_key(key)).count()),
    )?;
    let work = "Prefix lookup among a million blocks, for each block";
    report.add(Row::new(work, "HashMap", "ns", Target::Cost(2.0), rounds));

    let folder = tempfile::tempdir_in(&report.scratch)?;
    let open = || {
        let builder = PrefixCache::builder(1, BLOCK).tier(HostBackend::new(), 16 << 20);
        builder
            .store(folder.path(), BLOCKS * BLOCK, "bench")
            .build()
    };
    let cache = open()?;
    fill(&cache, keys, CHAIN)?;
    cache.flush()?;
    drop(cache);
    let start = Instant::now();
    let cache = open()?;
    let (seconds, recovered) = (
        start.elapsed().as_secs_f64(),
        cache.stats().recovered_blocks,
    );
    ensure!(recovered == BLOCKS, "the store has only {recovered} blocks");
    report.note(format!(
        "A full prefix cache of a million blocks that has evicted two million keeps {usual} bytes \
         of bookkeeping for each block in chains of {CHAIN}, and {worst} in chains of one. Its \
         store opens in {seconds:.2} s, with the index in the page cache."
    ));
    Ok(())
}
