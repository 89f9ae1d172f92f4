//! Where blocks go: segregated fit with coalescing, as safe arithmetic on addresses.
//!
//! Memory comes in *extents*, which never merge. Each is a chain of *nodes* in address order. A
//! node is either taken or free in one *bin*, and free neighbours in the same bin are always merged.
//! The pool has a bin for idle memory, one for addresses with no pages, and one for each stream.

mod bin;
mod window;

use std::iter;
use std::ops::Range;

use bin::{Bin, class_of};
pub(crate) use window::{Pane, Window};

pub(crate) type NodeId = u32;
pub(crate) type BinId = u16;

/// Node 0 ends every chain and list. It counts as taken, and writes to its links are harmless.
const NONE: NodeId = 0;

/// Free memory that nothing is using.
pub(crate) const IDLE: BinId = 0;
/// Reserved addresses with no pages behind them.
pub(crate) const HOLES: BinId = 1;
const TAKEN: BinId = BinId::MAX;

#[derive(Clone, Copy)]
struct Node {
    addr: usize,
    size: usize,
    before: NodeId,
    after: NodeId,
    newer: NodeId,
    /// The next in its class, or in the list of spare nodes.
    older: NodeId,
    bin: BinId,
    class: u16,
    /// Set by the caller. A merged node has the mark of the node that was just freed.
    mark: u32,
}

const BLANK: Node = Node {
    addr: 0,
    size: 0,
    before: NONE,
    after: NONE,
    newer: NONE,
    older: NONE,
    bin: TAKEN,
    class: 0,
    mark: 0,
};

pub(crate) struct Placement {
    nodes: Vec<Node>,
    spare: NodeId,
    bins: Vec<Bin>,
}

impl Placement {
    pub(crate) fn new() -> Self {
        Self {
            nodes: vec![BLANK],
            spare: NONE,
            bins: vec![Bin::new(), Bin::new()],
        }
    }

    /// Makes sure that `bin` exists.
    pub(crate) fn ensure_bin(&mut self, bin: BinId) {
        self.bins
            .resize_with(self.bins.len().max(usize::from(bin) + 1), Bin::new);
    }

    pub(crate) fn is_empty(&self, bin: BinId) -> bool {
        self.bins[usize::from(bin)].is_empty()
    }

    #[inline]
    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    #[inline]
    pub(crate) fn range(&self, id: NodeId) -> Range<usize> {
        let node = self.node(id);
        node.addr..node.addr + node.size
    }

    pub(crate) fn mark(&mut self, id: NodeId) -> &mut u32 {
        &mut self.node_mut(id).mark
    }

