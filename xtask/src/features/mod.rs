//! `cargo xtask features`: the layering of the crates and of their files, and every feature alone
//! and all together.

mod circles;
mod edges;
mod modules;
mod source;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use crate::{packages, shell, test_abi, test_nixl};

#[derive(clap::Args)]
pub struct Args {
    /// Only look for source files that import each other in a circle, here or in the workspace DIR
    #[arg(long, value_name = "DIR")]
    circles: Option<Option<PathBuf>>,
    /// Only check which crates depend on which, here or in the workspace DIR
    #[arg(long, value_name = "DIR", conflicts_with = "circles")]
    edges: Option<Option<PathBuf>>,
}

pub fn run(args: &Args) -> Result<()> {
    let workspace = args.circles.as_ref().or(args.edges.as_ref());
    let workspace = workspace
        .and_then(Option::as_deref)
        .unwrap_or(shell::root());
    let workspace = workspace.canonicalize()?;
    let published = packages::published(&workspace)?;
    let all = [published.clone(), packages::integrations(&workspace)?].concat();
    if args.circles.is_some() {
        return circles::check(&all);
    }
    edges::check(&all, &workspace)?;
    if args.edges.is_some() {
        return Ok(());
    }
    circles::check(&all)?;
    check_features(&published)
}

/// The variables with which the features that need a system library can be checked.
fn environment() -> Result<Vec<(String, OsString)>> {
    let mut variables = test_nixl::environment()?;
    variables.push((
        "HIP_PATH".into(),
        test_abi::debian_hip()?.join("usr").into(),
    ));
    Ok(variables)
}

/// Cargo checks a crate again only when its own features or those beneath it change, so a front's
/// many feature sets share the work on its nested crates.
fn check_features(published: &[Value]) -> Result<()> {
    let environment = environment()?;
    let mut builds = 0;
    for package in published {
        let name = packages::name(package);
        let alone = packages::features(package)
            .map(|feature| format!("--no-default-features --features {feature}"));
        let together = (packages::features(package).count() > 1).then(|| "--all-features".into());
        for choice in ["--no-default-features".into()]
            .into_iter()
            .chain(alone)
            .chain(together)
        {
            println!("{name} {choice}");
            let mut check = shell::cargo(&format!(
                "clippy --quiet --package {name} {choice} -- -D warnings"
            ));
            shell::run(check.envs(environment.iter().cloned()))?;
            builds += 1;
        }
    }
    println!("{builds} feature sets build without a warning");
    Ok(())
}
