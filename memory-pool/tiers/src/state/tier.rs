//! One tier: its replicas, its byte counts and its limits.

use std::collections::HashMap;
use std::ops::Range;

use memory_core_handles::{Error, Stream, StreamSet};
use slab::Slab;

use super::entry::Id;
use super::victims::Victims;
use crate::layout::Layout;
use crate::space::{AddressMap, Compaction};
use crate::{EvictionPolicy, TierStats, growth};

/// Large enough to merge into long writes, and small enough to keep two batches in flight.
pub(crate) const MAX_BATCH_BYTES: usize = 4 << 20;
pub(crate) const MAX_BATCH_LEN: usize = 256;
const BATCHES_PER_BACKLOG: usize = 8;

/// Shares of a tier's capacity: spilling starts above `high` and goes on down to `low`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watermarks {
    pub(crate) low: f64,
    pub(crate) high: f64,
}

/// One tier, as the engine is given it.
pub(crate) struct TierConfig {
    pub(crate) name: String,
    pub(crate) layout: Layout,
    pub(crate) capacity: usize,
    pub(crate) policy: Box<dyn EvictionPolicy>,
    pub(crate) keeps_clean_copies: bool,
}

/// A buffer's bytes in one tier.
pub(crate) struct Replica {
    pub(crate) addr: usize,
    /// The streams whose queued work may be using it, unless a job has taken them.
    pub(crate) streams: StreamSet,
    owner: u32,
}

pub(crate) struct Tier {
    pub(crate) layout: Layout,
    /// A disk below the top: what it holds is checksummed, and never pinned there.
    pub(crate) is_storage: bool,
    pub(crate) stats: TierStats,
    pub(crate) replicas: Slab<Replica>,
    pub(crate) map: AddressMap,
    pub(crate) victims: Victims,
    /// For each slot whose move was interrupted, the plan that completes it.
    pub(crate) interrupted: HashMap<usize, Compaction>,

    /// The bytes that are being spilled, or are free once their streams have finished.
    pub(crate) leaving: usize,
    /// The bytes that are being fetched from here, and so will be duplicates or free.
    pub(crate) outgoing: usize,
    pub(crate) pinned: usize,
    /// The pinned bytes and, in the last tier, the kept ones.
    pub(crate) unevictable: usize,
    /// Copies in flight, at whose end there will be new candidates.
    pub(crate) in_flight: usize,
    pub(crate) is_growing: bool,
    pub(crate) is_compacting: bool,
    /// The bytes that jobs are giving back to the backend, and those that they have given.
    pub(crate) releasing: usize,
    pub(crate) released: usize,

    /// The free bytes for which callers and spills from above are waiting.
    pub(crate) demand: usize,
    /// A caller is waiting, so whatever becomes free is for it.
    pub(crate) is_reserved: bool,
    /// Its latest arrival was fetched, not new. Reading should not cost other buffers their place.
    pub(crate) was_filled_by_fetch: bool,
    /// The bytes placed, less those that compaction has moved.
    pub(crate) compaction_credit: usize,
    /// Where a run without pins was last found.
    pub(crate) unpinned_hint: usize,
    /// A search that took jobs found no room for a spill of this length, and none has come since.
    pub(crate) unplaceable: usize,
    /// Whether it has passed the high watermark and not yet reached the low one.
    draining: bool,
    /// `None` in the last tier, which has nowhere to spill.
    watermarks: Option<Watermarks>,

    /// A limit for the time being, because the backend refused more or asked for some back.
    pub(crate) temporary_limit: usize,
    /// The backend will not give this many bytes beyond that limit. Zero if it has not refused.
    pub(crate) refused: usize,
    /// What it is shrinking to, because the backend asked for memory back.
    pub(crate) shrink_target: Option<usize>,
    /// A job in it failed, so it takes no spills and is not compacted for the time being.
    pub(crate) closed: bool,
    pub(crate) last_error: Option<Error>,
}

impl Tier {
    pub(super) fn new(index: usize, config: TierConfig, watermarks: Option<Watermarks>) -> Self {
        Self {
            layout: config.layout,
            is_storage: index > 0 && config.layout.is_disk,
            stats: TierStats {
                name: config.name,
                capacity_bytes: config.capacity,
                ..TierStats::default()
            },
            replicas: Slab::new(),
            map: AddressMap::new(config.layout.supply, config.capacity),
            victims: Victims::new(
                config.policy,
                config.keeps_clean_copies && watermarks.is_none(),
            ),
            interrupted: HashMap::new(),
            leaving: 0,
            outgoing: 0,
            pinned: 0,
            unevictable: 0,
            in_flight: 0,
            is_growing: false,
            is_compacting: false,
            releasing: 0,
            released: 0,
            demand: 0,
            is_reserved: false,
            was_filled_by_fetch: false,
            compaction_credit: 0,
            unpinned_hint: 0,
            unplaceable: usize::MAX,
            draining: false,
            watermarks,
            temporary_limit: usize::MAX,
            refused: 0,
            shrink_target: None,
            closed: false,
            last_error: None,
        }
    }

    pub(crate) fn is_last(&self) -> bool {
        self.watermarks.is_none()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.map.capacity
    }

    pub(crate) fn limit(&self) -> usize {
        let limit = self.capacity().min(self.temporary_limit);
        self.shrink_target.map_or(limit, |target| target.min(limit))
    }

