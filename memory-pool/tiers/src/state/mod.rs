//! Where every buffer is, and who is using it. Nothing here waits, or calls a backend or a policy.

mod checked_policy;
mod entry;
mod kept_sizes;
mod pins;
mod tier;
mod victims;

use std::collections::HashMap;
use std::ops::Range;

use memory_core_handles::{Error, Stream};
use slab::Slab;

use crate::{Retention, TierStats, growth};
pub(crate) use entry::{Entry, Id, Mode, Motion, ReplicaId};
use kept_sizes::KeptSizes;
pub(crate) use pins::Grant;
pub(crate) use tier::{MAX_BATCH_BYTES, MAX_BATCH_LEN, Tier, TierConfig, Watermarks};

/// Ids and slots are stored as `u32`, and the policy's list needs one more.
const MAX_BUFFERS: usize = u32::MAX as usize - 1;

/// A range that no buffer has any more, but that work on `streams` may still be using.
pub(crate) struct PendingFree {
    pub(crate) tier: usize,
    pub(crate) range: Range<usize>,
    pub(crate) streams: Vec<Stream>,
}

pub(crate) struct State {
    pub(crate) entries: Slab<Entry>,
    pub(crate) tiers: Vec<Tier>,
    pub(crate) kept: KeptSizes,
    pub(crate) frees: Vec<PendingFree>,
    /// Frees whose streams gave no fence, as during a graph capture. They are tried again later.
    pub(crate) stuck_frees: Vec<PendingFree>,
    /// Why a buffer could not be fetched, for as long as it is pinned.
    pub(crate) failures: HashMap<Id, Error>,
    /// Counts the events after which a request that got no room might get some.
    pub(crate) releases: u64,
    /// A lock has ended on a buffer for which a request is waiting.
    pub(crate) has_unlocked: bool,
    /// Something has happened that may call for new decisions.
    pub(crate) changed: bool,
}

impl State {
    pub(crate) fn new(configs: Vec<TierConfig>, watermarks: Watermarks) -> Self {
        let last = configs.len() - 1;
        let tier = |(index, config)| Tier::new(index, config, (index < last).then_some(watermarks));
        Self {
            entries: Slab::new(),
            tiers: configs.into_iter().enumerate().map(tier).collect(),
            kept: KeptSizes::default(),
            frees: Vec::new(),
            stuck_frees: Vec::new(),
            failures: HashMap::new(),
            releases: 0,
            has_unlocked: false,
            changed: false,
        }
    }

    pub(crate) fn stats(&self) -> Vec<TierStats> {
        self.tiers.iter().map(Tier::stats).collect()
    }

    pub(crate) fn tier_of(&self, id: Id) -> Option<usize> {
        self.entries[id].primary.map(ReplicaId::tier)
    }

    /// Whether the tiers together can hold new buffers of `sizes` beside the kept ones. Kept buffers
    /// leave the room that is needed to swap one of them back in.
    pub(crate) fn can_admit(&self, sizes: &[usize], retention: Retention) -> bool {
        let stored = || sizes.iter().map(|&size| self.tiers[0].footprint(size));
        let bytes = stored().fold(0, usize::saturating_add);
        let (headroom, size): (_, fn(&Tier) -> usize) = match retention {
            Retention::Kept => (self.kept.swap_headroom(stored()), Tier::capacity),
            // The backends' refusals count too, or others would be discarded in vain.
            Retention::Discardable if self.kept.bytes == 0 => (0, Tier::capacity),
            Retention::Discardable => (0, Tier::limit),
        };
        let total = self.tiers.iter().map(size).fold(0, usize::saturating_add);
        let all = self.kept.bytes.saturating_add(bytes);
        let fits = all <= size(&self.tiers[0]) || all.saturating_add(headroom) <= total;
        (fits || bytes == 0) && self.entries.len().saturating_add(sizes.len()) <= MAX_BUFFERS
    }

    /// A buffer that has no place yet, and is locked and pinned by its writer.
    pub(crate) fn create(&mut self, size: usize, retention: Retention) -> Id {
        let kept = retention == Retention::Kept;
        if kept {
            self.kept.add(self.tiers[0].footprint(size));
        }
        growth::insert(&mut self.entries, Entry::new(size, kept))
    }

    pub(crate) fn add_handle(&mut self, id: Id) {
        let handles = &mut self.entries[id].handles;
        *handles = handles.saturating_add(1);
    }

    pub(crate) fn drop_handle(&mut self, id: Id) {
        entry::count_down(&mut self.entries[id].handles);
        self.free_if_unused(id);
    }

    /// Returns whether the buffer's memory is gone. One that nobody can use any more ceases to count
    /// as kept at once, even if a copy still has its memory or a queue of prefetches its id.
    pub(crate) fn free_if_unused(&mut self, id: Id) -> bool {
        let entry = &self.entries[id];
        if entry.handles > 0 || entry.locks > 0 {
            return false;
        }
        if entry.kept {
            self.kept.remove(self.tiers[0].footprint(entry.size));
            self.edit(id, |entry| entry.kept = false);
            self.note_release();
        }
        if self.entries[id].motion.is_running() {
            return false;
        }
        self.drop_backup(id);
        self.drop_primary(id);
        if !self.entries[id].awaits_prefetch {
            self.entries.remove(id);
        }
        true
    }

