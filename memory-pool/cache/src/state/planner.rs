//! Joins the index, the requests and the jobs.

use std::collections::BTreeMap;
use std::mem;
use std::task::Waker;

use memory_core_handles::{Error, ErrorKind, Fence};

use super::entry::{Activity, Entry, Link, Save};
use super::index::Index;
use super::jobs::{BlockCopy, Job, Jobs, Purpose};
use super::request::{Demand, Grant, Held, Request, Ticket};
use super::room::Room;
use crate::stats::CacheStats;

/// What wakes a sleeping caller.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wakes {
    /// The end of the request that has its ticket.
    Request,
    Event,
    /// The last block of a flush being saved or dropped.
    Flush,
    /// The end of a job, or of work on a stream.
    Progress,
}

/// What to do once the lock has been released.
#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) jobs: Vec<Job>,
    pub(crate) wakers: Vec<Waker>,
    pub(crate) has_more_room: bool,
    /// A stream's or a fence's destructor calls its driver.
    ended: Vec<Request>,
}

pub(crate) struct Planner {
    pub(crate) index: Index,
    jobs: Jobs,
    requests: BTreeMap<Ticket, Request>,
    sleepers: BTreeMap<Ticket, (Wakes, Waker)>,
    last_ticket: Ticket,
    is_disk: Vec<bool>,
    block_size: usize,
    pub(crate) writes_through: bool,
    /// The jobs whose copies are queued on a stream. They take no place among those that run.
    jobs_on_streams: usize,
    /// Top slots that leases have for themselves, or have been promised.
    unpublished: usize,
    /// The publications and releases that have begun, and have ceased, to wait for a stream.
    pub(crate) deferrals: (u64, u64),
    /// How many copies to the last tier have failed, and why the latest one did.
    pub(crate) failed_saves: (u64, Option<Error>),
    pub(crate) is_stopped: bool,
    has_progressed: bool,
    stats: CacheStats,
    effects: Effects,
}

impl Planner {
    pub(crate) fn new(
        index: Index,
        is_disk: Vec<bool>,
        (block_size, batch): (usize, usize),
        writes_through: bool,
        stats: CacheStats,
    ) -> Self {
        Self {
            index,
            jobs: Jobs::new(batch),
            requests: BTreeMap::new(),
            sleepers: BTreeMap::new(),
            last_ticket: 0,
            is_disk,
            block_size,
            writes_through,
            jobs_on_streams: 0,
            unpublished: 0,
            deferrals: (0, 0),
            failed_saves: (0, None),
            is_stopped: false,
            has_progressed: false,
            stats,
            effects: Effects::default(),
        }
    }

    pub(crate) fn stats(&self) -> CacheStats {
        let mut stats = self.stats.clone();
        (stats.blocks, stats.leased_blocks) = (self.index.len(), self.leased());
        for (stats, slots) in stats.tiers.iter_mut().zip(&self.index.tiers) {
            stats.used_blocks = slots.used();
        }
        stats
    }

    pub(crate) fn leased(&self) -> usize {
        self.index.counts.pinned + self.unpublished
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.jobs.is_idle() && self.jobs_on_streams == 0
    }

    pub(crate) fn new_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// The blocks that `demand` would lease, and how many of those are not leased already.
    pub(crate) fn measure(&self, demand: Demand<'_>) -> (usize, usize) {
        let (mut cached, mut unpinned) = (0, 0);
        for id in self.index.prefix(demand.keys) {
            cached += 1;
            unpinned += usize::from(self.index.entry(id).pins == 0);
        }
        let new = demand.blocks.saturating_sub(cached);
        (cached + new, unpinned + new)
    }

    /// Pins the prefix of a demand that fits. From here on it waits only for copies.
    pub(crate) fn admit(&mut self, demand: Demand<'_>, has_turn: bool) -> Ticket {
        let prefix = self.index.prefix(demand.keys).collect();
        let request = Request::new(&mut self.index, prefix, demand, has_turn);
        self.unpublished += request.missing_slots;
        let ticket = self.new_ticket();
        self.requests.insert(ticket, request);
        ticket
    }

    /// Ends a request that has ended. It has no grant if a block of its prefix was lost.
    pub(crate) fn take(&mut self, ticket: Ticket) -> Option<Option<Grant>> {
        let request = self.requests.get_mut(&ticket)?;
        if !request.has_ended(&self.index) {
            return None;
        }
        if request.has_lost_a_block(&self.index) {
            self.cancel(ticket);
            return Some(None);
        }
        let mut request = self.requests.remove(&ticket)?;
        for (position, &(id, tier)) in request.prefix.iter().enumerate() {
            self.index.touch(id, position + 1 == request.keys, true);
            self.stats.tiers[tier].hits += 1;
        }
        self.stats.hits += request.prefix.len() as u64;
        self.stats.misses += (request.keys - request.prefix.len()) as u64;
        let (blocks, fences) = (request.held(&self.index), mem::take(&mut request.fences));
        let has_turn = request.has_turn;
        self.effects.ended.push(request);
        Some(Some(Grant {
            blocks,
            fences,
            has_turn,
        }))
    }

