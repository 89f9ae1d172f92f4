//! The bookkeeping of a block pool: the position and the state of each block id.

use std::collections::{HashMap, TryReserveError, VecDeque};
use std::mem::ManuallyDrop;

use memory_core_handles::internal::ordering::{
    FreeLists, InFlight, ListId, PendingFrees, SetId, Stamp,
};
use memory_core_handles::{Label, Stream};

use super::records::{BlockState, FreeSlot, Position, Record, Records, reserve_capacity};
use super::snapshot::{BlockPoolStats, Counts};

/// The free blocks of one stream or graph capture, oldest first. Each is recorded as free.
type FreeList = VecDeque<(FreeSlot, Option<Stamp>)>;

/// The memory of an unreachable pool, and the streams that may still be using it.
pub(super) struct Remains<C> {
    pub(super) chunks: ManuallyDrop<Vec<C>>,
    pub(super) streams: Vec<Stream>,
}

/// The table stores a `C` for each chunk, and never looks inside it.
///
/// Each position in each chunk has one slot. That slot is idle, in `lists` or `pending`, in a
/// `RawBlock`, or divided between `records` and `unpinned_positions`.
pub(super) struct Table<C> {
    pub(super) chunks: Vec<Option<C>>,
    pub(super) total: usize,
    /// How often a block has been allocated or reserved, and how often freed or released.
    takes: u64,
    returns: u64,
    /// The reservations that ended without an allocation.
    cancellations: u64,
    pub(super) counts: Counts,
    reserved: usize,
    unpinned: usize,
    peak: usize,
    /// A thread is growing the pool, shrinking it or moving blocks, outside the lock.
    pub(super) in_maintenance: bool,
    /// The last `TensorBlockPool` is gone.
    pub(super) closed: bool,
    pub(super) stride: usize,
    /// The CPU cannot touch the memory, so a stream may reuse its own blocks before their fence.
    pub(super) is_opaque: bool,
    pub(super) pending: PendingFrees<FreeSlot>,
    pub(super) lists: Vec<FreeList>,
    /// The allocated blocks that belong to a captured graph, by id.
    pub(super) capture_sets: HashMap<u32, SetId>,
    /// Indexed by id. Only the entries of unpinned blocks are valid.
    pub(super) unpinned_positions: Vec<Position>,
    pub(super) unpinned_streams: HashMap<u32, Vec<Stream>>,
    /// The lowest is last, so a contiguous pool's ids stay in the order of their positions.
    retired_ids: Vec<u32>,
    vacant_chunks: Vec<u32>,
    pub(super) records: Records,
}

impl<C> Table<C> {
    pub(super) fn new(stride: usize, is_opaque: bool) -> Self {
        Self {
            chunks: Vec::new(),
            total: 0,
            takes: 0,
            returns: 0,
            cancellations: 0,
            counts: Counts::default(),
            reserved: 0,
            unpinned: 0,
            peak: 0,
            in_maintenance: false,
            closed: false,
            stride,
            is_opaque,
            pending: PendingFrees::new(),
            lists: Vec::new(),
            capture_sets: HashMap::new(),
            unpinned_positions: Vec::new(),
            unpinned_streams: HashMap::new(),
            retired_ids: Vec::new(),
            vacant_chunks: Vec::new(),
            records: Records::new(),
        }
    }

    /// The blocks that are allocated or reserved.
    #[inline]
    pub(super) fn taken(&self) -> usize {
        (self.takes - self.returns) as usize
    }

    /// Notes that a block that was free is now `Pinned` or `Reserved`.
    #[inline(always)]
    pub(super) fn note_taken(&mut self, slot: FreeSlot, state: BlockState, owner: Label) {
        self.takes += 1;
        if self.taken() > self.peak {
            self.peak = self.taken();
        }
        if state == BlockState::Reserved {
            self.reserved += 1;
        }
        let record = Record {
            generation: slot.generation,
            owner,
            state,
        };
        self.records.write(slot.id, record);
    }

    pub(super) fn allocate_reserved(&mut self, id: u32) {
        self.reserved -= 1;
        self.records.all()[id as usize].state = BlockState::Pinned;
    }

    pub(super) fn release_reserved(&mut self, slot: FreeSlot) {
        self.reserved -= 1;
        self.cancellations += 1;
        self.release(slot, &[]);
    }

