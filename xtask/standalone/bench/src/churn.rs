//! Replacing small blocks at random, on one thread or two.

use std::sync::{Barrier, mpsc};
use std::thread;

use anyhow::Result;
use mimalloc::MiMalloc;

use crate::Report;
use crate::allocators::{self, Contestant, Malloc};
use crate::measure::{Round, Row, Target, alternate, time};

pub const ROUNDS: usize = 21;
const LIVE: usize = 1024;
const PAIRS: usize = 1 << 19;

/// How sizes from 256 B to 64 KiB are drawn.
#[derive(Clone, Copy)]
pub enum Sizes {
    Uniform,
    /// Each doubling is as likely as the next, so most blocks are small.
    Logarithmic,
}

/// Which block to replace, and the new one's size. It is drawn before the clock starts.
fn script(sizes: Sizes, seed: u64) -> Vec<(u32, u32)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut step = || {
        let size = match sizes {
            Sizes::Uniform => random.u32(256..=65_536),
            Sizes::Logarithmic => (8.0 + 8.0 * random.f64()).exp2() as u32,
        };
        (random.u32(..LIVE as u32), size)
    };
    (0..PAIRS).map(|_| step()).collect()
}

/// Nanoseconds a pair, on the slowest of `threads` threads that each free their own blocks.
pub fn churn<C: Contestant + Sync>(allocator: &C, sizes: Sizes, threads: usize) -> Result<f64> {
    let start = Barrier::new(threads);
    let work = |seed: usize| {
        let script = script(sizes, seed as u64);
        let mut live: Vec<_> = script[..LIVE]
            .iter()
            .map(|&(_, size)| allocator.take(size as usize))
            .collect();
        let mut replace = |steps: &[(u32, u32)]| {
            for &(slot, size) in steps {
                live[slot as usize] = allocator.take(size as usize);
            }
        };
        // The threads are new, so they warm their caches first.
        replace(&script[..PAIRS / 8]);
        start.wait();
        time(PAIRS, || replace(&script))
    };
    Ok(thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|seed| scope.spawn(move || work(seed)))
            .collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .fold(0.0, f64::max)
    }))
}

/// Nanoseconds a pair when one thread allocates and another frees, in batches of the live blocks.
fn hand_over<'a, C>(allocator: &'a C, sizes: Sizes) -> Result<f64>
where
    C: Contestant<Handle<'a>: Send> + Sync,
{
    let script = script(sizes, 0);
    let (to_consumer, full) = mpsc::channel::<Vec<C::Handle<'a>>>();
    let (to_producer, empty) = mpsc::channel();
    for _ in 0..2 {
        to_producer.send(Vec::with_capacity(LIVE)).unwrap();
    }
    Ok(time(PAIRS, || {
        thread::scope(|scope| {
            scope.spawn(move || {
                for mut batch in full {
                    batch.clear();
                    // The producer stops listening when it has made its last batch.
                    let _ = to_producer.send(batch);
                }
            });
            for (steps, mut batch) in script.chunks(LIVE).zip(empty) {
                batch.extend(steps.iter().map(|&(_, size)| allocator.take(size as usize)));
                to_consumer.send(batch).unwrap();
            }
            drop(to_consumer);
        });
    }))
}

pub fn run(report: &mut Report) -> Result<()> {
    let peer = Malloc(MiMalloc);
    for (sizes, drawn) in [
        (Sizes::Uniform, "uniform"),
        (Sizes::Logarithmic, "log-uniform"),
    ] {
        let mut add = |how: &str, rounds: Vec<Round>| {
            report.add(Row::new(
                &format!("Churn, {drawn} sizes, {how}"),
                "mimalloc",
                "ns",
                Target::Speed(1.0),
                rounds,
            ));
        };
        for (threads, how) in [(1, "one thread"), (2, "two threads")] {
            let pool = allocators::pool()?;
            add(
                how,
                alternate(
                    ROUNDS,
                    || churn(&pool, sizes, threads),
                    || churn(&peer, sizes, threads),
                )?,
            );
        }
        let pool = allocators::pool()?;
        add(
            "freed on another thread",
            alternate(
                ROUNDS,
                || hand_over(&pool, sizes),
                || hand_over(&peer, sizes),
            )?,
        );
    }
    Ok(())
}
