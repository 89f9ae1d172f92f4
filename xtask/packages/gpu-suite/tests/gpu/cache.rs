//! The prefix cache, on GPU, pinned and disk tiers.

#[path = "../../../../../memory-pool/examples/prefix_cache.rs"]
mod example;

use gpu_suite::{Class, Vendor};
use memory_core::prelude::*;
use memory_core::{Progress, Result};
use memory_pool::{BlockLayout, CacheLease, FetchOptions, PrefixCache, PrefixCacheBuilder};

use crate::case::{Case, LATE, OLDER, OLDEST, RANDOM, UNIFIED, case};
use crate::rig::{PATIENCE, Rig, assert_holds, disk};

const LAYERS: usize = 16;
const LAYER: usize = 256;
const BLOCK: usize = LAYERS * LAYER;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(the_tokio_example_finds_its_blocks_after_a_restart).only_for(Vendor::Cuda),
        case!(two_hundred_blocks_of_sixteen_layers_arrive_in_a_hundred_calls)
            .only_on(&[LATE, OLDEST]),
        case!(so_do_scattered_blocks_where_the_driver_takes_batches)
            .only_on(&[LATE, OLDER])
            .only_for(Vendor::Cuda),
        case!(a_fetch_on_a_stream_returns_before_its_layers_and_others_wait_for_them),
        case!(blocks_that_kernels_write_spill_and_return_in_either_layout)
            .on(&[LATE, RANDOM, UNIFIED]),
        case!(a_failed_driver_call_during_a_fetch_on_a_stream_gives_no_wrong_block)
            .only_on(&[LATE]),
    ]
}

fn the_tokio_example_finds_its_blocks_after_a_restart(_: &Rig) -> Result<()> {
    example::main().expect("the example runs");
    Ok(())
}

fn chain(name: u128, blocks: u128) -> Vec<u128> {
    (0..blocks).map(|depth| name * 1000 + depth).collect()
}

fn byte(key: u128, layer: usize) -> u8 {
    ((key * 17 + layer as u128) % 251) as u8
}

fn on_gpu(rig: &Rig, layout: BlockLayout, blocks: usize) -> Result<PrefixCacheBuilder> {
    let builder = PrefixCache::builder(LAYERS, LAYER).layout(layout);
    Ok(builder.tier(rig.memory(Class::Device)?, blocks * BLOCK))
}

fn check(lease: &CacheLease, keys: &[u128]) -> Result<()> {
    for (position, &key) in keys.iter().enumerate().take(lease.published()) {
        for layer in [0, position % LAYERS, LAYERS - 1] {
            assert_holds(&lease.layer(position, layer)?, &[byte(key, layer); LAYER])?;
        }
    }
    Ok(())
}

/// Checks the prefix, and writes the rest on a stream that is never waited for. Returns the hits.
fn serve(rig: &Rig, cache: &PrefixCache, stream: &Stream, keys: &[u128]) -> Result<usize> {
    let options = FetchOptions::new().with_blocks(keys.len());
    let mut lease = cache.fetch_with(keys, options.on_stream(stream))?;
    check(&lease, keys)?;
    let (gpu, hits) = (rig.gpu()?, lease.published());
    for (position, &key) in keys.iter().enumerate().skip(hits) {
        for layer in 0..LAYERS {
            gpu.fill_on(
                stream,
                &mut lease.layer_mut(position, layer)?,
                byte(key, layer),
            )?;
        }
    }
    lease.publish(keys).map(|()| hits)
}

/// Leaves the top tier empty.
fn demote_all(cache: &PrefixCache) -> Result<()> {
    let blocks = cache.stats().tiers[0].capacity_blocks;
    drop(cache.fetch_with(&[], FetchOptions::new().with_blocks(blocks))?);
    cache.settle(PATIENCE)
}

/// A cache whose pinned tier has `keys`, and whose top tier has room for exactly those.
fn with_pinned_prefix(
    rig: &Rig,
    layout: BlockLayout,
    keys: &[u128],
) -> Result<(PrefixCache, Stream)> {
    let builder = on_gpu(rig, layout, keys.len())?;
    let cache = builder
        .tier(rig.memory(Class::Pinned)?, 2 * keys.len() * BLOCK)
        .build()?;
    let stream = rig.gpu()?.create_stream()?;
    serve(rig, &cache, &stream, keys)?;
    cache.settle(PATIENCE)?;
    demote_all(&cache).map(|()| (cache, stream))
}

