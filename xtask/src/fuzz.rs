//! `cargo xtask fuzz`: libFuzzer on each parser that reads what users bring.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::shell;

/// LLVM's coverage counters and traced comparisons, which guide libFuzzer.
const INSTRUMENT: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";
const QUICK_RUNS: u32 = 10_000;

#[derive(clap::Args)]
pub struct Args {
    /// csv, jsonl, pickle, sizes, snapshot or sysfs [default: all]
    parsers: Vec<String>,
    /// Fuzz each parser for this much CPU time, from a random seed, and keep the inputs that reach
    /// new code [default: a quick run from a fixed seed]
    #[arg(long, value_name = "N")]
    seconds: Option<u64>,
    /// Run only this input, such as one that an earlier run saved
    #[arg(
        long,
        value_name = "FILE",
        requires = "parsers",
        conflicts_with = "seconds"
    )]
    input: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let seeds = shell::root().join("xtask/packages/fuzz/seeds");
    let mut parsers = Vec::new();
    for entry in fs::read_dir(&seeds)? {
        parsers.push(entry?.file_name().to_string_lossy().into_owned());
    }
    parsers.sort();
    for name in &args.parsers {
        ensure!(
            parsers.contains(name),
            "{name} is not one of {}",
            parsers.join(", ")
        );
    }
    parsers.retain(|name| args.parsers.is_empty() || args.parsers.contains(name));

    let (program, folder) = (build()?, shell::target().join("fuzz"));
    for name in &parsers {
        let mut command = Command::new(&program);
        command.env("MEMORY_FUZZ_PARSER", name).current_dir(&folder);
        // The `sysfs` check writes a tree of files for each input, which is slow on a disk.
        command.env("TMPDIR", "/dev/shm");
        // The program has its own limit on one input, in CPU time.
        command.args([
            "-timeout=0",
            "-report_slow_units=1000000",
            "-print_final_stats=1",
        ]);
        command.arg(format!("-artifact_prefix={}/{name}-", folder.display()));
        if let Some(input) = &args.input {
            command.arg(std::path::absolute(input)?);
        } else if let Some(seconds) = args.seconds {
            let corpus = folder.join("corpus").join(name);
            fs::create_dir_all(&corpus)?;
            command.env("MEMORY_FUZZ_CPU_SECONDS", seconds.to_string());
            command.arg(corpus).arg(seeds.join(name));
        } else {
            // libFuzzer adds to the first folder, and a repeatable run must not inherit from another.
            let corpus = folder.join("quick");
            let _ = fs::remove_dir_all(&corpus);
            fs::create_dir_all(&corpus)?;
            command.args([
                "-seed=1",
                "-reload=0",
                "-verbosity=0",
                &format!("-runs={QUICK_RUNS}"),
            ]);
            command.arg(corpus).arg(seeds.join(name));
        }
        eprintln!("fuzzing {name}");
        // A quick run says nothing unless it fails.
        if args.input.is_some() || args.seconds.is_some() {
            command.stderr(Stdio::inherit());
        }
        let output = command.output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "fuzzing {name} found a fault\n{log}"
        );
    }
    println!("fuzz: no fault in {}", parsers.join(", "));
    Ok(())
}

fn build() -> Result<PathBuf> {
    // With a target named, the flags leave build scripts and macros alone.
    let host = shell::output(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let mut cargo = shell::cargo("build --package fuzz --features libfuzzer --target");
    cargo
        .arg(host.trim())
        .arg("--target-dir")
        .arg(shell::target().join("fuzz"));
    // The development profile keeps its checks for overflow.
    cargo.args(["--config", "profile.dev.opt-level=1"]);
    let built = shell::executables(cargo.env("RUSTFLAGS", INSTRUMENT));
    let program = built.context("building libFuzzer needs g++")?.pop();
    Ok(program.context("cargo built no program")?.1)
}
