//! `memory-replay cache`: an inference server's requests on the prefix cache.

mod report;
mod server;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use memory_core_handles::Deadline;
use memory_pool_cache::{CachePolicy, PrefixCache};
use memory_pool_stack::BackendName;

use crate::failure::Failure;
use crate::kv::args::ServerArgs;
use crate::kv::report::problem;
use crate::kv::{Workload, setup};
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
    #[command(flatten)]
    server: ServerArgs,
    /// Keep the disk tier in --dir after the run, and start from the one that is there
    #[arg(long, requires = "dir")]
    keep: bool,
    /// How to choose the block to drop
    #[arg(long, value_enum, default_value_t = Policy::Default)]
    policy: Policy,
}

/// Runs the replay.
pub fn run(args: &Args) -> Result<Outcome, Failure> {
    let workload = args.server.workload()?;
    let cache = build(args, &workload)?;
    let server = Server::new(&cache, &workload, args.server.block);

    let progress = progress::bar("replaying", workload.accesses.len() as u64);
    let start = Instant::now();
    server.run(args.server.threads, &progress);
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
        block_bytes: args.server.block,
        threads: args.server.threads,
        tiers: stats.tiers,
    };
    let stopped = server.error.get().or(ended.as_ref().err());
    let failures = report.tiers.iter().map(|it| (&*it.name, it.failed_copies));
    let problem =
        (stopped.map(ToString::to_string)).or_else(|| problem(report.corrupt_blocks, failures));
    Ok(Outcome::new(&report, report.tables())?.with_problem(problem))
}

fn build(args: &Args, workload: &Workload) -> Result<PrefixCache, Failure> {
    let store = args.server.dir.as_deref().filter(|_| args.keep);
    if let Some(folder) = store {
        let failed = |cause| Failure::input(format!("cannot make {}: {cause}", folder.display()));
        std::fs::create_dir_all(folder).map_err(failed)?;
    }
    let mut tiers = setup::open(
        &args.server.tiers,
        args.server.dir.as_deref(),
        args.server.block,
        workload.blocks,
    )?
    .tiers;
    let mut builder = PrefixCache::builder(1, args.server.block).policy(match args.policy {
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
    let most = (2 * workload.blocks + longest * args.server.threads)
        .max(1)
        .saturating_mul(args.server.block);
    for (_, backend, bytes) in tiers {
        builder = builder.tier(backend, bytes.min(most));
    }
    builder.build().map_err(Failure::input)
}
