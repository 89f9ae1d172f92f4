//! `cargo xtask test-gpu`: the GPU suite, here or as a bundle for another machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{shell, test_torch};

/// Each program's name in the build and in the bundle.
const PROGRAMS: [(&str, &str); 4] = [
    ("gpu", "gpu-suite"),
    ("gpu-list", "gpu-list"),
    ("gpu-bench", "gpu-bench"),
    ("memory-replay", "memory-replay"),
];
const DRIVER: &str = "libsim_driver.so";
const MOST_BUNDLE_BYTES: u64 = 40 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Fail where there is no real GPU
    #[arg(long, conflicts_with = "bundle")]
    require_hardware: bool,
    /// Write release binaries, PyTorch's tests and `run.sh` to DIR, for a GPU machine without Rust, and run nothing
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Run only the tests whose name contains this
    #[arg(conflicts_with = "bundle")]
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(folder) = &args.bundle {
        assemble(folder, true)?;
        test_torch::assemble(&folder.join("pytorch"), "release")?;
        let bytes = bytes_in(folder)?;
        ensure!(
            bytes < MOST_BUNDLE_BYTES,
            "the bundle has grown to {bytes} bytes"
        );
        println!(
            "wrote {:.1} MiB to {}; start it with run.sh",
            bytes as f64 / f64::from(1 << 20),
            folder.display()
        );
        return Ok(());
    }
    // The same script as in a bundle, so that every run here tests it.
    let folder = shell::target().join("gpu-suite");
    assemble(&folder, false)?;
    let mut script = Command::new("sh");
    script.arg(folder.join("run.sh")).arg("--no-bench");
    script
        .args(args.require_hardware.then_some("--require-hardware"))
        .args(&args.filter);
    ensure!(
        script.status().context("cannot start sh")?.success(),
        "the GPU suite did not pass"
    );
    Ok(())
}

fn bytes_in(path: &Path) -> Result<u64> {
    match path.is_dir() {
        true => (fs::read_dir(path)?.map(|entry| bytes_in(&entry?.path()))).sum(),
        false => Ok(path.metadata()?.len()),
    }
}

/// Builds the programs and copies them to `folder`.
fn assemble(folder: &Path, release: bool) -> Result<()> {
    let mut build = shell::cargo(
        "build --package gpu-suite --package memory-pool --features memory-pool/cli --bins --test gpu",
    );
    if release {
        build
            .arg("--release")
            .env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
    }
    let built = shell::executables(&mut build)?;
    let mut files = vec![(
        shell::root().join("xtask/packages/gpu-suite/run.sh"),
        "run.sh",
    )];
    for (target, name) in PROGRAMS {
        let (_, path) = built
            .iter()
            .find(|(built, _)| built == target)
            .with_context(|| format!("{target} was not built"))?;
        files.push((path.clone(), name));
        if target == "gpu" {
            files.push((path.with_file_name(DRIVER), DRIVER));
        }
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for (from, name) in files {
        fs::copy(from, folder.join(name)).with_context(|| format!("cannot write {name}"))?;
    }
    Ok(())
}
