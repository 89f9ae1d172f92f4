//! Disjoint ranges, found by address or by length.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges that do not overlap. Every operation takes logarithmic time.
#[derive(Debug, Default)]
pub struct RangeSet {
    ends: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl RangeSet {
    /// Adds `range`, merged with the neighbours that lie within `bounds`.
    pub fn insert(&mut self, mut range: Range<usize>, bounds: &Range<usize>) {
        if range.start > bounds.start
            && let Some(before) = self.ending_at(range.start)
        {
            self.remove_whole(&before);
            range.start = before.start;
        }
        if range.end < bounds.end
            && let Some(after) = self.starting_at(range.end)
        {
            self.remove_whole(&after);
            range.end = after.end;
        }
        self.add_whole(range);
    }

    /// Takes out `range`. Panics unless it lies within one range of the set.
    pub fn remove(&mut self, range: &Range<usize>) {
        let whole = self.containing(range.start);
        let whole = whole.filter(|whole| range.end <= whole.end);
        let whole = whole.expect("the range is in the set");
        self.remove_whole(&whole);
        self.add_whole(whole.start..range.start);
        self.add_whole(range.end..whole.end);
    }

    fn add_whole(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
        }
    }

    fn remove_whole(&mut self, range: &Range<usize>) {
        self.ends.remove(&range.start);
        self.by_len.remove(&(range.len(), range.start));
    }

    /// The range that has `addr` in it.
    pub fn containing(&self, addr: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.ends.range(..=addr).next_back()?;
        (addr < end).then_some(start..end)
    }

    /// The range whose first address is `addr`.
    pub fn starting_at(&self, addr: usize) -> Option<Range<usize>> {
        self.ends.get(&addr).map(|&end| addr..end)
    }

    /// The range that ends just before `addr`.
    pub fn ending_at(&self, addr: usize) -> Option<Range<usize>> {
        (self.containing(addr.checked_sub(1)?)).filter(|range| range.end == addr)
    }

    /// The ranges that start within `starts`, in order of address.
    pub fn within(&self, starts: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.ends.range(starts).map(|(&start, &end)| start..end)
    }

    /// The ranges of `len` or more, shortest first.
    pub fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        (self.by_len.range((len, 0)..)).map(|&(len, start)| start..start + len)
    }
}
