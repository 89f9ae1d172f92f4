//! Putting pages on nodes, and verifying that they are there.
//!
//! Binding ordinary pages to a full node gets a process killed. So a required node is only
//! preferred; the pages are faulted in, those on other nodes are moved, and the kernel is asked
//! where they are.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::Path;

use memory_core_handles::internal::{ByteSize, PerProcess};
use memory_core_handles::{Error, ErrorKind, Need, NodeLen, PageType, Result};
use memory_os::{Extent, Mapping, Placer, Policy, allowed_ids, node_headroom, page_size_of, sysfs};

use crate::placement::{split_by_length, split_by_ratio};
use crate::{Placement, Topology, page_map, sys};

/// What "as much as fits" leaves on a node, for page tables and for the rest of the process.
const CACHE_MARGIN: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct NodePlacer {
    /// Names usable nodes only.
    placement: Placement,
    required: bool,
    fallback: PerProcess<Error>,
}

impl NodePlacer {
    pub(crate) fn new(mut placement: Placement, need: Need) -> Result<Self> {
        placement.check()?;
        let topology = Topology::discover();
        let mut placer = Self {
            placement: placement.clone(),
            required: need != Need::Preferred,
            fallback: PerProcess::new(),
        };
        let mut first = None;
        for node in placement.nodes_mut() {
            if let Err(error) = topology.check_usable(*node, "place") {
                // A node that does not exist has no nearest, so it is refused even as a preference.
                let any = topology
                    .node(*node)
                    .and(topology.allowed_nodes().first().copied());
                *node = topology
                    .nearest_memory(*node)
                    .or(any)
                    .ok_or(error.clone())?;
                placer.fail_or_fall_back(Err(error))?;
            }
            first.get_or_insert(*node);
        }
        if let Placement::Interleaved(nodes) = &mut placement {
            let mut distinct = nodes.to_vec();
            distinct.sort_unstable();
            distinct.dedup();
            *nodes = distinct.into();
        }
        placer.placement = placement;

        // A missing permission is better found now than at the first allocation.
        let probe = Mapping::new(1, 1, PageType::Default)?;
        placer.set_policy(probe.extent(), Policy::Prefer(first.unwrap_or(0)))?;
        Ok(placer)
    }

    pub(crate) fn fallback(&self) -> Option<&Error> {
        self.fallback.get().or(self.fallback.inherited())
    }

    /// Passes a failure on if the placement is required, and otherwise notes it.
    fn fail_or_fall_back(&self, result: Result<()>) -> Result<()> {
        match result {
            Err(error) if !self.required => {
                self.fallback.get_or_init(|| {
                    tracing::warn!(%error, "going on without the preferred NUMA placement");
                    error
                });
                Ok(())
            }
            result => result,
        }
    }

    fn set_policy(&self, pages: Extent, policy: Policy<'_>) -> Result<()> {
        self.fail_or_fall_back(sys::set_policy(pages, policy))
    }

    fn policy_for(&self, pages: Extent, node: u16) -> Policy<'static> {
        // A shortage of reserved huge pages is an error from `populate`, so binding them is safe.
        if self.required && pages.is_reserved_huge() {
            Policy::Bind(node)
        } else {
            Policy::Prefer(node)
        }
    }

    /// Returns whether every page is known to be on the node.
    fn on_node(&self, pages: Extent, node: u16, populate: bool) -> Result<bool> {
        self.set_policy(pages, self.policy_for(pages, node))?;
        if !populate {
            return Ok(false);
        }
        self.check_room(pages, node, pages.size())?;
        pages
            .populate()
            .map_err(|error| error.with_context(format_args!("on node {node}")))?;
        if !self.required {
            let map = page_map::of_pages(pages);
            return Ok(map.is_ok_and(|map| map.bytes_on(node) == pages.size()));
        }
        match migrate_misplaced(pages, node)? {
            placed if placed == pages.size() => Ok(true),
            placed => {
                let detail = format!("node {node} was full after {}", ByteSize(placed));
                Err(Error::new(ErrorKind::OutOfMemory, "place", detail)
                    .with_requested(pages.size()))
            }
        }
    }

    fn check_room(&self, pages: Extent, node: u16, bytes: usize) -> Result<()> {
        let applies = self.required && !pages.is_reserved_huge();
        match applies.then(|| node_headroom(node)).flatten() {
            Some(room) if bytes > room => Err(Error::new(ErrorKind::OutOfMemory, "place", "")
                .with_requested(bytes)
                .with_limit(format!("the room on node {node}"), room)),
            _ => Ok(()),
        }
    }

    fn in_shares(
        &self,
        mut pages: Extent,
        shares: &[NodeLen],
        populate: bool,
    ) -> Result<Option<u16>> {
        let mut verified = Vec::new();
        for &NodeLen { node, len } in shares.iter().filter(|share| share.len > 0) {
            let share;
            (share, pages) = pages.split_at(len);
            verified.push(self.on_node(share, node, populate)?.then_some(node));
        }
        verified.dedup();
        Ok(if let [only] = verified[..] {
            only
        } else {
            None
        })
    }

    fn interleaved(&self, pages: Extent, nodes: &[u16], populate: bool) -> Result<()> {
        if self.required {
            check_cpuset(nodes)?;
        }
        self.set_policy(pages, Policy::Interleave(nodes))?;
        let share = pages.size() / nodes.len();
        for &node in nodes {
            self.check_room(pages, node, share)?;
        }
        if populate {
            pages.populate()?;
        }
        if self.required {
            check_even(pages, nodes)
        } else {
            Ok(())
        }
    }

    /// Fills the cache node from the start of the pages, and returns how many bytes are there.
    ///
    /// # Safety
    ///
    /// The pages may be discarded.
    unsafe fn fill_cache(&self, pages: Extent, node: u16, limit: usize) -> Result<usize> {
        let page = pages.page_size();
        let room = if pages.is_reserved_huge() {
            let pool = format!(
                "/sys/devices/system/node/node{node}/hugepages/hugepages-{}kB",
                page >> 10
            );
            sysfs::value::<usize>(format!("{pool}/free_hugepages")).map(|free| free * page)
        } else {
            node_headroom(node).map(|room| room.saturating_sub(CACHE_MARGIN + room / 256))
        };
        let (attempt, _) = pages.split_at(limit.min(room.unwrap_or(usize::MAX)) / page * page);
        self.set_policy(attempt, Policy::Prefer(node))?;
        attempt.populate()?;
        let cached = match migrate_misplaced(attempt, node) {
            Ok(placed) => placed / page * page,
            Err(error) => self.fail_or_fall_back(Err(error)).map(|()| 0)?,
        };
        // SAFETY: these are some of the caller's pages.
        unsafe { attempt.split_at(cached).1.discard() };
        Ok(cached)
    }
}

