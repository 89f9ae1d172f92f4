//! The C library. `include/hetmem.h` is generated from these files, comments included, and its
//! opening lines give the rules that every function shares.
//!
//! A pointer argument is an `Option` of a reference or a box, so the caller vouches that it is null
//! or valid. Only text and raw memory need `unsafe` here.
#![allow(
    clippy::missing_safety_doc,
    reason = "the comments are the header's, and speak to C"
)]

mod arguments;
mod blocks;
mod budget;
mod copy;
mod pool;
mod status;
mod stream;

use std::ffi::c_char;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
