//! The record of one published block.

use super::slots::{NONE, Role};
use crate::policy::Stamp;

pub(crate) const MAX_TIERS: usize = 6;
/// Ids fit the `int32` block tables of attention kernels.
pub(crate) const MAX_BLOCKS: usize = i32::MAX as usize;

/// A block's place in its chain. It is a child only of a block that is one level above it, so no
/// order of keys can make a cycle, in which no block could be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) key: u128,
    /// Zero at depth zero.
    pub(crate) parent: u128,
    pub(crate) depth: u32,
}

impl Link {
    /// The parent's key and depth.
    pub(super) fn above(self) -> Option<(u128, u32)> {
        Some((self.parent, self.depth.checked_sub(1)?))
    }
}

/// A block takes part in one copy at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    Idle,
    /// Its slot in the top tier is being written, by a fetch or by its publisher's streams.
    Loading,
    /// It is being copied down, to give up its slot.
    Demoting,
    /// It is being copied to the last tier, and stays where it is.
    Saving,
}

/// Why a block is to be copied to the last tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Save {
    No,
    WriteThrough,
    Flush,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) link: Link,
    pub(super) stamp: Stamp,
    /// Of its bytes, once a disk has them.
    pub(super) checksum: u64,
    pub(super) slots: [u32; MAX_TIERS],
    pub(super) children: u32,
    /// The leases and requests that need it in the top tier.
    pub(super) pins: u32,
    /// The tier of its main copy. Any other is a duplicate.
    pub(super) home: u8,
    pub(super) activity: Activity,
    pub(super) save: Save,
    /// No key leads to it any more, and it goes once it is idle and unpinned.
    pub(super) is_removed: bool,
}

impl Entry {
    pub(super) fn new(link: Link, stamp: Stamp, tier: usize, slot: u32) -> Self {
        let mut slots = [NONE; MAX_TIERS];
        slots[tier] = slot;
        Self {
            link,
            stamp,
            checksum: 0,
            slots,
            children: 0,
            pins: 0,
            home: tier as u8,
            activity: Activity::Idle,
            save: Save::No,
            is_removed: false,
        }
    }

    pub(super) fn is_in(&self, tier: usize) -> bool {
        self.slots[tier] != NONE
    }

    /// The fastest tier that has its bytes, or that is about to have the only copy.
    pub(super) fn fastest(&self) -> usize {
        let first = usize::from(self.activity == Activity::Loading);
        (first..MAX_TIERS)
            .find(|&tier| self.is_in(tier))
            .unwrap_or(0)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.pins == 0 && self.activity == Activity::Idle
    }

    pub(super) fn is_evictable(&self) -> bool {
        self.is_unused() && self.children == 0 && !self.is_removed
    }

    pub(super) fn needs_top_slot(&self) -> bool {
        self.pins > 0 && !self.is_in(0) && !self.is_removed
    }

    pub(super) fn is_ready_to_save(&self) -> bool {
        self.save != Save::No && self.activity == Activity::Idle
    }

    /// The role of its slot in `tier`.
    pub(super) fn role(&self, tier: usize, keeps_duplicates: bool) -> Role {
        let is_home = usize::from(self.home) == tier;
        match self.activity {
            _ if self.is_removed => Role::Unlisted,
            Activity::Idle if is_home && self.pins == 0 => Role::Active,
            _ if keeps_duplicates || (tier == 0 && self.pins > 0) => Role::Unlisted,
            Activity::Idle if is_home => Role::Leaving,
            Activity::Idle => Role::Spare,
            Activity::Demoting if is_home => Role::Leaving,
            Activity::Loading if tier > 0 => Role::Leaving,
            _ => Role::Unlisted,
        }
    }
}
