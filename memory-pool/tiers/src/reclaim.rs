//! Giving memory back when a budget beneath a tier asks for it.

use std::sync::Weak;
use std::time::Duration;

use memory_core_handles::internal::wait::{UPSTREAM_POLL, WaitQueue, poll_again};
use memory_core_handles::internal::{ByteSize, contain_panic};
use memory_core_handles::{Deadline, Reclaim};

use super::engine::{self, Engine};

/// Two stacks of tiers that ask each other for memory must not wait for each other for ever.
const MAX_WAIT: Duration = Duration::from_secs(10);
const LINE: usize = 0;

/// Shrinks one tier.
pub(super) struct Reclaimer {
    engine: Weak<Engine>,
    tier: usize,
    /// The requests for which it gave too little.
    waiters: WaitQueue,
}

impl Reclaimer {
    pub(super) fn new(engine: Weak<Engine>, tier: usize) -> Self {
        let waiters = WaitQueue::new();
        Self {
            engine,
            tier,
            waiters,
        }
    }

    /// Has the tier give back up to `bytes` as pins end, for as long as the asking request waits.
    fn owe(&self, engine: &Engine, bytes: usize) {
        if engine
            .lock()
            .is_ok_and(|it| it.state.tiers[self.tier].pinned > 0)
        {
            self.waiters.join_from_reclaim(LINE);
            (self.waiters).guard_place(LINE, || Debt::new(self, bytes));
            // Nobody wakes this queue, and a buffer can also come free with no pin ending.
            poll_again(UPSTREAM_POLL);
        }
    }
}

/// Bytes that a tier owes to one request, until this is dropped.
struct Debt {
    engine: Weak<Engine>,
    tier: usize,
    bytes: usize,
}

impl Debt {
    fn new(of: &Reclaimer, bytes: usize) -> Self {
        let (engine, tier) = (of.engine.clone(), of.tier);
        let debt = Self {
            engine,
            tier,
            bytes,
        };
        debt.apply(usize::wrapping_add);
        debt
    }

    fn apply(&self, change: fn(usize, usize) -> usize) {
        if let Some(engine) = self.engine.upgrade()
            && let Ok(mut guard) = engine.lock()
        {
            let owed = guard.owed(self.tier);
            *owed = change(*owed, self.bytes);
        }
    }
}

impl Drop for Debt {
    fn drop(&mut self) {
        self.apply(usize::wrapping_sub);
    }
}

impl Reclaim for Reclaimer {
    fn reclaim(&self, bytes: usize, deadline: Deadline) -> usize {
        let Some(engine) = self.engine.upgrade() else {
            return 0;
        };
        let released = engine::shrink(&engine, self.tier, bytes, deadline.min(MAX_WAIT.into()));
        if released < bytes && engine::growing_tier(&engine.backends) != Some(self.tier) {
            self.owe(&engine, bytes - released);
        }
        if released > 0 {
            let (tier, released) = (
                engine.backends.memories[self.tier].name(),
                ByteSize(released),
            );
            contain_panic(|| tracing::debug!(tier, %released, "gave memory back"));
        }
        released
    }

    fn idle_bytes(&self) -> usize {
        let idle = |engine: &Engine| {
            let guard = engine.lock().ok()?;
            let map = &guard.state.tiers[self.tier].map;
            Some(map.held() - map.used())
        };
        (self.engine.upgrade().as_deref().and_then(idle)).unwrap_or(0)
    }
}
