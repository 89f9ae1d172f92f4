//! Keeping a panic in other code, such as a `tracing` subscriber, out of the allocators.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `call`, which can reach a user's log subscriber, waker or destructor, where unwinding would
/// lose track of memory or of other waiters. A panic ends here, after the panic hook has reported it.
pub fn contain_panic(call: impl FnOnce()) {
    // The payload's own destructor could panic too.
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(mem::forget);
}
