//! Placing a block across several free nodes, some of which may have no pages yet.

use std::iter;
use std::ops::Range;

use super::{BinId, HOLES, IDLE, NodeId, Placement};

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

/// One node of a claimed window.
pub(crate) struct Pane {
    pub(crate) node: NodeId,
    pub(crate) range: Range<usize>,
    /// The bin that it came from.
    pub(crate) bin: BinId,
}

impl Placement {
    /// The place that needs the fewest new pages, and the lowest of those. It may use idle memory,
    /// holes and the bin `own`.
    pub(crate) fn cheapest_window(
        &self,
        size: usize,
        align: usize,
        page: usize,
        own: Option<BinId>,
    ) -> Option<Window> {
        let has_pages = |id: NodeId| self.node(id).bin == IDLE || Some(self.node(id).bin) == own;
        let window_from = |first: NodeId| {
            let start = self.node(first).addr.checked_next_multiple_of(align)?;
            let end = start.checked_add(size)?;
            let pages = start / page * page..end.checked_next_multiple_of(page)?;
            let mut cost = 0;
            for id in self.chain(first) {
                let range = self.range(id);
                if self.node(id).bin == HOLES {
                    cost += range
                        .end
                        .min(pages.end)
                        .saturating_sub(range.start.max(pages.start));
                } else if !has_pages(id) {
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
        };
        // A run of free nodes that holds neither a hole nor a node of `own` is one idle node, which
        // the ordinary search has tried.
        [Some(HOLES), own]
            .into_iter()
            .flatten()
            .flat_map(|bin| self.free_nodes(bin, 0))
            .map(|seed| {
                Some(self.node(seed).before)
                    .filter(|&id| has_pages(id))
                    .unwrap_or(seed)
            })
            .filter_map(window_from)
            .min_by_key(|window| (window.cost, window.block.start))
    }

    /// Takes the nodes under `window`, holes by whole pages.
    pub(crate) fn claim_window(&mut self, window: &Window) -> Vec<Pane> {
        let under: Vec<NodeId> = self
            .chain(window.first)
            .take_while(|&id| self.range(id).start < window.block.end)
            .filter(|&id| self.range(id).end > window.block.start)
            .collect();
        let claim = |id: NodeId| {
            let bin = self.node(id).bin;
            let node = self.claim(
                id,
                if bin == HOLES {
                    &window.pages
                } else {
                    &window.block
                }
                .clone(),
            );
            Pane {
                node,
                range: self.range(node),
                bin,
            }
        };
        under.into_iter().map(claim).collect()
    }

    /// Joins taken neighbours into one node for `block`. What lies outside it becomes idle.
    pub(crate) fn fuse(
        &mut self,
        first: NodeId,
        rest: impl Iterator<Item = NodeId>,
        block: &Range<usize>,
    ) -> NodeId {
        let mut id = first;
        rest.for_each(|next| self.links(IDLE).absorb(id, next));
        let whole = self.range(id);
        if block.start > whole.start {
            id = self.split(first, block.start - whole.start);
            self.free(first, IDLE, 0);
        }
        if block.end < whole.end {
            let back = self.split(id, block.len());
            self.free(back, IDLE, 0);
        }
        id
    }

    /// `first` and the nodes after it in its extent.
    fn chain(&self, first: NodeId) -> impl Iterator<Item = NodeId> {
        iter::successors(Some(first), |&id| {
            Some(self.node(id).after).filter(|&id| id != super::NONE)
        })
    }
}