    /// Gives back what a request has. Its fetches go on, for whoever asks next.
    pub(crate) fn cancel(&mut self, ticket: Ticket) {
        if let Some(mut request) = self.requests.remove(&ticket) {
            self.unpublished -= request.missing_slots;
            let held = request.held(&self.index);
            self.release(&held);
            self.effects.ended.push(request);
        }
    }

    /// The last block goes first, so that a chain's tail is demoted before its head.
    pub(crate) fn release(&mut self, blocks: &[Held]) {
        for block in blocks.iter().rev() {
            match block.entry {
                Some(id) => self.index.unpin(id),
                None => {
                    self.index.tiers[0].release(block.slot);
                    self.unpublished -= 1;
                }
            }
        }
        self.effects.has_more_room = true;
    }

    /// Publishes `blocks[from..]` under `keys[from..]`. A block whose key is known stays the lease's
    /// own, and is published by a later call if the cache has lost that key by then. If
    /// `is_deferred`, the entries that are returned wait for [`confirm`](Self::confirm).
    pub(crate) fn publish(
        &mut self,
        keys: &[u128],
        blocks: &mut [Held],
        from: usize,
        is_deferred: bool,
    ) -> Vec<u32> {
        let mut deferred = Vec::new();
        let all = keys.iter().zip(blocks).enumerate();
        for (position, (&key, block)) in all.filter(|(_, (_, block))| block.entry.is_none()) {
            let is_last = position + 1 == keys.len();
            if let Some(id) = self.index.find(key) {
                if position >= from {
                    self.index.touch(id, is_last, false);
                }
                continue;
            }
            let parent = position.checked_sub(1).map(|before| keys[before]);
            let above = parent.and_then(|key| self.index.find(key));
            let below = |id| self.index.entry(id).link.depth.saturating_add(1);
            let link = Link {
                key,
                parent: parent.unwrap_or(0),
                depth: above.map_or(position as u32, below),
            };
            let stamp = self.index.policy.touch(key, is_last, false);
            let mut entry = Entry::new(link, stamp, 0, block.slot);
            entry.pins = 1 + u32::from(is_deferred);
            if is_deferred {
                entry.activity = Activity::Loading;
            }
            if self.writes_through {
                entry.save = Save::WriteThrough;
            }
            let id = self.index.insert(entry);
            block.entry = Some(id);
            self.unpublished -= 1;
            deferred.extend(is_deferred.then_some(id));
        }
        deferred
    }

    /// Says that the work which wrote some published blocks has stopped.
    pub(crate) fn confirm(&mut self, ids: &[u32], has_succeeded: bool) {
        if !has_succeeded {
            self.abandon_publication(ids);
        }
        for &id in ids.iter().rev() {
            self.index.set_idle(id);
            self.index.unpin(id);
        }
        self.effects.has_more_room = true;
    }

    /// Forgets the keys of blocks whose publisher has failed. They keep their slots for now.
    pub(crate) fn abandon_publication(&mut self, ids: &[u32]) {
        ids.iter().rev().for_each(|&id| self.index.remove(id));
    }

    /// The same for the blocks of a fetch.
    pub(crate) fn abandon_fetch(&mut self, job: &Job) {
        job.copies.iter().for_each(|it| self.index.remove(it.id));
    }

    pub(crate) fn end_deferral(&mut self) {
        self.deferrals.1 += 1;
        self.has_progressed = true;
    }

    /// Has every block copied to the last tier, the least recently used first.
    pub(crate) fn start_flush(&mut self) {
        let last = self.index.last_tier();
        let unsaved = self.index.entries().filter(|(_, entry)| !entry.is_in(last));
        let mut unsaved: Vec<_> = unsaved.map(|(id, entry)| (entry.stamp.order, id)).collect();
        unsaved.sort_unstable();
        for (_, id) in unsaved {
            self.index.update(id, |entry| entry.save = Save::Flush);
        }
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.index.counts.flushing == 0
    }

    /// Says that a job's copies are queued. Gives its request the fences of its layers, or gives
    /// them back if that has been cancelled.
    pub(crate) fn leave_to_stream(&mut self, job: &Job, fences: Vec<Fence>) -> Vec<Fence> {
        self.jobs.end(job);
        self.jobs_on_streams += 1;
        if let Purpose::Fetch(ticket, _) = job.purpose
            && let Some(request) = self.requests.get_mut(&ticket)
        {
            return mem::replace(&mut request.fences, fences);
        }
        fences
    }

