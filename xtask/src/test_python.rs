//! `cargo xtask test-python`: the Python package's checks and tests.

use anyhow::Result;

use crate::python::{self, Environment};
use crate::shell;

pub fn run() -> Result<()> {
    let tools = Environment::tools()?;
    tools.install_hetmem("dev")?;
    shell::run((tools.python().current_dir(python::package())).args(["-m", "pytest", "-q"]))
}
