//! `cargo xtask install-c`: the C library, its header and its pkg-config file, under a prefix.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{packages, shell};

#[derive(clap::Args)]
pub struct Args {
    /// The folder that gets `include` and `lib`
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    install(&args.prefix, "release")?;
    let folder = std::path::absolute(args.prefix.join("lib/pkgconfig"))?;
    println!("Installed. Add {} to PKG_CONFIG_PATH.", folder.display());
    Ok(())
}

pub fn package() -> PathBuf {
    shell::root().join("integrations/c")
}

fn build_folder() -> PathBuf {
    shell::target().join("c")
}

/// A cargo command on the library's own workspace.
pub fn cargo(args: &str) -> Command {
    let mut command = shell::cargo(args);
    command
        .current_dir(package())
        .env("CARGO_TARGET_DIR", build_folder());
    command
}

/// Builds with Cargo's `profile`, installs, and returns the version.
pub fn install(prefix: &Path, profile: &str) -> Result<String> {
    shell::run(&mut cargo(&format!("build --locked --profile {profile}")))?;
    let built = build_folder().join(if profile == "dev" { "debug" } else { profile });
    let metadata = packages::published(&package())?;
    let version = metadata[0]["version"].as_str().unwrap_or_default();
    let soname = format!(
        "libhetmem.so.{}",
        version.split('.').next().unwrap_or_default()
    );

    // A file is replaced and not overwritten, since a running program may have it mapped.
    let vacant = |name: &str| -> Result<PathBuf> {
        let path = prefix.join(name);
        let folder = path.parent().unwrap_or(prefix);
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).with_context(|| format!("cannot replace {}", path.display()))?;
        }
        Ok(path)
    };
    for (from, to) in [
        (package().join("include/hetmem.h"), "include/hetmem.h"),
        (built.join("libhetmem.a"), "lib/libhetmem.a"),
        (built.join("libhetmem.so"), &format!("lib/{soname}")),
    ] {
        fs::copy(from, vacant(to)?)
            .with_context(|| format!("cannot write {to} in {}", prefix.display()))?;
    }
    symlink(&soname, vacant("lib/libhetmem.so")?)?;
    let template = fs::read_to_string(package().join("hetmem.pc.in"))?;
    fs::write(
        vacant("lib/pkgconfig/hetmem.pc")?,
        template.replace("@VERSION@", version),
    )?;
    Ok(version.to_owned())
}
