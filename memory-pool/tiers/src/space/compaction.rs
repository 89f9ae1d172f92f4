//! Planning moves within a tier that join its free bytes.
//!
//! Buffers either leave a run of addresses for free ranges elsewhere, which moves about as many
//! bytes as it frees, or slide to the start of a longer run. Sliding moves more, but it needs no
//! free range that a buffer fits, so it works however full the tier is.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use memory_os::RangeSet;

use super::map::{AddressMap, Supply};
use super::survey::Survey;

/// How many slides or chunks are compared.
const RUNS_TO_SLIDE: usize = 4;

/// The free range that is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// One of this length.
    Range(usize),
    /// One that has whole pages or chunks of at least this length, for the backend to take back.
    Units(usize),
}

/// A buffer in `slot`, or a free range.
#[derive(Clone)]
struct Piece {
    range: Range<usize>,
    slot: Option<usize>,
}

/// Neighbouring buffers and free ranges.
#[derive(Default)]
pub(crate) struct Run {
    range: Range<usize>,
    pieces: VecDeque<Piece>,
    /// The length of its buffers.
    pub(crate) bytes: usize,
}

impl Run {
    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = usize> {
        self.pieces.iter().filter_map(|piece| piece.slot)
    }

    fn buffers(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        (self.pieces.iter()).filter_map(|piece| Some((piece.slot?, piece.range.clone())))
    }

    fn holes(&self) -> impl Iterator<Item = Range<usize>> {
        let holes = self.pieces.iter().filter(|piece| piece.slot.is_none());
        holes.map(|piece| piece.range.clone())
    }

    pub(crate) fn smallest_buffer(&self) -> Option<usize> {
        self.buffers().map(|(_, range)| range.len()).min()
    }

    fn push(&mut self, piece: Piece) {
        self.bytes += piece.slot.map_or(0, |_| piece.range.len());
        if piece.range.start == self.range.end {
            self.range.end = piece.range.end;
            self.pieces.push_back(piece);
        } else {
            self.range.start = piece.range.start;
            self.pieces.push_front(piece);
        }
    }

    /// Drops the pieces at either end that it can do without.
    fn trim(&mut self, is_enough: impl Fn(&Range<usize>, usize) -> bool) {
        for from_front in [true, false] {
            while let Some(piece) = match from_front {
                true => self.pieces.front(),
                false => self.pieces.back(),
            } {
                let bytes = self.bytes - piece.slot.map_or(0, |_| piece.range.len());
                let rest = match from_front {
                    true => piece.range.end..self.range.end,
                    false => self.range.start..piece.range.start,
                };
                if !is_enough(&rest, bytes) {
                    break;
                }
                (self.range, self.bytes) = (rest, bytes);
                match from_front {
                    true => self.pieces.pop_front(),
                    false => self.pieces.pop_back(),
                };
            }
        }
    }
}

/// The search for runs with no fixed buffer.
pub(crate) struct Runs<'a> {
    pub(crate) survey: Survey<'a>,
    pub(crate) target: Target,
    /// The start of a run to try if no free range is near one.
    pub(crate) fallback: Option<usize>,
    /// With a bound on a run's bytes only a few places are tried. With none, a run is found if
    /// there is any, which may take a look at the whole tier.
    pub(crate) most_bytes: Option<usize>,
}

