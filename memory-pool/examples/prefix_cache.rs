//! A tokio server's whole use of the prefix cache, on GPU, pinned and disk tiers, across a restart.
//!
//! With no NVIDIA GPU, put `cargo xtask sim --` before
//! `cargo run -p memory-pool --features cuda --example prefix_cache`.

use std::path::Path;

use memory_cuda::{CudaBackend, Gpu};
use memory_pool::prelude::*;
use memory_pool::{BlockLayout, FetchOptions, KeyHasher, PrefixCache};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const LAYERS: usize = 4;
const LAYER_BYTES: usize = 16 << 10;
const TOKENS_PER_BLOCK: usize = 16;

/// Returns how many blocks of the prompt did not have to be computed.
async fn serve(cache: PrefixCache, gpu: Gpu, tokens: Vec<u32>) -> Result<usize, Error> {
    let keys = KeyHasher::new("a tenant's secret").keys(&tokens, TOKENS_PER_BLOCK);
    let stream = gpu.create_stream()?;
    let options = FetchOptions::new().with_blocks(keys.len());
    let mut lease = cache.fetch_async(&keys, options.on_stream(&stream)).await?;
    let cached = lease.published();
    for layer in 0..LAYERS {
        // A real kernel takes `cache.layer_addr(layer)` and `lease.block_ids()`.
        for (position, &key) in keys.iter().enumerate().skip(cached) {
            gpu.fill_on(&stream, &mut lease.layer_mut(position, layer)?, key as u8)?;
        }
    }
    lease.publish(&keys)?;

    let first_block = lease.layer(0, LAYERS - 1)?;
    let (_, bytes) = start_copy(first_block, vec![0u8; LAYER_BYTES]).await?;
    assert!(bytes.iter().all(|&byte| byte == keys[0] as u8));
    Ok(cached)
}

/// Starts a server, serves 32 prompts of 8 blocks at once, and stops. Returns the hits.
async fn run_server(folder: &Path) -> Outcome<usize> {
    let gpu = memory_cuda::open(0)?;
    let cache = PrefixCache::builder(LAYERS, LAYER_BYTES)
        .layout(BlockLayout::ByLayer)
        .tier(CudaBackend::device(0)?, 2 << 20)
        .tier(CudaBackend::pinned(0)?, 4 << 20)
        .store(folder, 32 << 20, "my-model, revision 7, bf16, rank 0")
        .build()?;
    let request = |user| tokio::spawn(serve(cache.clone(), gpu, vec![user; 128]));
    let mut hits = 0;
    for task in (0..32).map(request).collect::<Vec<_>>() {
        hits += task.await??;
    }
    cache.flush_async().await?;
    Ok(hits)
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Outcome<()> {
    let folder = tempfile::tempdir()?;
    let first = run_server(folder.path()).await?;
    let second = run_server(folder.path()).await?;
    println!("{first} blocks were cached before the restart, and {second} after it");
    assert_eq!((first, second), (0, 256));
    Ok(())
}
