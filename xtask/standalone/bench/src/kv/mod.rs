//! A key-value cache of 64 KiB blocks in 256 MiB of memory and 2 GiB of disk.

mod foyer_cache;
/// Both sides fill and check blocks with the same code.
#[path = "../../../../../memory-pool/replay/src/kv/pattern.rs"]
mod pattern;

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use memory_pool_replay::kv::Workload;
use serde_json::Value;

use crate::Report;
use crate::measure::{Row, Target, alternate_cold};

const BLOCK: usize = 64 << 10;
const MEMORY: usize = 256 << 20;
const DISK: usize = 2 << 30;

struct Run {
    seconds: f64,
    hit_share: f64,
}

fn ours(replay: &Path, trace: &Path, scratch: &Path, options: &[&str]) -> Result<Run> {
    let output = Command::new(replay)
        .arg("kv")
        .arg(trace)
        .args([
            format!("--block={BLOCK}"),
            format!("--tier=host={MEMORY}"),
            format!("--tier=disk={DISK}"),
        ])
        .args(options)
        .args(["--json", "--dir"])
        .arg(scratch)
        .output()?;
    ensure!(
        output.status.success(),
        "memory-replay failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let figures: Value = serde_json::from_slice(&output.stdout)?;
    let figure = |name: &str| {
        figures[name]
            .as_f64()
            .with_context(|| format!("no figure {name}"))
    };
    Ok(Run {
        seconds: figure("seconds")?,
        hit_share: figure("hits")? / figure("accesses")?,
    })
}

pub fn run(report: &mut Report) -> Result<()> {
    let Some(trace) = report.inputs("jsonl")?.pop() else {
        report.skip("kv", "there is no JSONL trace");
        return Ok(());
    };
    let workload = Workload::from_reader(&trace.to_string_lossy(), File::open(&trace)?)?;
    let requests: Vec<_> = workload.requests().map(Vec::from).collect();
    let (mut our_hits, mut their_hits) = (1.0, 1.0);
    let keep = |run: Run, fewest_hits: &mut f64| {
        *fewest_hits = fewest_hits.min(run.hit_share);
        run.seconds
    };
    let replay = report.replay.clone().context("`kv` needs --replay")?;
    // foyer sees one request at a time, so only the row without our look at the queue has a target.
    let variants: [(&str, &[&str], Target); 2] = [
        ("Key-value cache", &["--lookahead=0"], Target::Speed(1.25)),
        (
            "Key-value cache, where only we look ahead",
            &[],
            Target::None,
        ),
    ];
    for (work, options, target) in variants {
        let rounds = alternate_cold(
            5,
            || {
                Ok(keep(
                    ours(&replay, &trace, &report.scratch, options)?,
                    &mut our_hits,
                ))
            },
            || {
                Ok(keep(
                    foyer_cache::run(&requests, &report.scratch)?,
                    &mut their_hits,
                ))
            },
        )?;
        report.add(Row::new(work, "foyer", "s", target, rounds));
    }
    report.note(format!(
        "The key-value cache hit at least {:.1}% of accesses, and foyer {:.1}%.",
        our_hits * 100.0,
        their_hits * 100.0
    ));
    Ok(())
}
