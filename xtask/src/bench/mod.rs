//! `cargo xtask bench`: this library beside its peers.

mod peers;
pub mod python;

use std::env;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{demo, shell};

const NAMES: [&str; 16] = [
    "device-pools",
    "c",
    "streams",
    "traces",
    "churn",
    "blocks",
    "copy",
    "disk",
    "load",
    "kv",
    "kv-slow-disk",
    "cache",
    "cache-scale",
    "mixed",
    "stack",
    "scale",
];
const TABLE_MARKS: [&str; 2] = ["<!-- table -->\n", "<!-- /table -->"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only these
    #[arg(value_name = "NAME", value_parser = NAMES)]
    names: Vec<String>,
    /// A folder of CSV and JSONL traces [default: `traces` in MEMORY_SHARED_DIR, or in the checkout]
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
    /// Put the table and the chart in docs/
    #[arg(long, conflicts_with = "names")]
    update_docs: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let data = env::var_os("MEMORY_SHARED_DIR").map_or_else(|| shell::root().into(), PathBuf::from);
    let traces = std::path::absolute(args.traces.clone().unwrap_or_else(|| data.join("traces")))?;
    let out = shell::target().join("bench");

    let is_chosen = |name: &str| args.names.is_empty() || args.names.iter().any(|n| n == name);

    let mut bench = shell::cargo("run --release --manifest-path xtask/standalone/bench/Cargo.toml");
    bench.env("CARGO_TARGET_DIR", out.join("build"));
    if ["kv", "kv-slow-disk", "cache", "mixed"]
        .into_iter()
        .any(is_chosen)
    {
        bench.args(["--features", "foyer"]);
    }
    bench
        .arg("--")
        .args(&args.names)
        .arg("--traces")
        .arg(traces)
        .arg("--out")
        .arg(&out);
    if is_chosen("kv") {
        bench.arg("--replay").arg(demo::build_replay()?);
    }
    for (peer, is_needed) in [
        (peers::RMM, is_chosen("device-pools") || is_chosen("c")),
        (peers::UMF, is_chosen("device-pools")),
        (peers::HETMEM, is_chosen("c")),
    ] {
        match is_needed.then(|| peer.fetch()) {
            Some(Ok(wheels)) => bench
                .arg(format!("--{}", peer.name))
                .arg(peer.build(&wheels, &out)?),
            Some(Err(missing)) => bench
                .arg("--note")
                .arg(format!("Skipped `{}`: {missing}.", peer.name)),
            None => continue,
        };
    }
    shell::run(&mut bench)?;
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
