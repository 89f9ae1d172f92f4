//! `cargo xtask test`: every test that needs only Rust and a C linker.

use anyhow::Result;

use crate::shell;

/// Every feature that builds with no system library.
pub const FEATURES: &str = "memory-pool/cli,memory-pool/allocator-api2,memory-pool/bytes,\
    memory-telemetry/cli,memory-cuda/cudarc-0_19,memory-disk/safetensors";

const EXAMPLES: [&str; 3] = ["tokio_server", "paged_kv_cache", "external_sort"];

pub fn run() -> Result<()> {
    // The same packages and features each time, so that nothing is built twice.
    let cargo = |task: &str| shell::cargo(&format!("{task} --workspace --features {FEATURES}"));
    shell::run(&mut cargo("test --no-fail-fast"))?;
    for (name, example) in shell::executables(&mut cargo("build --examples"))? {
        if EXAMPLES.contains(&name.as_str()) {
            println!("Running the example {name}");
            shell::run(&mut std::process::Command::new(example))?;
        }
    }
    Ok(())
}
