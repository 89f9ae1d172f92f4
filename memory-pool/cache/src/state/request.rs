//! A request from its admission, which promises it room in the top tier, until it has its blocks.

use memory_core_handles::{Fence, Stream};

use super::entry::Activity;
use super::index::Index;
use super::jobs::{BlockCopy, Job, Jobs, Place, Purpose};
use super::room::copy_of;

pub(crate) type Ticket = u64;

/// What a caller asks for.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub(crate) keys: &'a [u128],
    /// The fewest blocks to lease, cached and new.
    pub(crate) blocks: usize,
    pub(crate) stream: Option<&'a Stream>,
}

/// One block of a lease.
#[derive(Clone, Copy)]
pub(crate) struct Held {
    pub(crate) slot: u32,
    /// The entry that it pins. Without one, the slot is the lease's own.
    pub(crate) entry: Option<u32>,
}

pub(crate) struct Grant {
    pub(crate) blocks: Vec<Held>,
    /// One for each layer if some blocks are still arriving on the request's stream, or else none.
    pub(crate) fences: Vec<Fence>,
    /// It passed no request that was waiting.
    pub(crate) has_turn: bool,
}

pub(super) struct Request {
    /// The pinned entries of its prefix, each with the tier that it was found in.
    pub(super) prefix: Vec<(u32, usize)>,
    pub(super) keys: usize,
    pub(super) has_turn: bool,
    pub(super) new_slots: Vec<u32>,
    pub(super) missing_slots: usize,
    /// Until a job takes it.
    stream: Option<Stream>,
    /// The entries that arrive on the stream, sorted.
    streamed: Vec<u32>,
    pub(super) fences: Vec<Fence>,
    /// How many blocks at the start of the prefix are known to have a slot, and to be usable.
    placed: usize,
    arrived: usize,
}

impl Request {
    pub(super) fn new(
        index: &mut Index,
        prefix: Vec<u32>,
        demand: Demand<'_>,
        has_turn: bool,
    ) -> Self {
        let pin = |id| {
            index.pin(id);
            (id, index.entry(id).fastest())
        };
        Self {
            missing_slots: demand.blocks.saturating_sub(prefix.len()),
            prefix: prefix.into_iter().map(pin).collect(),
            keys: demand.keys.len(),
            has_turn,
            new_slots: Vec::new(),
            stream: demand.stream.cloned(),
            streamed: Vec::new(),
            fences: Vec::new(),
            placed: 0,
            arrived: 0,
        }
    }

    /// Takes the slots that it needs and starts its fetches. Returns `false` if the top tier had
    /// too few, so that later requests must not take any. `is_disk` has a flag for each tier.
    pub(super) fn place(
        &mut self,
        ticket: Ticket,
        index: &mut Index,
        jobs: &mut Jobs,
        is_disk: &[bool],
    ) -> bool {
        let needs_slot = |&(id, _): &(u32, usize)| index.entry(id).needs_top_slot();
        let rest = &self.prefix[self.placed..];
        self.placed += rest.iter().take_while(|it| !needs_slot(it)).count();
        let absent = self.prefix[self.placed..]
            .iter()
            .filter(|it| needs_slot(it));
        let source = |&(id, _): &(u32, usize)| {
            let (entry, tier) = (index.entry(id), index.entry(id).fastest());
            let slot = entry.slots[tier];
            (Place { tier, slot }, id)
        };
        let mut absent: Vec<_> = absent.map(source).collect();
        absent.sort_unstable();
        absent.dedup();
        let (needed, available) = (absent.len(), index.tiers[0].available());
        absent.retain(|&(_, id)| index.entry(id).activity == Activity::Idle);
        // On a stream, a layer of the whole request is one batch.
        if self.stream.is_some() && (absent.len() < needed || available < needed) {
            return available >= needed;
        }
        let is_short = absent.len() > available;
        absent.truncate(available);
        let mut slots: Vec<_> = absent.iter().filter_map(|_| index.take_slot(0)).collect();
        slots.sort_unstable();
        let load = |((from, id), slot): ((Place, u32), u32)| {
            let copy = copy_of(index, id, from.tier, Place { tier: 0, slot });
            index.update(id, |entry| {
                (entry.slots[0], entry.home, entry.activity) = (slot, 0, Activity::Loading);
            });
            copy
        };
        // What comes from a disk is checked before any of it is used.
        let is_streamed = |copy: &BlockCopy| self.stream.is_some() && !is_disk[copy.from.tier];
        let (copies, whole): (Vec<_>, _) = absent
            .into_iter()
            .zip(slots)
            .map(load)
            .partition(is_streamed);
        jobs.push_batches(whole, || Purpose::Fetch(ticket, None));
        if !copies.is_empty() {
            self.streamed = copies.iter().map(|copy| copy.id).collect();
            self.streamed.sort_unstable();
            let purpose = Purpose::Fetch(ticket, self.stream.take());
            jobs.push(Job { purpose, copies });
        }

        while self.missing_slots > 0
            && let Some(slot) = index.take_slot(0)
        {
            self.new_slots.push(slot);
            self.missing_slots -= 1;
        }
        !is_short && self.missing_slots == 0
    }

    /// Whether it has all its blocks, or has lost one.
    pub(super) fn has_ended(&mut self, index: &Index) -> bool {
        while let Some(&(id, _)) = self.prefix.get(self.arrived) {
            let entry = index.entry(id);
            if entry.is_removed {
                return true;
            }
            let is_queued = || !self.fences.is_empty() && self.streamed.binary_search(&id).is_ok();
            if !entry.is_in(0) || (entry.activity == Activity::Loading && !is_queued()) {
                return false;
            }
            self.arrived += 1;
        }
        self.missing_slots == 0
    }

    pub(super) fn has_lost_a_block(&self, index: &Index) -> bool {
        self.prefix
            .iter()
            .any(|&(id, _)| index.entry(id).is_removed)
    }

    /// Its blocks so far. Their slots mean something only once it has them all.
    pub(super) fn held(&mut self, index: &Index) -> Vec<Held> {
        self.new_slots.sort_unstable();
        let cached = self.prefix.iter().map(|&(id, _)| Held {
            slot: index.entry(id).slots[0],
            entry: Some(id),
        });
        let new = self
            .new_slots
            .iter()
            .map(|&slot| Held { slot, entry: None });
        cached.chain(new).collect()
    }
}
