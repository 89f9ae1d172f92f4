//! This library beside its peers, as ratios from one run.

mod allocators;
mod blocks;
mod c_library;
mod cache_scale;
mod chart;
mod churn;
mod copy;
mod device;
mod device_pools;
mod disk;
mod foreign;
mod heap;
#[cfg(feature = "foyer")]
mod kv;
mod load;
mod measure;
#[cfg(feature = "foyer")]
mod mixed;
mod replay;
mod report;
mod scale;
mod stack;
mod streams;
mod traces;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use clap::builder::PossibleValuesParser;

use report::Report;

type Benchmark = fn(&mut Report) -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("device-pools", device_pools::run),
    ("c", c_library::run),
    ("streams", streams::run),
    ("traces", traces::run),
    ("churn", churn::run),
    ("blocks", blocks::run),
    ("copy", copy::run),
    ("disk", disk::run),
    ("load", load::run),
    #[cfg(feature = "foyer")]
    ("kv", kv::run),
    #[cfg(feature = "foyer")]
    ("kv-slow-disk", kv::run_on_slow_disk),
    #[cfg(feature = "foyer")]
    ("cache", kv::run_prefix_cache),
    ("cache-scale", cache_scale::run),
    #[cfg(feature = "foyer")]
    ("mixed", mixed::run),
    ("stack", stack::run),
    ("scale", scale::run),
];

#[derive(Parser)]
struct Args {
    /// The benchmarks to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.iter().map(|(name, _)| name)))]
    names: Vec<String>,
    /// A folder with allocation traces (CSV) and a key-value trace (JSONL)
    #[arg(long)]
    traces: PathBuf,
    /// The folder for the table, the chart and scratch files
    #[arg(long)]
    out: PathBuf,
    /// The `memory-replay` binary
    #[arg(long)]
    replay: Option<PathBuf>,
    /// The library made from `peers/rmm.cpp`
    #[arg(long)]
    rmm: Option<PathBuf>,
    /// The library made from `peers/umf.cpp`
    #[arg(long)]
    umf: Option<PathBuf>,
    /// The library made from `peers/hetmem.cpp`
    #[arg(long)]
    hetmem: Option<PathBuf>,
    /// A line for the notes under the table
    #[arg(long)]
    note: Vec<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let is_chosen = |name: &str| args.names.is_empty() || args.names.iter().any(|n| n == name);
    fs::create_dir_all(&args.out)?;
    let mut report = Report {
        rows: Vec::new(),
        notes: args.note,
        traces: args.traces,
        scratch: args.out.clone(),
        replay: args.replay,
        rmm: args.rmm,
        umf: args.umf,
        hetmem: args.hetmem,
    };
    println!("{}", report::HEADER);
    for (_, run) in BENCHMARKS.iter().filter(|(name, _)| is_chosen(name)) {
        run(&mut report)?;
    }
    print!("{}", report.notes_markdown());
    fs::write(args.out.join("table.md"), report.markdown())?;
    fs::write(args.out.join("chart.svg"), chart::svg(&report.rows)?)?;
    Ok(())
}
