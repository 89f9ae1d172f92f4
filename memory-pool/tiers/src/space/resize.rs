//! Planning what a tier takes from its backend and gives back, and recording the outcome.

use std::ops::Range;

use memory_core_handles::Allocation;

use super::map::{AddressMap, BUFFERS_PER_CHUNK, Extent, Supply};

/// Committing more at once would only make the caller who needs the first page wait.
const LARGEST_COMMIT_STEP: usize = 8 << 20;
/// A tier of up to this capacity reserves all of it, so that its free bytes can always be joined.
const LARGEST_RESERVATION: usize = 1 << 40;
/// Any other starts with this many addresses, and then doubles them.
const FIRST_RESERVATION: usize = 4 << 30;
/// How many of the longest free ranges are tried as the start of a buffer that needs new pages.
const EXTENSION_TRIES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GrowthKind {
    Reserve,
    Commit { addr: usize },
    SharedChunk,
    DedicatedChunk,
}

/// A request to the backend for `most` bytes, or for as few as `least` if it refuses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Growth {
    pub(crate) kind: GrowthKind,
    pub(crate) least: usize,
    pub(crate) most: usize,
}

impl Growth {
    fn new(kind: GrowthKind, least: usize, most: usize) -> Self {
        let most = most.max(least);
        Self { kind, least, most }
    }

    /// The growth after which a buffer of `len` bytes fits, or in an arena comes closer to it.
    /// `total` is what is about to be placed, and `headroom` is a whole number of units.
    pub(crate) fn for_buffer(
        map: &AddressMap,
        len: usize,
        total: usize,
        headroom: usize,
    ) -> Option<Self> {
        let whole = |bytes: usize| bytes.next_multiple_of(map.supply.unit());
        let growth = match map.supply {
            Supply::Pages(_) => {
                let step = map.step().min(LARGEST_COMMIT_STEP);
                match Self::cheapest_gap(map, len) {
                    Some((gap, least)) => {
                        let most = whole(step.max(total)).min(gap.len()).min(headroom);
                        Self::new(GrowthKind::Commit { addr: gap.start }, least, most)
                    }
                    None => Self::reservation(map, whole(len)),
                }
            }
            Supply::Chunks(_) if map.is_dedicated(len) => {
                Self::new(GrowthKind::DedicatedChunk, whole(len), 0)
            }
            Supply::Chunks(_) => {
                let most = Self::cost(map, len).min(headroom);
                Self::new(GrowthKind::SharedChunk, whole(len), whole(most / len * len))
            }
            Supply::Arena(unit) => {
                let most = whole(map.step().max(len)).min(headroom);
                Self::new(GrowthKind::SharedChunk, unit, most)
            }
        };
        (growth.least <= headroom).then_some(growth)
    }

    /// The headroom with which a buffer of `len` bytes is best given new memory.
    pub(crate) fn cost(map: &AddressMap, len: usize) -> usize {
        let bytes = match map.supply {
            Supply::Chunks(_) if !map.is_dedicated(len) => {
                map.step().max(len.saturating_mul(BUFFERS_PER_CHUNK))
            }
            _ => len,
        };
        bytes
            .min(map.capacity)
            .max(len)
            .next_multiple_of(map.supply.unit())
    }

    /// A growth by up to `bytes` that need not be in one piece. It closes the smallest gap first.
    pub(crate) fn by(map: &AddressMap, bytes: usize) -> Self {
        let bytes = bytes.next_multiple_of(map.supply.unit());
        match (map.supply, map.uncommitted.at_least(0).next()) {
            (Supply::Pages(_), None) => Self::reservation(map, bytes),
            (Supply::Pages(_), Some(gap)) => {
                let kind = GrowthKind::Commit { addr: gap.start };
                Self::new(kind, bytes.min(gap.len()), 0)
            }
            (Supply::Chunks(_), _) => Self::new(GrowthKind::DedicatedChunk, bytes, 0),
            (Supply::Arena(unit), _) => Self::new(GrowthKind::SharedChunk, unit, bytes),
        }
    }

    /// The uncommitted range at whose start a buffer needs the fewest new bytes, and those bytes.
    fn cheapest_gap(map: &AddressMap, len: usize) -> Option<(Range<usize>, usize)> {
        let page = map.supply.unit();
        let holes = map.free.at_least(0).rev().take(EXTENSION_TRIES);
        let after_holes = holes.filter_map(|hole| map.uncommitted.starting_at(hole.end));
        let with_cost = |gap: Range<usize>| {
            let is_joined = gap.start > map.bounds(gap.start).start;
            let hole = map.free.ending_at(gap.start).filter(|_| is_joined);
            let missing = len.saturating_sub(hole.map_or(0, |hole| hole.len()));
            let cost = missing.max(1).next_multiple_of(page);
            (cost <= gap.len()).then_some((gap, cost))
        };
        let gaps = map.uncommitted.at_least(len).take(1).chain(after_holes);
        gaps.filter_map(with_cost).min_by_key(|&(_, cost)| cost)
    }

