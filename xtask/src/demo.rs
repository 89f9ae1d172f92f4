//! `cargo xtask demo`: both replays on built-in input.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

const TRACE: &str = "traces/resnet-50-multiscale.csv";

/// Builds `memory-replay` in release mode.
pub fn build_replay() -> Result<PathBuf> {
    let mut build =
        shell::cargo("build --release --package memory-pool --features cli --bin memory-replay");
    Ok(shell::executables(&mut build)?
        .pop()
        .context("memory-replay was not built")?
        .1)
}

pub fn run() -> Result<()> {
    let replay = build_replay()?;
    let show = |title: &str, args: &[&str]| {
        println!("\n{title}\n$ memory-replay {}", args.join(" "));
        shell::run(Command::new(&replay).args(args).current_dir(shell::root()))
    };
    show(
        "A training run's allocations, through the pool. No byte is touched.",
        &["alloc", TRACE, "--repeat", "9"],
    )?;
    // The system's temporary folder is often memory, and the build folder is a real disk.
    let folder = shell::target();
    show(
        "An LLM key-value cache that spills to disk. Every hit is checked.",
        &["kv", "--dir", &folder.to_string_lossy()],
    )
}
