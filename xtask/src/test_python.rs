//! `cargo xtask test-python`: the Python package's checks and tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use sim_harness::Machine;

use crate::python::{self, Environment};
use crate::shell;
use crate::test_torch::environment::with_stand_ins;

const TRANSFORMERS: &str = "transformers==5.27.1";

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, default_value_t = Check::Package)]
    check: Check,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Check {
    /// Style, types, stubs, the tests with simulated GPUs, and the manual's examples
    Package,
    /// NumPy's own tests for its core, with and without our allocator
    Numpy,
    /// distilgpt2 with its key-value blocks in a prefix cache, across restarts
    Model,
    /// `pip install` from a wheel and from the last commit's git URL, outside the checkout
    Install,
}

pub fn run(args: &Args) -> Result<()> {
    match args.check {
        Check::Package => check_package(),
        Check::Numpy => run_script(&Environment::tools()?, "release", "numpy_suite.py"),
        Check::Model => {
            let environment = with_stand_ins("transformers", &[TRANSFORMERS])?;
            run_script(&environment, "dev", "model_restart.py")
        }
        Check::Install => check_installs(),
    }
}

fn run_script(environment: &Environment, profile: &str, name: &str) -> Result<()> {
    environment.install_hetmem(profile)?;
    let script = python::package().join("tests").join(name);
    shell::run(environment.python().arg(script))
}

fn check_package() -> Result<()> {
    let tools = Environment::tools()?;
    let module = |arguments: &str| -> Command {
        let mut command = tools.python();
        command.current_dir(python::package());
        command.env("MYPY_CACHE_DIR", shell::target().join("mypy"));
        command.arg("-m").args(arguments.split(' '));
        command
    };
    for task in ["ruff check", "ruff format --check"] {
        let options = ["--quiet", "--no-cache", "--config", "pyproject.toml"];
        shell::run(module(task).args(options).arg(shell::root()))?;
    }
    shell::run(&mut module("mypy python/hetmem benches examples"))?;
    tools.install_hetmem("dev")?;
    shell::run(
        module("mypy.stubtest hetmem._native --ignore-unused-allowlist")
            .args(["--allowlist", "tests/stubtest_allowlist.txt"]),
    )?;

    let machine = Machine::new().nvidia(2).amd(1).install()?;
    let mut pytest = module("pytest -q -rs -p no:cacheprovider");
    shell::run(machine.apply(pytest.env("HETMEM_REQUIRE_GPUS", "1")))?;
    let violations = machine.take_report()?.violations.join("\n");
    ensure!(
        violations.is_empty(),
        "the simulated driver says:\n{violations}"
    );

    let scratch = tempfile::tempdir()?;
    run_examples(&tools, "README.md", scratch.path())?;
    run_examples(&tools, "docs/python.md", scratch.path())?;
    println!("The Python package passed. Its GPU cases ran on the simulated driver.");
    Ok(())
}

fn check_installs() -> Result<()> {
    let wheel = python::build_wheel("release")?.display().to_string();
    let root = shell::root().display();
    let url = format!("git+file://{root}#subdirectory=integrations/python");
    for source in [wheel, url] {
        let outside = tempfile::tempdir()?;
        let environment = Environment::empty(&outside.path().join("venv"))?;
        let mut install = environment.pip_install();
        install.current_dir(&outside).env_remove("CARGO_TARGET_DIR");
        shell::run(install.args(["--no-cache-dir", &source, "numpy"]))?;
        run_examples(&environment, "README.md", outside.path())?;
        println!("The README's example runs after `pip install {source}`.");
    }
    Ok(())
}

/// Runs each block of Python on a page that needs no PyTorch, in `folder`.
fn run_examples(environment: &Environment, page: &str, folder: &Path) -> Result<()> {
    let text = fs::read_to_string(shell::root().join(page))?;
    let blocks = text.split("```python\n").skip(1);
    let blocks = blocks.filter_map(|rest| Some(rest.split_once("```")?.0));
    let examples: Vec<_> = blocks.filter(|code| !code.contains("torch")).collect();
    ensure!(!examples.is_empty(), "{page} has no example in Python");
    examples.into_iter().try_for_each(|code| {
        shell::run(
            environment
                .python()
                .current_dir(folder)
                .args(["-I", "-c", code]),
        )
    })
}
