//! Which block leaves the cache next.

mod history;
mod reuse;

use std::collections::BTreeMap;

use reuse::{KINDS, Reuse};

/// LRU's choice stands unless another block's density is below this share of its own. Smaller
/// differences are mostly noise, and acting on noise loses hits.
const CLEARLY_LESS: f64 = 0.7;

/// How a cache chooses the block to drop. Either way it drops only blocks that have no children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CachePolicy {
    /// Learns how soon blocks of each kind are used again, and drops the one that promises the
    /// fewest hits for the time that it would stay.
    #[default]
    Adaptive,
    /// Drops the least recently used block.
    Lru,
}

/// A block's last use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// Unique, and rising with time.
    pub(crate) order: u64,
    epoch: u32,
    kind: u8,
}

pub(crate) struct Policy {
    /// `None` for LRU.
    reuse: Option<Box<Reuse>>,
    uses: u64,
    /// For each kind, the blocks that may be dropped and their epochs, by order.
    candidates: [BTreeMap<u64, (u32, u32)>; KINDS],
}

impl Policy {
    pub(crate) fn new(policy: CachePolicy, capacity: usize) -> Self {
        Self {
            reuse: (policy == CachePolicy::Adaptive).then(|| Box::new(Reuse::new(capacity))),
            uses: 0,
            candidates: Default::default(),
        }
    }

    /// Notes a use of `key`, which `is_last` in its request or not.
    pub(crate) fn touch(&mut self, key: u128, is_last: bool, was_hit: bool) -> Stamp {
        let stamp = self.stamp();
        let observe = |reuse: &mut Box<Reuse>| reuse.observe(key, is_last, was_hit);
        let kind = self.reuse.as_mut().map_or(0, observe);
        Stamp { kind, ..stamp }
    }

    /// A stamp for a block of whose uses nothing is known.
    pub(crate) fn stamp(&mut self) -> Stamp {
        self.uses += 1;
        Stamp {
            order: self.uses,
            epoch: self.reuse.as_ref().map_or(0, |reuse| reuse.epoch),
            kind: 0,
        }
    }

    pub(crate) fn insert(&mut self, stamp: Stamp, id: u32) {
        self.candidates[usize::from(stamp.kind)].insert(stamp.order, (id, stamp.epoch));
    }

    pub(crate) fn remove(&mut self, stamp: Stamp) {
        self.candidates[usize::from(stamp.kind)].remove(&stamp.order);
    }

    /// The candidate to drop. Within a kind, density rises with age and then falls, or does only
    /// one of the two, so the lowest is at one end.
    pub(crate) fn victim(&self) -> Option<u32> {
        let kinds = || self.candidates.iter().enumerate();
        let oldest = || kinds().filter_map(|(kind, all)| Some((all.first_key_value()?, kind)));
        let newest = kinds().filter_map(|(kind, all)| Some((all.last_key_value()?, kind)));
        let ((&order, &(id, epoch)), kind) = oldest().min()?;
        let Some(reuse) = self.reuse.as_ref().filter(|reuse| !reuse.is_behind_lru()) else {
            return Some(id);
        };
        let mut lowest = (reuse.density(kind, epoch) * CLEARLY_LESS, order, id);
        for ((&order, &(id, epoch)), kind) in oldest().chain(newest) {
            let rank = (reuse.density(kind, epoch), order, id);
            if rank < lowest {
                lowest = rank;
            }
        }
        Some(lowest.2)
    }
}
