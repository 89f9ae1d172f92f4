//! Host memory on this machine's kernel. Reserved huge pages and cgroup limits are tested in the
//! guest of `cargo xtask test-numa`.
#![allow(unsafe_code)]

mod allocation;
mod kernel;
mod locking;
mod storage;
mod virtual_memory;
