//! What the handles, buffers and pins of one stack of tiers share.

use std::sync::{Arc, Weak};

use memory_core_handles::internal::Backoff;
use memory_core_handles::{Deadline, Error, Reclaim, Result};

use super::PinOptions;
use super::engine::{Engine, is_in_callback};
use super::options::TierSet;
use super::reclaim::Reclaimer;

/// An engine, which ends when the last handle, buffer and pin is gone.
pub(super) struct Runtime {
    /// `None` only while it is dropped.
    engine: Option<Arc<Engine>>,
    /// The tiers in which a buffer can be pinned.
    pinnable: TierSet,
    /// The backends hold these weakly.
    _reclaimers: Vec<Arc<Reclaimer>>,
}

impl Runtime {
    pub(super) fn new(engine: Arc<Engine>, pinnable: TierSet) -> Self {
        let memories = engine.backends.memories.iter().enumerate();
        let reclaimers = memories.map(|(tier, memory)| {
            let engine = Arc::downgrade(&engine);
            let reclaimer = Arc::new(Reclaimer::new(engine, tier));
            (memory.backend).subscribe(Arc::downgrade(&reclaimer) as Weak<dyn Reclaim>);
            reclaimer
        });
        Self {
            _reclaimers: reclaimers.collect(),
            engine: Some(engine),
            pinnable,
        }
    }

    #[inline]
    pub(super) fn engine(&self) -> &Engine {
        self.engine.as_ref().expect("it is not being dropped")
    }

    /// The tiers of `options` in which a buffer can be pinned.
    pub(super) fn accepted(&self, options: &PinOptions) -> Result<TierSet> {
        let count = self.engine().backends.memories.len();
        let refuse = |detail: String| Error::invalid("choose tiers", detail);
        let named = options.tiers.filter(|set| set.is_within(count));
        let named = named.ok_or_else(|| refuse(format!("the last tier is {}", count - 1)))?;
        match named.and(self.pinnable) {
            TierSet::EMPTY => Err(refuse("name one that is not a disk below the top".into())),
            accepted => Ok(accepted),
        }
    }
}

impl Drop for Runtime {
    /// Waits for the jobs that are running, so that the backends have their memory when it returns.
    fn drop(&mut self) {
        let mut engine = self.engine.take().expect("it is dropped once");
        if engine.lock().map(|mut guard| guard.stop()).is_err() {
            // In a forked child the memory is the parent's.
            return std::mem::forget(engine);
        }
        // In a callback this thread may be one of those jobs. The last of them then frees it all.
        let mut backoff = Backoff::new();
        while !is_in_callback()
            && let Err(shared) = Arc::try_unwrap(engine)
        {
            engine = shared;
            backoff.pause(Deadline::NEVER);
        }
    }
}
