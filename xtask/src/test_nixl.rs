//! `cargo xtask test-nixl`: transfers between two processes through the real NIXL, on loopback.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{fetch, shell};

const NIXL: &str = "nixl-cu12==1.5.1";
/// The last release that reports failed file I/O as a success.
const OLD_NIXL: &str = "nixl-cu12==1.4.1";
const LIBCLANG: &str = "libclang==18.1.1";

/// The variables that building `nixl-sys` needs, after fetching what they point to.
pub fn environment() -> Result<Vec<(String, OsString)>> {
    let headers = shell::output(Command::new("g++").arg("-print-file-name=include"))
        .context("building nixl-sys needs g++")?;
    let libclang = fetch::wheel(LIBCLANG)?.join("libclang-18.1.1.data/platlib/clang/native");
    Ok(vec![
        ("LIBCLANG_PATH".into(), libclang.into()),
        // The wheel lacks the compiler's own headers, such as stddef.h.
        (
            "BINDGEN_EXTRA_CLANG_ARGS".into(),
            format!("-I{}", headers.trim()).into(),
        ),
    ])
}

pub fn run() -> Result<()> {
    let build = environment()?;
    let cargo = |nixl: &str, task: &str, rest: &str| {
        let libraries = fetch::wheel(nixl)?.join(".nixl_cu12.mesonpy.libs");
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let inherited = inherited.iter().flat_map(env::split_paths);
        let search_path = env::join_paths([libraries].into_iter().chain(inherited))?;
        let args = format!("{task} --package memory-nixl --features nixl-sys-1 {rest}");
        shell::run(
            shell::cargo(&args)
                .envs(build.iter().cloned())
                .env("LD_LIBRARY_PATH", &search_path)
                // The wheel's InfiniBand modules load the system's libnl, where there is one,
                // beside their own, and the two crash each other at exit.
                .env("UCX_MODULES", "^ib")
                .env("UCX_TLS", "tcp")
                .env("UCX_NET_DEVICES", "lo"),
        )
    };
    cargo(
        NIXL,
        "test",
        "--tests -- --include-ignored --skip an_old_library",
    )?;
    cargo(NIXL, "test", "--doc")?;
    cargo(NIXL, "run", "--example kv_handoff")?;
    cargo(NIXL, "run", "--example remote_prefix")?;
    // Every test that uses a file has that word in its name.
    cargo(OLD_NIXL, "test", "--test agent -- --ignored --skip file")?;
    cargo(OLD_NIXL, "test", "--test agent -- --ignored an_old_library")?;
    println!("test-nixl: passed with {NIXL} and {OLD_NIXL}, over TCP on the loopback interface");
    Ok(())
}
