//! Keeping a panic in other code, such as a `tracing` subscriber, out of the allocators.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `log`, which emits an event or frees memory where unwinding would lose track of memory or
/// abort a destructor. A panic in it ends here, after the panic hook has reported it.
pub fn log_safely(log: impl FnOnce()) {
    // The payload's own destructor could panic too.
    catch_unwind(AssertUnwindSafe(log)).unwrap_or_else(mem::forget);
}
