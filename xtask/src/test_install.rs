//! `cargo xtask test-install`: the crates as a user gets them, from packages and from git.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sim_harness::Machine;

use crate::{packages, shell};

/// Each backend crate, and an expression that uses it with no other crate of ours in sight. The
/// GPU crates pass by giving a block or by saying that there is no driver.
const ALONE: [(&str, &str); 5] = [
    (
        "memory-host",
        "Ok::<_, Error>(memory_host::HostBackend::new())",
    ),
    (
        "memory-disk",
        "memory_disk::DiskBackend::new(std::env::temp_dir())",
    ),
    ("memory-numa", "memory_numa::NumaBackend::on_node(0)"),
    ("memory-cuda", "memory_cuda::CudaBackend::device(0)"),
    ("memory-rocm", "memory_rocm::RocmBackend::device(0)"),
];

/// How an application might hold cudarc: our version linked its own way, and an older version.
const OWN_CUDARC: [&str; 2] = [
    r#"{ version = "0.19", default-features = false, features = ["std", "driver", "cuda-12080", "dynamic-linking"] }"#,
    r#"{ version = "0.17", default-features = false, features = ["std", "driver", "cuda-12060", "dynamic-loading"] }"#,
];

const BINARIES: [(&str, &str); 2] = [
    ("memory-pool", "memory-replay"),
    ("memory-telemetry", "memory-probe"),
];

/// Where a user's project gets our crates.
enum Source {
    /// The unpacked output of `cargo package`, standing in for the registry.
    Packages(PathBuf),
    /// The checkout's last commit.
    Git(String),
}

/// A scratch folder outside the checkout.
struct Site {
    folder: PathBuf,
    ours: Vec<(String, String)>,
}

