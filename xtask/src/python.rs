//! Virtual environments in the build folder, and the package `hetmem` built into them.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{fetch, shell};

const TOOLS: [&str; 6] = [
    "hypothesis==6.179.0",
    "maturin==1.17.1",
    "mypy==2.5.0",
    "numpy==2.4.6",
    "pytest==9.2.0",
    "ruff==0.17.8",
];

/// The folder of the package's source.
pub fn package() -> PathBuf {
    shell::root().join("integrations/python")
}

/// A virtual environment.
pub struct Environment(PathBuf);

impl Environment {
    /// An environment with nothing but pip, in `folder`.
    pub fn empty(folder: &Path) -> Result<Self> {
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(folder))
            .context("this task needs Python 3.11 or later, with its module `venv`")?;
        Ok(Self(folder.to_owned()))
    }

    /// An environment that is filled by `pip install ARGUMENTS` once, and kept.
    pub fn with(name: &str, arguments: &[&str]) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        arguments.hash(&mut hasher);
        let name = format!("{name}-{:08x}", hasher.finish() as u32);
        let fill = |folder: &Path| shell::run(Self::empty(folder)?.pip_install().args(arguments));
        fetch::once(&name, fill).map(Self)
    }

    /// The environment with NumPy and the tools that build, check and test the package.
    pub fn tools() -> Result<Self> {
        Self::with("python-tools", &TOOLS)
    }

    /// Its interpreter.
    pub fn python(&self) -> Command {
        let mut command = Command::new(self.0.join("bin/python"));
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }

    /// `pip install`, to which the caller adds what to install.
    pub fn pip_install(&self) -> Command {
        let mut command = self.python();
        command.args(["-m", "pip", "install", "--quiet"]);
        command.args(["--disable-pip-version-check", "--no-compile"]);
        command
    }

    /// Installs the package as it is now, built with a Cargo profile such as `dev`.
    pub fn install_hetmem(&self, profile: &str) -> Result<()> {
        let wheel = build_wheel(profile)?;
        let options = ["--force-reinstall", "--no-deps", "--no-index"];
        shell::run(self.pip_install().args(options).arg(wheel))
    }
}

/// Builds the package's wheel with a Cargo profile, and returns its path.
pub fn build_wheel(profile: &str) -> Result<PathBuf> {
    let folder = shell::target().join("wheels").join(profile);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let tools = Environment::tools()?;
    shell::run(
        Command::new(tools.0.join("bin/maturin"))
            .current_dir(package())
            .args(["build", "--locked", "--quiet", "--profile", profile])
            .args(["--compression-method", "stored", "--out"])
            .arg(&folder)
            .arg("--target-dir")
            .arg(shell::target()),
    )?;
    let wheel = fs::read_dir(&folder)?.next();
    Ok(wheel.context("maturin made no wheel")??.path())
}
