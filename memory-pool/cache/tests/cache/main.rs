//! The prefix cache, through its public API.

mod chains;
mod crashes;
mod events;
mod faults;
mod fork;
mod leases;
mod model;
mod policy;
mod store;
mod streams;
mod waiting;
mod workloads;

use std::path::Path;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool_cache::{CacheLease, FetchOptions, PrefixCache, PrefixCacheBuilder};
use tempfile::TempDir;

const LAYERS: usize = 2;
const LAYER: usize = 128;
const BLOCK: usize = LAYERS * LAYER;
/// Longer than anything should take, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(60);

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let round = |x: u64| (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
        round(round(self.0)) >> 8
    }

    fn below(&mut self, bound: usize) -> usize {
        self.next() as usize % bound
    }
}

fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Tiers in host memory with room for so many blocks each.
fn in_memory(tiers: &[usize]) -> PrefixCacheBuilder {
    let add = |builder: PrefixCacheBuilder, blocks: &usize| {
        builder.tier(HostBackend::new(), blocks * BLOCK)
    };
    tiers.iter().fold(PrefixCache::builder(LAYERS, LAYER), add)
}

fn stored(top: usize, folder: &Path, blocks: usize) -> PrefixCacheBuilder {
    in_memory(&[top]).store(folder, blocks * BLOCK, "model")
}

fn chain(name: usize, blocks: usize) -> Vec<u128> {
    (0..blocks as u128)
        .map(|depth| (name as u128) << 64 | depth)
        .collect()
}

fn contents(key: u128, layer: usize, size: usize) -> Vec<u8> {
    let mut random = Random((key >> 64) as u64 * 1009 + key as u64 * 1_000_003 + layer as u64);
    let mut bytes = random.next().to_le_bytes().repeat(size.div_ceil(8));
    bytes.truncate(size);
    bytes
}

fn whole(keys: &[u128]) -> FetchOptions {
    FetchOptions::new().with_blocks(keys.len())
}

/// Checks every byte of the published blocks.
#[track_caller]
fn check(lease: &CacheLease, keys: &[u128]) {
    for (position, &key) in keys.iter().enumerate().take(lease.published()) {
        for layer in 0..LAYERS {
            let view = lease.layer(position, layer).unwrap();
            let is_right = view.as_bytes().unwrap() == contents(key, layer, view.size());
            assert!(is_right, "layer {layer} of the block {key:x} is wrong");
        }
    }
}

fn fill(lease: &mut CacheLease, keys: &[u128]) {
    for (position, &key) in keys.iter().enumerate().skip(lease.published()) {
        for layer in 0..LAYERS {
            let mut view = lease.layer_mut(position, layer).unwrap();
            let bytes = contents(key, layer, view.size());
            view.as_bytes_mut().unwrap().copy_from_slice(&bytes);
        }
    }
}

/// Serves a request, and returns its hits.
#[track_caller]
fn serve(cache: &PrefixCache, keys: &[u128]) -> usize {
    let mut lease = cache.fetch_with(keys, whole(keys)).unwrap();
    let hits = lease.published();
    check(&lease, keys);
    fill(&mut lease, keys);
    lease.publish(keys).unwrap();
    hits
}

fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Polls only when woken, so a lost wake-up fails the test.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Arc::new(Unpark(thread::current())).into());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let start = Instant::now();
        thread::park_timeout(PATIENCE);
        assert!(start.elapsed() < PATIENCE, "the future was never woken");
    }
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn refusal<T: std::fmt::Debug>(outcome: Result<T, Error>, kind: ErrorKind, cause: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}