    /// Whether node ids are so nearly used up that no more blocks should be made. Heeding
    /// this keeps them below 2³¹.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.spare == NONE && self.nodes.len() > 1 << 30
    }

    /// Adds an extent as one taken node.
    pub(crate) fn add_extent(&mut self, range: Range<usize>) -> NodeId {
        self.store(Node {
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
        self.unlink(id);
        self.discard(id);
    }

    /// Takes `size` bytes from `bin` in constant time. It can miss a node that barely fits, which
    /// [`take_aligned`](Self::take_aligned) finds.
    #[inline(always)]
    pub(crate) fn take(&mut self, bin: BinId, size: usize) -> Option<(NodeId, usize)> {
        let id = self.good_fit(bin, size)?;
        let Node {
            addr, size: room, ..
        } = *self.node(id);
        self.unlink(id);
        if room > size {
            let rest = self.split(id, size);
            self.link(rest, bin);
        }
        Some((id, addr))
    }

    #[inline(always)]
    fn good_fit(&self, bin: BinId, size: usize) -> Option<NodeId> {
        let (index, class) = (&self.bins[usize::from(bin)], class_of(size));
        // Programs repeat their sizes, so the request's own class often holds an exact fit.
        let head = index.head(class);
        if self.node(head).size >= size {
            Some(head)
        } else {
            Some(index.head(index.first_from(class + 1)?))
        }
    }

    /// Takes `size` bytes at any alignment, and fails only if no node of `bin` can hold them.
    pub(crate) fn take_aligned(
        &mut self,
        bin: BinId,
        size: usize,
        align: usize,
    ) -> Option<(NodeId, usize)> {
        let start_in = |id: NodeId| {
            let range = self.range(id);
            let start = range.start.checked_next_multiple_of(align)?;
            (range.end.checked_sub(start)? >= size).then_some((id, start))
        };
        let quick = [size, size + align - 1].map(|size| self.good_fit(bin, size));
        let (id, addr) = quick
            .into_iter()
            .flatten()
            .chain(self.free_nodes(bin, size))
            .find_map(start_in)?;
        Some((self.claim(id, addr..addr + size), addr))
    }

    /// Takes the part of the free node `id` that `range` covers. The rest stays in its bin.
    pub(crate) fn claim(&mut self, mut id: NodeId, range: Range<usize>) -> NodeId {
        let (bin, whole) = (self.node(id).bin, self.range(id));
        let range = range.start.max(whole.start)..range.end.min(whole.end);
        self.unlink(id);
        if range.start > whole.start {
            let front = id;
            id = self.split(front, range.start - whole.start);
            self.link(front, bin);
        }
        if range.end < whole.end {
            let back = self.split(id, range.len());
            self.link(back, bin);
        }
        id
    }

    /// Frees a taken node into `bin`, and returns the node that it has become part of.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: NodeId, bin: BinId, mark: u32) -> NodeId {
        let Node { before, after, .. } = *self.node(id);
        let mut merged = id;
        if self.node(after).bin == bin {
            self.unlink(after);
            self.absorb(id, after);
        }
        if self.node(before).bin == bin {
            self.unlink(before);
            self.absorb(before, id);
            merged = before;
        }
        self.node_mut(merged).mark = mark;
        self.link(merged, bin);
        merged
    }

    /// Moves a free node to another bin.
    pub(crate) fn rebin(&mut self, id: NodeId, bin: BinId) {
        self.unlink(id);
        self.free(id, bin, 0);
    }

    /// The free nodes of `bin`, small ones first, starting with the class of `least` bytes.
    pub(crate) fn free_nodes(&self, bin: BinId, least: usize) -> impl Iterator<Item = NodeId> {
        let index = &self.bins[usize::from(bin)];
        iter::successors(index.first_from(class_of(least)), |&class| {
            index.first_from(class + 1)
        })
        .flat_map(|class| {
            iter::successors(Some(index.head(class)), |&id| {
                Some(self.node(id).older).filter(|&id| id != NONE)
            })
        })
    }

    /// Cuts a taken node after `size` bytes, and returns the second part, also taken.
    #[inline(always)]
    fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        let node = *self.node(id);
        let rest = self.store(Node {
            addr: node.addr + size,
            size: node.size - size,
            before: id,
            ..node
        });
        self.node_mut(node.after).before = rest;
        let front = self.node_mut(id);
        (front.size, front.after) = (size, rest);
        rest
    }

    /// Extends a taken node over the taken node that follows it.
    #[inline(always)]
    fn absorb(&mut self, id: NodeId, next: NodeId) {
        let Node { size, after, .. } = *self.node(next);
        self.discard(next);
        self.node_mut(after).before = id;
        let node = self.node_mut(id);
        (node.size, node.after) = (node.size + size, after);
    }

    #[inline(always)]
    fn link(&mut self, id: NodeId, bin: BinId) {
        let class = class_of(self.node(id).size);
        let older = self.bins[usize::from(bin)].push(class, id);
        self.node_mut(older).newer = id;
        let node = self.node_mut(id);
        (node.bin, node.class, node.newer, node.older) = (bin, class as u16, NONE, older);
    }

    #[inline(always)]
    fn unlink(&mut self, id: NodeId) {
        let node = self.node_mut(id);
        let Node {
            bin,
            class,
            newer,
            older,
            ..
        } = *node;
        node.bin = TAKEN;
        self.node_mut(older).newer = newer;
        if newer == NONE {
            self.bins[usize::from(bin)].pop(class.into(), older);
        } else {
            self.node_mut(newer).older = older;
        }
    }

    #[inline(always)]
    fn store(&mut self, node: Node) -> NodeId {
        if self.spare == NONE {
            self.add_spare();
        }
        let id = self.spare;
        self.spare = std::mem::replace(self.node_mut(id), node).older;
        id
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

    #[inline(always)]
    fn discard(&mut self, id: NodeId) {
        self.node_mut(id).older = self.spare;
        self.spare = id;
    }
}
