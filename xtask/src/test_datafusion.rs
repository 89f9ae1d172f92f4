//! `cargo xtask test-datafusion`: DataFusion's own operators under a budget.

use anyhow::Result;

use crate::shell;

pub fn run() -> Result<()> {
    shell::run(
        shell::cargo("test --locked -- --nocapture")
            .current_dir(shell::root().join("integrations/datafusion"))
            .env("CARGO_TARGET_DIR", shell::target().join("datafusion")),
    )
}
