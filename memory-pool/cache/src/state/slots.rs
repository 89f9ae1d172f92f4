//! The slots of one tier, and the order in which they are taken back.

pub(super) const NONE: u32 = u32::MAX;

/// What a slot is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It has the main copy of a block that nobody is using. These are demoted in LRU order.
    Active,
    /// It has a duplicate, which can be dropped at once.
    Spare,
    /// It will be spare once a copy has ended.
    Leaving,
    /// It is free, or cannot be taken back for now.
    Unlisted,
}

#[derive(Clone, Copy)]
struct Slot {
    entry: u32,
    older: u32,
    newer: u32,
    role: Role,
}

const UNUSED: Slot = Slot {
    entry: NONE,
    older: NONE,
    newer: NONE,
    role: Role::Unlisted,
};

#[derive(Clone, Copy)]
struct List {
    oldest: u32,
    newest: u32,
    len: usize,
}

pub(crate) struct Slots {
    pub(super) capacity: usize,
    /// How many slots it tries to keep available, by copying cold blocks down ahead of need.
    pub(super) headroom: usize,
    /// Whether a block stays here when it is fetched, even if room is short.
    pub(super) keeps_duplicates: bool,
    /// How many spare slots it holds on to all the same, because each saves a write to a disk.
    kept_spares: usize,
    /// Those that have ever been used. A store that was once larger has more than `capacity`, and
    /// as many as it has too many are neither used nor free.
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// One for each role but the last.
    lists: [List; 3],
}

impl Slots {
    pub(crate) fn new(capacity: usize, headroom: usize, keeps_duplicates: bool) -> Self {
        let empty = List {
            oldest: NONE,
            newest: NONE,
            len: 0,
        };
        Self {
            capacity,
            headroom,
            keeps_duplicates,
            kept_spares: 0,
            slots: Vec::new(),
            free: Vec::new(),
            lists: [empty; 3],
        }
    }

    pub(crate) fn with_kept_spares(mut self, kept_spares: usize) -> Self {
        self.kept_spares = kept_spares;
        self
    }

    pub(super) fn used(&self) -> usize {
        self.slots.len().min(self.capacity) - self.free.len()
    }

    pub(super) fn count(&self, role: Role) -> usize {
        self.lists[role as usize].len
    }

    /// The slots that can be had at once.
    pub(super) fn available(&self) -> usize {
        self.available_with(self.count(Role::Spare))
    }

    /// Those, and the ones that copies will make available.
    pub(super) fn expected(&self) -> usize {
        self.available_with(self.count(Role::Spare) + self.count(Role::Leaving))
    }

    fn available_with(&self, spares: usize) -> usize {
        self.capacity - self.used() + spares.saturating_sub(self.kept_spares)
    }

    /// The entry whose duplicate to drop. Where some are kept, those are the oldest, since their
    /// blocks are the next to be demoted.
    pub(super) fn spare_to_drop(&self) -> Option<u32> {
        let spares = self.lists[Role::Spare as usize];
        let slot = if self.kept_spares > 0 {
            spares.newest
        } else {
            spares.oldest
        };
        (spares.len > self.kept_spares).then(|| self.slots[slot as usize].entry)
    }

    /// The entry whose slot has had `role` for longest.
    pub(super) fn oldest(&self, role: Role) -> Option<u32> {
        let slot = self.slots.get(self.lists[role as usize].oldest as usize)?;
        Some(slot.entry)
    }

    pub(super) fn take_free(&mut self) -> Option<u32> {
        if self.free.is_empty() && self.slots.len() < self.capacity {
            self.slots.push(UNUSED);
            return Some(self.slots.len() as u32 - 1);
        }
        self.free.pop()
    }

    /// Takes exactly `slots` of a tier that is new.
    pub(super) fn take_exactly(&mut self, slots: impl Iterator<Item = u32>) {
        let mut is_taken = Vec::new();
        for slot in slots.map(|slot| slot as usize) {
            is_taken.resize(is_taken.len().max(slot + 1), false);
            is_taken[slot] = true;
        }
        self.slots = vec![UNUSED; is_taken.len()];
        let all = (0..is_taken.len() as u32).rev();
        self.free = all.filter(|&slot| !is_taken[slot as usize]).collect();
    }

    /// Gives up the highest free slots, until the rest and those in use are within its capacity.
    pub(super) fn retire_surplus(&mut self) {
        self.free.sort_unstable_by(|a, b| b.cmp(a));
        self.free
            .drain(..self.slots.len().saturating_sub(self.capacity));
    }

    pub(super) fn release(&mut self, slot: u32) {
        self.set_role(slot, NONE, Role::Unlisted);
        self.free.push(slot);
    }

    /// A slot that gets a new role becomes the newest with that role.
    pub(super) fn set_role(&mut self, slot: u32, entry: u32, role: Role) {
        let old = self.slots[slot as usize];
        if old.role == role {
            return;
        }
        if let Some(list) = self.lists.get_mut(old.role as usize) {
            match self.slots.get_mut(old.older as usize) {
                Some(older) => older.newer = old.newer,
                None => list.oldest = old.newer,
            }
            match self.slots.get_mut(old.newer as usize) {
                Some(newer) => newer.older = old.older,
                None => list.newest = old.older,
            }
            list.len -= 1;
        }
        let mut older = NONE;
        if let Some(list) = self.lists.get_mut(role as usize) {
            older = std::mem::replace(&mut list.newest, slot);
            match self.slots.get_mut(older as usize) {
                Some(older) => older.newer = slot,
                None => list.oldest = slot,
            }
            list.len += 1;
        }
        self.slots[slot as usize] = Slot {
            entry,
            older,
            newer: NONE,
            role,
        };
    }
}
