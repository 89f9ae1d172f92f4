//! `cargo xtask demo`: both replays on built-in input.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sim_harness::Machine;

use crate::shell;

const TRACE: &str = "traces/resnet-50-multiscale.csv";
/// Enough for the trace, which has 9.2 GiB live at its peak.
const GPU_BYTES: u64 = 12 << 30;
/// The status of `memory-replay` for a backend that it cannot open.
const UNAVAILABLE: i32 = 2;

/// Builds `memory-replay` in release mode.
pub fn build_replay() -> Result<PathBuf> {
    build("memory-pool", "memory-replay")
}

fn build(package: &str, program: &str) -> Result<PathBuf> {
    let mut build = shell::cargo(&format!(
        "build --release --package {package} --features cli --bin {program}"
    ));
    let built = shell::executables(&mut build)?.pop();
    Ok(built.with_context(|| format!("{program} was not built"))?.1)
}

pub fn run() -> Result<()> {
    let replay = build_replay()?;
    let gpus = real_gpus(&build("memory-telemetry", "memory-probe")?)?;
    shell::run(&mut announce(
        &replay,
        "A training run's allocations, through the pool on the host. No byte is touched.",
        &["alloc", TRACE, "--repeat", "9"],
    ))?;
    if !replay_on_real_gpu(&replay, &gpus)? {
        replay_on_simulated_gpu(&replay)?;
    }
    // The system's temporary folder is often memory, and the build folder is a real disk.
    shell::run(&mut announce(
        &replay,
        "An LLM server's requests on the prefix cache, in memory and on disk. Every hit is checked.",
        &["cache", "--dir", &shell::target().to_string_lossy()],
    ))
}

/// Prints a title and a command line, and returns that command.
fn announce(replay: &Path, title: &str, args: &[&str]) -> Command {
    println!("\n{title}\n$ memory-replay {}", args.join(" "));
    let mut command = Command::new(replay);
    command.args(args).current_dir(shell::root());
    command
}

fn on_a_stream(backend: &str) -> [&str; 8] {
    [
        "alloc",
        TRACE,
        "--backend",
        backend,
        "--streams",
        "1",
        "--repeat",
        "9",
    ]
}

struct Gpu {
    id: String,
    name: String,
    available_bytes: Option<u64>,
}

/// The demo may itself be running on the simulated driver, whose devices say so in their names.
fn real_gpus(probe: &Path) -> Result<Vec<Gpu>> {
    let found: Value = serde_json::from_str(&shell::output(Command::new(probe).arg("--json"))?)?;
    let resources = found["resources"]
        .as_array()
        .context("memory-probe listed no resources")?;
    let gpu = |resource: &Value| {
        let (id, name) = (resource["id"].as_str()?, resource["name"].as_str()?);
        let is_gpu = id.starts_with("cuda:") || id.starts_with("rocm:");
        (is_gpu && !name.contains("Simulated")).then(|| Gpu {
            id: id.into(),
            name: name.into(),
            available_bytes: resource["available_bytes"].as_u64(),
        })
    };
    Ok(resources.iter().filter_map(gpu).collect())
}

/// Returns whether any of `gpus` could be used.
fn replay_on_real_gpu(replay: &Path, gpus: &[Gpu]) -> Result<bool> {
    for Gpu {
        id,
        name,
        available_bytes,
    } in gpus
    {
        if available_bytes.is_some_and(|bytes| bytes < GPU_BYTES) {
            println!(
                "\nSkipped {id} ({name}): the trace needs {} GiB free.",
                GPU_BYTES >> 30
            );
            continue;
        }
        let title = format!("The same on a stream of a real GPU: {name}.");
        let status = announce(replay, &title, &on_a_stream(id)).status()?;
        if status.success() {
            return Ok(true);
        }
        ensure!(
            status.code() == Some(UNAVAILABLE),
            "the replay on {id} ended with {status}"
        );
        println!("Skipped {id} ({name}): it cannot be opened.");
    }
    Ok(false)
}

/// A time on the simulated driver means nothing, so this prints only the figures about memory.
fn replay_on_simulated_gpu(replay: &Path) -> Result<()> {
    let machine = Machine::new()
        .nvidia(1)
        .amd(0)
        .capacities(&[GPU_BYTES])
        .install()?;
    let title = "The same on a stream of a simulated GPU, since no real one can be used. \
                 No time is shown.";
    let mut command = announce(replay, title, &on_a_stream("cuda:0"));
    let figures: Value =
        serde_json::from_str(&shell::output(machine.apply(command.arg("--json")))?)?;
    let violations = machine.take_report()?.violations;
    ensure!(
        violations.is_empty(),
        "the simulated driver reports {violations:?}"
    );

    let figure = |name: &str| {
        figures[name]
            .as_f64()
            .with_context(|| format!("no figure {name}"))
    };
    let live = figure("peak_live_bytes")?;
    let reserved = figure("peak_reserved_bytes")?;
    let warm = figure("warm_peak_reserved_bytes")?;
    let gib = |bytes: f64| format!("{:.2} GiB ({bytes} bytes)", bytes / f64::from(1 << 30));
    for (name, value) in [
        ("backend", "cuda:0, simulated".into()),
        ("streams", figure("streams")?.to_string()),
        ("peak live", gib(live)),
        ("peak reserved", gib(reserved)),
        ("reserved / live", format!("{:.3}", reserved / live)),
        ("the same when warm", format!("{:.3}", warm / live)),
        (
            "failed allocations",
            figure("failed_allocations")?.to_string(),
        ),
    ] {
        println!("{name:20}{value}");
    }
    Ok(())
}
