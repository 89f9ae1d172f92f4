//! What the handles and leases of one cache share.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use memory_core_handles::Deadline;

use crate::calls::Caller;
use crate::engine::Engine;
use crate::state::{Planner, Wakes};
use crate::storage::Storage;

/// How long a cache that writes through waits at its end for the streams of its publishers, which
/// may never run.
const PUBLISHER_WAIT: Duration = Duration::from_secs(10);

/// A cache, which stops when its last handle, lease and future is gone.
pub(crate) struct Runtime {
    pub(crate) engine: Arc<Engine>,
    pub(crate) storage: Arc<Storage>,
}

impl Drop for Runtime {
    /// Waits for the copies that have been decided on, so that the store has them and is free to
    /// be opened again when this returns.
    fn drop(&mut self) {
        let caller = || Caller::watching(&self.engine, Wakes::Progress);
        let has_store = self.storage.store.is_some();
        let has_all = |it: &mut Planner| {
            (!(has_store && it.writes_through) || it.deferrals.0 == it.deferrals.1).then_some(())
        };
        let _ = caller().and_then(|caller| caller.wait(PUBLISHER_WAIT.into(), has_all));
        let stop = |planner: &mut Planner| planner.is_idle().then(|| planner.is_stopped = true);
        match caller().and_then(|caller| caller.wait(Deadline::NEVER, stop)) {
            Ok(_) => self.storage.close(),
            // In a forked child the memory and the store's lock are the parent's.
            Err(_) => mem::forget((self.engine.clone(), self.storage.clone())),
        }
    }
}