    /// Makes a buffer that is at rest the most recently used candidate for eviction.
    pub(crate) fn touch(&mut self, id: Id) {
        let entry = &self.entries[id];
        let Some(replica) = entry.primary.filter(|_| entry.is_at_rest()) else {
            return;
        };
        let tier = &mut self.tiers[replica.tier()];
        tier.unplaceable = usize::MAX;
        if entry.size > 0 && !(entry.kept && tier.is_last()) {
            let len = tier.footprint(entry.size);
            tier.victims.add_candidate(replica.slot(), len);
            self.rescan_above(replica.tier());
        }
    }

    /// Changes an entry, and keeps the tiers' counts of pinned and kept bytes right.
    pub(crate) fn edit<T>(&mut self, id: Id, change: impl FnOnce(&mut Entry) -> T) -> T {
        self.count(id, usize::wrapping_sub);
        let result = change(&mut self.entries[id]);
        self.count(id, usize::wrapping_add);
        result
    }

    fn count(&mut self, id: Id, change: fn(usize, usize) -> usize) {
        let entry = &self.entries[id];
        let Some(tier) = entry.destination().map(|tier| &mut self.tiers[tier]) else {
            return;
        };
        let len = tier.footprint(entry.size);
        if entry.pins > 0 {
            tier.pinned = change(tier.pinned, len);
        }
        if entry.pins > 0 || (entry.kept && tier.is_last()) {
            tier.unevictable = change(tier.unevictable, len);
        }
    }

    /// Makes the range that was taken at `addr` in `tier` a replica of `id`.
    pub(crate) fn add_replica(&mut self, id: Id, tier: usize, addr: usize) -> ReplicaId {
        let slot = self.tiers[tier].insert(id, addr, self.entries[id].size);
        ReplicaId::new(tier, slot)
    }

    pub(crate) fn set_backup(&mut self, id: Id, replica: ReplicaId) {
        self.entries[id].backup = Some(replica);
        let tier = &mut self.tiers[replica.tier()];
        tier.victims.add_duplicate(replica.slot());
        tier.unplaceable = usize::MAX;
        self.rescan_above(replica.tier());
    }

    /// Frees the primary. The backup, if there is one, becomes the primary.
    pub(crate) fn drop_primary(&mut self, id: Id) {
        let (primary, backup) = self.edit(id, |entry| {
            let backup = entry.backup.take();
            entry.origin = None;
            (std::mem::replace(&mut entry.primary, backup), backup)
        });
        primary.into_iter().for_each(|replica| self.free(replica));
        if let Some(replica) = backup {
            self.tiers[replica.tier()].victims.remove(replica.slot());
            self.touch(id);
        }
    }

    pub(crate) fn drop_backup(&mut self, id: Id) {
        if let Some(replica) = self.entries[id].backup.take() {
            self.free(replica);
        }
    }

    pub(crate) fn free(&mut self, replica: ReplicaId) {
        let (index, tier) = (replica.tier(), &mut self.tiers[replica.tier()]);
        let size = self.entries[tier.owner(replica.slot())].size;
        let (range, streams) = tier.remove(replica.slot(), size);
        if streams.is_empty() {
            return self.give_back(index, range);
        }
        // Even an empty range goes this way, since no stream may be dropped under the lock.
        tier.leaving += range.len();
        self.frees.push(PendingFree {
            tier: index,
            range,
            streams,
        });
        self.changed = true;
    }

    /// Frees a range of `tier` that nothing uses.
    pub(crate) fn give_back(&mut self, tier: usize, range: Range<usize>) {
        if !range.is_empty() {
            self.tiers[tier].map.give_back(range);
        }
        self.tiers[tier].unplaceable = usize::MAX;
        self.rescan_above(tier);
        self.releases += 1;
    }

    /// Makes the tiers above `tier` retry their blocked victims, which may fit in it now.
    pub(crate) fn rescan_above(&mut self, tier: usize) {
        (self.tiers[..tier].iter_mut()).for_each(|tier| tier.victims.rescan_blocked());
        self.changed = true;
    }

    pub(crate) fn note_release(&mut self) {
        self.releases += 1;
        self.changed = true;
    }

    pub(crate) fn is_resizing(&self) -> bool {
        (self.tiers.iter()).any(|tier| tier.is_growing || tier.releasing > 0)
    }

    /// Whether something has refused or failed that might not if it were tried again.
    pub(crate) fn is_restricted(&self) -> bool {
        !self.stuck_frees.is_empty() || self.tiers.iter().any(Tier::is_restricted)
    }

    /// Gives every backend and stream that refused or failed another chance.
    pub(crate) fn lift_restrictions(&mut self) {
        self.tiers.iter_mut().for_each(Tier::lift_restrictions);
        for free in self.stuck_frees.drain(..) {
            self.tiers[free.tier].leaving += free.range.len();
            self.frees.push(free);
        }
        self.note_release();
    }
}
