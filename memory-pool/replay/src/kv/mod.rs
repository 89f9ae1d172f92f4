//! `memory-replay kv`: an LLM key-value cache on the tiers.

mod cache;
pub(crate) mod pattern;
pub(crate) mod reader;
mod record;
mod report;
pub(crate) mod setup;
mod workload;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use clap::builder::RangedU64ValueParser;
use memory_core_handles::Deadline;
use memory_core_handles::internal::ByteSize;

use crate::failure::Failure;
use crate::lines::Source;
use crate::outcome::Outcome;
use crate::progress;
use cache::Cache;
use report::Report;
use setup::{TierArg, TierSetup};
pub use workload::Workload;

const MAX_BLOCK: usize = 1 << 30;

/// The options of `memory-replay kv`.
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
    /// Threads that serve requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    threads: usize,
    /// Accesses of waiting requests to prefetch, up to an eighth of the top tier
    #[arg(long, value_name = "N", default_value_t = 512)]
    lookahead: usize,
}

pub(crate) fn block_size(text: &str) -> Result<usize, String> {
    let bytes = memory_telemetry::parse_size(text).map_err(|error| error.to_string())?;
    let within = usize::try_from(bytes).ok();
    within
        .filter(|bytes| (1..=MAX_BLOCK).contains(bytes))
        .ok_or_else(|| format!("a block has from 1 byte to {}", ByteSize(MAX_BLOCK)))
}

/// Runs the replay.
pub fn run(args: &Args) -> Result<Outcome, Failure> {
    let workload = match &args.trace {
        Some(path) => reader::read(Source::open(path)?)?,
        None => Workload::generated(),
    };
    let dir = args.dir.as_deref();
    let TierSetup { tiers, disk } = setup::build(&args.tiers, dir, args.block, workload.blocks)?;
    let top_blocks = tiers.stats()[0].capacity_bytes / args.block;
    let lookahead = args.lookahead.min(top_blocks / 8);
    let cache = Cache::new(&tiers, &workload, args.block, lookahead);

    let progress = progress::bar("replaying", workload.accesses.len() as u64);
    let start = Instant::now();
    cache.run(args.threads, &progress);
    tiers.settle(Deadline::NEVER).map_err(Failure::run)?;
    let seconds = start.elapsed().as_secs_f64();
    drop(progress);

    let report = Report {
        requests: workload.ends.len(),
        accesses: cache.accesses.load(Relaxed),
        hits: cache.hits.load(Relaxed),
        corrupt_blocks: cache.corrupt_blocks.load(Relaxed),
        seconds,
        block_bytes: args.block,
        threads: args.threads,
        disk: disk.map(|disk| disk.io_mode().into()),
        tiers: tiers.stats(),
    };
    let stopped = cache.error.get().map(ToString::to_string);
    let problem = stopped.or_else(|| report.problem());
    Ok(Outcome::new(&report, report.tables())?.with_problem(problem))
}
