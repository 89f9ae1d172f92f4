//! The copier's loop: some slots of the staging memory fill while the others drain.

use std::collections::VecDeque;

use memory_core_handles::{
    Error, Fence, Move, Region, RegionMut, Result, Span, StorageKind, start_moves,
};

use super::staging::SECTOR;

/// Sees staged bytes, with the index of the move that they belong to.
pub(super) type Inspect<'a> = &'a mut dyn FnMut(usize, &[u8]);

/// Work on borrowed memory. No return or panic leaves it running.
pub(super) struct InFlight(pub(super) Fence);

impl InFlight {
    fn has_stopped(&self) -> bool {
        self.0.poll().has_stopped()
    }

    pub(super) fn finish(self) -> Result<()> {
        self.0.wait_until_stopped()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let _ = self.0.wait_until_stopped();
    }
}

/// The moves of `pairs`, each with sides of one size.
pub(super) fn moves_of<S: Region, D: RegionMut>(pairs: &mut [(S, D)]) -> Result<Vec<Move<'_>>> {
    let mut moves = Vec::with_capacity(pairs.len());
    for (src, dst) in pairs {
        let step = Move::new(S::span(src), dst.span_mut());
        let (from, to) = (step.src.size(), step.dst.size());
        if from != to {
            let detail = format!("the source has {from} bytes and the destination {to}");
            return Err(Error::invalid("copy", detail));
        }
        moves.push(step);
    }
    Ok(moves)
}

/// Does `moves` through `slots`. Nothing is running when it returns.
///
/// # Safety
///
/// The moves come from [`moves_of`], and their pairs stay borrowed during the call. The slots are
/// disjoint host memory that nothing else uses during the call.
pub(super) unsafe fn run(
    moves: &[Move<'_>],
    slots: &[Span<'_>],
    inspect: Inspect<'_>,
) -> Result<()> {
    let mut cursor = Cursor { index: 0, done: 0 };
    // Slots are used in turn, so the next is always the one whose round is the oldest.
    let mut next_slots = slots.iter().cycle();
    let mut filling: VecDeque<(InFlight, Round<'_>)> = VecDeque::new();
    let mut draining: VecDeque<InFlight> = VecDeque::new();
    loop {
        // Half the slots are filling, and the next fill starts before the last is drained, so a
        // slow source always has work, even if it ends all of its copies at once.
        let filled = filling.iter().take_while(|(fill, _)| fill.has_stopped());
        for _ in filling.len() - filled.count()..slots.len() / 2 {
            if cursor.index == moves.len() {
                break;
            }
            if filling.len() + draining.len() == slots.len() {
                let is_due = |drain: &mut InFlight| filling.is_empty() || drain.has_stopped();
                let Some(drain) = draining.pop_front_if(is_due) else {
                    break;
                };
                drain.finish()?;
            }
            let slot = next_slots.next().expect("there is a slot");
            let round = cursor.next_round(moves, *slot)?;
            // SAFETY: the sources are borrowed, and the last round in this slot has ended.
            let fill = InFlight(unsafe { start_moves(&round.fills) });
            // What the CPU has copied is drained while it is still in the cache.
            let was_immediate = fill.has_stopped();
            filling.push_back((fill, round));
            if was_immediate {
                break;
            }
        }
        let Some((fill, round)) = filling.pop_front_if(|(fill, _)| fill.has_stopped()) else {
            match filling.front() {
                Some((fill, _)) => fill.0.wait_until_stopped()?,
                None => return draining.into_iter().try_for_each(InFlight::finish),
            }
            continue;
        };
        fill.finish()?;
        // SAFETY: the pieces of the destinations are disjoint and borrowed, and the guard ends the
        // work before this slot is written again or the function is left.
        draining.push_back(InFlight(unsafe { start_moves(&round.drains) }));
        for (&index, Move { dst: staged, .. }) in round.indices.iter().zip(&round.fills) {
            // SAFETY: this is initialised host memory, and the work in flight only reads it.
            let bytes = unsafe { std::slice::from_raw_parts(staged.as_ptr(), staged.size()) };
            inspect(index, bytes);
        }
    }
}

/// The first byte that is not staged yet.
struct Cursor {
    index: usize,
    done: usize,
}

/// What one slot carries in one round.
#[derive(Default)]
struct Round<'a> {
    indices: Vec<usize>,
    fills: Vec<Move<'a>>,
    drains: Vec<Move<'a>>,
}

impl Cursor {
    fn next_round<'a>(&mut self, moves: &[Move<'a>], slot: Span<'a>) -> Result<Round<'a>> {
        let mut round = Round::default();
        let mut filled = 0;
        while filled < slot.size()
            && let Some(Move { src, dst, .. }) = moves.get(self.index)
        {
            // Direct I/O needs no bounce buffer if a byte lies in its sector of the staging memory
            // as it does in its sector of the file. A full slot then ends at a sector of the file.
            let is_file = |side: &&Span<'_>| matches!(side.kind(), StorageKind::Disk(_));
            let file = [src, dst].into_iter().find(is_file);
            let start = filled + file.map_or(0, |file| (file.addr() + self.done) % SECTOR);
            let size = (src.size() - self.done).min(slot.size() - start);
            let staged = slot.narrow(start, size)?;
            let (from, to) = (src.narrow(self.done, size)?, dst.narrow(self.done, size)?);
            round.indices.push(self.index);
            round.fills.push(routed(staged, |at| Move::new(from, at)));
            round.drains.push(routed(staged, |at| Move::new(at, to)));
            filled = (start + size).next_multiple_of(SECTOR);
            self.done += size;
            if self.done == src.size() {
                (self.index, self.done) = (self.index + 1, 0);
            }
        }
        Ok(round)
    }
}

/// A backend need only support copies with plain host memory, so pinned staging memory is described
/// as plain if the move has no route otherwise.
fn routed<'a>(staged: Span<'a>, step: impl Fn(Span<'a>) -> Move<'a>) -> Move<'a> {
    let kind = StorageKind::System;
    let plain = Span::new(staged.addr(), staged.size(), kind, staged.access());
    Some(step(staged))
        .filter(Move::has_route)
        .unwrap_or_else(|| step(plain))
}