    fn reservation(map: &AddressMap, least: usize) -> Self {
        let reserved: usize = map.extents.values().map(|it| it.range.len()).sum();
        let most = match map.capacity {
            capacity @ ..=LARGEST_RESERVATION => capacity,
            _ => reserved.max(least).max(FIRST_RESERVATION),
        };
        let most = most.next_multiple_of(map.supply.unit());
        Self::new(GrowthKind::Reserve, least, most)
    }

    /// Records what the backend gave. Pages come with no allocation.
    pub(crate) fn finish(self, map: &mut AddressMap, range: Range<usize>, got: Option<Allocation>) {
        if let Some(allocation) = got {
            let extents = match self.kind {
                GrowthKind::DedicatedChunk => &mut map.dedicated,
                _ => &mut map.extents,
            };
            let extent = Extent {
                range: range.clone(),
                allocation,
                used: 0,
            };
            extents.insert(range.start, extent);
        }
        let bounds = map.bounds(range.start);
        match self.kind {
            GrowthKind::Reserve => return map.uncommitted.insert(range, &bounds),
            GrowthKind::DedicatedChunk => _ = map.idle_chunks.insert((range.len(), range.start)),
            GrowthKind::Commit { .. } | GrowthKind::SharedChunk => {
                if got.is_none() {
                    map.uncommitted.remove(&range);
                }
                map.shortest_unit = map.shortest_unit.min(range.len());
                map.backed.insert(range.clone(), &bounds);
                map.set_free(range.clone());
            }
        }
        map.held += range.len();
    }
}

/// Idle memory that has left the map, on its way back to the backend.
#[derive(Default)]
pub(crate) struct Release {
    pub(crate) pages: Vec<Range<usize>>,
    pub(crate) chunks: Vec<Allocation>,
    pub(crate) reservations: Vec<Allocation>,
    pub(crate) bytes: usize,
}

impl Release {
    /// Takes idle pages or chunks for `wanted` bytes, if there are at least `least`.
    pub(crate) fn of_idle(map: &mut AddressMap, least: usize, wanted: usize) -> Option<Self> {
        let (mut ranges, mut bytes) = (Vec::new(), 0);
        // One chunk that is enough goes before any that are not.
        let fitting = map.idle_chunks.range((wanted, 0)..).take(1);
        let dedicated = fitting.chain(map.idle_chunks.range(..(wanted, 0)).rev());
        let holes = map.free.at_least(map.shortest_unit).rev();
        for mut range in (dedicated.map(|&(len, addr)| addr..addr + len))
            .chain(holes.map(|hole| map.units_in(&hole)))
            .filter(|range| !range.is_empty())
        {
            // The start of a free range stays, since it adjoins a buffer.
            let cut = range.end.saturating_sub(wanted - bytes).max(range.start);
            range.start = match (map.supply, map.extents.range(range.start..=cut).next_back()) {
                (Supply::Pages(page), _) => cut / page * page,
                (_, chunk) => chunk.map_or(range.start, |(&addr, _)| addr),
            };
            bytes += range.len();
            ranges.push(range);
            if bytes >= wanted {
                break;
            }
        }
        (bytes >= least.max(1)).then(|| Self::remove(map, ranges, bytes))
    }

    fn remove(map: &mut AddressMap, ranges: Vec<Range<usize>>, bytes: usize) -> Self {
        let mut release = Self {
            bytes,
            ..Self::default()
        };
        for range in ranges {
            if let Some(chunk) = map.dedicated.remove(&range.start) {
                map.idle_chunks.remove(&(range.len(), range.start));
                release.chunks.push(chunk.allocation);
                continue;
            }
            map.free.remove(&range);
            map.backed.remove(&range);
            if let Supply::Pages(_) = map.supply {
                release.pages.push(range);
            } else {
                let chunks = map.extents.extract_if(range, |_, _| true);
                (release.chunks).extend(chunks.map(|(_, chunk)| chunk.allocation));
            }
        }
        release
    }

    /// Everything in a map that will not be used again.
    pub(crate) fn of_all(map: &AddressMap) -> Self {
        let extents = map.extents.values().chain(map.dedicated.values());
        let extents = extents.map(|extent| extent.allocation).collect();
        let mut release = Self::default();
        if let Supply::Pages(_) = map.supply {
            release.pages.extend(map.backed.within(0..usize::MAX));
            release.reservations = extents;
        } else {
            release.chunks = extents;
        }
        release
    }

    /// Records that the backend has the memory.
    pub(crate) fn finish(self, map: &mut AddressMap) {
        map.held -= self.bytes;
        for range in self.pages {
            let bounds = map.bounds(range.start);
            map.uncommitted.insert(range, &bounds);
        }
    }
}
