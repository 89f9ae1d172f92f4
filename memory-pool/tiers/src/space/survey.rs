//! What a tier could offer if every buffer that is not pinned were gone.

use std::ops::{ControlFlow, Range};

use super::map::AddressMap;

/// What the planning needs to know of the buffer in a slot.
#[derive(Clone, Copy)]
pub(crate) struct Occupant {
    pub(crate) len: usize,
    /// It stays where it is, for the purpose at hand.
    pub(crate) is_fixed: bool,
}

pub(crate) struct Survey<'a> {
    pub(crate) map: &'a AddressMap,
    pub(crate) occupant: &'a dyn Fn(usize) -> Occupant,
}

impl Survey<'_> {
    /// The start of `len` backed bytes with nothing fixed in them. The search begins at `hint`, and
    /// so seldom passes the same pins again.
    pub(crate) fn find_run(&self, len: usize, hint: usize) -> Option<usize> {
        let long_enough = |run: &Range<usize>, _| match run.len() >= len {
            true => ControlFlow::Break(run.start),
            false => ControlFlow::Continue(()),
        };
        let search = |from| self.visit_runs(from, long_enough).break_value();
        search(hint).or_else(|| search(0))
    }

    /// The bytes in whole pages or chunks with nothing fixed in them, counted up to about `enough`,
    /// and the start of a run that has some.
    pub(crate) fn count_units(&self, enough: usize) -> (usize, Option<usize>) {
        let (mut bytes, mut start) = (0, None);
        for (addr, chunk) in &self.map.dedicated {
            let slot = self.map.occupied.get(addr);
            if !slot.is_some_and(|&slot| (self.occupant)(slot as usize).is_fixed) {
                bytes += chunk.range.len();
            }
            if bytes >= enough {
                return (bytes, None);
            }
        }
        let _ = self.visit_runs(0, |run, is_whole| {
            let units = self.map.units_in(run).len();
            start = start.or((units > 0).then_some(run.start));
            if bytes + units >= enough {
                bytes += units;
                return ControlFlow::Break(());
            }
            bytes += if is_whole { units } else { 0 };
            ControlFlow::Continue(())
        });
        (bytes, start)
    }

    /// Shows `visit` each run between fixed buffers as it grows, and says when it is whole.
    fn visit_runs<T>(
        &self,
        from: usize,
        mut visit: impl FnMut(&Range<usize>, bool) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        let (backed, occupied) = (&self.map.backed, &self.map.occupied);
        let first = backed.containing(from).map(|range| {
            let buffer = occupied.range(from..range.end).next();
            let boundary = buffer.map_or(range.end, |(&addr, _)| addr);
            (if from == range.start { from } else { boundary })..range.end
        });
        for range in first.into_iter().chain(backed.within(from + 1..usize::MAX)) {
            let mut start = range.start;
            for (&addr, &slot) in occupied.range(range.clone()) {
                let Occupant { len, is_fixed } = (self.occupant)(slot as usize);
                if is_fixed {
                    visit(&(start..addr), true)?;
                    start = addr + len;
                } else {
                    visit(&(start..addr + len), false)?;
                }
            }
            visit(&(start..range.end), true)?;
        }
        ControlFlow::Continue(())
    }
}
