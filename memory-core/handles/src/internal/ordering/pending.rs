//! The freed blocks that streams may still be using.

use std::collections::{BTreeMap, HashMap, VecDeque};

use slab::Slab;

use crate::Stream;
use crate::internal::{is_abandoned, stream_id};

use super::capture_sets::Captures;
use super::stream_state::{Due, Shortcut, StreamState};
use super::{InFlight, ListId, OwnList, Stamp};

/// Streams beyond this many get no free list, which costs a pool 16 KiB, so their blocks wait.
const MOST_LISTS: ListId = 1024;
/// Beyond this many streams, those that the program still has are closed too if they are quiet.
const MANY_STREAMS: usize = 64;

/// Blocks that wait are fenced when they come to this many bytes, or to `BATCH_BLOCKS` blocks.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_BLOCKS: usize = 16;
/// Free lists are fenced only while other streams are short of memory: for two turnovers of the
/// pool after a miss, in batches of a 64th of it.
const BATCHES_IN_A_POOL: usize = 64;
const BATCHES_AFTER_A_MISS: usize = 2 * BATCHES_IN_A_POOL;

/// The tables of a pool, as its lock guards them.
pub trait FreeLists: Sized {
    /// A freed block that is in no list.
    type Block: Copy;

    fn pending(&mut self) -> &mut PendingFrees<Self::Block>;

    fn size_of(&self, block: Self::Block) -> usize;

    fn make_idle(&mut self, block: Self::Block);

    /// Prepares an empty list.
    fn open_list(&mut self, list: ListId);

    fn is_empty(&self, list: ListId) -> bool;

    /// Adds a block to a stream's list, or with no stamp to a capture's.
    fn push(&mut self, list: ListId, block: Self::Block, stamp: Option<Stamp>);

    /// Moves what is not `in_flight` out of a stream's list: to another stream's, with a stamp of
    /// that stream, or else to idle memory.
    fn release_completed(&mut self, list: ListId, in_flight: InFlight, to: Option<(ListId, Stamp)>);

    /// Empties a capture's list.
    fn drain(&mut self, list: ListId) -> Vec<Self::Block>;
}

struct Waiter<B> {
    block: B,
    streams_left: usize,
    /// Whether a stream may have it once no other stream is left.
    reusable: bool,
}

pub struct PendingFrees<B> {
    pub(super) shortcut: Shortcut,
    pub(super) streams: Vec<StreamState>,
    by_id: BTreeMap<usize, usize>,
    /// The last of `streams` to be looked up, and the last to be checked for disuse.
    latest: usize,
    checked: usize,
    /// The bytes after which a free list is fenced, and for how many more batches.
    batch: usize,
    batches_left: usize,
    pub(super) due: Vec<Due>,
    waiters: Slab<Waiter<B>>,
    waiting_bytes: usize,
    lists: ListId,
    pub(super) vacant_lists: Vec<ListId>,
    /// Rises whenever memory gets past a fence.
    pub(super) releases: u64,
    /// The threads that are waiting for a fence, which they have not taken.
    pub(super) waiting_threads: usize,
    pub(super) captures: Captures<B>,
}

impl<B: Copy> PendingFrees<B> {
    pub fn new() -> Self {
        Self {
            shortcut: Shortcut::NONE,
            streams: Vec::new(),
            by_id: BTreeMap::new(),
            latest: 0,
            checked: 0,
            batch: 0,
            batches_left: 0,
            due: Vec::new(),
            waiters: Slab::new(),
            waiting_bytes: 0,
            lists: 0,
            vacant_lists: Vec::new(),
            releases: 0,
            waiting_threads: 0,
            captures: Captures::new(),
        }
    }

    /// Whether the owner should [record fences](super::Fences::record_due) once it has unlocked.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    #[inline(always)]
    pub fn is_capturing(&self) -> bool {
        !self.captures.running.is_empty()
    }

