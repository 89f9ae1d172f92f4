//! `memory-replay cache`: an inference server's requests on the prefix cache.

mod report;
mod server;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use clap::builder::RangedU64ValueParser;
use memory_core_handles::Deadline;
use memory_pool_cache::{CachePolicy, PrefixCache};
use memory_pool_stack::BackendName;

use crate::failure::Failure;
use crate::kv::setup::{self, TierArg};
use crate::kv::{Workload, block_size, reader};
use crate::lines::Source;
use crate::outcome::Outcome;
use crate::progress;
use report::Report;
use server::Server;

/// Stands for the pattern that blocks are filled with, as a model's fingerprint does for its bytes.
const FINGERPRINT: &str = "memory-replay cache 1";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Policy {
    /// Learns which blocks are worth keeping
    Default,
    /// Drops the least recently used block that has no children
    Lru,
}

/// The options of `memory-replay cache`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// JSON Lines with `hash_ids` for each request, or - for standard input [default: a seeded one]
    trace: Option<PathBuf>,
    /// The size of a block, up to 1 GiB
    #[arg(long, value_name = "SIZE", default_value = "64KiB", value_parser = block_size)]
    block: usize,
    /// A tier, fastest first: host, numa:N, cuda:N, rocm:N, pinned or disk, with a size or a
    /// budget such as 10% [default: small host and disk tiers]
    #[arg(long = "tier", value_name = "NAME=SIZE")]
    tiers: Vec<TierArg>,
    /// The folder of the disk tier [default: the temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Keep the disk tier in --dir after the run, and start from the one that is there
    #[arg(long, requires = "dir")]
    keep: bool,
    /// How to choose the block to drop
    #[arg(long, value_enum, default_value_t = Policy::Default)]
    policy: Policy,
    /// Threads that serve requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: usize,
}

/// Runs the replay.
pub fn run(args: &Args) -> Result<Outcome, Failure> {
    let workload = match &args.trace {
        Some(path) => reader::read(Source::open(path)?)?,
        None => Workload::generated(),
    };
    let cache = build(args, &workload)?;
    let server = Server::new(&cache, &workload, args.block);

    let progress = progress::bar("replaying", workload.accesses.len() as u64);
    let start = Instant::now();
    server.run(args.threads, &progress);
    let ended = match args.keep {
        true => cache.flush(),
        false => cache.settle(Deadline::NEVER),
    };
    let seconds = start.elapsed().as_secs_f64();
    drop(progress);

    let mut stats = cache.stats();
    let hits = server.hits.load(Relaxed);
    // A request that is served in parts also fetches blocks that are no hits, mostly from the top.
    let mut extra = stats.hits - hits.min(stats.hits);
    for tier in &mut stats.tiers {
        let share = extra.min(tier.hits);
        (tier.hits, extra) = (tier.hits - share, extra - share);
    }
    // What a crash or a damaged file has spoilt in a store is a miss, and no fault of this run.
    let scratch = &stats.tiers[..stats.tiers.len() - usize::from(args.keep)];
    let corrupt_reads: u64 = scratch.iter().map(|tier| tier.corrupt_reads).sum();
    let report = Report {
        requests: workload.ends.len(),
        accesses: server.accesses.load(Relaxed),
        hits,
        corrupt_blocks: server.wrong_blocks.load(Relaxed) + corrupt_reads,
        recovered_blocks: stats.recovered_blocks,
        evicted_blocks: stats.evicted_blocks,
        seconds,
        block_bytes: args.block,
        threads: args.threads,
        tiers: stats.tiers,
    };
    let stopped = server.error.get().or(ended.as_ref().err());
    let problem = stopped
        .map(ToString::to_string)
        .or_else(|| report.problem());
    Ok(Outcome::new(&report, report.tables())?.with_problem(problem))
}

fn build(args: &Args, workload: &Workload) -> Result<PrefixCache, Failure> {
    let store = args.dir.as_deref().filter(|_| args.keep);
    if let Some(folder) = store {
        let failed = |cause| Failure::input(format!("cannot make {}: {cause}", folder.display()));
        std::fs::create_dir_all(folder).map_err(failed)?;
    }
    let mut tiers = setup::open(
        &args.tiers,
        args.dir.as_deref(),
        args.block,
        workload.blocks,
    )?
    .tiers;
    let mut builder = PrefixCache::builder(1, args.block).policy(match args.policy {
        Policy::Default => CachePolicy::Adaptive,
        Policy::Lru => CachePolicy::Lru,
    });
    if let Some(folder) = store {
        let Some((BackendName::Disk, _, bytes)) = tiers.pop().filter(|_| !tiers.is_empty()) else {
            return Err(Failure::input(
                "--keep needs disk as the last tier, below another",
            ));
        };
        builder = builder.store(folder, bytes, FINGERPRINT);
    }
    // A tier is allocated whole, so it gets no more room than this run could ever use.
    let longest = workload.requests().map(<[u32]>::len).max().unwrap_or(0);
    let most = (2 * workload.blocks + longest * args.threads)
        .max(1)
        .saturating_mul(args.block);
    for (_, backend, bytes) in tiers {
        builder = builder.tier(backend, bytes.min(most));
    }
    builder.build().map_err(Failure::input)
}
