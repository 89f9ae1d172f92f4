//! Prints `hetmem.h` as the source now has it.

use std::path::Path;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(package.join("cbindgen.toml"))?)
        .with_src(package.join("src/lib.rs"))
        .generate()?
        .write(std::io::stdout());
    Ok(())
}
