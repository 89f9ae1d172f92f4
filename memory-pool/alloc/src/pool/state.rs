//! The tables that the pool's lock guards.

use std::collections::BTreeMap;
use std::slice;

use memory_core_handles::internal::Reserved;
use memory_core_handles::{Allocation, Error, ErrorKind, Granted, Result, Stream};

use super::size_classes::{Cache, Class, SizeClassLists};
use super::stats::Counts;
use super::taken_node::TakenNode;
use crate::placement::{IDLE, NodeId, Placement, bin_of};
use memory_core_handles::internal::ordering::{FreeLists, InFlight, ListId, PendingFrees, Stamp};

/// Whether the pool sleeps.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Awake,
    /// One thread is putting it to sleep or waking it. No other may take or give back memory.
    Changing,
    /// The tables are as if it were awake, but no page is committed and nothing is handed out.
    Asleep,
}

pub(super) struct State {
    pub(super) placement: Placement,
    pub(super) phase: Phase,
    /// Whether the upstream has been given the pages that `reserved` counts, for a sleep.
    pub(super) has_no_pages: bool,
    /// Bytes in blocks that are live or in a thread's cache.
    pub(super) used: usize,
    /// The most that the program has needed at once since the last trim.
    pub(super) peak_needed: usize,
    /// Bytes committed or allocated from the upstream.
    pub(super) reserved: usize,
    /// A copy of that, with its peak, for a tracker above the pool.
    pub(super) published: Reserved,
    pub(super) counts: Counts,
    /// What holds for all of them.
    granted: Granted,
    /// Bytes that threads are now asking the upstream for. They count against the limit.
    pub(super) growing: usize,
    /// How many of those threads are asking for more than they need.
    with_spare: usize,
    /// Bytes of `reserved` that threads are now giving back, and moving.
    pub(super) releasing: usize,
    pub(super) moving: usize,
    /// How often the upstream has given or taken memory.
    pub(super) changes: u64,
    /// The count of releases when a wait for a stream at the bound on waste last timed out.
    pub(super) stalled_at: Option<u64>,
    /// Memory above the idle threshold was still in flight when it was last looked at.
    pub(super) excess_in_flight: bool,
    /// The chunks or reservations, by address.
    pub(super) extents: BTreeMap<usize, Allocation>,
    pub(super) pending: PendingFrees<NodeId>,
    /// Small blocks on their way from the thread that freed them to one that allocates.
    pub(super) depot: Cache,
}

impl State {
    pub(super) fn new(published: Reserved) -> Self {
        Self {
            placement: Placement::new(),
            phase: Phase::Awake,
            has_no_pages: false,
            used: 0,
            peak_needed: 0,
            reserved: 0,
            published,
            counts: Counts::default(),
            granted: Granted::default(),
            growing: 0,
            with_spare: 0,
            releasing: 0,
            moving: 0,
            changes: 0,
            stalled_at: None,
            excess_in_flight: false,
            extents: BTreeMap::new(),
            pending: PendingFrees::new(),
            depot: Cache::new(),
        }
    }

    #[inline(always)]
    pub(super) fn note_used(&mut self, size: usize) {
        self.used += size;
        self.peak_needed = self.peak_needed.max(self.used);
    }

    /// Counts a taken node of `size` bytes as used.
    #[inline(always)]
    pub(super) fn hand_out(&mut self, (node, addr): (NodeId, usize), size: usize) -> TakenNode {
        self.note_used(size);
        TakenNode::new(addr, node, self.granted)
    }

    /// The constant-time search of idle memory.
    #[inline(always)]
    pub(super) fn take_idle(&mut self, size: usize) -> Option<TakenNode> {
        if self.placement.is_full() {
            return None;
        }
        let found = self.placement.take(size)?;
        Some(self.hand_out(found, size))
    }

    /// The constant-time search of idle memory and the free list of `stream`, outside captures.
    #[inline(always)]
    pub(super) fn take_on_stream(&mut self, size: usize, stream: &Stream) -> Option<TakenNode> {
        // A stream that has the pool to itself has merged all idle memory into its list.
        match self.pending.shortcut_for(stream) {
            Some((list, _)) if self.placement.is_empty(IDLE) => self.take_own(size, list),
            _ => self.take_better_fit(size, stream),
        }
    }

    #[inline(always)]
    fn take_own(&mut self, size: usize, list: ListId) -> Option<TakenNode> {
        if self.placement.is_full() {
            return None;
        }
        let found = self.placement.take_marked(bin_of(list), size)?;
        Some(self.hand_out(found, size))
    }

    #[inline(never)]
    fn take_better_fit(&mut self, size: usize, stream: &Stream) -> Option<TakenNode> {
        if self.pending.is_capturing() {
            return None;
        }
        match self.pending.list_of(stream).map(|own| own.list) {
            Some(list) if !self.placement.idle_fits_better(bin_of(list), size) => {
                self.take_own(size, list)
            }
            _ => self.take_idle(size),
        }
    }

    /// Frees a used node that no stream uses, and returns the node that it has become part of.
    #[inline(always)]
    pub(super) fn free_idle(&mut self, node: NodeId) -> NodeId {
        self.used -= self.size_of(node);
        self.placement.free(node, IDLE)
    }

    /// Like [`free_idle`](Self::free_idle), for device memory that `stream` alone uses. It does
    /// nothing unless the stream has a free list and no capture is running.
    #[inline(always)]
    pub(super) fn free_on_stream(&mut self, node: NodeId, stream: &Stream) -> Option<NodeId> {
        let size = self.size_of(node);
        let shortcut = self.pending.shortcut_for(stream);
        let (list, stamp) = shortcut.or_else(|| self.pending.note_free(stream, size))?;
        self.used -= size;
        Some(self.placement.free_on_stream(node, bin_of(list), stamp))
    }

