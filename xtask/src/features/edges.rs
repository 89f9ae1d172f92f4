//! The layers: which crates there are, and which may depend on which.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{packages, shell};

/// A crate, by its folder.
struct Layer {
    folder: &'static str,
    /// What it may depend on. Each edge also allows the edges of the crate that it leads to.
    edges: &'static [&'static str],
    /// What it may depend on only behind a feature.
    optional: &'static [&'static str],
}

const fn layer(folder: &'static str, edges: &'static [&'static str]) -> Layer {
    Layer {
        folder,
        edges,
        optional: &[],
    }
}

const CONTRACT: &str = "memory-core/contract";
const HANDLES: &str = "memory-core/handles";
const TENSOR: &str = "memory-core/tensor";
const CONFORMANCE: &str = "memory-core/conformance";
const CORE_FRONT: &str = "memory-core";
const OS: &str = "memory-os";
const GPU: &str = "memory-gpu";
const HOST: &str = "memory-host";
const NUMA: &str = "memory-numa";
const DISK: &str = "memory-disk";
const CUDA: &str = "memory-cuda";
const ROCM: &str = "memory-rocm";
const NIXL: &str = "memory-nixl";
const TELEMETRY: &str = "memory-telemetry";
const ALLOC: &str = "memory-pool/alloc";
const STAGING: &str = "memory-pool/staging";
const BLOCKS: &str = "memory-pool/blocks";
const TIERS: &str = "memory-pool/tiers";
const CACHE: &str = "memory-pool/cache";
const INTEROP: &str = "memory-pool/interop";
const STACK: &str = "memory-pool/stack";
const REPLAY: &str = "memory-pool/replay";
const POOL_FRONT: &str = "memory-pool";
const CORE: &[&str] = &[HANDLES, TENSOR];
const ALL_PUBLIC: &[&str] = &[
    CORE_FRONT, POOL_FRONT, HOST, NUMA, DISK, CUDA, ROCM, NIXL, TELEMETRY,
];

/// From the bottom up. A crate may be listed before it exists.
const LAYERS: &[Layer] = &[
    layer(CONTRACT, &[]),
    layer(HANDLES, &[CONTRACT]),
    layer(TENSOR, &[HANDLES]),
    layer(CONFORMANCE, &[HANDLES]),
    layer(CORE_FRONT, &[CONTRACT, HANDLES, TENSOR, CONFORMANCE]),
    layer(OS, CORE),
    layer(GPU, &[OS]),
    layer(HOST, &[OS]),
    layer(NUMA, &[OS]),
    layer(DISK, &[OS]),
    layer(CUDA, &[GPU]),
    layer(ROCM, &[GPU]),
    layer(NIXL, CORE),
    Layer {
        optional: &[HOST, NUMA, DISK, CUDA, ROCM],
        ..layer(TELEMETRY, &[OS])
    },
    layer(ALLOC, &[OS]),
    layer(STAGING, CORE),
    layer(BLOCKS, &[OS, STAGING]),
    layer(TIERS, &[ALLOC, BLOCKS, STAGING]),
    layer(CACHE, &[TIERS, DISK]),
    layer(INTEROP, &[OS]),
    layer(STACK, &[HOST, NUMA, DISK, CUDA, ROCM, TELEMETRY, TIERS]),
    layer(REPLAY, &[CORE_FRONT, NIXL, STACK, CACHE, INTEROP]),
    Layer {
        optional: &[HOST, NUMA, DISK, CUDA, ROCM, TELEMETRY, STACK],
        ..layer(
            POOL_FRONT,
            &[ALLOC, STAGING, BLOCKS, TIERS, CACHE, INTEROP, REPLAY],
        )
    },
    layer("integrations/c", ALL_PUBLIC),
    layer("integrations/python", ALL_PUBLIC),
    layer("integrations/datafusion", ALL_PUBLIC),
];

/// What only a binary needs. No default build may pull it in, but for the body of `memory-replay`.
const FOR_BINARIES: [&str; 2] = ["clap", "indicatif"];
/// What only a system library needs, and so no default build may pull in.
const NEVER_BY_DEFAULT: [&str; 5] = [
    "cc",
    "bindgen",
    "nixl-sys",
    "libnuma-sys",
    "hip-runtime-sys",
];
/// A program that needs only `Pool` depends on these, and must build no tensors.
const WITHOUT_TENSORS: [&str; 2] = [ALLOC, HOST];

/// The package in a folder. `memory-core` is another project's name on the public registry.
fn package_in(folder: &str) -> String {
    match folder {
        CORE_FRONT => "memory-core-traits".into(),
        _ => folder.replace('/', "-"),
    }
}

fn find(folder: &str) -> Option<&'static Layer> {
    LAYERS.iter().find(|layer| layer.folder == folder)
}

