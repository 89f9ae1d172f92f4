//! Unpacking Python wheels and Debian packages into the build folder. Nothing is installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell;

/// The folder `target/fetched/NAME`, which `fill` fills the first time.
pub fn once(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = shell::target().join("fetched").join(name);
    let stamp = folder.join(".complete");
    if !stamp.exists() {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        eprintln!("fetching {name}");
        fill(&folder)?;
        fs::write(stamp, "")?;
    }
    Ok(folder)
}

/// The unpacked wheel for a pip requirement such as `numpy==2.3.0`, without its dependencies.
pub fn wheel(requirement: &str) -> Result<PathBuf> {
    once(&requirement.replace("==", "-"), |folder| {
        shell::run(
            Command::new("python3")
                .args(["-m", "pip", "download", "--quiet", "--no-deps"])
                .args(["--only-binary=:all:", "--dest"])
                .arg(folder)
                .arg(requirement),
        )
        .context("this task needs python3 with pip")?;
        unpack(folder, "whl", |wheel| {
            shell::run(
                Command::new("python3")
                    .args(["-m", "zipfile", "-e"])
                    .arg(wheel)
                    .arg(folder),
            )
        })
    })
}

/// The named Debian packages, without their dependencies, unpacked into one root.
pub fn debs(name: &str, packages: &[&str]) -> Result<PathBuf> {
    once(name, |folder| {
        shell::run(
            Command::new("apt-get")
                .args(["-qq", "download"])
                .args(packages)
                .current_dir(folder),
        )
        .context("this task needs Debian's apt-get, after `apt-get update`")?;
        unpack(folder, "deb", |deb| {
            shell::run(Command::new("dpkg").arg("-x").arg(deb).arg(folder))
        })
    })
}

fn unpack(folder: &Path, extension: &str, extract: impl Fn(&Path) -> Result<()>) -> Result<()> {
    for entry in fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()? {
        let archive = entry.path();
        if archive.extension().is_some_and(|found| found == extension) {
            extract(&archive)?;
            fs::remove_file(archive)?;
        }
    }
    Ok(())
}
