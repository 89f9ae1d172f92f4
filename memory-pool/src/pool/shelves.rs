//! Small blocks kept whole, by size class, for a thread or for passing between threads.

use super::state::Piece;

/// The largest block that is kept.
pub(super) const LARGEST: usize = 64 << 10;
/// Eight classes to a doubling, so rounding wastes at most an eighth.
const STEP_BITS: u32 = 3;
const CLASSES: usize = 128;

/// A size class of small blocks: its size, above a byte that holds its index.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Class(u32);

impl Class {
    /// The class for `size` bytes, from 1 to [`LARGEST`]. If `size` is a multiple of some power of
    /// two, so is the class's size.
    #[inline]
    pub(super) fn of(size: usize) -> Self {
        let last = size as u32 - 1;
        let shift = (last | 1 << STEP_BITS).ilog2() - STEP_BITS;
        let step = last >> shift;
        Self((step + 1) << shift << 8 | ((shift << STEP_BITS) + step))
    }

    /// Every class, small ones first.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let next = |class: &Self| (class.size() < LARGEST).then(|| Self::of(class.size() + 1));
        std::iter::successors(Some(Self::of(1)), next)
    }

    #[inline]
    pub(super) fn size(self) -> usize {
        (self.0 >> 8) as usize
    }

    #[inline]
    fn index(self) -> usize {
        self.0 as usize % CLASSES
    }

    #[inline]
    pub(super) fn to_bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub(super) fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

pub(super) struct Shelves {
    bytes: usize,
    shelves: [Vec<Piece>; CLASSES],
}

impl Shelves {
    pub(super) fn new() -> Self {
        Self {
            bytes: 0,
            shelves: [const { Vec::new() }; CLASSES],
        }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(super) fn count(&self, class: Class) -> usize {
        self.shelves[class.index()].len()
    }

    /// Whether a [`push`](Self::push) would need no more table space.
    #[inline]
    pub(super) fn has_slot(&self, class: Class) -> bool {
        let shelf = &self.shelves[class.index()];
        shelf.len() != shelf.capacity()
    }

    #[inline]
    pub(super) fn push(&mut self, class: Class, piece: Piece) {
        self.shelves[class.index()].push(piece);
        self.bytes += class.size();
    }

    #[inline]
    pub(super) fn pop(&mut self, class: Class) -> Option<Piece> {
        let piece = self.shelves[class.index()].pop()?;
        self.bytes -= class.size();
        Some(piece)
    }

    /// Removes the `count` blocks of `class` that have been here longest.
    pub(super) fn take_oldest(
        &mut self,
        class: Class,
        count: usize,
    ) -> impl Iterator<Item = Piece> {
        self.bytes -= count * class.size();
        self.shelves[class.index()].drain(..count)
    }
}
