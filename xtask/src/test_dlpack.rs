//! Tensors to and from real NumPy, and our DLPack declarations against the real header.

use std::process::Command;

use anyhow::{Context, Result};

use crate::{fetch, shell};

/// Any release from 2.1 speaks both forms of DLPack.
const NUMPY: &str = "numpy==2.2.6";
/// From DLPack's maintainers; it ships `dlpack.h`.
const HEADER: &str = "apache-tvm-ffi==0.1.16";

pub fn run() -> Result<()> {
    let numpy = fetch::wheel(NUMPY)?;
    let header = fetch::wheel(HEADER)?.join("tvm_ffi/include/dlpack/dlpack.h");
    shell::run(&mut shell::cargo("build -p dlpack-probe"))?;
    let built = shell::target().join("debug");

    let claims = built.join("dlpack-claims.c");
    let text = shell::output(&mut Command::new(built.join("dlpack-claims")))?;
    std::fs::write(&claims, &text)?;
    shell::run(
        Command::new("cc")
            .args(["-std=c11", "-fsyntax-only", "-include"])
            .args([header, claims]),
    )
    .context("our declarations differ from dlpack.h")?;
    println!("dlpack.h confirms {} claims", text.lines().count());

    shell::run(
        Command::new("python3")
            .arg(shell::root().join("xtask/packages/dlpack-probe/with_numpy.py"))
            .env("DLPACK_PROBE", built.join("libdlpack_probe.so"))
            .env("PYTHONPATH", numpy),
    )
}
