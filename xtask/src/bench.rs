//! `cargo xtask bench`: this library beside its peers.

use std::env;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{demo, shell};

const TABLE_MARKS: [&str; 2] = ["<!-- table -->\n", "<!-- /table -->"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only this one
    #[arg(value_parser = ["traces", "churn", "blocks", "copy", "disk", "kv", "stack", "scale"])]
    name: Option<String>,
    /// A folder of CSV and JSONL traces [default: `traces` in MEMORY_SHARED_DIR, or in the checkout]
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
    /// Put the table and the chart in docs/
    #[arg(long, conflicts_with = "name")]
    update_docs: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let data = env::var_os("MEMORY_SHARED_DIR").map_or_else(|| shell::root().into(), PathBuf::from);
    let traces = std::path::absolute(args.traces.clone().unwrap_or_else(|| data.join("traces")))?;
    let out = shell::target().join("bench");

    let mut bench = shell::cargo("run --release --manifest-path xtask/standalone/bench/Cargo.toml");
    bench.env("CARGO_TARGET_DIR", out.join("build"));
    if args.name.as_deref().is_none_or(|name| name == "kv") {
        bench.args(["--features", "foyer"]);
    }
    bench
        .arg("--")
        .args(&args.name)
        .arg("--traces")
        .arg(traces)
        .arg("--out")
        .arg(&out);
    shell::run(bench.arg("--replay").arg(demo::build_replay()?))?;
    println!("The table and the chart are in {}", out.display());

    if args.update_docs {
        let docs = shell::root().join("docs");
        fs::copy(out.join("chart.svg"), docs.join("performance.svg"))?;
        let page = fs::read_to_string(docs.join("performance.md"))?;
        let [open, close] = TABLE_MARKS;
        let (before, rest) = page
            .split_once(open)
            .context("performance.md has no table")?;
        let (_, after) = rest
            .split_once(close)
            .context("performance.md's table has no end")?;
        let table = fs::read_to_string(out.join("table.md"))?;
        fs::write(
            docs.join("performance.md"),
            [before, open, &table, close, after].concat(),
        )?;
    }
    Ok(())
}