impl Runs<'_> {
    /// Runs that would meet the target if their buffers left, those with the fewest bytes first. Each
    /// is grown from one of the `count` longest free ranges.
    pub(crate) fn to_clear(&self, count: usize) -> Vec<Run> {
        let mut runs = match (self.survey.map.supply, self.target) {
            (Supply::Chunks(_), Target::Units(_)) => self.emptiest_chunks(),
            _ => self.search(count, 0..0, |range, _| self.is_met_by(range)),
        };
        runs.sort_by_key(|run| run.bytes);
        runs
    }

    /// The cheapest run, outside `avoid`, that meets the target once its buffers have slid down.
    pub(crate) fn to_slide(&self, avoid: Option<&Run>) -> Option<Run> {
        let avoid = avoid.map_or(0..0, |run| run.range.clone());
        let is_enough = |run: &Range<usize>, bytes| self.is_met_by(&(run.start + bytes..run.end));
        let runs = self.search(RUNS_TO_SLIDE, avoid, is_enough);
        runs.into_iter().min_by_key(|run| run.bytes)
    }

    /// Chunks with one buffer each, which only eviction can empty, the smallest first.
    pub(crate) fn dedicated_chunk(&self) -> Option<Run> {
        let chunks = self.survey.map.dedicated.keys();
        let piece =
            (chunks.filter_map(|&addr| self.piece_at(addr))).min_by_key(|it| it.range.len());
        piece.map(|piece| Run {
            range: piece.range.clone(),
            bytes: piece.range.len(),
            pieces: [piece].into(),
        })
    }

    fn is_met_by(&self, free: &Range<usize>) -> bool {
        match self.target {
            Target::Range(len) => free.len() >= len,
            Target::Units(len) => self.survey.map.units_in(free).len() >= len,
        }
    }

    fn emptiest_chunks(&self) -> Vec<Run> {
        let map = self.survey.map;
        let mut chunks: Vec<_> = match self.most_bytes {
            None => map.extents.values().map(|it| it.range.clone()).collect(),
            Some(_) => {
                let holes = map.free.at_least(0).rev().take(RUNS_TO_SLIDE);
                holes.map(|hole| map.bounds(hole.start)).collect()
            }
        };
        chunks.sort_by_cached_key(|chunk| {
            let holes = map.free.within(chunk.clone());
            chunk.len() - holes.map(|hole| hole.len()).sum::<usize>()
        });
        chunks.dedup();
        let whole = |chunk: Range<usize>| self.grow(chunk.start, |run, _| *run == chunk).ok();
        chunks
            .into_iter()
            .filter_map(whole)
            .take(RUNS_TO_SLIDE)
            .collect()
    }

    fn search(
        &self,
        count: usize,
        avoid: Range<usize>,
        is_enough: impl Fn(&Range<usize>, usize) -> bool,
    ) -> Vec<Run> {
        let mut too_short = RangeSet::default();
        too_short.insert(avoid.clone(), &avoid);
        let holes = self
            .survey
            .map
            .free
            .at_least(0)
            .rev()
            .map(|hole| hole.start);
        let tries = self.most_bytes.map_or(usize::MAX, |_| count);
        let grown = holes.take(tries).chain(self.fallback).filter_map(|start| {
            if too_short.containing(start).is_some() {
                return None;
            }
            let run = self.grow(start, &is_enough);
            run.map_err(|range| too_short.insert(range.clone(), &range))
                .ok()
        });
        grown.filter(|run| run.bytes > 0).take(count).collect()
    }

    /// Grows a run from `start`, always by the cheaper side. The error is how far it got.
    fn grow(
        &self,
        start: usize,
        is_enough: impl Fn(&Range<usize>, usize) -> bool,
    ) -> Result<Run, Range<usize>> {
        let backed = self.survey.map.backed.containing(start).ok_or(0..0)?;
        let after = |addr| (addr < backed.end).then(|| self.piece_at(addr))?;
        let before = |addr| (addr > backed.start).then(|| self.piece_before(addr))?;
        let cost = |piece: &Option<Piece>| {
            (piece.as_ref()).map_or(usize::MAX, |it| it.slot.map_or(0, |_| it.range.len()))
        };
        let mut run = Run {
            range: start..start,
            ..Run::default()
        };
        let (mut left, mut right) = (before(start), after(start));
        while !is_enough(&run.range, run.bytes) {
            if self.most_bytes.is_some_and(|most| run.bytes > most) {
                return Err(0..0);
            } else if cost(&left) < cost(&right) {
                run.push(left.ok_or(0..0)?);
                left = before(run.range.start);
            } else {
                run.push(right.ok_or(run.range.clone())?);
                right = after(run.range.end);
            }
        }
        run.trim(is_enough);
        Ok(run)
    }

    fn piece_at(&self, addr: usize) -> Option<Piece> {
        let map = self.survey.map;
        let Some(&slot) = map.occupied.get(&addr) else {
            return (map.free.starting_at(addr)).map(|range| Piece { range, slot: None });
        };
        let occupant = (self.survey.occupant)(slot as usize);
        (!occupant.is_fixed).then(|| Piece {
            range: addr..addr + occupant.len,
            slot: Some(slot as usize),
        })
    }

    fn piece_before(&self, addr: usize) -> Option<Piece> {
        let map = self.survey.map;
        let hole = map.free.ending_at(addr).map(|hole| hole.start);
        let start = hole.or_else(|| Some(*map.occupied.range(..addr).next_back()?.0))?;
        self.piece_at(start).filter(|piece| piece.range.end == addr)
    }
}

