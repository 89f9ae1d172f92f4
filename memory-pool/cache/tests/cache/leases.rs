//! Block ids, views, and what is refused.

use memory_pool_cache::BlockLayout;

use crate::*;

#[test]
fn the_top_tier_is_used_to_the_last_block_at_the_addresses_that_kernels_compute() {
    for (layout, stride, apart) in [
        (BlockLayout::ByBlock, BLOCK, LAYER),
        (BlockLayout::ByLayer, LAYER, 40 * LAYER),
    ] {
        let cache = in_memory(&[40, 100]).layout(layout).build().unwrap();
        let (first, second) = (chain(1, 40), chain(2, 40));
        serve(&cache, &first);
        serve(&cache, &second);
        let lease = cache.fetch(&first).unwrap();
        check(&lease, &first);
        let mut ids = lease.block_ids().to_vec();
        let bases = [0, 1].map(|layer| cache.layer_addr(layer).unwrap());
        assert_eq!((cache.block_stride(), bases[1] - bases[0]), (stride, apart));
        for (position, &id) in ids.iter().enumerate() {
            assert_eq!(
                lease.layer(position, 1).unwrap().addr(),
                bases[1] + id as usize * stride
            );
        }
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..40) && cache.layer_addr(LAYERS).is_none());
        assert_eq!(lease.block(0).is_ok(), layout == BlockLayout::ByBlock);
    }
}

#[test]
fn a_request_that_does_not_fit_takes_and_evicts_nothing() {
    let cache = in_memory(&[8]).build().unwrap();
    serve(&cache, &chain(1, 5));
    let mut lease = cache
        .fetch_with(&[], FetchOptions::new().with_blocks(3))
        .unwrap();
    let (keys, before) = (chain(1, 6), cache.stats());
    refusal(
        cache.fetch_with(&keys, whole(&keys)),
        ErrorKind::OutOfMemory,
        "leases hold 3 of the top tier's 8",
    );
    refusal(
        lease.alloc_with(6, Deadline::NEVER),
        ErrorKind::OutOfMemory,
        "would have 9 blocks",
    );
    refusal(
        block_on(lease.alloc_async(usize::MAX, Deadline::NEVER)),
        ErrorKind::OutOfMemory,
        "room for 8",
    );
    assert_eq!((cache.stats(), lease.len()), (before, 3));
}

#[test]
fn a_sequence_grows_and_is_published_a_block_at_a_time() {
    let (cache, keys) = (in_memory(&[8]).build().unwrap(), chain(1, 4));
    let mut lease = cache.fetch(&keys).unwrap();
    for len in 1..=4 {
        lease.alloc(1).unwrap();
        assert_eq!(cache.lookup(&keys).unwrap(), len - 1);
        fill(&mut lease, &keys[..len]);
        lease.publish(&keys[..len]).unwrap();
    }
    lease.alloc(2).unwrap();
    drop(lease);
    assert_eq!(
        (cache.stats().tiers[0].used_blocks, serve(&cache, &keys)),
        (4, 4)
    );
}

#[test]
fn bytes_have_one_writer_and_published_ones_have_none() {
    let (cache, keys) = (in_memory(&[8]).build().unwrap(), chain(1, 3));
    let mut lease = cache.fetch_with(&keys, whole(&keys)).unwrap();
    let invalid = ErrorKind::InvalidInput;
    let layers = [0, 1].map(|layer| lease.layer_mut(1, layer).unwrap());
    let block = lease.block_mut(2).unwrap();
    refusal(lease.layer_mut(1, 1), invalid, "writable view already");
    refusal(lease.block_mut(1), invalid, "writable view already");
    refusal(lease.layer_mut(2, 1), invalid, "writable view already");
    refusal(
        lease.block(0),
        invalid,
        "published blocks are at positions 0..0",
    );
    refusal(
        lease.publish(&keys),
        invalid,
        "position 1 still has a writable view",
    );
    lease.publish(&keys[..1]).unwrap();
    refusal(
        lease.block_mut(0),
        invalid,
        "new blocks are at positions 1..3",
    );
    drop((layers, block));
    refusal(lease.layer_mut(1, LAYERS), invalid, "no layer 2");
    refusal(lease.layer_fence(LAYERS), invalid, "no layer 2");
    refusal(lease.publish(&chain(1, 4)), invalid, "4 keys for 3 blocks");
    refusal(
        lease.publish(&chain(2, 3)),
        invalid,
        "position 0 has another key",
    );
    assert_eq!(cache.stats().blocks, 1);
}

#[test]
fn a_view_keeps_its_block_after_the_lease_and_the_cache_are_gone() {
    let (cache, keys) = (in_memory(&[2]).build().unwrap(), chain(1, 1));
    serve(&cache, &keys);
    let view = cache.fetch(&keys).unwrap().layer(0, 1).unwrap();
    (2..9).for_each(|name| _ = serve(&cache, &chain(name, 1)));
    drop(cache);
    let (_, bytes) = start_copy(view, vec![0u8; LAYER]).wait(PATIENCE).unwrap();
    assert_eq!(bytes, contents(keys[0], 1, LAYER));
}

#[test]
fn impossible_settings_are_refused() {
    let host = |builder: PrefixCacheBuilder, bytes| builder.tier(HostBackend::new(), bytes);
    let folder = folder();
    for (builder, cause) in [
        (in_memory(&[]), "needs a tier"),
        (
            in_memory(&[]).store(folder.path(), 1 << 20, ""),
            "needs a tier",
        ),
        (in_memory(&[1; 7]), "at most 6 tiers"),
        (host(in_memory(&[1]), BLOCK - 1), "tier 1 has no room"),
        (
            host(in_memory(&[]), usize::MAX),
            "at most 2147483647 blocks",
        ),
        (host(PrefixCache::builder(0, 8), 64), "0 layers"),
        (
            host(PrefixCache::builder(2, usize::MAX), 64),
            "cannot have 2 layers",
        ),
    ] {
        refusal(builder.build(), ErrorKind::InvalidInput, cause);
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}
