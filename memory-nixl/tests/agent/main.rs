//! The real agent, between processes on loopback. `cargo xtask test-nixl` provides the library.
#![allow(unsafe_code)]

mod failures;
mod files;
mod partner;
mod reconnecting;
mod transfers;
