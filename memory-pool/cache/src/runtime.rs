//! What the handles and leases of one cache share.

use std::mem;
use std::sync::Arc;

use memory_core_handles::Deadline;

use crate::calls::Caller;
use crate::engine::Engine;
use crate::state::{Planner, Wakes};
use crate::storage::Storage;

/// A cache, which stops when its last handle, lease and future is gone.
pub(crate) struct Runtime {
    pub(crate) engine: Arc<Engine>,
    pub(crate) storage: Arc<Storage>,
}

impl Drop for Runtime {
    /// Waits for the copies that have been decided on, so that the store has them and is free to
    /// be opened again when this returns.
    fn drop(&mut self) {
        let stop = |planner: &mut Planner| planner.is_idle().then(|| planner.is_stopped = true);
        let caller = Caller::watching(&self.engine, Wakes::Progress);
        match caller.and_then(|caller| caller.wait(Deadline::NEVER, stop)) {
            Ok(_) => self.storage.close(),
            // In a forked child the memory and the store's lock are the parent's.
            Err(_) => mem::forget((self.engine.clone(), self.storage.clone())),
        }
    }
}