    /// How far above the temporary limit the backend's own may lie, if that is worth finding out.
    pub(crate) fn untried(&self) -> usize {
        match self.refused > 0 && self.shrink_target.is_none() {
            true => self.refused.saturating_sub(self.map.step()),
            false => 0,
        }
    }

    pub(crate) fn room(&self) -> usize {
        self.limit().saturating_sub(self.map.used())
    }

    /// The whole pages or other units that it may still take from the backend.
    pub(crate) fn headroom(&self) -> usize {
        let unit = self.map.supply.unit();
        let most = self.limit().saturating_add(unit - 1) / unit * unit;
        most.saturating_sub(self.map.held())
    }

    /// What a buffer of `size` bytes takes of the capacity.
    pub(crate) fn footprint(&self, size: usize) -> usize {
        self.layout.footprint(size)
    }

    /// The most bytes that one spill should take.
    pub(crate) fn batch(&self) -> usize {
        (self.limit() / 32).clamp(1, MAX_BATCH_BYTES)
    }

    /// The bytes that the next spill should take. Ahead of need they follow the backlog, so the
    /// device below always has a little to write, and a fetch never queues behind much.
    pub(crate) fn next_batch(&self) -> usize {
        let most = self.batch();
        if self.is_last() || self.shortfall() > 0 {
            return most;
        }
        let backlog = self.staying().saturating_sub(self.watermark_bytes().0);
        (backlog / BATCHES_PER_BACKLOG).clamp(most.div_ceil(4), most)
    }

    /// The bytes that are used and not on their way out.
    pub(crate) fn staying(&self) -> usize {
        self.map.used() - self.leaving
    }

    /// The bytes that must leave, beyond those that are leaving, for the demand to be met.
    pub(crate) fn shortfall(&self) -> usize {
        (self.staying().saturating_add(self.demand)).saturating_sub(self.limit())
    }

    /// The low and high watermarks in bytes.
    pub(crate) fn watermark_bytes(&self) -> (usize, usize) {
        let limit = self
            .limit()
            .saturating_add(self.untried())
            .min(self.capacity());
        let share = |share: f64| (limit as f64 * share) as usize;
        self.watermarks
            .map_or((limit, limit), |it| (share(it.low), share(it.high)))
    }

    /// The bytes that should leave the tier, beyond those that are leaving.
    pub(crate) fn excess(&mut self) -> usize {
        let ((low, high), staying) = (self.watermark_bytes(), self.staying());
        self.draining = staying > if self.draining { low } else { high };
        let ahead_of_need = if self.draining { staying - low } else { 0 };
        ahead_of_need.max(self.shortfall())
    }

    /// Whether room may yet appear with no help from the holders of buffers.
    pub(crate) fn may_free_room(&mut self) -> bool {
        self.leaving > 0 || self.in_flight > 0 || self.victims.has_any()
    }

    /// Notes that the backend would not give `bytes`. What the tier holds is its limit for now, so
    /// it will spill to make room.
    pub(crate) fn note_refusal(&mut self, bytes: usize, error: Error) {
        (self.temporary_limit, self.refused) = (self.map.held() - self.releasing, bytes);
        self.stats.refusals += 1;
        if !self.closed {
            self.last_error = Some(error);
        }
    }

    /// Whether an interrupted move is about to be completed.
    pub(crate) fn can_resume_move(&self) -> bool {
        !(self.interrupted.is_empty() || self.closed || self.is_compacting)
    }

    pub(crate) fn close(&mut self, error: Error) {
        (self.closed, self.last_error) = (true, Some(error));
    }

    pub(super) fn is_restricted(&self) -> bool {
        self.closed || self.temporary_limit != usize::MAX
    }

    pub(super) fn lift_restrictions(&mut self) {
        (self.temporary_limit, self.refused) = (usize::MAX, 0);
        (self.closed, self.last_error) = (false, None);
        self.unplaceable = usize::MAX;
        self.victims.rescan_blocked();
    }

    pub(crate) fn owner(&self, slot: usize) -> Id {
        self.replicas[slot].owner as Id
    }

    pub(super) fn insert(&mut self, owner: Id, addr: usize, size: usize) -> usize {
        let replica = Replica {
            addr,
            streams: StreamSet::new(),
            owner: owner as u32,
        };
        let slot = growth::insert(&mut self.replicas, replica);
        if size > 0 {
            self.map.occupy(addr, slot);
        }
        slot
    }

    /// Forgets a replica of `size` bytes. Its range still counts as used.
    pub(super) fn remove(&mut self, slot: usize, size: usize) -> (Range<usize>, Vec<Stream>) {
        self.victims.remove(slot);
        let Replica {
            addr, mut streams, ..
        } = self.replicas.remove(slot);
        if size > 0 {
            self.map.vacate(addr);
        }
        if !self.interrupted.is_empty()
            && let Some(rest) = self.interrupted.remove(&slot)
        {
            rest.abandon(&mut self.map);
        }
        (addr..addr + self.footprint(size), streams.take())
    }

    pub(super) fn stats(&self) -> TierStats {
        TierStats {
            used_bytes: self.map.used(),
            reserved_bytes: self.map.held(),
            pinned_bytes: self.pinned,
            buffers: self.replicas.len(),
            ..self.stats.clone()
        }
    }
}
