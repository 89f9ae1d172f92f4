//! `cargo xtask test-abi`: our declarations against the vendors' headers, and our loaders against
//! their real libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{fetch, shell};

/// Each header's variable for `abi-check`, its wheel, and its folder in that wheel.
const HEADERS: [(&str, &str, &str); 3] = [
    (
        "CUDA_12_INCLUDE",
        "nvidia-cuda-runtime-cu12==12.9.79",
        "nvidia/cuda_runtime/include",
    ),
    (
        "CUDA_13_INCLUDE",
        "nvidia-cuda-runtime==13.5.76",
        "nvidia/cu13/include",
    ),
    (
        "NVML_INCLUDE",
        "nvidia-nvml-dev==13.5.79",
        "nvidia/cu13/include",
    ),
];

pub fn run() -> Result<()> {
    let metadata = shell::output(&mut shell::cargo(
        "metadata --format-version 1 --all-features",
    ))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let (stub, hip) = (cuda_stub()?, debian_hip()?);
    check_declarations(&metadata, &stub, &hip)?;
    check_real_libraries(&stub, &hip)?;
    check_cuda_versions(&metadata)?;
    println!("test-abi passed");
    Ok(())
}

fn package<'a>(metadata: &'a Value, name: &str) -> Result<&'a Value> {
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    packages
        .find(|package| package["name"] == name)
        .with_context(|| format!("the workspace does not use {name}"))
}

/// The folder that holds NVIDIA's link-time `libcuda.so`, and nothing else.
fn cuda_stub() -> Result<PathBuf> {
    fetch::once("cuda-stub", |folder| {
        let prefix = folder.join("conda");
        shell::run(
            Command::new("micromamba")
                .args("create --quiet --yes --no-deps --channel conda-forge --prefix".split(' '))
                .arg(&prefix)
                .arg("cuda-driver-dev_linux-64=13"),
        )
        .context("this task needs micromamba, for NVIDIA's stub library")?;
        fs::copy(
            prefix.join("targets/x86_64-linux/lib/stubs/libcuda.so"),
            folder.join("libcuda.so"),
        )?;
        Ok(fs::remove_dir_all(prefix)?)
    })
}

/// A root with Debian's HIP headers and runtime, and whatever of its needs this machine lacks.
pub fn debian_hip() -> Result<PathBuf> {
    let plan = shell::output(
        Command::new("apt-get")
            .args("--simulate --no-install-recommends install libamdhip64-5".split(' ')),
    )
    .context("this task needs Debian 12's apt-get, after `apt-get update`")?;
    let mut packages = vec!["libamdhip64-dev", "libamdhip64-5"];
    packages.extend(
        plan.lines()
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next()),
    );
    fetch::debs("hip-5", &packages)
}

fn check_declarations(metadata: &Value, stub: &Path, hip: &Path) -> Result<()> {
    let scratch = shell::target().join("abi");
    fs::create_dir_all(&scratch)?;
    let mut check = shell::cargo("run --quiet --package abi-check --features parser");
    check
        .env("SCRATCH", scratch)
        .env("CUDA_STUB", stub.join("libcuda.so"))
        .env("HIP_5_INCLUDE", hip.join("usr/include"));
    for (variable, wheel, folder) in HEADERS {
        check.env(variable, fetch::wheel(wheel)?.join(folder));
    }
    for name in ["cudarc", "hip-runtime-sys", "cubecl-hip-sys"] {
        let manifest = package(metadata, name)?["manifest_path"]
            .as_str()
            .context("a package without a manifest")?;
        check.env(
            name.to_uppercase().replace('-', "_"),
            Path::new(manifest).with_file_name(""),
        );
    }
    shell::run(&mut check).context("the declarations did not pass")
}

fn check_real_libraries(stub: &Path, hip: &Path) -> Result<()> {
    let libraries = hip.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    for linked in [false, true] {
        let mut build = shell::cargo("build --quiet --package gpu-suite --bin gpu-list");
        if linked {
            build
                .args(["--features", "memory-rocm/linked"])
                .env("HIP_PATH", hip.join("usr"))
                .env("LIBRARY_PATH", &libraries);
        }
        let (_, list) = shell::executables(&mut build)?
            .pop()
            .context("gpu-list was not built")?;
        let needs = shell::output(Command::new("readelf").arg("-d").arg(&list))?;
        ensure!(
            needs.contains("libamdhip64") == linked,
            "only a `linked` build may, and must, need HIP to start"
        );
        // A machine that does have AMD devices is made to show none.
        let mut list = Command::new(list);
        list.env("LD_LIBRARY_PATH", std::env::join_paths([stub, &libraries])?)
            .env("ROCR_VISIBLE_DEVICES", "");
        let listing = shell::output(&mut list)?;
        println!(
            "NVIDIA's stub and Debian's HIP, {}:\n{listing}",
            if linked { "linked" } else { "loaded" }
        );
        for (vendor, cause) in [("cuda", "stub"), ("rocm", "no device")] {
            let says = |line: &str| {
                line.starts_with(&format!("{vendor} is unavailable")) && line.contains(cause)
            };
            ensure!(
                listing.lines().any(says),
                "{vendor} did not say \"{cause}\""
            );
        }
    }
    Ok(())
}

/// An application picks the CUDA version that cudarc is built for, so ours must compile under any.
fn check_cuda_versions(metadata: &Value) -> Result<()> {
    let features = package(metadata, "cudarc")?["features"]
        .as_object()
        .context("cudarc has no features")?;
    let newest = features
        .keys()
        .filter_map(|feature| feature.strip_prefix("cuda-")?.parse().ok())
        .max();
    for version in [
        12_000,
        12_080,
        newest.context("cudarc names no CUDA version")?,
    ] {
        let mut check = shell::cargo("check --quiet --package memory-cuda --all-features");
        // A folder of its own, or the next ordinary build would compile cudarc again.
        check.env("CARGO_TARGET_DIR", shell::target().join("abi"));
        shell::run(check.env("CUDARC_CUDA_VERSION", format!("{version:05}")))?;
        println!("memory-cuda compiles with CUDARC_CUDA_VERSION={version}");
    }
    Ok(())
}
