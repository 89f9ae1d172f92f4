//! Keys, prefixes and what is evicted.

use memory_pool_cache::{CachePolicy, KeyHasher};

use crate::*;

#[test]
fn keys_are_those_that_any_hmac_library_gives() {
    // From Python's `hmac` module.
    let keys = KeyHasher::new("salt").keys(&[1, 2, 3, 4, 5], 2);
    assert_eq!(
        keys,
        [
            0x2ba7877165dfc97e5a54c87822d55b56,
            0x6b8c177fad212ab49afed5b90c3ea6f1
        ]
    );
}

#[test]
fn a_key_depends_on_the_salt_and_on_every_earlier_token() {
    let hasher = KeyHasher::new("a");
    let keys = hasher.keys(&[1, 2, 3, 4], 2);
    assert_eq!(keys[1], hasher.key(Some(keys[0]), &[3, 4]));
    assert_ne!(keys[1], hasher.keys(&[9, 2, 3, 4], 2)[1]);
    assert_ne!(keys[0], KeyHasher::new("b").key(None, &[1, 2]));
    assert_ne!(hasher.key(Some(0), &[]), hasher.key(None, &[0; 4]));
    assert_eq!(hasher.keys(&[1], 0), []);
}

#[test]
fn a_lookup_finds_the_longest_prefix_and_moves_nothing() {
    let cache = in_memory(&[4, 16]).build().unwrap();
    serve(&cache, &chain(1, 4));
    serve(&cache, &chain(2, 4));
    let before = cache.stats();
    assert_eq!(cache.lookup(&chain(1, 9)).unwrap(), 4);
    assert_eq!(
        cache
            .lookup(&[chain(1, 2), chain(3, 1), chain(2, 1)].concat())
            .unwrap(),
        2
    );
    assert_eq!(cache.lookup(&[]).unwrap(), 0);
    assert_eq!(cache.stats(), before);
}

#[test]
fn every_block_that_is_kept_is_usable_because_children_go_first() {
    for policy in [CachePolicy::Adaptive, CachePolicy::Lru] {
        for tiers in [&[200][..], &[200, 30], &[200, 8, 30]] {
            let cache = in_memory(tiers).policy(policy).build().unwrap();
            let chains = [
                chain(1, 200),
                chain(2, 14),
                chain(3, 60),
                chain(1, 90),
                chain(4, 70),
            ];
            for keys in &chains {
                serve(&cache, keys);
                cache.settle(PATIENCE).unwrap();
                let usable = (1..5).map(|name| cache.lookup(&chain(name, 200)).unwrap());
                assert_eq!(usable.sum::<usize>(), cache.stats().blocks, "{tiers:?}");
            }
            assert!(cache.stats().blocks >= 200 && cache.stats().evicted_blocks > 0);
        }
    }
}

#[test]
fn the_tiers_hold_the_sum_of_their_blocks_and_a_fetch_from_a_full_cache_loses_few() {
    let cache = in_memory(&[320, 1000]).build().unwrap();
    (0..13).for_each(|name| _ = serve(&cache, &chain(name, 100)));
    cache.settle(PATIENCE).unwrap();
    assert_eq!(cache.stats().blocks, 1300);
    assert_eq!(
        serve(&cache, &chain(0, 100)) + serve(&cache, &chain(1, 100)),
        200
    );
    cache.settle(PATIENCE).unwrap();
    assert_eq!(cache.stats().evicted_blocks, 0);
}

#[test]
fn a_full_disk_keeps_a_few_duplicates_and_is_not_written_again_for_them() {
    let folder = folder();
    let disk = memory_disk::DiskBackend::new(folder.path()).unwrap();
    let cache = in_memory(&[8]).tier(disk, 256 * BLOCK);
    let cache = cache.policy(CachePolicy::Lru).build().unwrap();
    (0..80).for_each(|name| _ = serve(&cache, &chain(name, 4)));
    assert_eq!(serve(&cache, &chain(70, 4)), 4);
    let before = cache.stats().tiers[1].bytes_in;
    (80..82).for_each(|name| _ = serve(&cache, &chain(name, 4)));
    assert_eq!(cache.stats().tiers[1].bytes_in - before, 4 * BLOCK as u64);
    assert_eq!(serve(&cache, &chain(70, 4)), 4);
}

#[test]
fn a_block_that_is_published_twice_is_kept_once() {
    let (cache, keys) = (in_memory(&[8]).build().unwrap(), chain(1, 3));
    let mut leases = [(); 2].map(|()| cache.fetch_with(&keys, whole(&keys)).unwrap());
    for lease in &mut leases {
        fill(lease, &keys);
        lease.publish(&keys).unwrap();
        check(lease, &keys);
    }
    let first = leases[0].block_ids().to_vec();
    drop(leases);
    assert_eq!(cache.stats().tiers[0].used_blocks, 3);
    assert_eq!(cache.fetch(&keys).unwrap().block_ids(), first);
}

#[test]
fn a_second_publisher_supplies_the_blocks_that_the_first_has_lost_since() {
    let cache = in_memory(&[32, 16]).policy(CachePolicy::Lru);
    let (cache, keys) = (cache.build().unwrap(), chain(1, 12));
    let mut second = cache.fetch_with(&keys[..8], whole(&keys)).unwrap();
    serve(&cache, &keys[..8]);
    fill(&mut second, &keys);
    second.publish(&keys[..8]).unwrap();
    (2..30).for_each(|name| _ = serve(&cache, &chain(name, 4)));
    assert_eq!(cache.lookup(&keys).unwrap(), 0);

    second.publish(&keys).unwrap();
    drop(second);
    assert_eq!((serve(&cache, &keys), cache.stats().leased_blocks), (12, 0));
}

#[test]
fn keys_in_any_order_never_make_blocks_that_cannot_be_evicted() {
    let cache = in_memory(&[6, 3]).build().unwrap();
    let mut random = Random(1);
    for _ in 0..2000 {
        let keys: Vec<_> = (0..1 + random.below(5))
            .map(|_| random.below(14) as u128)
            .collect();
        serve(&cache, &keys);
    }
    (1..10).for_each(|name| _ = serve(&cache, &chain(name, 6)));
    let lru = in_memory(&[6]).policy(CachePolicy::Lru).build().unwrap();
    for keys in [&[1, 2][..], &[2, 1], &[3, 3, 3]] {
        serve(&lru, keys);
    }
    serve(&lru, &chain(1, 6));
    assert_eq!((lru.stats().blocks, cache.stats().leased_blocks), (6, 0));
    assert_eq!(lru.lookup(&chain(1, 6)).unwrap(), 6);
}

#[test]
fn writing_through_copies_each_block_once_and_keeps_it_on_top() {
    let cache = in_memory(&[8, 8, 64]).write_through(true).build().unwrap();
    serve(&cache, &chain(1, 5));
    cache.settle(PATIENCE).unwrap();
    let used: Vec<_> = cache
        .stats()
        .tiers
        .iter()
        .map(|it| it.used_blocks)
        .collect();
    assert_eq!(used, [5, 0, 5]);
    for name in [2, 3, 4, 1, 2] {
        serve(&cache, &chain(name, 5));
        cache.settle(PATIENCE).unwrap();
    }
    assert_eq!(cache.stats().tiers[2].bytes_in, 20 * BLOCK as u64);
}