impl Placer for NodePlacer {
    fn is_uniform(&self) -> bool {
        match self.placement {
            Placement::Node(_) | Placement::Interleaved(_) => true,
            Placement::CacheThenSpill { cache_limit, .. } => cache_limit.is_none(),
            Placement::Ratios(_) | Placement::Lengths(_) => false,
        }
    }

    fn must_verify(&self) -> bool {
        self.required
    }

    fn prepare(&self, reservation: Extent) -> Result<()> {
        let policy = match &self.placement {
            Placement::Node(node) => self.policy_for(reservation, *node),
            Placement::Interleaved(nodes) => Policy::Interleave(nodes),
            Placement::CacheThenSpill { cache_node, .. } => Policy::Prefer(*cache_node),
            Placement::Ratios(_) | Placement::Lengths(_) => return Ok(()),
        };
        self.set_policy(reservation, policy)
    }

    unsafe fn place(&self, pages: Extent, size: usize, populate: bool) -> Result<Option<u16>> {
        let (all, page) = (pages.size(), pages.page_size());
        let shares = match self.placement {
            Placement::Node(node) => vec![NodeLen { node, len: all }],
            Placement::Ratios(ref shares) => split_by_ratio(shares, all, page),
            Placement::Lengths(ref shares) => split_by_length(shares, size, page)?,
            Placement::Interleaved(ref nodes) => match nodes[..] {
                [node] => vec![NodeLen { node, len: all }],
                _ => return self.interleaved(pages, nodes, populate).map(|()| None),
            },
            Placement::CacheThenSpill {
                cache_node,
                spill_node,
                cache_limit,
            } => {
                // A limit that covers the request covers the rest of its last page too.
                let limit = cache_limit.filter(|&limit| limit < size).unwrap_or(all);
                // SAFETY: the caller lets the pages be discarded.
                let cached = unsafe { self.fill_cache(pages, cache_node, limit) }?;
                if cached == all {
                    return Ok(Some(cache_node));
                }
                let spilled = self.on_node(pages.split_at(cached).1, spill_node, populate)?;
                let alone = cached == 0 || cache_node == spill_node;
                return Ok((spilled && alone).then_some(spill_node));
            }
        };
        self.in_shares(pages, &shares, populate)
    }
}

/// Moves the pages that are elsewhere to `node`, and returns how many bytes at the start are then
/// there. A move makes the node reclaim its page cache, which a preference does not.
fn migrate_misplaced(pages: Extent, node: u16) -> Result<usize> {
    for batch in pages.page_batches() {
        let misplaced = page_map::move_to_node(batch, node, |found| found != Some(node));
        if let Some(first) = misplaced?.first() {
            return Ok(first - pages.addr());
        }
    }
    Ok(pages.size())
}

/// The cpuset can change at any time, and the kernel silently narrows a mask to it.
fn check_cpuset(nodes: &[u16]) -> Result<()> {
    match allowed_ids(Path::new("/"), "Mems") {
        Some(allowed) if nodes.iter().any(|&node| !allowed.contains(&node.into())) => {
            let detail = format!("the cpuset now allows only {allowed:?}, not all of {nodes:?}");
            Err(Error::new(ErrorKind::Unavailable, "place", detail))
        }
        _ => Ok(()),
    }
}

/// The kernel silently skips a node that is full.
fn check_even(pages: Extent, nodes: &[u16]) -> Result<()> {
    let share = pages.size() / nodes.len();
    let tolerance = match pages.page_type() {
        // Transparent huge pages are interleaved whole, among small ones.
        PageType::Default | PageType::TransparentHuge => {
            (2 * page_size_of(PageType::TransparentHuge)).max(share / 8)
        }
        _ => pages.page_size(),
    };
    let map = page_map::of_pages(pages)?;
    let held: BTreeMap<_, _> = nodes
        .iter()
        .map(|&node| (node, map.bytes_on(node)))
        .collect();
    let even = held
        .values()
        .all(|bytes| bytes.abs_diff(share) <= tolerance);
    if even && held.values().sum::<usize>() == pages.size() {
        return Ok(());
    }
    let detail = format!(
        "a node could not take its share of the interleaved pages; bytes by node: {held:?}"
    );
    Err(Error::new(ErrorKind::OutOfMemory, "place", detail).with_requested(pages.size()))
}
