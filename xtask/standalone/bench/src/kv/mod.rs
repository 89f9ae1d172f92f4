//! A key-value cache of 64 KiB blocks in 256 MiB of memory and 2 GiB of disk.

mod foyer_cache;
/// Both sides fill and check blocks with the same code.
#[path = "../../../../../memory-pool/replay/src/kv/pattern.rs"]
mod pattern;
mod prefix_cache;
#[path = "../../../../../memory-pool/examples/tokio_server/slow_disk.rs"]
mod slow_disk;
mod tiers_cache;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memory_pool_replay::kv::Workload;
use serde_json::Value;

use crate::Report;
use crate::measure::{Row, Target, alternate_cold};

const BLOCK: usize = 64 << 10;
const MEMORY: usize = 256 << 20;
const DISK: usize = 2 << 30;
/// About what a cloud's network volume adds to a local NVMe disk.
const LATENCY: Duration = Duration::from_micros(500);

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

/// The trace, and the blocks of each of its requests.
fn read_trace(report: &mut Report, name: &str) -> Result<Option<(PathBuf, Vec<Vec<u32>>)>> {
    let Some(trace) = report.inputs("jsonl")?.pop() else {
        report.skip(name, "there is no JSONL trace");
        return Ok(None);
    };
    let workload = Workload::from_reader(&trace.to_string_lossy(), File::open(&trace)?)?;
    Ok(Some((trace, workload.requests().map(Vec::from).collect())))
}

fn compare(
    report: &mut Report,
    (work, target): (&str, Target),
    ours: impl Fn(&Path) -> Result<Run>,
    theirs: impl Fn(&Path) -> Result<Run>,
) -> Result<()> {
    let (mut our_hits, mut their_hits) = (1.0, 1.0);
    let keep = |run: Run, fewest_hits: &mut f64| {
        *fewest_hits = fewest_hits.min(run.hit_share);
        run.seconds
    };
    let rounds = alternate_cold(
        5,
        || Ok(keep(ours(&report.scratch)?, &mut our_hits)),
        || Ok(keep(theirs(&report.scratch)?, &mut their_hits)),
    )?;
    report.add(Row::new(work, "foyer", "s", target, rounds));
    let [our_hits, their_hits] = [our_hits, their_hits].map(|share| share * 100.0);
    report.note(format!(
        "{work}: we hit at least {our_hits:.1}% of accesses, and foyer {their_hits:.1}%."
    ));
    Ok(())
}

pub fn run(report: &mut Report) -> Result<()> {
    let Some((trace, requests)) = read_trace(report, "kv")? else {
        return Ok(());
    };
    let replay = report.replay.clone().context("`kv` needs --replay")?;
    let foyer = |scratch: &Path| foyer_cache::run(&requests, scratch, Duration::ZERO);
    // foyer sees one request at a time, so only the row without our look at the queue has a target.
    let variants: [(_, &[&str]); 2] = [
        (("Key-value cache", Target::Speed(1.25)), &["--lookahead=0"]),
        (
            ("Key-value cache, where only we look ahead", Target::None),
            &[],
        ),
    ];
    variants.into_iter().try_for_each(|(row, options)| {
        compare(
            report,
            row,
            |scratch| ours(&replay, &trace, scratch, options),
            foyer,
        )
    })
}

pub fn run_on_slow_disk(report: &mut Report) -> Result<()> {
    let Some((_, requests)) = read_trace(report, "kv-slow-disk")? else {
        return Ok(());
    };
    compare(
        report,
        ("Key-value cache on a slow disk", Target::Speed(1.25)),
        |scratch| tiers_cache::run(&requests, scratch, LATENCY),
        |scratch| foyer_cache::run(&requests, scratch, LATENCY),
    )
}

pub fn run_prefix_cache(report: &mut Report) -> Result<()> {
    let Some((_, requests)) = read_trace(report, "cache")? else {
        return Ok(());
    };
    let requests = Arc::from(requests);
    for (work, in_flight) in [("one request", 1), ("16 requests", 16)] {
        compare(
            report,
            (
                &format!("Prefix cache, {work} in flight"),
                Target::Speed(1.5),
            ),
            |scratch| prefix_cache::ours(&requests, scratch, in_flight),
            |scratch| prefix_cache::foyer(&requests, scratch, in_flight),
        )?;
    }
    Ok(())
}
