//! The memory that a tier holds, and which parts of it are free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use memory_core_handles::Allocation;
use memory_os::RangeSet;

/// A tier grows by at least this much at a time.
const LEAST_STEP: usize = 64 << 10;
const LARGEST_STEP: usize = 256 << 20;
/// A chunk that is shared holds at least this many buffers, so that little is lost at its end.
pub(super) const BUFFERS_PER_CHUNK: usize = 8;
/// A buffer with a chunk of its own wastes at most one part in this many.
const DEDICATED_WASTE: usize = 16;
/// The free ranges that are tried for an aligned place before a longer one is taken.
const ALIGNMENT_TRIES: usize = 8;

/// How a tier gets memory from its backend, and the unit in which it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Supply {
    /// Pages, committed in reserved addresses.
    Pages(usize),
    /// Allocations that no buffer can span.
    Chunks(usize),
    /// Allocations in one region, so that neighbours form one range.
    Arena(usize),
}

impl Supply {
    pub(crate) fn unit(self) -> usize {
        let (Self::Pages(unit) | Self::Chunks(unit) | Self::Arena(unit)) = self;
        unit
    }
}

/// A reservation or a chunk.
pub(super) struct Extent {
    pub(super) range: Range<usize>,
    pub(super) allocation: Allocation,
    /// For a dedicated chunk with a buffer, the bytes that count as used.
    pub(super) used: usize,
}

pub(crate) struct AddressMap {
    pub(crate) supply: Supply,
    pub(crate) capacity: usize,
    /// The reservations, or the chunks that buffers share.
    pub(super) extents: BTreeMap<usize, Extent>,
    /// Chunks for one large buffer each. If such buffers shared chunks, no order of moves could
    /// fill the gaps between them.
    pub(super) dedicated: BTreeMap<usize, Extent>,
    /// The length and the address of each dedicated chunk that has no buffer.
    pub(super) idle_chunks: BTreeSet<(usize, usize)>,
    /// The parts of `extents` that have memory behind them. A buffer lies within one.
    pub(super) backed: RangeSet,
    pub(super) uncommitted: RangeSet,
    pub(super) free: RangeSet,
    /// The slot of the buffer at each address. A backed range that is neither free nor a buffer's
    /// is in use by a job, which will give it back.
    pub(super) occupied: BTreeMap<usize, u32>,
    /// No page or shared chunk is shorter.
    pub(super) shortest_unit: usize,
    pub(super) held: usize,
    used: usize,
}

impl AddressMap {
    pub(crate) fn new(supply: Supply, capacity: usize) -> Self {
        Self {
            supply,
            capacity,
            extents: BTreeMap::new(),
            dedicated: BTreeMap::new(),
            idle_chunks: BTreeSet::new(),
            backed: RangeSet::default(),
            uncommitted: RangeSet::default(),
            free: RangeSet::default(),
            occupied: BTreeMap::new(),
            shortest_unit: match supply {
                Supply::Pages(page) => page,
                _ => usize::MAX,
            },
            held: 0,
            used: 0,
        }
    }

    /// The bytes that the backend has given.
    pub(crate) fn held(&self) -> usize {
        self.held
    }

    /// The bytes that have been taken and not given back.
    pub(crate) fn used(&self) -> usize {
        self.used
    }

    /// The bytes by which to grow. It follows what is held, since a budget beneath may be far
    /// smaller than the capacity, and it is what a budget can be given back at a time.
    pub(crate) fn step(&self) -> usize {
        ((self.capacity / 256).min(self.held / 32)).clamp(LEAST_STEP, LARGEST_STEP)
    }

    /// Whether a buffer of `len` bytes gets a chunk of its own.
    pub(crate) fn is_dedicated(&self, len: usize) -> bool {
        matches!(self.supply, Supply::Chunks(unit) if len > self.step() / BUFFERS_PER_CHUNK
            && len.next_multiple_of(unit) - len <= len / DEDICATED_WASTE)
    }

    /// Takes `len` bytes of what is held, using up at most `room`. `align` is only a preference.
    pub(crate) fn take(&mut self, len: usize, align: usize, room: usize) -> Option<usize> {
        if len > room {
            return None;
        }
        let most = len + len / DEDICATED_WASTE;
        let mut fitting = self.idle_chunks.range((len, 0)..);
        if let Some(&(size, addr)) = fitting.next().filter(|&&(size, _)| size <= most) {
            self.idle_chunks.remove(&(size, addr));
            let chunk = self.dedicated.get_mut(&addr);
            let chunk = chunk.expect("an idle chunk is a dedicated one");
            // The capacity may end within the chunk's last page.
            chunk.used = size.min(room);
            self.used += chunk.used;
            return Some(addr);
        }
        if self.is_dedicated(len) {
            return None;
        }
        let addr = self.best_fit(len, align)?;
        self.free.remove(&(addr..addr + len));
        self.used += len;
        Some(addr)
    }

    pub(super) fn best_fit(&self, len: usize, align: usize) -> Option<usize> {
        let aligned = |hole: Range<usize>| {
            Some(hole.start.next_multiple_of(align)).filter(|addr| addr + len <= hole.end)
        };
        (self.free.at_least(len).take(ALIGNMENT_TRIES))
            .chain(self.free.at_least(len + align - 1).take(1))
            .find_map(aligned)
            .or_else(|| Some(self.free.at_least(len).next()?.start))
    }

    pub(crate) fn longest_free(&self) -> usize {
        self.free
            .at_least(0)
            .next_back()
            .map_or(0, |hole| hole.len())
    }

    /// Undoes [`take`](Self::take).
    pub(crate) fn give_back(&mut self, range: Range<usize>) {
        if let Some(chunk) = self.dedicated.get(&range.start) {
            self.idle_chunks.insert((chunk.range.len(), range.start));
            self.used -= chunk.used;
        } else {
            self.used -= range.len();
            self.set_free(range);
        }
    }

    /// Frees a range that did not count as used.
    pub(crate) fn set_free(&mut self, range: Range<usize>) {
        let run = self.backed.containing(range.start);
        (self.free).insert(range, &run.expect("what was taken is backed"));
    }

    /// Notes that the range which was taken at `addr` is the buffer in `slot`.
    pub(crate) fn occupy(&mut self, addr: usize, slot: usize) {
        self.occupied.insert(addr, slot as u32);
    }

    pub(crate) fn vacate(&mut self, addr: usize) {
        self.occupied.remove(&addr);
    }

    /// The addresses within which ranges at `addr` merge.
    pub(super) fn bounds(&self, addr: usize) -> Range<usize> {
        match (self.supply, self.extents.range(..=addr).next_back()) {
            (Supply::Arena(_), _) | (_, None) => 0..usize::MAX,
            (_, Some((_, extent))) => extent.range.clone(),
        }
    }

    /// The whole pages or shared chunks in `range`, which is backed.
    pub(super) fn units_in(&self, range: &Range<usize>) -> Range<usize> {
        if let Supply::Pages(page) = self.supply {
            let start = range.start.next_multiple_of(page);
            return start..(range.end / page * page).max(start);
        }
        let mut inside = self.extents.range(range.clone()).map(|(_, it)| &it.range);
        let start = inside.clone().next().map_or(range.end, |it| it.start);
        let last = inside.rfind(|chunk| chunk.end <= range.end);
        start..last.map_or(start, |chunk| chunk.end)
    }
}
