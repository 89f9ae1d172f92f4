//! Locking a pool's tables for a request or a free that may belong to a graph capture.

use crate::Stream;
use crate::internal::spin::{Guard, SpinLock};

use super::FreeLists;
use super::scope::find_members;

/// Locks `tables`, which then know which of `streams` are part of a running capture.
#[inline]
pub fn lock_for<'a, T: FreeLists>(tables: &'a SpinLock<T>, streams: &[Stream]) -> Guard<'a, T> {
    let mut guard = tables.lock();
    if streams.is_empty() || !guard.pending().is_capturing() {
        return guard;
    }
    // Finding out asks the driver.
    drop(guard);
    find_members(tables, streams);
    tables.lock()
}
