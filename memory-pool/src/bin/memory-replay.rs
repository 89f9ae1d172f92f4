//! Replays real workloads through the public pool and tiers.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use memory_pool_replay::{alloc, cache, kv};

/// Replays allocation traces through the pool, and key-value traces through the tiers or the
/// prefix cache.
#[derive(Parser)]
#[command(
    name = "memory-replay",
    version,
    after_help = "\
Exit status: 0 done; 1 failed allocations, corrupt data or an I/O error; \
2 bad usage, bad input or an unavailable backend."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON instead of a table
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Replay a trace of allocations through the pool
    Alloc(alloc::Args),
    /// Run an LLM key-value cache on the tiers
    Kv(kv::Args),
    /// Run an LLM server's requests on the prefix cache
    Cache(cache::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match &cli.command {
        Command::Alloc(args) => alloc::run(args),
        Command::Kv(args) => kv::run(args),
        Command::Cache(args) => cache::run(args),
    };
    match outcome.and_then(|outcome| outcome.print(cli.json)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            // With standard error closed, only the exit status reports the failure.
            let _ = writeln!(io::stderr(), "error: {failure}");
            failure.status()
        }
    }
}
