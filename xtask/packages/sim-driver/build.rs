//! Binds the library's calls to its own entry points when it is linked.
//!
//! A symbol is hidden by spoiling its name in a copy of the library. A call that went by that name,
//! because it was not inlined, would stop the copy from loading.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
}
