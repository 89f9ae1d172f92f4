//! `memory-replay kv`: an LLM key-value cache on the tiers.

pub(crate) mod args;
mod cache;
pub(crate) mod pattern;
mod reader;
mod record;
pub(crate) mod report;
pub(crate) mod setup;
mod workload;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use memory_core_handles::Deadline;

use crate::failure::Failure;
use crate::outcome::Outcome;
use crate::progress;
use args::ServerArgs;
use cache::Cache;
use report::Report;
use setup::TierSetup;
pub use workload::Workload;

/// The options of `memory-replay kv`.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerArgs,
    /// Accesses of waiting requests to prefetch, up to an eighth of the top tier
    #[arg(long, value_name = "N", default_value_t = 512)]
    lookahead: usize,
}

/// Runs the replay.
pub fn run(
    Args {
        server: args,
        lookahead,
    }: &Args,
) -> Result<Outcome, Failure> {
    let workload = args.workload()?;
    let dir = args.dir.as_deref();
    let TierSetup { tiers, disk } = setup::build(&args.tiers, dir, args.block, workload.blocks)?;
    let top_blocks = tiers.stats()[0].capacity_bytes / args.block;
    let lookahead = (top_blocks / 8).min(*lookahead);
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
    let failures = report.tiers.iter().map(|it| (&*it.name, it.failed_copies));
    let problem = stopped.or_else(|| report::problem(report.corrupt_blocks, failures));
    Ok(Outcome::new(&report, report.tables())?.with_problem(problem))
}