    /// Whether a thread is recording, polling or waiting for a fence.
    pub(super) fn is_asking_driver(&self) -> bool {
        self.waiting_threads > 0 || self.streams.iter().any(|state| state.is_polled)
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    pub fn releases(&self) -> u64 {
        self.releases
    }

    pub fn has_running_fences(&self) -> bool {
        self.streams.iter().any(|state| !state.fences.is_empty())
    }

    /// The streams that may be using a freed block, or a block of a graph.
    pub fn streams(&self) -> impl Iterator<Item = &Stream> {
        let busy = self.streams.iter().filter(|state| !state.is_quiet());
        busy.map(|state| &state.stream)
            .chain(self.captures.origins())
    }

    #[inline(always)]
    pub(super) fn position(&mut self, id: usize) -> Option<usize> {
        match self.streams.get(self.latest) {
            Some(state) if state.id == id => Some(self.latest),
            _ => self.search(id),
        }
    }

    #[inline(never)]
    fn search(&mut self, id: usize) -> Option<usize> {
        self.latest = *self.by_id.get(&id)?;
        Some(self.latest)
    }

    #[inline]
    pub(super) fn find(&mut self, id: usize) -> Option<&mut StreamState> {
        self.position(id).map(|at| &mut self.streams[at])
    }

    /// The free list of `stream`, if it has one.
    #[inline]
    pub fn list_of(&mut self, stream: &Stream) -> Option<OwnList> {
        let state = self.find(stream_id(stream))?;
        Some(OwnList {
            list: state.list?,
            in_flight: state.in_flight,
        })
    }

    /// What [`note_free`](Self::note_free) would say, if it would have nothing to note.
    #[inline(always)]
    pub fn shortcut_for(&self, stream: &Stream) -> Option<(ListId, Stamp)> {
        (self.shortcut.id == stream_id(stream)).then_some(self.shortcut.place)
    }

    /// Says where, and with what stamp, `bytes` go that were used on `stream` alone. `None` if
    /// that takes more thought, which [`free`](Self::free) gives it.
    #[inline(never)]
    pub fn note_free(&mut self, stream: &Stream, bytes: usize) -> Option<(ListId, Stamp)> {
        if self.is_capturing() {
            return None;
        }
        let at = self.position(stream_id(stream))?;
        let place = self.note_free_at(at, bytes)?;
        if self.batches_left == 0 {
            let id = stream_id(stream);
            self.shortcut = Shortcut { id, place };
        }
        Some(place)
    }

    /// `bytes` is not zero.
    #[inline(always)]
    fn note_free_at(&mut self, at: usize, bytes: usize) -> Option<(ListId, Stamp)> {
        let state = &mut self.streams[at];
        let place = (state.list?, state.in_flight.newest);
        (state.unfenced, state.was_used) = (state.unfenced.saturating_add(bytes), true);
        let ends_batch = self.batches_left > 0 && state.unfenced > self.batch;
        if ends_batch && self.make_due(at, false) {
            self.batches_left -= 1;
        }
        Some(place)
    }

    fn make_due(&mut self, at: usize, close: bool) -> bool {
        let state = &mut self.streams[at];
        let is_new = !std::mem::replace(&mut state.is_due, true);
        if is_new {
            let id = state.id;
            self.due.push(Due { id, close });
        }
        is_new
    }

    /// Whether any stream but `asker` may hold freed memory.
    pub fn has_other_streams(&self, asker: Option<&Stream>) -> bool {
        let asker = asker.map(stream_id);
        self.streams.iter().any(|state| Some(state.id) != asker)
    }

    /// Notes that a request found nothing in a pool of `pool_bytes`. A fence that is recorded only
    /// now covers all the work queued since the frees, so from here on they are fenced in time.
    pub fn note_miss(&mut self, asker: Option<&Stream>, pool_bytes: usize) {
        if self.has_other_streams(asker) {
            self.shortcut = Shortcut::NONE;
            self.batch = pool_bytes / BATCHES_IN_A_POOL;
            self.batches_left = BATCHES_AFTER_A_MISS;
        }
    }

    /// Like [`free`](Self::free), for a block that no capture wants.
    pub fn free_behind<T: FreeLists<Block = B>>(
        tables: &mut T,
        block: B,
        streams: &[Stream],
        reusable: bool,
    ) {
        let bytes = tables.size_of(block);
        match streams {
            [] => return tables.make_idle(block),
            [stream] if reusable => {
                if let Some((list, stamp)) = Self::open_list_for(tables, stream, bytes) {
                    return tables.push(list, block, Some(stamp));
                }
            }
            _ => {}
        }
        let pending = tables.pending();
        let index = pending.waiters.insert(Waiter {
            block,
            streams_left: streams.len(),
            reusable,
        });
        pending.waiting_bytes += bytes;
        for stream in streams {
            let at = pending.open(stream);
            pending.wait_on(at, index, bytes);
        }
    }

    fn wait_on(&mut self, at: usize, waiter: usize, bytes: usize) {
        let state = &mut self.streams[at];
        state.waiting.push_back((waiter, state.in_flight.newest));
        (state.unfenced, state.was_used) = (state.unfenced.saturating_add(bytes), true);
        state.unfenced_waiting += bytes.clamp(BATCH_BYTES / BATCH_BLOCKS, BATCH_BYTES);
        if state.unfenced_waiting >= BATCH_BYTES {
            self.make_due(at, false);
        }
    }

    /// Like [`note_free`](Self::note_free), and gives the stream a list if there is one to give.
    fn open_list_for<T: FreeLists<Block = B>>(
        tables: &mut T,
        stream: &Stream,
        bytes: usize,
    ) -> Option<(ListId, Stamp)> {
        let at = tables.pending().open(stream);
        if tables.pending().streams[at].list.is_none() {
            tables.pending().streams[at].list = Self::new_list(tables);
        }
        tables.pending().note_free_at(at, bytes)
    }

    pub(super) fn new_list<T: FreeLists<Block = B>>(tables: &mut T) -> Option<ListId> {
        let pending = tables.pending();
        let list = pending.vacant_lists.pop().or_else(|| {
            let list = Some(pending.lists).filter(|&list| list < MOST_LISTS)?;
            pending.lists += 1;
            Some(list)
        })?;
        tables.open_list(list);
        Some(list)
    }

    fn open(&mut self, stream: &Stream) -> usize {
        let id = stream_id(stream);
        if let Some(at) = self.position(id) {
            return at;
        }
        self.shortcut = Shortcut::NONE;
        // Each new stream pays for a look at two old ones, so short-lived streams never pile up.
        for _ in 0..self.streams.len().min(2) {
            self.checked = (self.checked + 1) % self.streams.len();
            let has_many = self.streams.len() > MANY_STREAMS;
            let state = &mut self.streams[self.checked];
            let was_used = std::mem::take(&mut state.was_used);
            if is_abandoned(&state.stream) || has_many && !was_used {
                self.make_due(self.checked, true);
            }
        }
        self.by_id.insert(id, self.streams.len());
        self.streams.push(StreamState::new(stream));
        self.streams.len() - 1
    }

    /// Makes the next poll of `stream` record a fence, though nothing has been freed on it.
    pub(super) fn ask_for_fence(&mut self, stream: &Stream) {
        let at = self.open(stream);
        self.streams[at].unfenced = self.streams[at].unfenced.max(1);
    }

    /// Forgets a stream that holds nothing. The caller has a handle to it.
    pub(super) fn close(&mut self, at: usize) {
        let state = self.streams.swap_remove(at);
        self.by_id.remove(&state.id);
        if let Some(moved) = self.streams.get(at) {
            self.by_id.insert(moved.id, at);
        }
        self.vacant_lists.extend(state.list);
    }

    /// Removes the oldest block that waits on the stream `at`, unless it is `in_flight`.
    fn pop_waiter(&mut self, at: usize, in_flight: InFlight) -> Option<usize> {
        let waiting = &mut self.streams[at].waiting;
        waiting
            .front()
            .filter(|(_, stamp)| !in_flight.contains(*stamp))?;
        waiting.pop_front().map(|(index, _)| index)
    }

    fn end_wait<T: FreeLists<Block = B>>(tables: &mut T, index: usize) -> B {
        let block = tables.pending().waiters.remove(index).block;
        tables.pending().waiting_bytes -= tables.size_of(block);
        block
    }

    /// Notes that the work of the stream `at` has ended for every stamp up to `last`.
    pub(super) fn complete<T: FreeLists<Block = B>>(tables: &mut T, at: usize, last: Stamp) {
        let pending = tables.pending();
        pending.releases += 1;
        let state = &mut pending.streams[at];
        (state.in_flight.oldest, state.has_completed) = (last.next(), true);
        let in_flight = state.in_flight;
        while let Some(index) = tables.pending().pop_waiter(at, in_flight) {
            let waiter = &mut tables.pending().waiters[index];
            waiter.streams_left -= 1;
            if waiter.streams_left == 0 {
                let block = Self::end_wait(tables, index);
                tables.make_idle(block);
            }
        }
    }

    /// Gives `receiver` what the stream `at` freed with stamps up to `last`. All further work of
    /// `receiver` waits for a fence that covers those.
    pub(super) fn hand_over<T: FreeLists<Block = B>>(
        tables: &mut T,
        at: usize,
        last: Stamp,
        receiver: &Stream,
    ) {
        let state = &tables.pending().streams[at];
        let (list, mut in_flight) = (state.list, state.in_flight);
        in_flight.oldest = last.next();
        let Some(to) = Self::open_list_for(tables, receiver, 1) else {
            return;
        };
        if let Some(list) = list {
            tables.release_completed(list, in_flight, Some(to));
        }
        let pending = tables.pending();
        let receiver = pending.open(receiver);
        while let Some(index) = pending.pop_waiter(at, in_flight) {
            pending.wait_on(receiver, index, 1);
        }
        pending.releases += 1;
    }

    /// Moves to the free list of `stream` the reusable blocks that wait for no other stream.
    /// Returns whether there were any.
    pub fn claim_waiting<T: FreeLists<Block = B>>(tables: &mut T, stream: &Stream) -> bool {
        let pending = tables.pending();
        let Some(at) = pending.position(stream_id(stream)) else {
            return false;
        };
        let mut entries: HashMap<usize, usize> = HashMap::new();
        for &(index, _) in &pending.streams[at].waiting {
            *entries.entry(index).or_default() += 1;
        }
        entries.retain(|&index, &mut count| {
            pending.waiters[index].reusable && pending.waiters[index].streams_left == count
        });
        if entries.is_empty() {
            return false;
        }
        let Some((list, stamp)) = Self::open_list_for(tables, stream, 1) else {
            return false;
        };
        let (claimed, rest): (VecDeque<_>, _) = tables.pending().streams[at]
            .waiting
            .iter()
            .partition(|(index, _)| entries.contains_key(index));
        tables.pending().streams[at].waiting = rest;
        for (index, _) in claimed {
            if entries.remove(&index).is_some() {
                let block = Self::end_wait(tables, index);
                tables.push(list, block, Some(stamp));
            }
        }
        true
    }
}
