//! `cargo xtask test-torch`: real PyTorch on our allocator.

pub mod environment;

use anyhow::Result;

use crate::shell;

pub fn run() -> Result<()> {
    let environment = environment::with_stand_ins("torch", &["pytest==9.2.0"])?;
    let check = "import torch; assert (torch.ones(2, 2) @ torch.ones(2, 2)).sum() == 8";
    shell::run(environment.python().args(["-c", check]))
}
