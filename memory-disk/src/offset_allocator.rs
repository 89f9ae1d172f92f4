//! Which offsets of a scratch file are handed out.

use std::ops::Range;

use memory_os::RangeSet;

/// Best fit over the gaps below `end`; everything from `end` up is free.
#[derive(Debug, Default)]
pub(crate) struct OffsetAllocator {
    gaps: RangeSet,
    end: usize,
}

impl OffsetAllocator {
    /// File offsets are signed.
    const LIMIT: usize = isize::MAX as usize;

    /// Where the last range that is handed out ends.
    pub(crate) fn end(&self) -> usize {
        self.end
    }

    pub(crate) fn allocate(&mut self, len: usize, align: usize) -> Option<Range<usize>> {
        let place = |from: usize, to: usize| {
            let start = from.checked_next_multiple_of(align)?;
            let end = start.checked_add(len)?;
            (end <= to).then_some(start..end)
        };
        let fitting = (self.gaps.at_least(len)).find_map(|gap| place(gap.start, gap.end));
        if let Some(taken) = fitting {
            self.gaps.remove(&taken);
            return Some(taken);
        }
        let taken = place(self.end, Self::LIMIT)?;
        let from = std::mem::replace(&mut self.end, taken.end);
        self.gaps.insert(from..taken.start, &(0..Self::LIMIT));
        Some(taken)
    }

    pub(crate) fn free(&mut self, range: Range<usize>) {
        self.gaps.insert(range, &(0..Self::LIMIT));
        if let Some(last) = self.gaps.ending_at(self.end) {
            self.gaps.remove(&last);
            self.end = last.start;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn ranges_are_aligned_disjoint_and_all_come_back(
            steps in prop::collection::vec((1..500usize, 0..8u32, any::<Option<usize>>()), 0..80),
        ) {
            let mut allocator = OffsetAllocator::default();
            let mut live: Vec<Range<usize>> = Vec::new();
            for (len, shift, free) in steps {
                let new = allocator.allocate(len, 1 << shift).unwrap();
                prop_assert_eq!((new.len(), new.start % (1 << shift)), (len, 0));
                prop_assert!(live.iter().all(|old| old.end <= new.start || new.end <= old.start));
                live.push(new);
                if let Some(index) = free {
                    allocator.free(live.swap_remove(index % live.len()));
                }
            }
            live.into_iter().for_each(|range| allocator.free(range));
            prop_assert_eq!((allocator.end(), allocator.gaps.at_least(0).count()), (0, 0));
        }
    }

    #[test]
    fn a_range_past_the_largest_offset_is_refused() {
        let mut allocator = OffsetAllocator::default();
        assert_eq!(allocator.allocate(4096, 1), Some(0..4096));
        assert_eq!(allocator.allocate(usize::MAX - 3, 1), None);
        assert_eq!(allocator.allocate(1, 1 << 63), None);
        assert_eq!(allocator.allocate(8, 8), Some(4096..4104));
    }
}