impl Drop for Site {
    fn drop(&mut self) {
        // A folder that is left behind does no harm.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

pub fn run() -> Result<()> {
    let named = |package: &Value| {
        (
            packages::name(package).into(),
            package["version"].as_str().unwrap_or_default().into(),
        )
    };
    let site = Site {
        folder: env::temp_dir().join(format!("memory-install-{}", process::id())),
        ours: packages::published(shell::root())?
            .iter()
            .map(named)
            .collect(),
    };
    site.run_readme_on_gpus()?;
    let packages = site.package()?;
    let url = format!("file://{}", shell::root().display());
    for source in [&packages, &Source::Git(url.clone())] {
        site.run_outside_project(source)?;
    }
    site.install_binaries(&url)?;
    site.use_each_backend_alone(&packages)?;
    site.use_the_pool_alone(&packages)?;
    site.bring_own_cudarc(&packages)?;
    println!("test-install passed");
    Ok(())
}

impl Site {
    /// Cargo in `project`, with a build folder that outlives the site.
    fn cargo(&self, args: &str, project: &Path) -> Command {
        let mut command = shell::cargo(args);
        command
            .current_dir(project)
            .env("CARGO_TARGET_DIR", shell::target().join("install"));
        command
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .env("CARGO_INCREMENTAL", "0");
        command
    }

    fn package(&self) -> Result<Source> {
        let mut package =
            shell::cargo("package --quiet --no-verify --allow-dirty --exclude-lockfile");
        shell::run(package.args(self.ours.iter().flat_map(|(name, _)| ["--package", name])))?;
        let unpacked = self.folder.join("packages");
        for (name, version) in &self.ours {
            let (archive, folder) = (
                shell::target().join(format!("package/{name}-{version}.crate")),
                unpacked.join(name),
            );
            fs::create_dir_all(&folder)?;
            shell::run(
                Command::new("tar")
                    .args(["-m", "--strip-components=1", "-xzf"])
                    .arg(archive)
                    .arg("-C")
                    .arg(folder),
            )?;
        }
        Ok(Source::Packages(unpacked))
    }

    /// Writes a project that depends on `wanted`, each a crate of ours with its features, and
    /// checks that every crate of ours in it comes from `source`. The public registry has unrelated
    /// crates with some of our names.
    fn project(
        &self,
        source: &Source,
        wanted: &[(&str, &str)],
        others: &str,
    ) -> Result<(PathBuf, Vec<String>)> {
        let mut manifest = format!(
            "[package]\nname = \"user\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n{others}\n"
        );
        for (name, features) in wanted {
            let origin = match source {
                Source::Packages(_) => format!("version = {:?}", self.ours[0].1),
                Source::Git(url) => format!("git = {url:?}"),
            };
            writeln!(manifest, "{name} = {{ {origin}, features = [{features}] }}")?;
        }
        if let Source::Packages(folder) = source {
            manifest.push_str("[patch.crates-io]\n");
            for (name, _) in &self.ours {
                writeln!(manifest, "{name} = {{ path = {:?} }}", folder.join(name))?;
            }
        }
        let project = self.folder.join("user");
        if project.exists() {
            fs::remove_dir_all(&project)?;
        }
        fs::create_dir_all(project.join("src"))?;
        fs::write(project.join("Cargo.toml"), manifest)?;
        fs::write(project.join("src/main.rs"), "fn main() {}")?;

        let metadata: Value = serde_json::from_str(&shell::output(
            &mut self.cargo("metadata --quiet --format-version 1", &project),
        )?)?;
        let all = metadata["packages"].as_array().context("no packages")?;
        let ours: Vec<&Value> = all
            .iter()
            .filter(|package| packages::name(package).starts_with("memory-"))
            .collect();
        ensure!(
            ours.len() >= wanted.len(),
            "our crates are missing from the project"
        );
        for package in ours {
            let text = |field: &str| package[field].as_str().unwrap_or_default();
            let is_ours = match source {
                Source::Packages(folder) => Path::new(text("manifest_path")).starts_with(folder),
                Source::Git(url) => text("source").starts_with(&format!("git+{url}")),
            };
            ensure!(is_ours, "{} came from {}", text("name"), text("id"));
        }
        Ok((
            project,
            all.iter()
                .map(|package| packages::name(package).into())
                .collect(),
        ))
    }

    fn run_outside_project(&self, source: &Source) -> Result<()> {
        let wanted = [
            ("memory-core-contract", ""),
            ("memory-core-traits", r#""conformance""#),
            ("memory-disk", ""),
            ("memory-host", ""),
            ("memory-pool", ""),
            ("memory-telemetry", ""),
        ];
        let (project, _) = self.project(source, &wanted, "")?;
        for file in fs::read_dir(shell::root().join("xtask/standalone/outside/src"))? {
            let file = file?;
            fs::write(
                project.join("src").join(file.file_name()),
                fs::read(file.path())?,
            )?;
        }
        shell::run(&mut self.cargo("run --quiet", &project))
    }

    /// Runs the README's GPU example, with only the dependencies listed above it, on the simulated
    /// driver. Inside the workspace it would get every feature that any package turns on.
    fn run_readme_on_gpus(&self) -> Result<()> {
        let readme = fs::read_to_string(shell::root().join("README.md"))?;
        let blocks: Vec<(&str, &str)> = (readme.split("```").skip(1).step_by(2))
            .filter_map(|block| block.split_once('\n'))
            .collect();
        let example = (blocks.iter())
            .position(|(_, code)| code.contains("use memory_cuda"))
            .context("the README has no GPU example")?;
        let (_, dependencies) = (blocks[..example].iter())
            .rfind(|(language, _)| *language == "toml")
            .context("the README lists no dependencies")?;
        let project = self.folder.join("readme");
        fs::create_dir_all(project.join("src"))?;
        let manifest = format!(
            "[package]\nname = \"readme\"\nedition = \"2024\"\n[workspace]\n{}",
            dependencies.replace("CLONE", &shell::root().to_string_lossy())
        );
        fs::write(project.join("Cargo.toml"), manifest)?;
        fs::write(project.join("src/main.rs"), blocks[example].1)?;

        let installation = Machine::new().install()?;
        shell::run(installation.apply(&mut self.cargo("run --quiet", &project)))?;
        let report = installation.take_report()?;
        ensure!(
            report.violations.is_empty() && report.leaks.is_empty(),
            "the README's GPU example made the simulated driver report {report:?}"
        );
        println!("the README's GPU example runs on the simulated driver");
        Ok(())
    }

    fn install_binaries(&self, url: &str) -> Result<()> {
        let root = self.folder.join("installed");
        for (package, binary) in BINARIES {
            let mut install = self.cargo(
                &format!("install --quiet --debug --features cli {package}"),
                &self.folder,
            );
            shell::run(install.args(["--git", url, "--root"]).arg(&root))?;
            let help = shell::output(Command::new(root.join("bin").join(binary)).arg("--help"))?;
            ensure!(help.contains("--json"), "{binary} gave no help");
            println!("cargo install gave {binary}");
        }
        Ok(())
    }

    fn use_each_backend_alone(&self, source: &Source) -> Result<()> {
        for (name, backend) in ALONE {
            let (project, tree) = self.project(source, &[(name, "")], "")?;
            let for_gpus = |package: &String| {
                ["gpu", "cuda", "rocm", "hip", "nvml", "libloading"]
                    .iter()
                    .any(|word| package.contains(word))
            };
            let is_gpu = name == "memory-cuda" || name == "memory-rocm";
            ensure!(
                is_gpu || !tree.iter().any(for_gpus),
                "{name} pulls in GPU crates: {tree:?}"
            );
            let program = format!(
                r#"use {library}::prelude::*;
                fn main() -> Result<(), Error> {{
                    let backend = match {backend} {{
                        Err(error) if {is_gpu} && error.kind() == ErrorKind::Unavailable => return Ok(println!("{name} alone says: {{error}}")),
                        backend => backend?,
                    }};
                    let (mut block, mut found) = (Memory::new(backend).alloc(4096)?, [0u8; 3]);
                    block.write_at(100, &[1u8, 2, 3])?;
                    block.read_at(100, &mut found)?;
                    assert_eq!(found, [1, 2, 3]);
                    Ok(println!("{name} works alone"))
                }}"#,
                library = name.replace('-', "_"),
            );
            fs::write(project.join("src/main.rs"), program)?;
            shell::run(&mut self.cargo("run --quiet", &project))?;
        }
        Ok(())
    }

    fn use_the_pool_alone(&self, source: &Source) -> Result<()> {
        let wanted = [("memory-pool-alloc", ""), ("memory-host", "")];
        let (project, tree) = self.project(source, &wanted, "")?;
        let needless = ["tiers", "tensor", "blocks", "gpu", "cuda", "rocm"];
        let is_needless = |package: &String| needless.iter().any(|word| package.contains(word));
        ensure!(
            !tree.iter().any(is_needless),
            "a program that needs only a pool builds {tree:?}"
        );
        let program = r#"use memory_pool_alloc::{Pool, prelude::*};
            fn main() -> Result<(), Error> {
                let pool = Memory::new(Pool::new(memory_host::HostBackend::new())?);
                pool.alloc(4096)?.fill_bytes(1)?;
                Ok(println!("memory-pool-alloc works with one backend alone"))
            }"#;
        fs::write(project.join("src/main.rs"), program)?;
        shell::run(&mut self.cargo("run --quiet", &project))
    }

    fn bring_own_cudarc(&self, source: &Source) -> Result<()> {
        for cudarc in OWN_CUDARC {
            let (project, _) = self.project(
                source,
                &[("memory-cuda", r#""cudarc-0_19""#)],
                &format!("cudarc = {cudarc}"),
            )?;
            shell::run(&mut self.cargo("check --quiet", &project))?;
            println!("compiles beside cudarc = {cudarc}");
        }
        Ok(())
    }
}
