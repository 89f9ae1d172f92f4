//! Keeping a panic in a user's code from stopping the tiers' work.

use std::panic::{AssertUnwindSafe, catch_unwind};

use memory_core_handles::{Error, ErrorKind, Result};

/// Turns a panic of a backend, a stream or a log subscriber into an error, so that the work that
/// others are waiting for still ends.
pub(super) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let detail = "a backend panicked";
        Err(Error::new(ErrorKind::Device, "use a tier", detail))
    })
}