    /// Frees a block that was cached for `stream`, and is not counted as used.
    pub(super) fn free_cached(&mut self, node: NodeId, stream: Option<&Stream>) {
        let streams = stream.map(slice::from_ref).unwrap_or_default();
        PendingFrees::free_behind(self, node, streams, true);
    }

    /// Frees all of `lists`, which are not counted as used, and returns their bytes.
    pub(super) fn free_lists(
        &mut self,
        lists: &mut SizeClassLists,
        stream: Option<&Stream>,
    ) -> usize {
        let mut bytes = 0;
        for class in Class::all() {
            for piece in lists.take_oldest(class, lists.count(class)) {
                self.free_cached(piece.node(), stream);
                bytes += class.size();
            }
        }
        bytes
    }

    /// Frees all of `cache`, which is not counted as used.
    pub(super) fn free_cache(&mut self, cache: &mut Cache) {
        for (stream, lists) in cache.all() {
            self.free_lists(lists, stream);
        }
    }

    /// The bytes that are neither used nor held for a graph.
    #[inline(always)]
    pub(super) fn idle(&self) -> usize {
        self.reserved - self.used - self.pending.held_bytes()
    }

    /// Forgets extents that are each one free node, and returns their allocations.
    pub(super) fn remove_extents(&mut self, nodes: Vec<NodeId>) -> Vec<Allocation> {
        let remove = |node: NodeId| {
            let start = self.placement.range(node).start;
            self.placement.remove_extent(node);
            self.extents.remove(&start)
        };
        nodes.into_iter().filter_map(remove).collect()
    }

    /// Notes that this thread is about to ask the upstream for `size` bytes.
    pub(super) fn begin_growth(&mut self, size: usize, exact_size: bool) {
        self.growing += size;
        self.with_spare += usize::from(!exact_size);
    }

    pub(super) fn end_growth(&mut self, size: usize, exact_size: bool) {
        self.growing -= size;
        self.with_spare -= usize::from(!exact_size);
    }

    /// Notes the properties of memory that the upstream has given.
    pub(super) fn note_granted(&mut self, granted: Granted) {
        self.granted = if self.reserved == 0 {
            granted
        } else {
            self.granted.intersect(granted)
        };
    }

    /// Counts `size` bytes that the upstream has given.
    pub(super) fn note_reserved(&mut self, size: usize, granted: Granted) {
        self.note_granted(granted);
        self.reserved += size;
        self.published.set(self.reserved);
        self.counts.grown_bytes += size as u64;
        self.changes += 1;
    }

    /// Counts `size` bytes that have gone back to the upstream.
    pub(super) fn note_released(&mut self, size: usize) {
        self.reserved -= size;
        self.published.set(self.reserved);
        self.counts.released_bytes += size as u64;
        self.changes += 1;
    }

    /// Ends a change of phase, and counts the pages that have come or gone with it.
    pub(super) fn enter(&mut self, phase: Phase) {
        let had_pages = !self.has_no_pages;
        (self.phase, self.has_no_pages) = (phase, phase != Phase::Awake);
        match (had_pages, !self.has_no_pages) {
            (true, false) => self.counts.released_bytes += self.reserved as u64,
            (false, true) => self.counts.grown_bytes += self.reserved as u64,
            _ => return,
        }
        self.published.set(self.committed());
    }

    /// The bytes that the pool really holds.
    pub(super) fn committed(&self) -> usize {
        if self.has_no_pages { 0 } else { self.reserved }
    }

    /// Fails a request that finds the pool asleep.
    pub(super) fn check_awake(&self) -> Result<()> {
        match self.phase {
            Phase::Awake => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Unavailable,
                "allocate",
                "the pool is asleep",
            )),
        }
    }

    /// Rises whenever one thread's slow work may have made room for another.
    pub(super) fn progress(&self) -> u64 {
        self.changes + self.pending.releases()
    }

    /// Whether another thread is in the middle of something that may make room. An exact-size
    /// request adds no spare memory, and may be waiting for a budget until its deadline.
    pub(super) fn is_changing(&self) -> bool {
        self.with_spare != 0 || self.releasing != 0 || self.moving != 0
    }
}

impl FreeLists for State {
    type Block = NodeId;

    #[inline(always)]
    fn pending(&mut self) -> &mut PendingFrees<NodeId> {
        &mut self.pending
    }

    #[inline(always)]
    fn size_of(&self, node: NodeId) -> usize {
        let range = self.placement.range(node);
        range.end - range.start
    }

    fn make_idle(&mut self, node: NodeId) {
        self.placement.free(node, IDLE);
    }

    fn open_list(&mut self, list: ListId) {
        self.placement.ensure_bin(bin_of(list));
    }

    fn is_empty(&self, list: ListId) -> bool {
        self.placement.is_empty(bin_of(list))
    }

    fn push(&mut self, list: ListId, node: NodeId, stamp: Option<Stamp>) {
        match stamp {
            Some(stamp) => self.placement.free_on_stream(node, bin_of(list), stamp),
            None => self.placement.free(node, bin_of(list)),
        };
    }

    fn release_completed(
        &mut self,
        list: ListId,
        in_flight: InFlight,
        to: Option<(ListId, Stamp)>,
    ) {
        let to = to.map(|(list, stamp)| (bin_of(list), stamp));
        self.placement
            .release_completed(bin_of(list), in_flight, to);
    }

    fn drain(&mut self, list: ListId) -> Vec<NodeId> {
        let nodes: Vec<NodeId> = self.placement.free_nodes(bin_of(list), 0).collect();
        let claim = |node| self.placement.claim(node, self.placement.range(node));
        nodes.into_iter().map(claim).collect()
    }
}
