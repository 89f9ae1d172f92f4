//! The blocks by key, kept in step with the tiers' lists, the policy and the events.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

use foldhash::HashMap;
use slab::Slab;

use super::entry::{Activity, Entry, Link, Save};
use super::slots::{NONE, Slots};
use crate::events::{CacheEvent, EventQueue};
use crate::policy::Policy;

/// A `u128` is aligned to 16 bytes, which would make the table half as large again.
#[derive(PartialEq, Eq)]
struct Key([u8; 16]);

impl From<u128> for Key {
    fn from(key: u128) -> Self {
        Self(key.to_ne_bytes())
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(u128::from_ne_bytes(self.0));
    }
}

/// A block that the store lists.
pub(crate) struct Recovered {
    pub(crate) link: Link,
    pub(crate) slot: u32,
    pub(crate) checksum: u64,
}

/// How many entries are in each of the states that the planner asks about.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) pinned: usize,
    pub(super) needing_top_slot: usize,
    pub(super) ready_to_save: usize,
    pub(super) flushing: usize,
}

impl Counts {
    fn add(&mut self, entry: &Entry, sign: isize) {
        let count = |total: &mut usize, is: bool| {
            *total = total.wrapping_add_signed(sign * isize::from(is));
        };
        count(&mut self.pinned, entry.pins > 0);
        count(&mut self.needing_top_slot, entry.needs_top_slot());
        count(&mut self.ready_to_save, entry.is_ready_to_save());
        count(&mut self.flushing, entry.save == Save::Flush);
    }
}

pub(crate) struct Index {
    entries: Slab<Entry>,
    ids: HashMap<Key, u32>,
    /// The children of blocks that are not here, by the missing block's key and depth.
    orphans: HashMap<(u128, u32), u32>,
    /// The entries that are ready to save, among some that no longer are.
    to_save: VecDeque<u32>,
    pub(super) tiers: Vec<Slots>,
    pub(super) counts: Counts,
    pub(super) policy: Policy,
    pub(crate) events: EventQueue,
}

impl Index {
    pub(crate) fn new(tiers: Vec<Slots>, policy: Policy, events: EventQueue) -> Self {
        Self {
            entries: Slab::new(),
            ids: HashMap::default(),
            orphans: HashMap::default(),
            to_save: VecDeque::new(),
            tiers,
            counts: Counts::default(),
            policy,
            events,
        }
    }