/// The move of one buffer within its tier.
pub(crate) struct Relocation {
    pub(crate) slot: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
    /// The bytes that have arrived.
    pub(crate) done: usize,
    /// The next bytes, if they have been read and their old place may have been overwritten.
    pub(crate) in_transit: Vec<u8>,
}

impl Relocation {
    fn new(slot: usize, from: Range<usize>, to: usize) -> Self {
        Self {
            slot,
            from: from.start,
            to,
            len: from.len(),
            done: 0,
            in_transit: Vec::new(),
        }
    }

    pub(crate) fn overlaps_itself(&self) -> bool {
        self.from.abs_diff(self.to) < self.len
    }

    /// Whether it failed part of the way, so that neither place has all of the buffer.
    fn is_interrupted(&self) -> bool {
        self.done < self.len && (self.done > 0 || !self.in_transit.is_empty())
    }
}

/// Moves to be made, with the free ranges that nothing else may take meanwhile.
pub(crate) struct Compaction {
    pub(crate) moves: Vec<Relocation>,
    /// A move may overwrite the source of an earlier one.
    pub(crate) is_ordered: bool,
    reserved: Vec<Range<usize>>,
}

impl Compaction {
    /// Moves the buffers of `run` to free ranges outside it: all of them, or with `partly` at least
    /// one. `align` gives the alignment that suits a length.
    pub(crate) fn clear(
        map: &mut AddressMap,
        run: &Run,
        partly: bool,
        align: impl Fn(usize) -> usize,
    ) -> Option<Self> {
        let mut buffers: Vec<_> = run.buffers().collect();
        buffers.sort_by_key(|(_, range)| Reverse(range.len()));
        let mut plan = Self::reserving(map, run, false);
        for (slot, from) in buffers {
            if let Some(to) = map.best_fit(from.len(), align(from.len())) {
                map.free.remove(&(to..to + from.len()));
                plan.reserved.push(to..to + from.len());
                plan.moves.push(Relocation::new(slot, from, to));
            } else if !partly {
                plan.moves.clear();
                break;
            }
        }
        if plan.moves.is_empty() {
            plan.abandon(map);
            return None;
        }
        Some(plan)
    }

    /// Packs the buffers of `run` at its start.
    pub(crate) fn slide(map: &mut AddressMap, run: &Run) -> Self {
        let (mut plan, mut to) = (Self::reserving(map, run, true), run.range.start);
        for (slot, from) in run.buffers() {
            let len = from.len();
            if from.start != to {
                plan.moves.push(Relocation::new(slot, from, to));
            }
            to += len;
        }
        plan
    }

    fn reserving(map: &mut AddressMap, run: &Run, is_ordered: bool) -> Self {
        let reserved: Vec<_> = run.holes().collect();
        reserved.iter().for_each(|hole| map.free.remove(hole));
        Self {
            moves: Vec::new(),
            is_ordered,
            reserved,
        }
    }

    /// Gives up a plan of which nothing has been done, or whose buffers are gone.
    pub(crate) fn abandon(self, map: &mut AddressMap) {
        (self.reserved.into_iter()).for_each(|range| map.set_free(range));
    }

    /// Records the moves that were made. If one was interrupted, returns the plan that completes it.
    pub(crate) fn finish(mut self, map: &mut AddressMap) -> Option<Self> {
        let moves = std::mem::take(&mut self.moves);
        self.abandon(map);
        for step in moves {
            if step.is_interrupted() {
                let gap = step.to..step.from;
                map.free.remove(&gap);
                return Some(Self {
                    moves: vec![step],
                    is_ordered: true,
                    reserved: vec![gap],
                });
            } else if step.done == step.len {
                map.vacate(step.from);
                map.set_free(step.from..step.from + step.len);
                map.free.remove(&(step.to..step.to + step.len));
                map.occupy(step.to, step.slot);
            }
        }
        None
    }
}
