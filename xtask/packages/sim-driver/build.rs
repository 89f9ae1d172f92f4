//! How the library is linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Keeps the library, and so its state, in the process when a caller unloads it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // A symbol is hidden by spoiling its name in a copy of the library. A call of our own that went
    // by that name, because it was not inlined, would stop the copy from loading.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
