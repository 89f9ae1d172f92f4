//! Giving memory back when a budget beneath a tier asks for it.

use std::sync::Weak;
use std::time::Duration;

use memory_core_handles::internal::{ByteSize, contain_panic};
use memory_core_handles::{Deadline, Reclaim};

use super::engine::{self, Engine};

/// Two stacks of tiers that ask each other for memory must not wait for each other for ever.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// Shrinks one tier.
pub(super) struct Reclaimer {
    pub(super) engine: Weak<Engine>,
    pub(super) tier: usize,
}

impl Reclaim for Reclaimer {
    fn reclaim(&self, bytes: usize, deadline: Deadline) -> usize {
        let Some(engine) = self.engine.upgrade() else {
            return 0;
        };
        let released = engine::shrink(&engine, self.tier, bytes, deadline.min(MAX_WAIT.into()));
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
