//! Locks, which order the readers and writers of a buffer, and pins, which keep it in place.
//!
//! A request locks its buffers first, and pins them only when it is its turn for room. So requests
//! that wait for room hold none.

use memory_core_handles::internal::is_live_hold;
use memory_core_handles::{Stream, StreamSet};

use super::entry::count_down;
use super::{Id, Mode, State};

/// A buffer that is locked, pinned and in place.
pub(crate) struct Grant {
    pub(crate) id: Id,
    pub(crate) size: usize,
    pub(crate) tier: usize,
    pub(crate) addr: usize,
    pub(crate) streams: StreamSet,
}

impl State {
    /// The caller has seen that there is no conflict.
    pub(crate) fn lock(&mut self, id: Id, mode: Mode) {
        let entry = &mut self.entries[id];
        entry.locks = entry.locks.saturating_add(1);
        entry.is_written = mode == Mode::Write;
    }

    pub(crate) fn unlock(&mut self, id: Id) {
        let entry = &mut self.entries[id];
        count_down(&mut entry.locks);
        self.has_unlocked |= entry.is_contended && entry.locks == 0;
        self.changed = true;
        self.free_if_unused(id);
    }

    pub(crate) fn pin(&mut self, id: Id) {
        self.edit(id, |entry| entry.pins = entry.pins.saturating_add(1));
    }

    pub(crate) fn unpin(&mut self, id: Id) {
        self.edit(id, |entry| count_down(&mut entry.pins));
        if self.entries[id].pins == 0 && !self.failures.is_empty() {
            self.failures.remove(&id);
        }
        self.touch(id);
    }

    /// Hands out a pinned buffer that is usable. For a writer, this is what makes it dirty.
    pub(crate) fn grant(&mut self, id: Id, mode: Mode) -> Grant {
        if mode == Mode::Write {
            self.drop_backup(id);
        }
        let entry = &self.entries[id];
        let at = entry.primary.expect("a pinned buffer is not discarded");
        let replica = &self.tiers[at.tier()].replicas[at.slot()];
        Grant {
            id,
            size: entry.size,
            tier: at.tier(),
            addr: replica.addr,
            streams: match replica.streams.is_empty() {
                true => StreamSet::new(),
                false => replica.streams.clone(),
            },
        }
    }

    /// Counts a hit for the tier that had the buffer, and a miss for the one that had to fetch it.
    pub(crate) fn count_hit(&mut self, grant: &Grant) {
        let origin = self.entries[grant.id].origin.take().map(usize::from);
        self.tiers[origin.unwrap_or(grant.tier)].stats.hits += 1;
        self.tiers[grant.tier].stats.misses += u64::from(origin.is_some());
    }

    /// The graphs that have captured the buffer during a grant, and can still be launched.
    pub(crate) fn new_graphs(&self, grant: &Grant) -> Vec<Stream> {
        let at = self.entries[grant.id].primary;
        let Some(at) = at.filter(|_| !grant.streams.is_empty()) else {
            return Vec::new();
        };
        let known = self.tiers[at.tier()].replicas[at.slot()].streams.to_vec();
        let mut streams = grant.streams.to_vec();
        streams.retain(|stream| is_live_hold(stream) && !known.contains(stream));
        streams
    }

    /// Ends a grant. The buffer remembers the streams on which it was used.
    pub(crate) fn release(&mut self, grant: &Grant) {
        if let Some(at) = self.entries[grant.id].primary
            && !grant.streams.is_empty()
        {
            let streams = &self.tiers[at.tier()].replicas[at.slot()].streams;
            (grant.streams.to_vec().iter()).for_each(|stream| streams.insert(stream));
        }
        self.unpin(grant.id);
        self.unlock(grant.id);
        self.releases += 1;
    }

    /// The checksum of a buffer that is in storage.
    pub(crate) fn checksum(&self, grant: &Grant) -> Option<u32> {
        (self.tiers[grant.tier].is_storage).then_some(self.entries[grant.id].checksum)
    }
}
