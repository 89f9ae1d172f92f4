//! Placing a block across several free nodes, some of which may have no pages yet.

use std::iter;
use std::ops::Range;

use super::{BinId, HOLES, IDLE, Mark, NONE, NodeId, Placement};

/// Idle nodes and a stream's can alternate for a long way, and each is a seed of its own.
const MOST_NODES_BEFORE: usize = 8;

/// A place for a block. It is valid until the placement next changes.
pub(crate) struct Window {
    first: NodeId,
    /// The block.
    pub(crate) block: Range<usize>,
    /// The block, widened to whole pages.
    pages: Range<usize>,
    /// The bytes that must be committed first.
    pub(crate) cost: usize,
}

/// One claimed node.
pub(crate) struct Segment {
    pub(crate) node: NodeId,
    pub(crate) range: Range<usize>,
    /// The bin that it came from.
    pub(crate) bin: BinId,
}

impl Placement {
    /// The place that needs the fewest new pages, and the lowest of those. It may use idle memory,
    /// holes and the bin `own`.
    ///
    /// It looks around `tries` of the smallest holes that fit, of the largest holes and of the
    /// largest free nodes, since a place is cheap for the free memory in it.
    pub(crate) fn cheapest_window(
        &self,
        size: usize,
        align: usize,
        page: usize,
        own: Option<BinId>,
        tries: usize,
    ) -> Option<Window> {
        // A window starts where the free memory before its seed does.
        let start_of_run = |seed: NodeId| {
            let before =
                |&id: &NodeId| Some(self.node(id).before).filter(|&id| self.has_pages(id, own));
            iter::successors(Some(seed), before)
                .take(MOST_NODES_BEFORE)
                .last()
        };
        [Some(HOLES), Some(IDLE), own]
            .into_iter()
            .flatten()
            .flat_map(|bin| self.largest_nodes(bin).take(tries))
            .chain(self.free_nodes(HOLES, size).take(tries))
            .filter_map(start_of_run)
            .filter_map(|first| self.window_from(first, size, align, page, own))
            .min_by_key(|window| (window.cost, window.block.start))
    }

    /// The place for `size` bytes directly after the taken node `id`, if they are free.
    pub(crate) fn window_after(
        &self,
        id: NodeId,
        size: usize,
        page: usize,
        own: Option<BinId>,
    ) -> Option<Window> {
        self.window_from(self.node(id).after, size, 1, page, own)
    }

    fn window_from(
        &self,
        first: NodeId,
        size: usize,
        align: usize,
        page: usize,
        own: Option<BinId>,
    ) -> Option<Window> {
        let start = self.node(first).addr.checked_next_multiple_of(align)?;
        let end = start.checked_add(size)?;
        let pages = start / page * page..end.checked_next_multiple_of(page)?;
        let mut cost = 0;
        for id in self.chain(first) {
            let range = self.range(id);
            if self.node(id).bin == HOLES {
                // A hole that the alignment skips stays a hole, even if it is in `pages`.
                if range.end > start {
                    cost += range
                        .end
                        .min(pages.end)
                        .saturating_sub(range.start.max(pages.start));
                }
            } else if !self.has_pages(id, own) {
                return None;
            }
            if range.end >= end {
                return Some(Window {
                    first,
                    block: start..end,
                    pages,
                    cost,
                });
            }
        }
        None
    }

    fn has_pages(&self, id: NodeId, own: Option<BinId>) -> bool {
        self.node(id).bin == IDLE || Some(self.node(id).bin) == own
    }

    /// Takes the nodes under `window`, holes by whole pages.
    pub(crate) fn claim_window(&mut self, window: &Window) -> Vec<Segment> {
        let under: Vec<NodeId> = self
            .chain(window.first)
            .take_while(|&id| self.range(id).start < window.block.end)
            .filter(|&id| self.range(id).end > window.block.start)
            .collect();
        let claim = |id: NodeId| {
            let bin = self.node(id).bin;
            let wanted = if bin == HOLES {
                &window.pages
            } else {
                &window.block
            };
            let node = self.claim(id, wanted.clone());
            let range = self.range(node);
            Segment { node, range, bin }
        };
        under.into_iter().map(claim).collect()
    }

    /// Joins claimed neighbours into one node for `block`. What lies outside it is idle, and goes
    /// to `bin`.
    pub(crate) fn fuse(
        &mut self,
        first: NodeId,
        rest: impl Iterator<Item = NodeId>,
        block: &Range<usize>,
        bin: BinId,
    ) -> NodeId {
        let mut id = first;
        self.clear_mark(id);
        for next in rest {
            self.clear_mark(next);
            self.links(IDLE).absorb(id, next);
        }
        let whole = self.range(id);
        if block.start > whole.start {
            id = self.split(first, block.start - whole.start);
            self.free_marked(first, bin, Mark::IDLE);
        }
        if block.end < whole.end {
            let back = self.split(id, block.len());
            self.free_marked(back, bin, Mark::IDLE);
        }
        id
    }

    /// `first` and the nodes after it in its extent.
    fn chain(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        iter::successors(Some(first), |&id| {
            Some(self.node(id).after).filter(|&id| id != NONE)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{HOLES, IDLE, Placement};

    #[test]
    fn a_hole_that_alignment_skips_is_no_part_of_the_cost() {
        let mut placement = Placement::new();
        // The last two are the largest of their bins, so the search starts from the small hole.
        let extents = [
            &[(8..12, HOLES), (12..16, IDLE), (16..24, HOLES)][..],
            &[(128..192, HOLES)],
            &[(257..265, IDLE)],
        ];
        for nodes in extents {
            let mut id = placement.add_extent(nodes[0].0.start..nodes[nodes.len() - 1].0.end);
            for (range, bin) in nodes {
                let node = id;
                if range.end < placement.range(node).end {
                    id = placement.split(node, range.len());
                }
                placement.free(node, *bin);
            }
        }
        let window = placement.cheapest_window(4, 16, 64, None, 1).unwrap();
        let segments = placement.claim_window(&window);
        let holes = segments.iter().filter(|it| it.bin == HOLES);
        let claimed: usize = holes.map(|it| it.range.len()).sum();
        assert_eq!((window.block, window.cost, claimed), (16..20, 8, 8));
    }
}
