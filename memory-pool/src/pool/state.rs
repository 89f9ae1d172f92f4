//! The tables that the pool's lock guards.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use memory_core::internal::{granted_from_bits, granted_to_bits};
use memory_core::{Allocation, Granted};

use super::capture::Captures;
use super::lanes::Lanes;
use super::shelves::{Class, Shelves};
use crate::placement::{BinId, IDLE, NodeId, Placement};

/// A taken node, with what an [`Allocation`] needs of it.
///
/// It is two words with a niche, so that even an `Option` of it travels in registers. With three
/// fields it went through the stack, and reading it back there took a third of the time.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    addr: usize,
    /// The node, which is never 0, below the granted properties.
    rest: NonZeroU64,
}

impl Piece {
    #[inline]
    pub(super) fn new(addr: usize, node: NodeId, granted: Granted) -> Self {
        let rest = u64::from(granted_to_bits(granted)) << 32 | u64::from(node);
        Self {
            addr,
            rest: NonZeroU64::new(rest).unwrap_or(NonZeroU64::MAX),
        }
    }

    #[inline]
    pub(super) fn addr(self) -> usize {
        self.addr
    }

    #[inline]
    pub(super) fn node(self) -> NodeId {
        self.rest.get() as NodeId
    }

    #[inline]
    pub(super) fn granted(self) -> Granted {
        granted_from_bits((self.rest.get() >> 32) as u32)
    }
}

pub(super) struct State {
    pub(super) placement: Placement,
    /// Bytes in blocks that are live, in a thread's cache or held by a capture scope.
    pub(super) used: usize,
    /// Bytes committed or allocated from the upstream.
    pub(super) reserved: usize,
    pub(super) peak_reserved: usize,
    /// What holds for all of them.
    granted: Granted,
    /// Bytes that threads are now asking the upstream for. They count against the limit.
    pub(super) arriving: usize,
    /// How many of those threads are asking for more than they need.
    generous: usize,
    /// Bytes of `reserved` that threads are now giving back.
    pub(super) leaving: usize,
    /// Rises whenever one thread's slow work may have made room for another.
    pub(super) progress: u64,
    /// The chunks or reservations, by address.
    pub(super) extents: BTreeMap<usize, Allocation>,
    pub(super) lanes: Lanes,
    pub(super) captures: Captures,
    /// Small blocks on their way from the thread that freed them to one that allocates.
    pub(super) depot: Shelves,
}

impl State {
    pub(super) fn new() -> Self {
        Self {
            placement: Placement::new(),
            used: 0,
            reserved: 0,
            peak_reserved: 0,
            granted: Granted::default(),
            arriving: 0,
            generous: 0,
            leaving: 0,
            progress: 0,
            extents: BTreeMap::new(),
            lanes: Lanes::default(),
            captures: Captures::default(),
            depot: Shelves::new(),
        }
    }

    /// Counts a taken node of `size` bytes as used.
    #[inline]
    pub(super) fn hand_out(&mut self, (node, addr): (NodeId, usize), size: usize) -> Piece {
        self.used += size;
        Piece::new(addr, node, self.granted)
    }

    /// The constant-time search of idle memory.
    #[inline(always)]
    pub(super) fn take_idle(&mut self, size: usize) -> Option<Piece> {
        if self.placement.is_full() {
            return None;
        }
        let found = self.placement.take(IDLE, size)?;
        Some(self.hand_out(found, size))
    }

    /// The complete search of the bin `own`, if any, and then of idle memory.
    pub(super) fn take(&mut self, size: usize, align: usize, own: Option<BinId>) -> Option<Piece> {
        let found = own
            .into_iter()
            .chain([IDLE])
            .find_map(|bin| self.placement.take_aligned(bin, size, align))?;
        Some(self.hand_out(found, size))
    }

    /// Frees a used node that no stream uses, and returns the node that it has become part of.
    #[inline(always)]
    pub(super) fn free_idle(&mut self, node: NodeId) -> NodeId {
        let range = self.placement.range(node);
        self.used -= range.end - range.start;
        self.placement.free(node, IDLE, 0)
    }

    pub(super) fn free_shelves(&mut self, shelves: &mut Shelves) {
        self.used -= shelves.bytes();
        empty_into(shelves, &mut self.placement);
    }

    pub(super) fn free_depot(&mut self) {
        empty_into(&mut self.depot, &mut self.placement);
    }

    /// Notes that this thread is about to ask the upstream for `size` bytes.
    pub(super) fn expect(&mut self, size: usize, frugal: bool) {
        self.arriving += size;
        self.generous += usize::from(!frugal);
    }

    pub(super) fn stop_expecting(&mut self, size: usize, frugal: bool) {
        self.arriving -= size;
        self.generous -= usize::from(!frugal);
    }

    /// Counts `size` bytes that the upstream has given.
    pub(super) fn arrived(&mut self, size: usize, granted: Granted) {
        self.granted = if self.reserved == 0 {
            granted
        } else {
            self.granted.intersect(granted)
        };
        self.reserved += size;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        self.progress += 1;
    }

    /// Whether another thread is in the middle of something that may make room. A frugal request
    /// brings none, and may be waiting for a budget until its deadline.
    pub(super) fn is_changing(&self) -> bool {
        self.generous != 0 || self.leaving != 0
    }
}

fn empty_into(shelves: &mut Shelves, placement: &mut Placement) {
    if shelves.bytes() == 0 {
        return;
    }
    for class in Class::all() {
        for piece in shelves.take_oldest(class, shelves.count(class)) {
            placement.free(piece.node(), IDLE, 0);
        }
    }
}