    /// Fills a new index with the blocks of the last tier, given newest first. If they are more
    /// than it has room for, the policy drops some.
    pub(crate) fn recover(&mut self, blocks: Vec<Recovered>) {
        let tier = self.last_tier();
        self.ids.reserve(blocks.len());
        self.entries.reserve(blocks.len());
        let stamps: Vec<_> = blocks.iter().map(|_| self.policy.stamp()).collect();
        for (block, &stamp) in blocks.iter().zip(stamps.iter().rev()) {
            self.ids.entry(block.link.key.into()).or_insert_with(|| {
                let mut entry = Entry::new(block.link, stamp, tier, block.slot);
                entry.checksum = block.checksum;
                self.entries.insert(entry) as u32
            });
        }
        let slots = self.entries.iter().map(|(_, entry)| entry.slots[tier]);
        self.tiers[tier].take_exactly(slots);
        for id in 0..self.entries.len() {
            let link = self.entries[id].link;
            match (self.parent_of(link), link.above()) {
                (Some(parent), _) => self.entries[parent as usize].children += 1,
                (None, Some(missing)) => *self.orphans.entry(missing).or_default() += 1,
                (None, None) => {}
            }
        }
        (0..self.entries.len() as u32)
            .rev()
            .for_each(|id| self.enter(id));
        while self.len() > self.tiers[tier].capacity
            && let Some(id) = self.policy.victim()
        {
            self.remove(id);
        }
        self.tiers[tier].retire_surplus();
        self.events.take();
        if self.events.is_enabled() {
            // A router needs a block's parent first, and a chain is written from its end.
            (self.contents().into_iter()).for_each(|event| self.events.push(event));
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(super) fn last_tier(&self) -> usize {
        self.tiers.len() - 1
    }

    pub(super) fn find(&self, key: u128) -> Option<u32> {
        self.ids.get(&key.into()).copied()
    }

    /// The entries of the longest prefix of `keys` that is here.
    pub(crate) fn prefix<'a>(&'a self, keys: &'a [u128]) -> impl Iterator<Item = u32> + 'a {
        keys.iter().map_while(|&key| self.find(key))
    }

    pub(super) fn entry(&self, id: u32) -> &Entry {
        &self.entries[id as usize]
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (u32, &Entry)> {
        let all = self.entries.iter().map(|(id, entry)| (id as u32, entry));
        all.filter(|(_, entry)| !entry.is_removed)
    }

    /// An event for each block, parents first.
    pub(crate) fn contents(&self) -> Vec<CacheEvent> {
        let mut entries: Vec<_> = self.entries().map(|(_, entry)| entry).collect();
        entries.sort_by_key(|entry| entry.link.depth);
        entries.into_iter().map(stored).collect()
    }

    fn parent_of(&self, link: Link) -> Option<u32> {
        let (key, depth) = link.above()?;
        self.find(key)
            .filter(|&id| self.entry(id).link.depth == depth)
    }

    /// Adds an entry whose key is not here.
    pub(super) fn insert(&mut self, mut entry: Entry) -> u32 {
        let link = entry.link;
        entry.children = self.orphans.remove(&(link.key, link.depth)).unwrap_or(0);
        match (self.parent_of(link), link.above()) {
            (Some(parent), _) => self.update(parent, |it| it.children += 1),
            (None, Some(missing)) => *self.orphans.entry(missing).or_default() += 1,
            (None, None) => {}
        }
        let len = self.entries.len();
        if len == self.entries.capacity() {
            // Doubling could leave nearly half of a full cache's entries unused.
            let slots: usize = self.tiers.iter().map(|tier| tier.capacity).sum();
            self.entries
                .reserve_exact(len.min(slots.saturating_sub(len)).max(64));
        }
        let id = self.entries.insert(entry) as u32;
        self.ids.insert(link.key.into(), id);
        self.enter(id);
        self.events.push(stored(&entry));
        id
    }

    fn enter(&mut self, id: u32) {
        let entry = *self.entry(id);
        self.counts.add(&entry, 1);
        if entry.is_evictable() {
            self.policy.insert(entry.stamp, id);
        }
        if entry.is_ready_to_save() {
            self.to_save.push_back(id);
        }
        self.set_roles(id, &entry);
    }

    /// Forgets a block's key. Whoever has pinned it keeps its slot.
    pub(super) fn remove(&mut self, id: u32) {
        let entry = *self.entry(id);
        let link = entry.link;
        if entry.is_removed {
            return;
        }
        self.ids.remove(&link.key.into());
        if entry.children > 0 {
            self.orphans.insert((link.key, link.depth), entry.children);
        }
        if let Some(parent) = self.parent_of(link) {
            self.update(parent, |it| it.children -= 1);
        } else if let Some(missing) = link.above()
            && let Some(siblings @ 2..) = self.orphans.remove(&missing)
        {
            self.orphans.insert(missing, siblings - 1);
        }
        self.events.push(CacheEvent::Removed { key: link.key });
        self.update(id, |it| it.is_removed = true);
    }

    /// The only way to change an entry. A slot that `change` takes from it is freed.
    pub(super) fn update(&mut self, id: u32, change: impl FnOnce(&mut Entry)) {
        let last = self.last_tier();
        let entry = &mut self.entries[id as usize];
        let old = *entry;
        change(entry);
        if entry.is_removed || entry.is_in(last) {
            entry.save = Save::No;
        }
        let is_gone = entry.is_removed && entry.is_unused();
        if is_gone {
            entry.slots.fill(NONE);
        }
        let new = *entry;
        self.counts.add(&old, -1);
        self.counts.add(&new, 1);
        let [was, is] = [&old, &new].map(|it| it.is_evictable().then_some(it.stamp));
        if was != is {
            was.inspect(|&stamp| self.policy.remove(stamp));
            is.inspect(|&stamp| self.policy.insert(stamp, id));
        }
        if new.is_ready_to_save() && !old.is_ready_to_save() {
            self.to_save.push_back(id);
        }
        for (tier, slots) in self.tiers.iter_mut().enumerate() {
            if old.is_in(tier) && !new.is_in(tier) {
                slots.release(old.slots[tier]);
            }
        }
        self.set_roles(id, &new);
        if is_gone {
            self.entries.remove(id as usize);
        } else if self.events.is_enabled() && !new.is_removed && old.fastest() != new.fastest() {
            let (key, tier) = (new.link.key, new.fastest());
            self.events.push(CacheEvent::Moved { key, tier });
        }
    }

    fn set_roles(&mut self, id: u32, entry: &Entry) {
        for (tier, slots) in self.tiers.iter_mut().enumerate() {
            if entry.is_in(tier) {
                let role = entry.role(tier, slots.keeps_duplicates);
                slots.set_role(entry.slots[tier], id, role);
            }
        }
    }

    pub(super) fn pin(&mut self, id: u32) {
        self.update(id, |entry| {
            entry.pins += 1;
            if entry.is_in(0) {
                entry.home = 0;
            }
        });
    }

    pub(super) fn unpin(&mut self, id: u32) {
        self.update(id, |entry| entry.pins -= 1);
    }

    /// Tells the policy that a block was used.
    pub(super) fn touch(&mut self, id: u32, is_last: bool, was_hit: bool) {
        let stamp = self.policy.touch(self.entry(id).link.key, is_last, was_hit);
        self.update(id, |entry| entry.stamp = stamp);
    }

    /// Ends a copy of a block, or its publisher's work on it.
    pub(super) fn set_idle(&mut self, id: u32) {
        self.update(id, |entry| entry.activity = Activity::Idle);
    }

    /// A free slot, or else that of a duplicate.
    pub(super) fn take_slot(&mut self, tier: usize) -> Option<u32> {
        self.tiers[tier].take_free().or_else(|| {
            let id = self.tiers[tier].spare_to_drop()?;
            self.update(id, |entry| entry.slots[tier] = NONE);
            self.tiers[tier].take_free()
        })
    }

    /// The entry that has been ready to save for longest. It stays so until it is changed.
    pub(super) fn next_to_save(&mut self) -> Option<u32> {
        let is_stale = |id: &mut u32| {
            let entry = self.entries.get(*id as usize);
            !entry.is_some_and(Entry::is_ready_to_save)
        };
        while self.to_save.pop_front_if(is_stale).is_some() {}
        self.to_save.front().copied()
    }
}

fn stored(entry: &Entry) -> CacheEvent {
    CacheEvent::Stored {
        key: entry.link.key,
        parent: entry.link.above().map(|(key, _)| key),
        tier: entry.fastest(),
    }
}
