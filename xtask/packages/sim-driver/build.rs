//! Names the library as the driver is named, and keeps its state when a caller unloads it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so,-z,nodelete");
}
