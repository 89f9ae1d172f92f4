//! The key-value cache replay over two NUMA nodes and a disk.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::guest::{Guest, Job};

pub const NAME: &str = "memory-replay kv over numa:0, numa:3 and disk";

const REQUESTS: u64 = 120;
const CONVERSATIONS: u64 = 24;
/// A conversation is 1 MiB, so the two nodes hold half of them between them.
const BLOCKS: u64 = 16;
const OPTIONS: &str =
    "--block 64KiB --tier numa:0=4MiB --tier numa:3=8MiB --tier disk=64MiB --dir /mnt/large --json";

/// The job, given the path of `memory-replay` in the guest.
pub fn job(guest: &Guest, replay: String) -> Result<Job> {
    let trace = guest.add_file("conversations.jsonl", trace().as_bytes())?;
    let mut command = vec![replay, "kv".to_owned(), trace];
    command.extend(OPTIONS.split(' ').map(str::to_owned));
    Ok(Job {
        name: NAME.to_owned(),
        command,
    })
}

/// Checks that every tier served blocks, and that all of them were intact.
pub fn check(output: &str) -> Result<()> {
    let report: Value = serde_json::from_str(output).context("its output is not JSON")?;
    let tiers = report["tiers"].as_array().context("it lists no tiers")?;
    let served = tiers.iter().filter(|tier| tier["hits"].as_u64() > Some(0));
    ensure!(
        report["accesses"] == REQUESTS * BLOCKS
            && report["corrupt_blocks"] == 0
            && served.count() == 3,
        "expected hits in three tiers and no corrupt block: {report}"
    );
    println!("{NAME}: {report}");
    Ok(())
}

fn trace() -> String {
    let mut state = 1_u64;
    let request = |timestamp| {
        state = state * 48_271 % 0x7fff_ffff;
        let first = state % CONVERSATIONS * BLOCKS;
        let blocks: Vec<_> = (first..first + BLOCKS).collect();
        format!(
            "{}\n",
            json!({ "timestamp": timestamp, "hash_ids": blocks })
        )
    };
    (0..REQUESTS).map(request).collect()
}
