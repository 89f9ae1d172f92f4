//! `cargo xtask bench-python`: allocating from Python, beside NumPy's own allocator.

use anyhow::Result;

use crate::python::{self, Environment};
use crate::shell;

pub fn run() -> Result<()> {
    let tools = Environment::tools()?;
    tools.install_hetmem("release")?;
    shell::run(
        tools
            .python()
            .arg(python::package().join("benches/alloc.py")),
    )
}
