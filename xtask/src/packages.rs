//! A workspace's published packages, as `cargo metadata` describes them.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::shell;

pub const INTERNAL: [&str; 2] = ["memory-os", "memory-gpu"];

pub fn published(workspace: &Path) -> Result<Vec<Value>> {
    let mut metadata: Value = serde_json::from_str(&shell::output(
        shell::cargo("metadata --format-version 1 --no-deps").current_dir(workspace),
    )?)?;
    let packages: Vec<Value> = serde_json::from_value(metadata["packages"].take())?;
    Ok(packages
        .into_iter()
        .filter(|package| package["publish"].is_null())
        .collect())
}

/// The packages in `integrations/`, each of which is a workspace of its own.
pub fn integrations(workspace: &Path) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for entry in workspace
        .join("integrations")
        .read_dir()
        .into_iter()
        .flatten()
    {
        let folder = entry?.path();
        if folder.join("Cargo.toml").exists() {
            all.extend(published(&folder)?);
        }
    }
    Ok(all)
}

/// The name of a package, a dependency or a target.
pub fn name(package: &Value) -> &str {
    package["name"].as_str().unwrap_or_default()
}

/// Whether a package is published only because others need it, and so promises nothing.
pub fn is_internal(package: &Value) -> bool {
    INTERNAL.contains(&name(package))
}

/// A package's folder within its workspace.
pub fn folder<'a>(package: &'a Value, workspace: &Path) -> Result<&'a Path> {
    let manifest = Path::new(package["manifest_path"].as_str().unwrap_or_default());
    Ok(manifest
        .parent()
        .unwrap_or(manifest)
        .strip_prefix(workspace)?)
}

pub fn features(package: &Value) -> impl Iterator<Item = &str> {
    let table = package["features"].as_object().into_iter().flatten();
    table.map(|(feature, _)| feature.as_str())
}

/// A package's dependencies, without those that only its tests have.
pub fn dependencies(package: &Value) -> impl Iterator<Item = &Value> {
    let all = package["dependencies"].as_array().into_iter().flatten();
    all.filter(|dependency| dependency["kind"] != "dev")
}
