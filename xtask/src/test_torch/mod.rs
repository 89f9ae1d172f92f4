//! `cargo xtask test-torch`: real PyTorch and CuPy on our pools.

pub mod environment;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sim_harness::Machine;

use crate::python::{self, Environment};
use crate::shell;

const CUPY: &str = "cupy-cuda13x==14.2.0";
const PYTEST: &str = "pytest==9.2.0";

#[derive(clap::Args)]
pub struct Args {
    /// Fail where there is no real GPU
    #[arg(long)]
    require_hardware: bool,
    /// Options for pytest, such as `-k graph`
    #[arg(last = true)]
    pytest: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    // Every NVIDIA driver comes with this program, and the simulated one does not.
    let listed = Command::new("nvidia-smi").arg("--list-gpus").output();
    let has_gpu = listed.is_ok_and(|listed| listed.status.success());
    ensure!(
        has_gpu || !args.require_hardware,
        "--require-hardware was given, and this machine has no real NVIDIA GPU"
    );
    let (environment, profile) = match has_gpu {
        true => (environment::with_nvidias_libraries(&[CUPY])?, "release"),
        false => (environment::with_stand_ins("torch", &[CUPY])?, "dev"),
    };
    // The same folder and script as in a bundle, so that every run here tests them.
    let folder = shell::target().join("torch-suite");
    assemble(&folder, profile)?;
    let mut script = Command::new("sh");
    (script.arg(folder.join("run.sh")).arg("--require-pytorch"))
        .args(&args.pytest)
        .env("PYTHON", environment.python().get_program());

    let machine = (!has_gpu).then(|| Machine::new().amd(0).install());
    let machine = machine.transpose()?;
    if let Some(machine) = &machine {
        machine.apply(&mut script);
    }
    shell::run(&mut script).context("PyTorch's tests did not pass")?;
    match machine {
        Some(_) => println!("PyTorch ran on the simulated driver, not on hardware."),
        None => println!("PyTorch ran on real hardware."),
    }
    Ok(())
}

/// Fills `folder` with `run.sh`, the tests, the page whose examples they run, pytest and our
/// package, built with a Cargo profile. Any Python from 3.11 on with PyTorch and NumPy can run them.
pub fn assemble(folder: &Path, profile: &str) -> Result<()> {
    let wheel = python::build_wheel(profile)?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    let mut install = Environment::tools()?.pip_install();
    install.arg("--target").arg(folder.join("packages"));
    shell::run(install.arg(PYTEST).arg(wheel))?;

    let tests = folder.join("tests");
    fs::create_dir(&tests)?;
    for entry in fs::read_dir(python::package().join("gpu_tests"))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::copy(entry.path(), tests.join(entry.file_name()))?;
        }
    }
    let root = shell::root();
    fs::copy(root.join("docs/pytorch.md"), folder.join("pytorch.md"))?;
    fs::copy(
        root.join("xtask/src/test_torch/run.sh"),
        folder.join("run.sh"),
    )?;
    Ok(())
}