    /// Frees a pinned block on which `streams` may have work queued.
    #[inline(always)]
    pub(super) fn release(&mut self, mut slot: FreeSlot, streams: &[Stream]) {
        self.returns += 1;
        slot.generation += 1;
        if streams.is_empty() {
            self.records.push_idle(slot);
        } else {
            self.records.write(slot.id, Record::free(slot));
            self.free_after(slot, streams);
        }
    }

    /// The list that a request on `stream` may take from, and the set that its blocks then join.
    pub(super) fn source_for(&mut self, stream: &Stream) -> (Option<ListId>, Option<SetId>) {
        match self.pending.member(stream) {
            Some(member) => (member.list, Some(member.set)),
            None => (self.pending.list_of(stream).map(|own| own.list), None),
        }
    }

    pub(super) fn list(&mut self, list: ListId) -> &mut FreeList {
        &mut self.lists[usize::from(list)]
    }

    /// Queues a block that is recorded as free until `streams`, at least one, have finished with
    /// it.
    fn free_after(&mut self, slot: FreeSlot, streams: &[Stream]) {
        let capture_sets =
            (!self.capture_sets.is_empty()).then(|| self.capture_sets.remove(&slot.id));
        PendingFrees::free(self, slot, capture_sets.flatten(), streams, self.is_opaque);
    }

    pub(super) fn unpin(&mut self, slot: FreeSlot, streams: Vec<Stream>) {
        self.unpinned += 1;
        self.records.all()[slot.id as usize].state = BlockState::Unpinned;
        self.unpinned_positions[slot.id as usize] = slot.position;
        if !streams.is_empty() {
            self.unpinned_streams.insert(slot.id, streams);
        }
    }

    /// Undoes [`unpin`](Self::unpin).
    pub(super) fn pin(&mut self, id: u32) -> (FreeSlot, Vec<Stream>) {
        self.unpinned -= 1;
        self.records.all()[id as usize].state = BlockState::Pinned;
        let streams = self.unpinned_streams.remove(&id).unwrap_or_default();
        (self.unpinned_slot(id), streams)
    }

    pub(super) fn unpinned_slot(&mut self, id: u32) -> FreeSlot {
        FreeSlot {
            generation: self.records.all()[id as usize].generation,
            id,
            position: self.unpinned_positions[id as usize],
        }
    }

    /// Whether nothing can reach the pool or its memory any more.
    #[inline]
    pub(super) fn is_unreachable(&self) -> bool {
        self.closed && self.taken() == self.unpinned
    }

    /// Takes all the chunks, the last first, if the pool is unreachable and no other thread has
    /// taken them or is changing them.
    #[inline]
    pub(super) fn take_remains(&mut self) -> Option<Remains<C>> {
        (self.is_unreachable() && !self.in_maintenance).then(|| self.remains())
    }

    #[cold]
    fn remains(&mut self) -> Remains<C> {
        self.in_maintenance = true;
        let unpinned = self.unpinned_streams.values().flatten();
        let mut streams = Vec::new();
        for stream in self.pending.streams().chain(unpinned) {
            if !streams.contains(stream) {
                streams.push(stream.clone());
            }
        }
        let chunks = ManuallyDrop::new(self.chunks.drain(..).rev().flatten().collect());
        Remains { chunks, streams }
    }

    /// The blocks that were taken at once, out of those that were free.
    pub(super) fn hits(&self) -> u64 {
        self.takes - self.counts.late_takes
    }

    /// Makes room for a chunk of `blocks`, and returns the number that it must have.
    pub(super) fn prepare_chunk(&mut self, blocks: usize) -> Result<u32, TryReserveError> {
        let known = self.unpinned_positions.len();
        let ids = known.max(self.total + blocks);
        self.records
            .edit_idle(|idle| reserve_capacity(idle, self.total + blocks))?;
        reserve_capacity(&mut self.unpinned_positions, ids)?;
        self.records.extend_to(ids)?;
        let vacant = self.vacant_chunks.last().copied();
        Ok(vacant.unwrap_or(self.chunks.len() as u32))
    }

