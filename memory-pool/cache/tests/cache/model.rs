//! Random requests from several threads, with cancellations and faults, on random tiers.

use std::env;

use memory_core::conformance::{Faults, Faulty};
use memory_disk::DiskBackend;
use memory_pool_cache::{BlockLayout, CachePolicy};

use crate::events::Router;
use crate::streams::Gate;
use crate::*;

/// A path from the root of a tree, so that requests share prefixes.
fn request(random: &mut Random, longest: usize) -> Vec<u128> {
    let mut path = random.below(6) as u128 + 1;
    let step = |depth: usize| {
        if depth % 3 == 2 {
            path = path * 3 + random.below(3) as u128;
        }
        path << 64 | depth as u128
    };
    let all: Vec<_> = (0..longest).map(step).collect();
    all[..1 + random.below(longest)].to_vec()
}

fn client(cache: &PrefixCache, mut random: Random, top: usize) {
    let mut held = None;
    for _ in 0..150 {
        let keys = request(&mut random, top.min(12));
        let mut options = if random.below(4) == 0 {
            FetchOptions::new()
        } else {
            whole(&keys)
        };
        let gate = Gate::default();
        if random.below(5) == 0 {
            gate.open();
            options = options.on_stream(&Stream::new(gate.clone()));
        }
        let brief = Duration::from_micros(random.below(300) as u64);
        let fetched = match random.below(7) {
            0 => cache.fetch_with(&keys, options.with_deadline(brief)),
            1 => block_on(cache.fetch_async(&keys, options.with_deadline(brief))),
            2 => {
                let mut future = pin!(cache.fetch_async(&keys, options));
                let Poll::Ready(lease) = poll_once(future.as_mut()) else {
                    thread::sleep(brief);
                    continue;
                };
                lease
            }
            3 => cache.fetch_with(&keys, options),
            // Only a client that holds nothing may wait for the others, and then it must succeed.
            patient => {
                held = None;
                Ok(match patient {
                    4 => block_on(cache.fetch_async(&keys, options)).unwrap(),
                    5 => cache
                        .fetch_with(&keys, options.with_deadline(Deadline::NEVER))
                        .unwrap(),
                    _ => cache
                        .fetch_with(&keys, options.with_deadline(PATIENCE))
                        .unwrap(),
                })
            }
        };
        let grow = |mut lease: CacheLease| lease.alloc(keys.len() - lease.len()).map(|()| lease);
        let mut lease = match fetched.and_then(grow) {
            Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::TimedOut) => {
                continue;
            }
            lease => lease.unwrap(),
        };
        check(&lease, &keys);
        fill(&mut lease, &keys);
        if random.below(4) == 0 {
            lease.use_on(&Stream::new(gate.clone()));
        }
        lease
            .publish(&keys[..keys.len() - random.below(2)])
            .unwrap();
        gate.open();
        if random.below(40) == 0 {
            // It fails if a fault is injected.
            let _ = cache.flush();
        }
        if let Some((earlier, keys)) = held.replace((lease, keys)) {
            check(&earlier, &keys);
        }
    }
}

fn run(seed: u64) {
    let (mut random, faults, folder) = (Random(seed), Faults::new(), folder());
    let top = [1, 5, 16, 40, 70][random.below(5)];
    let mut builder = in_memory(&[]).tier(Faulty::new(HostBackend::new(), &faults), top * BLOCK);
    for _ in 0..random.below(3) {
        let bytes = [1, 7, 40, 200][random.below(4)] * BLOCK;
        builder = match random.below(2) {
            0 => builder.tier(HostBackend::new(), bytes),
            _ => builder.tier(
                Faulty::new(DiskBackend::new(folder.path()).unwrap(), &faults),
                bytes,
            ),
        };
    }
    if random.below(2) == 0 {
        builder = builder.store(
            folder.path(),
            [3, 60, 300][random.below(3)] * BLOCK,
            "model",
        );
    }
    let cache = builder
        .layout([BlockLayout::ByBlock, BlockLayout::ByLayer][random.below(2)])
        .policy([CachePolicy::Adaptive, CachePolicy::Lru][random.below(2)])
        .write_through(random.below(3) == 0)
        .events(usize::MAX)
        .build()
        .unwrap();
    let period = [0, 0, 5, 23][random.below(4)];
    faults.fail_every(period);
    thread::scope(|scope| {
        for _ in 0..1 + random.below(4) {
            let (cache, random) = (&cache, Random(random.next()));
            scope.spawn(move || client(cache, random, top));
        }
    });
    eventually(|| cache.stats().leased_blocks == 0);
    cache.settle(PATIENCE).unwrap();

    let (mut followed, mut listed, stats) = (Router::default(), Router::default(), cache.stats());
    followed.apply(cache.events(Deadline::NOW).unwrap());
    assert_eq!(&followed, listed.apply(cache.resync_events().unwrap()));
    assert_eq!((listed.0.len(), stats.waiting), (stats.blocks, 0));
    for (at, tier) in stats.tiers.iter().enumerate() {
        let fastest = listed.0.values().filter(|&&it| it == at).count();
        assert!(
            (fastest..=stats.blocks).contains(&tier.used_blocks),
            "{stats:?}"
        );
        assert!(
            at > 0 || tier.used_blocks == fastest,
            "a slot has leaked: {stats:?}"
        );
        assert!(
            tier.corrupt_reads == 0 && (period > 0 || tier.failed_copies == 0),
            "{stats:?}"
        );
    }
    assert_eq!(
        cache
            .fetch_with(&[], FetchOptions::new().with_blocks(top))
            .unwrap()
            .len(),
        top
    );
    drop(cache);
    eventually(|| faults.is_clean());
}

/// `CACHE_MODEL_SEEDS` runs more.
#[test]
fn every_block_is_right_no_request_hangs_and_nothing_leaks() {
    let seeds = env::var("CACHE_MODEL_SEEDS").map_or(24, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        run(seed);
    }
}
