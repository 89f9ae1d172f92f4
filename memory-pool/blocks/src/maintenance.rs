//! The guard that lets one thread at a time grow a pool, shrink it or move its blocks.

use std::cell::Cell;
use std::mem;

use memory_core_handles::Deadline;
use memory_core_handles::internal::Backoff;
use memory_core_handles::internal::spin::SpinLock;

use super::table::Table;

thread_local! {
    /// How many maintenance guards this thread holds, over all pools.
    static HELD: Cell<usize> = const { Cell::new(0) };
}

/// While it is held, a thread that finds too few blocks waits for the outcome; taking and freeing
/// blocks go on.
pub(super) struct MaintenanceGuard<'a, C>(&'a SpinLock<Table<C>>);

impl<'a, C> MaintenanceGuard<'a, C> {
    pub(super) fn try_take(table: &'a SpinLock<Table<C>>) -> Option<Self> {
        let was_busy = mem::replace(&mut table.lock().in_maintenance, true);
        (!was_busy).then(|| {
            HELD.set(HELD.get() + 1);
            Self(table)
        })
    }

    /// Waits for the guard until `deadline`, unless [`may_wait`] forbids that.
    pub(super) fn take(table: &'a SpinLock<Table<C>>, deadline: Deadline) -> Option<Self> {
        let mut backoff = Backoff::new();
        loop {
            match Self::try_take(table) {
                None if may_wait() && backoff.pause(deadline) => {}
                guard => return guard,
            }
        }
    }
}

impl<C> Drop for MaintenanceGuard<'_, C> {
    fn drop(&mut self) {
        self.0.lock().in_maintenance = false;
        HELD.set(HELD.get() - 1);
    }
}

/// Whether this thread may wait for a guard. A pool that grows runs users' code, such as a
/// `Reclaim`. If that code waited, it could be waiting for its own caller, or for a thread that
/// waits for its caller.
pub(super) fn may_wait() -> bool {
    HELD.get() == 0
}
