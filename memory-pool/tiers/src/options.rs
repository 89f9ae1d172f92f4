//! What a caller asks of an allocation or a pin.

use memory_core_handles::Deadline;
use memory_core_handles::internal::TimeLimit;

/// The most tiers in one stack: one for each bit of a [`TierSet`].
pub(super) const MAX_TIERS: usize = u8::BITS as usize;

/// What may become of a buffer when every tier is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Retention {
    /// It is never lost. New allocations fail instead.
    Kept,
    /// It may be dropped. Its next pin then fails with
    /// [`ErrorKind::Discarded`](memory_core_handles::ErrorKind::Discarded).
    Discardable,
}

/// Where a buffer may be while it is pinned, and how long to wait for that.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PinOptions {
    /// `None` if a tier was named that no stack can have.
    pub(super) tiers: Option<TierSet>,
    limit: Option<TimeLimit>,
}

impl PinOptions {
    /// The top tier, and no deadline.
    pub const fn new() -> Self {
        Self {
            tiers: Some(TierSet::TOP),
            limit: None,
        }
    }

    /// Names the tiers that will do, counted from zero at the top. A buffer that is in one of them
    /// stays there; any other goes to the fastest of them that can make room.
    ///
    /// A disk below the top only stores buffers, so naming it has no effect.
    pub fn with_tiers(mut self, tiers: impl IntoIterator<Item = usize>) -> Self {
        let add = |set: TierSet, tier| (tier < MAX_TIERS).then(|| set.with(tier));
        self.tiers = tiers.into_iter().try_fold(TierSet::EMPTY, add);
        self
    }

    /// Waits until `deadline`, and no longer, for other holders to unpin or drop buffers and for
    /// the copies that the call needs. A `Duration` counts from the start of each call, so the
    /// options can be kept. With no deadline a call waits for those copies however long they take,
    /// and fails where only another holder could help; a future waits for that too.
    ///
    /// Inside a callback of the tiers' own work, such as a [`Reclaim`](memory_core_handles::Reclaim) that a
    /// budget beneath them calls, it waits for copies for at most a second.
    pub fn with_deadline(mut self, deadline: impl Into<Deadline>) -> Self {
        self.limit = Some(TimeLimit::of(deadline));
        self
    }

    /// The deadline of a call that starts now.
    pub(super) fn deadline(&self) -> Option<Deadline> {
        self.limit.map(TimeLimit::start)
    }
}

impl Default for PinOptions {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TierSet(u8);

impl TierSet {
    pub(super) const EMPTY: Self = Self(0);
    pub(super) const TOP: Self = Self(1);
    pub(super) const ALL: Self = Self(u8::MAX);

    pub(super) fn with(self, tier: usize) -> Self {
        Self(self.0 | 1 << tier)
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether a stack of `count` tiers has them all.
    pub(super) fn is_within(self, count: usize) -> bool {
        usize::from(self.0) >> count == 0
    }

    /// The fastest, in a set that is not empty.
    pub(super) fn first(self) -> usize {
        self.0.trailing_zeros() as usize
    }

    pub(super) fn contains(self, tier: usize) -> bool {
        self.0 & 1 << tier != 0
    }

    /// Fastest first.
    pub(super) fn iter(self) -> impl Iterator<Item = usize> {
        (0..MAX_TIERS).filter(move |&tier| self.contains(tier))
    }
}