fn reaches(edges: &[&str], to: &str) -> bool {
    let leads_there =
        |edge: &&str| *edge == to || find(edge).is_some_and(|next| reaches(next.edges, to));
    edges.iter().any(leads_there)
}

fn allows(from: &Layer, to: &str, is_optional: bool) -> bool {
    let is_plain_edge = reaches(from.edges, to) && !from.optional.contains(&to);
    is_plain_edge || is_optional && reaches(from.optional, to)
}

/// Checks every package, and reports all that is wrong at once.
pub fn check(published: &[Value], workspace: &Path) -> Result<()> {
    let mut faults = BTreeSet::new();
    for package in published {
        let name = packages::name(package);
        let folder = packages::folder(package, workspace)?.to_string_lossy();
        let Some(layer) = find(&folder) else {
            faults.insert(format!("{folder} is not among the layers in {}", file!()));
            continue;
        };
        if folder.starts_with("memory-") && name != package_in(&folder) {
            faults.insert(format!(
                "the package in {folder} must be named {}",
                package_in(&folder)
            ));
        }
        for dependency in packages::dependencies(package) {
            let to = packages::name(dependency);
            let is_allowed = match LAYERS.iter().find(|layer| package_in(layer.folder) == to) {
                Some(to) => allows(layer, to.folder, dependency["optional"] == true),
                None => dependency["path"].is_null(),
            };
            faults.extend(
                (!is_allowed).then(|| format!("{name} may not depend on {to} in this way")),
            );
        }
        // What an integration builds is up to the library that it serves.
        if folder.starts_with("integrations/") {
            continue;
        }
        let tree = shell::output(
            shell::cargo(&format!(
                "tree --package {name} --edges normal,build --prefix none"
            ))
            .current_dir(workspace),
        )?;
        for built in tree.lines().filter_map(|line| line.split(' ').next()) {
            if NEVER_BY_DEFAULT.contains(&built)
                || FOR_BINARIES.contains(&built) && layer.folder != REPLAY
                || WITHOUT_TENSORS.contains(&layer.folder) && built == package_in(TENSOR)
            {
                faults.insert(format!("the default build of {name} pulls in {built}"));
            }
        }
    }
    ensure!(
        faults.is_empty(),
        "the layers do not hold:\n{}",
        Vec::from_iter(faults).join("\n")
    );
    println!("the dependency edges of {} crates hold", published.len());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edge_allows_the_edges_beyond_it() {
        for (from, to, is_optional) in [
            (CUDA, CONTRACT, false),
            (CACHE, STAGING, false),
            (TELEMETRY, CUDA, true),
            (POOL_FRONT, CORE_FRONT, false),
        ] {
            assert!(
                allows(find(from).unwrap(), to, is_optional),
                "{from} -> {to}"
            );
        }
    }

    #[test]
    fn edges_that_break_the_layering_are_refused() {
        for (from, to, is_optional) in [
            (CONTRACT, HANDLES, true),
            (TENSOR, CORE_FRONT, false),
            (HOST, CORE_FRONT, false),
            (NIXL, OS, false),
            (CUDA, NUMA, true),
            (ALLOC, TIERS, true),
            (REPLAY, POOL_FRONT, true),
            (POOL_FRONT, CUDA, false),
            (TELEMETRY, GPU, false),
        ] {
            assert!(
                !allows(find(from).unwrap(), to, is_optional),
                "{from} -> {to}"
            );
        }
    }

    #[test]
    fn every_edge_leads_down_so_nothing_beneath_a_front_depends_on_it() {
        for (index, layer) in LAYERS.iter().enumerate() {
            for edge in layer.edges.iter().chain(layer.optional) {
                assert!(
                    LAYERS[..index].iter().any(|below| below.folder == *edge),
                    "{} -> {edge}",
                    layer.folder
                );
            }
        }
    }
}
