//! Where blocks go: segregated fit with coalescing, as safe arithmetic on addresses.
//!
//! Memory comes in *extents*, which never merge. Each is a chain of *nodes* in address order. A
//! node is either taken or free in one *bin*, and free neighbours in the same bin are always
//! merged. The pool has a bin for idle memory, one for addresses with no pages, and one for each
//! stream.

mod bin;
mod ids;
mod links;
mod node;
mod parts;
mod streams;
mod window;

use std::iter;
use std::ops::Range;

use bin::{Bin, class_of};
pub(crate) use ids::{BinId, HOLES, IDLE, NodeId};
use ids::{NONE, TAKEN};
use links::Links;
use node::{BLANK, Node};
pub(crate) use parts::Mark;
use parts::PartTable;
pub(crate) use streams::bin_of;
pub(crate) use window::{Segment, Window};

pub(crate) struct Placement {
    nodes: Vec<Node>,
    spare: NodeId,
    bins: Vec<Bin>,
    parts: PartTable,
}

impl Placement {
    pub(crate) fn new() -> Self {
        Self {
            nodes: vec![BLANK],
            spare: NONE,
            bins: vec![Bin::new(), Bin::new()],
            parts: PartTable::default(),
        }
    }

    /// Makes sure that `bin` exists.
    pub(crate) fn ensure_bin(&mut self, bin: BinId) {
        self.bins
            .resize_with(self.bins.len().max(usize::from(bin) + 1), Bin::new);
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self, bin: BinId) -> bool {
        self.bins[usize::from(bin)].is_empty()
    }

