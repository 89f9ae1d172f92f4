//! This library beside its peers, as ratios from one run.

mod allocators;
mod blocks;
mod chart;
mod churn;
mod copy;
mod disk;
mod heap;
#[cfg(feature = "foyer")]
mod kv;
mod measure;
mod report;
mod scale;
mod stack;
mod traces;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use report::Report;

type Benchmark = fn(&mut Report) -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("traces", traces::run),
    ("churn", churn::run),
    ("blocks", blocks::run),
    ("copy", copy::run),
    ("disk", disk::run),
    #[cfg(feature = "foyer")]
    ("kv", kv::run),
    ("stack", stack::run),
    ("scale", scale::run),
];

#[derive(Parser)]
struct Args {
    /// The one benchmark to run
    name: Option<String>,
    /// A folder with allocation traces (CSV) and a key-value trace (JSONL)
    #[arg(long)]
    traces: PathBuf,
    /// The folder for the table, the chart and scratch files
    #[arg(long)]
    out: PathBuf,
    /// The `memory-replay` binary
    #[arg(long)]
    replay: PathBuf,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let chosen: Vec<_> = BENCHMARKS
        .iter()
        .filter(|(name, _)| args.name.as_ref().is_none_or(|wanted| wanted == name))
        .collect();
    let names: Vec<&str> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    ensure!(
        !chosen.is_empty(),
        "the benchmarks are: {}",
        names.join(", ")
    );

    fs::create_dir_all(&args.out)?;
    let mut report = Report {
        rows: Vec::new(),
        notes: Vec::new(),
        traces: args.traces,
        scratch: args.out.clone(),
        replay: args.replay,
    };
    println!("{}", report::HEADER);
    for (_, run) in chosen {
        run(&mut report)?;
    }
    print!("{}", report.notes_markdown());
    fs::write(args.out.join("table.md"), report.markdown())?;
    fs::write(args.out.join("chart.svg"), chart::svg(&report.rows)?)?;
    Ok(())
}
