//! What a lease and its views share, and how it goes back to the cache.

use std::collections::BTreeSet;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};

use memory_core_handles::internal::{after_graphs, contain_panic, lock, record_all};
use memory_core_handles::{Fence, Result, StreamSet};

use crate::engine::{Deferred, Engine};
use crate::state::Held;
use crate::storage::Storage;

/// Slots of the top tier. They go back when it is dropped and its streams have finished with them,
/// so the cache never has to wait for a stream before it copies or reuses a slot.
pub(crate) struct Hold {
    pub(crate) engine: Arc<Engine>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) blocks: Mutex<Vec<Held>>,
    pub(crate) streams: StreamSet,
    /// The position and the first layer of each writable view, and the layer after its last.
    pub(crate) writers: Mutex<BTreeSet<(usize, usize, usize)>>,
}

impl Hold {
    pub(crate) fn new(engine: Arc<Engine>, storage: Arc<Storage>) -> Self {
        Self {
            engine,
            storage,
            blocks: Mutex::default(),
            streams: StreamSet::new(),
            writers: Mutex::default(),
        }
    }

    /// Publishes the blocks from `from` on. Others can use them once the streams have passed here.
    pub(crate) fn publish(&self, keys: &[u128], from: usize) -> Result<()> {
        let mut streams = Vec::new();
        let span = self.storage.tiers[0].span();
        span.with_streams(Some(&self.streams))
            .collect_streams(&mut streams);
        let fence = Fence::all(record_all(&streams)?);
        let is_deferred = !streams.is_empty();
        let ids = self
            .engine
            .update(|planner| planner.publish(keys, &mut lock(&self.blocks), from, is_deferred))?;
        if !ids.is_empty() {
            self.engine.defer(fence, Deferred::Publication(ids));
        }
        Ok(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.engine.check_owner().is_err() {
            // The memory and the store's lock are the parent's.
            return mem::forget((self.engine.clone(), self.storage.clone()));
        }
        let blocks = mem::take(
            self.blocks
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner),
        );
        let streams = self.streams.take();
        if streams.is_empty() {
            return drop(self.engine.update(|planner| planner.release(&blocks)));
        }
        let (engine, storage) = (self.engine.clone(), self.storage.clone());
        // A failure leaks the blocks, so it is tried twice.
        after_graphs(&streams, move |streams| {
            match record_all(streams).or_else(|_| record_all(streams)) {
                Ok(fences) => {
                    let _memory = storage;
                    engine.defer(Fence::all(fences), Deferred::Release { blocks, _memory });
                }
                Err(error) => {
                    mem::forget(storage);
                    contain_panic(
                        || tracing::warn!(%error, "a lease's blocks may be in use, and are leaked"),
                    );
                }
            }
        });
    }
}