    #[inline]
    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    /// The tables, for a change that touches no bin but `bin`.
    #[inline(always)]
    fn links(&mut self, bin: BinId) -> Links<'_> {
        Links {
            nodes: &mut self.nodes,
            spare: &mut self.spare,
            parts: &mut self.parts,
            index: &mut self.bins[usize::from(bin)],
            bin,
        }
    }

    #[inline]
    pub(crate) fn range(&self, id: NodeId) -> Range<usize> {
        let node = self.node(id);
        node.addr..node.addr + node.size
    }

    /// Whether node ids are so nearly used up that no more blocks should be made. Heeding
    /// this keeps them below 2³¹.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.spare == NONE && self.nodes.len() > 1 << 30
    }

    /// Adds an extent as one taken node.
    pub(crate) fn add_extent(&mut self, range: Range<usize>) -> NodeId {
        self.ensure_spare();
        self.links(IDLE).store(Node {
            addr: range.start,
            size: range.len(),
            ..BLANK
        })
    }

    pub(crate) fn is_whole_extent(&self, id: NodeId) -> bool {
        self.node(id).before == NONE && self.node(id).after == NONE
    }

    /// Forgets an extent that is one free node.
    pub(crate) fn remove_extent(&mut self, id: NodeId) {
        self.parts.forget(self.node(id).mark);
        let mut links = self.links(self.node(id).bin);
        links.unlink(id);
        links.discard(id);
    }

    /// Takes `size` idle bytes in constant time. It can miss a node that barely fits, which
    /// [`take_aligned`](Self::take_aligned) finds.
    #[inline(always)]
    pub(crate) fn take(&mut self, size: usize) -> Option<(NodeId, usize)> {
        self.ensure_spare();
        let mut links = self.links(IDLE);
        let class = links.index.good_fit(size, links.nodes)?;
        Some(links.take_from_head::<false>(class, size))
    }

    /// Takes `size` bytes at any alignment. Besides the likeliest nodes it tries up to `tries`
    /// others, so with no bound on those it fails only if no node of `bin` can hold the block.
    pub(crate) fn take_aligned(
        &mut self,
        bin: BinId,
        size: usize,
        align: usize,
        tries: usize,
    ) -> Option<(NodeId, usize)> {
        let start_in = |id: NodeId| {
            let range = self.range(id);
            let start = range.start.checked_next_multiple_of(align)?;
            (range.end.checked_sub(start)? >= size).then_some((id, start))
        };
        let index = &self.bins[usize::from(bin)];
        let good_fit = |size: usize| Some(index.head(index.good_fit(size, &self.nodes)?));
        let quick = [size, size + align - 1].map(good_fit);
        let (id, addr) = quick
            .into_iter()
            .flatten()
            .chain(self.free_nodes(bin, size).take(tries))
            .find_map(start_in)?;
        let id = self.claim(id, addr..addr + size);
        self.clear_mark(id);
        Some((id, addr))
    }

    /// Takes the part of the free node `id` that `range` covers. The rest stays in its bin.
    /// The part keeps its mark, so it must be [redistributed](Self::redistribute) or
    /// [cleared](Self::clear_mark).
    pub(crate) fn claim(&mut self, mut id: NodeId, range: Range<usize>) -> NodeId {
        let (bin, whole) = (self.node(id).bin, self.range(id));
        let range = range.start.max(whole.start)..range.end.min(whole.end);
        self.links(bin).unlink(id);
        if range.start > whole.start {
            let front = id;
            id = self.split(front, range.start - whole.start);
            self.links(bin).link(front);
        }
        if range.end < whole.end {
            let back = self.split(id, range.len());
            self.links(bin).link(back);
        }
        id
    }

    /// Forgets when the bytes of a claimed node were freed.
    pub(crate) fn clear_mark(&mut self, id: NodeId) {
        let mark = std::mem::replace(&mut self.nodes[id as usize].mark, Mark::IDLE);
        self.parts.forget(mark);
    }

    /// Frees a taken node into a bin that keeps no stamps, and returns the node that it has become
    /// part of.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: NodeId, bin: BinId) -> NodeId {
        self.links(bin).free::<false>(id, Mark::IDLE)
    }

    /// The free nodes of `bin`, small ones first, starting with the class of `least` bytes.
    pub(crate) fn free_nodes(&self, bin: BinId, least: usize) -> impl Iterator<Item = NodeId> {
        let index = &self.bins[usize::from(bin)];
        iter::successors(index.first_from(class_of(least)), |&class| {
            index.first_from(class + 1)
        })
        .flat_map(|class| self.list_from(index.head(class)))
    }

    /// The free nodes of `bin`, large ones first.
    pub(crate) fn largest_nodes(&self, bin: BinId) -> impl Iterator<Item = NodeId> {
        let index = &self.bins[usize::from(bin)];
        iter::successors(index.last_below(usize::MAX), |&class| {
            index.last_below(class)
        })
        .flat_map(|class| self.list_from(index.head(class)))
    }

    /// The taken nodes, in no order. It looks at every node.
    pub(crate) fn taken_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let mut is_spare = vec![false; self.nodes.len()];
        is_spare[NONE as usize] = true;
        (self.list_from(self.spare)).for_each(|id| is_spare[id as usize] = true);
        (0..self.nodes.len() as NodeId)
            .filter(move |&id| !is_spare[id as usize] && self.node(id).bin == TAKEN)
            .map(|id| self.range(id))
    }

    fn list_from(&self, head: NodeId) -> impl Iterator<Item = NodeId> {
        iter::successors(Some(head), |&id| {
            Some(self.node(id).older).filter(|&id| id != NONE)
        })
    }

    /// Cuts a taken node after `size` bytes, and returns the second part, also taken.
    pub(crate) fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        self.ensure_spare();
        self.links(IDLE).split(id, size)
    }

    /// Extends a taken node over the taken node that follows it.
    pub(crate) fn absorb(&mut self, id: NodeId, next: NodeId) {
        debug_assert_eq!(self.node(id).after, next);
        self.links(IDLE).absorb(id, next);
    }

    #[inline(always)]
    fn ensure_spare(&mut self) {
        if self.spare == NONE {
            self.add_spare();
        }
    }

    #[cold]
    fn add_spare(&mut self) {
        if self.nodes.len() == self.nodes.capacity() {
            // Doubling would let the table cost twice its 40 bytes a block.
            self.nodes.reserve_exact(self.nodes.len() / 16 + 64);
        }
        self.spare = self.nodes.len() as NodeId;
        self.nodes.push(BLANK);
    }
}