    /// Adds the chunk that was last prepared, all of it free and its lowest block on top.
    pub(super) fn add_chunk(&mut self, chunk: C, number: u32, blocks: usize) {
        let first = self.records.idle().len();
        for index in 0..blocks as u32 {
            let id = self.retired_ids.pop().unwrap_or_else(|| {
                self.unpinned_positions.push(Position::default());
                self.unpinned_positions.len() as u32 - 1
            });
            let generation = self.records.all()[id as usize].generation;
            self.records.push_idle(FreeSlot {
                generation,
                id,
                position: Position {
                    chunk: number,
                    index,
                },
            });
        }
        self.records.edit_idle(|idle| idle[first..].reverse());
        self.total += blocks;
        self.counts.grown += blocks as u64;
        match self.vacant_chunks.pop() {
            Some(number) => self.chunks[number as usize] = Some(chunk),
            None => self.chunks.push(Some(chunk)),
        }
    }

    /// For each chunk, how many of its blocks nothing is using.
    pub(super) fn free_by_chunk(&self) -> Vec<usize> {
        let mut counts = vec![0; self.chunks.len()];
        for slot in self.records.idle() {
            counts[slot.position.chunk as usize] += 1;
        }
        counts
    }

    /// Takes out wholly free chunks, the last first, until `enough` blocks are gone, and leaves at
    /// least `floor`. With `only_tail` it stops at the first chunk that must stay.
    pub(super) fn remove_free_chunks(
        &mut self,
        enough: usize,
        floor: usize,
        only_tail: bool,
        blocks_in: impl Fn(&C) -> usize,
    ) -> Vec<C> {
        if self.pending.is_capturing() {
            return Vec::new();
        }
        let (before, free) = (self.total, self.free_by_chunk());
        let mut removed = Vec::new();
        for (number, (entry, free)) in self.chunks.iter_mut().zip(free).enumerate().rev() {
            let can_go = free <= self.total.saturating_sub(floor) && before - self.total < enough;
            if let Some(chunk) = entry.take_if(|chunk| can_go && blocks_in(chunk) == free) {
                self.total -= free;
                self.vacant_chunks.push(number as u32);
                removed.push(chunk);
            } else if only_tail && entry.is_some() {
                break;
            }
        }
        let is_removed = |slot: &mut FreeSlot| self.chunks[slot.position.chunk as usize].is_none();
        let gone: Vec<FreeSlot> = self
            .records
            .edit_idle(|idle| idle.extract_if(.., is_removed).collect());
        let records = self.records.all();
        for slot in gone {
            records[slot.id as usize].state = BlockState::Retired;
            self.retired_ids.push(slot.id);
        }
        self.retired_ids.sort_unstable_by(|a, b| b.cmp(a));
        removed
    }

    pub(super) fn stats(&self) -> BlockPoolStats {
        let allocated = self.taken() - self.reserved;
        let deallocations = self.returns - self.cancellations;
        BlockPoolStats {
            total_blocks: self.total,
            free_blocks: self.total - self.taken(),
            allocated_blocks: allocated,
            reserved_blocks: self.reserved,
            peak_blocks: self.peak,
            allocations: deallocations + allocated as u64,
            deallocations,
        }
    }
}

impl<C> FreeLists for Table<C> {
    type Block = FreeSlot;

    fn pending(&mut self) -> &mut PendingFrees<FreeSlot> {
        &mut self.pending
    }

    fn size_of(&self, _: FreeSlot) -> usize {
        self.stride
    }

    fn make_idle(&mut self, slot: FreeSlot) {
        self.records.push_idle(slot);
    }

    fn open_list(&mut self, list: ListId) {
        let count = self.lists.len().max(usize::from(list) + 1);
        self.lists.resize_with(count, FreeList::new);
    }

    fn is_empty(&self, list: ListId) -> bool {
        self.lists[usize::from(list)].is_empty()
    }

    fn push(&mut self, list: ListId, slot: FreeSlot, stamp: Option<Stamp>) {
        self.list(list).push_back((slot, stamp));
    }

    fn release_completed(
        &mut self,
        list: ListId,
        in_flight: InFlight,
        to: Option<(ListId, Stamp)>,
    ) {
        let is_complete = |&mut (_, stamp): &mut (FreeSlot, Option<Stamp>)| {
            stamp.is_some_and(|stamp| !in_flight.contains(stamp))
        };
        while let Some((slot, _)) = self.list(list).pop_front_if(is_complete) {
            match to {
                Some((list, stamp)) => self.push(list, slot, Some(stamp)),
                None => self.make_idle(slot),
            }
        }
    }

    fn drain(&mut self, list: ListId) -> Vec<FreeSlot> {
        self.list(list).drain(..).map(|(slot, _)| slot).collect()
    }
}
