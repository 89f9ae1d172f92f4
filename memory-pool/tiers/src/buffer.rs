//! The handle to a buffer that may be in any tier.

use std::fmt;
use std::sync::Arc;

use super::runtime::Runtime;
use super::state::Id;

/// A buffer that moves between [`Tiers`](super::Tiers) while it is not pinned.
///
/// Clones are the same buffer, which is freed when the last handle and the last pin are gone. It
/// can have any number of read pins or one write pin.
pub struct TieredBuffer {
    pub(super) tiers: Arc<Runtime>,
    pub(super) id: Id,
    pub(super) size: usize,
}

impl TieredBuffer {
    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The highest tier that has it at this moment, or `None` if it has been discarded.
    pub fn tier(&self) -> Option<usize> {
        self.tiers.engine().lock().ok()?.state.tier_of(self.id)
    }

    /// Another handle, counted in the state, to a buffer that has a handle or a pin.
    pub(super) fn new_handle(tiers: &Arc<Runtime>, id: Id, size: usize) -> Self {
        if let Ok(mut guard) = tiers.engine().lock() {
            guard.state.add_handle(id);
        }
        let tiers = Arc::clone(tiers);
        Self { tiers, id, size }
    }
}

impl Clone for TieredBuffer {
    fn clone(&self) -> Self {
        Self::new_handle(&self.tiers, self.id, self.size)
    }
}

impl Drop for TieredBuffer {
    fn drop(&mut self) {
        if let Ok(mut guard) = self.tiers.engine().lock() {
            guard.state.drop_handle(self.id);
        }
    }
}

impl fmt::Debug for TieredBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TieredBuffer(#{}, {} bytes)", self.id, self.size)
    }
}
