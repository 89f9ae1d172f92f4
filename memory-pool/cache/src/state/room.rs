//! Making room: demoting the coldest blocks of each tier, and dropping the policy's victims.

use super::entry::{Activity, Save};
use super::index::Index;
use super::jobs::{BlockCopy, Place};
use super::slots::Role;

/// One round of decisions.
pub(super) struct Room<'a> {
    index: &'a mut Index,
    pub(super) copies: Vec<BlockCopy>,
    pub(super) evicted: u64,
    /// Whether slots have become available, so that another round may achieve more.
    pub(super) has_freed: bool,
}

impl<'a> Room<'a> {
    pub(super) fn new(index: &'a mut Index) -> Self {
        Self {
            index,
            copies: Vec::new(),
            evicted: 0,
            has_freed: false,
        }
    }

    /// Works towards `wanted` available slots in the top tier, and the headroom of every tier. What
    /// a tier cannot demote for want of slots is asked of the next one, and what the last one
    /// lacks is evicted. A victim can be in any tier, since a free slot anywhere does as well.
    pub(super) fn make(&mut self, mut wanted: usize, batch: usize) {
        let last = self.index.last_tier();
        self.save();
        let mut surplus = 0;
        for tier in 0..last {
            let slots = &self.index.tiers[tier];
            surplus += slots.expected().saturating_sub(wanted + slots.headroom);
            let mut short = (wanted + slots.headroom).saturating_sub(slots.expected());
            // Headroom is refilled in batches.
            if wanted <= slots.expected() && short < batch.min(slots.headroom / 4) {
                short = 0;
            }
            while short > 0 && self.demote(tier, tier + 1) {
                short -= 1;
            }
            wanted = short.min(self.index.tiers[tier].count(Role::Active));
        }
        wanted = wanted.saturating_sub(surplus) + self.index.counts.ready_to_save;
        let short = wanted.saturating_sub(self.index.tiers[last].expected());
        // Blocks that have just become spare may have changed what is short.
        if !self.has_freed {
            (0..short).all(|_| self.evict());
        }
    }

    /// Gets things moving when no copy is running and [`make`](Self::make) has started none. That
    /// happens when the slots that it counts on belong to blocks which wait for the top tier.
    pub(super) fn force(&mut self, wanted: usize) {
        if wanted <= self.index.tiers[0].available() {
            // What is left to save does not fit beside the blocks that are leased.
            if self.index.counts.ready_to_save > 0 && !self.evict() {
                while let Some(id) = self.index.next_to_save() {
                    self.index.update(id, |entry| entry.save = Save::No);
                }
            }
            return;
        }
        let mut lower = 1..self.index.tiers.len();
        if !lower.any(|to| self.demote(0, to))
            && !self.evict()
            && let Some(id) = self.index.tiers[0].oldest(Role::Active)
        {
            // Every unleased block has a leased descendant.
            self.drop_block(id);
        }
    }

    fn save(&mut self) {
        let tier = self.index.last_tier();
        while let Some(id) = self.index.next_to_save()
            && let Some(slot) = self.index.take_slot(tier)
        {
            self.start(id, Activity::Saving, Place { tier, slot });
        }
    }

    /// Moves the coldest block of `from` to `tier`, unless either has nothing to give.
    fn demote(&mut self, from: usize, tier: usize) -> bool {
        let Some(id) = self.index.tiers[from].oldest(Role::Active) else {
            return false;
        };
        if self.index.entry(id).is_in(tier) {
            self.index.update(id, |entry| entry.home = tier as u8);
            self.has_freed = true;
        } else if let Some(slot) = self.index.take_slot(tier) {
            self.start(id, Activity::Demoting, Place { tier, slot });
        } else {
            return false;
        }
        true
    }

    fn start(&mut self, id: u32, activity: Activity, to: Place) {
        let home = self.index.entry(id).home.into();
        self.copies.push(copy_of(self.index, id, home, to));
        self.index.update(id, |entry| entry.activity = activity);
    }

    fn evict(&mut self) -> bool {
        let victim = self.index.policy.victim();
        victim.map(|id| self.drop_block(id)).is_some()
    }

    fn drop_block(&mut self, id: u32) {
        self.index.remove(id);
        self.evicted += 1;
        self.has_freed = true;
    }
}

/// A copy of a block from `tier`.
pub(super) fn copy_of(index: &Index, id: u32, tier: usize, to: Place) -> BlockCopy {
    let entry = index.entry(id);
    let slot = entry.slots[tier];
    BlockCopy {
        id,
        link: entry.link,
        from: Place { tier, slot },
        to,
        checksum: entry.checksum,
        outcome: Ok(()),
    }
}