    pub(crate) fn start_own_job(&mut self, ticket: Ticket) -> Option<Job> {
        self.jobs.start_own(ticket)
    }

    pub(crate) fn end_job(&mut self, job: &Job) {
        self.jobs.end(job);
        self.end_copies(job);
    }

    pub(crate) fn end_job_on_stream(&mut self, job: &Job) {
        self.jobs_on_streams -= 1;
        self.end_copies(job);
    }

    fn end_copies(&mut self, job: &Job) {
        self.has_progressed = true;
        for copy in &job.copies {
            let (tiers, size) = (&mut self.stats.tiers, self.block_size as u64);
            match &copy.outcome {
                Ok(()) => {
                    tiers[copy.from.tier].bytes_out += size;
                    tiers[copy.to.tier].bytes_in += size;
                }
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    tiers[copy.from.tier].corrupt_reads += 1;
                }
                Err(_) => tiers[copy.to.tier].failed_copies += 1,
            }
            match job.purpose {
                Purpose::Fetch(..) => {
                    if copy.outcome.is_err() {
                        self.index.remove(copy.id);
                    }
                    self.index.set_idle(copy.id);
                }
                Purpose::Write => self.end_write(copy),
            }
        }
    }

    fn end_write(&mut self, copy: &BlockCopy) {
        let BlockCopy { id, from, to, .. } = *copy;
        let entry = self.index.entry(id);
        let is_leaving = entry.activity == Activity::Demoting
            && entry.pins == 0
            && usize::from(entry.home) == from.tier;
        let Err(error) = &copy.outcome else {
            if entry.is_removed {
                self.index.tiers[to.tier].release(to.slot);
                return self.index.set_idle(id);
            }
            return self.index.update(id, |entry| {
                (entry.slots[to.tier], entry.checksum) = (to.slot, copy.checksum);
                entry.activity = Activity::Idle;
                if is_leaving {
                    entry.home = to.tier as u8;
                }
            });
        };
        if entry.save != Save::No {
            self.failed_saves = (self.failed_saves.0 + 1, Some(error.clone()));
        }
        // To keep it would be to try the same copy again, and a dead disk must not stop the server.
        if is_leaving {
            self.index.remove(id);
        }
        self.index.tiers[to.tier].release(to.slot);
        self.index.update(id, |entry| {
            (entry.activity, entry.save) = (Activity::Idle, Save::No)
        });
    }

    /// Serves the requests in order, and makes room for what they still lack.
    pub(crate) fn plan(&mut self) {
        while !self.is_stopped {
            for (&ticket, request) in &mut self.requests {
                if !request.place(ticket, &mut self.index, &mut self.jobs, &self.is_disk) {
                    break;
                }
            }
            let missing: usize = self.requests.values().map(|it| it.missing_slots).sum();
            let wanted = missing + self.index.counts.needing_top_slot;
            let is_idle = self.is_idle();
            let mut room = Room::new(&mut self.index);
            room.make(wanted, self.jobs.batch);
            if !room.has_freed && room.copies.is_empty() && is_idle {
                room.force(wanted);
            }
            let (copies, evicted, has_freed) = (room.copies, room.evicted, room.has_freed);
            self.stats.evicted_blocks += evicted;
            self.jobs.push_writes(copies, &self.is_disk);
            if !has_freed {
                break;
            }
        }
    }

    /// Returns the waker that this one replaces.
    pub(crate) fn sleep(&mut self, ticket: Ticket, wakes: Wakes, waker: Waker) -> Option<Waker> {
        let replaced = self.sleepers.insert(ticket, (wakes, waker));
        replaced.map(|(_, waker)| waker)
    }

    pub(crate) fn stop_sleeping(&mut self, ticket: Ticket) -> Option<Waker> {
        self.sleepers.remove(&ticket).map(|(_, waker)| waker)
    }

    /// Plans, and hands over what follows from the changes since the last call.
    pub(crate) fn take_effects(&mut self) -> Effects {
        self.plan();
        let mut effects = mem::take(&mut self.effects);
        effects
            .jobs
            .extend(std::iter::from_fn(|| self.jobs.start_next()));
        let has_progressed = mem::take(&mut self.has_progressed);
        let is_due = |ticket: &Ticket, (wakes, _): &mut (Wakes, Waker)| match wakes {
            Wakes::Request => {
                (self.requests.get_mut(ticket)).is_some_and(|it| it.has_ended(&self.index))
            }
            Wakes::Event => !self.index.events.is_empty(),
            Wakes::Flush => self.index.counts.flushing == 0,
            Wakes::Progress => has_progressed,
        };
        let due = self.sleepers.extract_if(.., is_due);
        effects.wakers.extend(due.map(|(_, (_, waker))| waker));
        effects
    }
}