fn count_calls(rig: &Rig, layout: BlockLayout) -> Result<()> {
    let keys = chain(1, 200);
    let (cache, stream) = with_pinned_prefix(rig, layout, &keys)?;
    let (lease, calls) = rig.sim().calls_during(|| {
        let lease = cache.fetch_with(&keys, FetchOptions::new().on_stream(&stream))?;
        cache.settle(PATIENCE).map(|()| lease)
    });
    let lease = lease?;
    println!("{} calls: {calls:?}", calls.total());
    assert!((LAYERS as u64..=100).contains(&calls.total()), "{calls:?}");
    assert_eq!((lease.published(), cache.stats().tiers[1].hits), (200, 200));
    check(&lease, &keys)?;
    drop(lease);
    cache.settle(PATIENCE)
}

fn two_hundred_blocks_of_sixteen_layers_arrive_in_a_hundred_calls(rig: &Rig) -> Result<()> {
    count_calls(rig, BlockLayout::ByLayer)
}

/// Laid out by block, no two of the 3,200 ranges can be merged.
fn so_do_scattered_blocks_where_the_driver_takes_batches(rig: &Rig) -> Result<()> {
    count_calls(rig, BlockLayout::ByBlock)
}

fn a_fetch_on_a_stream_returns_before_its_layers_and_others_wait_for_them(rig: &Rig) -> Result<()> {
    let keys = chain(1, 8);
    let (cache, stream) = with_pinned_prefix(rig, BlockLayout::ByLayer, &keys)?;
    let (gpu, gate) = (rig.gpu()?, rig.hold(&stream)?);
    let lease = cache.fetch_with(&keys, FetchOptions::new().on_stream(&stream))?;
    let soon = FetchOptions::new().with_deadline(std::time::Duration::from_millis(20));
    assert_eq!(
        cache.fetch_with(&keys, soon).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    drop(gate);

    // A kernel on another stream, which knows only the fence.
    let (compute, mut out) = (
        gpu.create_stream()?,
        rig.memory(Class::Device)?.alloc(LAYER)?,
    );
    compute.wait_for(&lease.layer_fence(3)?)?;
    gpu.copy_on(&compute, &lease.layer(7, 3)?, &mut out)?;
    assert_holds(&out, &[byte(keys[7], 3); LAYER])?;
    assert!(matches!(lease.layer_fence(0)?.poll(), Progress::Done));
    check(&cache.fetch(&keys)?, &keys)?;
    drop(lease);
    cache.settle(PATIENCE)
}

fn blocks_that_kernels_write_spill_and_return_in_either_layout(rig: &Rig) -> Result<()> {
    for (layout, has_pinned) in [
        (BlockLayout::ByLayer, true),
        (BlockLayout::ByBlock, true),
        (BlockLayout::ByLayer, false),
    ] {
        let mut builder = on_gpu(rig, layout, 8)?;
        if has_pinned {
            builder = builder.tier(rig.memory(Class::Pinned)?, 10 * BLOCK);
        }
        let cache = builder.tier(disk()?, 40 * BLOCK).build()?;
        let streams = [rig.gpu()?.create_stream()?, rig.gpu()?.create_stream()?];
        for (turn, name) in [0, 1, 2, 3, 4, 5, 4, 0, 5, 2, 1, 3].into_iter().enumerate() {
            rig.delay(&streams[turn % 2])?;
            let hits = serve(rig, &cache, &streams[turn % 2], &chain(name, 5))?;
            assert_eq!(hits, if turn < 6 { 0 } else { 5 });
        }
        cache.settle(PATIENCE)?;
        assert!(cache.stats().tiers[1..].iter().all(|tier| tier.hits > 0));
    }
    Ok(())
}

fn a_failed_driver_call_during_a_fetch_on_a_stream_gives_no_wrong_block(rig: &Rig) -> Result<()> {
    let (keys, mut shortened) = (chain(1, 3), 0);
    for nth in 1..16 {
        let (cache, stream) = with_pinned_prefix(rig, BlockLayout::ByLayer, &keys)?;
        rig.sim().fail_call(nth);
        let lease = cache.fetch_with(&keys, FetchOptions::new().on_stream(&stream))?;
        cache.settle(PATIENCE)?;
        shortened += usize::from(lease.published() < keys.len());
        check(&lease, &keys)?;
        drop(lease);
        cache.settle(PATIENCE)?;
        assert_eq!(cache.stats().leased_blocks, 0);
    }
    assert!(shortened > 0);
    Ok(())
}
