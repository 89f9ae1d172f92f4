//! The record of one buffer.

use std::num::NonZeroU8;

use crate::options::TierSet;

/// The number of a buffer.
pub(crate) type Id = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    Write,
}

/// Where a replica is. Packing takes a sixth off each [`Entry`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(Rust, packed)]
pub(crate) struct ReplicaId {
    slot: u32,
    /// Counted from one, which makes an `Option<ReplicaId>` no larger.
    depth: NonZeroU8,
}

impl ReplicaId {
    pub(super) fn new(tier: usize, slot: usize) -> Self {
        Self {
            slot: slot as u32,
            depth: NonZeroU8::MIN.saturating_add(tier as u8),
        }
    }

    pub(crate) fn slot(self) -> usize {
        self.slot as usize
    }

    pub(crate) fn tier(self) -> usize {
        usize::from(self.depth.get() - 1)
    }
}

/// The job that has a buffer's primary. While one runs, nothing frees or writes that replica.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Motion {
    None,
    /// Readers can pin it meanwhile, unless the job has taken streams that they must wait for.
    Spilling {
        is_readable: bool,
    },
    Fetching {
        to: u8,
    },
    Relocating,
    /// A move within its tier failed part of the way, and must be completed before any use.
    Interrupted,
}

impl Motion {
    pub(crate) fn is_running(self) -> bool {
        !matches!(self, Self::None | Self::Interrupted)
    }
}

pub(crate) struct Entry {
    pub(crate) size: usize,
    /// The replica in the highest tier. `None` once the buffer has been discarded.
    pub(crate) primary: Option<ReplicaId>,
    /// A lower replica with the same bytes, so that the primary can be evicted without a write.
    pub(crate) backup: Option<ReplicaId>,
    /// The CRC-32 of the bytes, while a replica is in storage.
    pub(crate) checksum: u32,
    pub(super) handles: u32,
    /// The readers, or the one writer, that have a pin or are only waiting for room.
    pub(super) locks: u32,
    /// Those of the locks that keep it from being evicted or moved.
    pub(crate) pins: u32,
    /// The tier from which it was fetched, until a pin counts the hit.
    pub(crate) origin: Option<u8>,
    pub(crate) motion: Motion,
    pub(crate) kept: bool,
    pub(super) is_written: bool,
    /// A request is waiting for a lock on it.
    pub(crate) is_contended: bool,
    pub(crate) awaits_prefetch: bool,
}

impl Entry {
    pub(super) fn new(size: usize, kept: bool) -> Self {
        Self {
            size,
            primary: None,
            backup: None,
            checksum: 0,
            handles: 0,
            locks: 1,
            pins: 1,
            origin: None,
            motion: Motion::None,
            kept,
            is_written: true,
            is_contended: false,
            awaits_prefetch: false,
        }
    }

    /// Whether it may be evicted or moved.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.pins == 0 && self.motion == Motion::None
    }

    /// The tier that it is in or is being fetched to.
    pub(crate) fn destination(&self) -> Option<usize> {
        match self.motion {
            Motion::Fetching { to } => Some(to.into()),
            _ => self.primary.map(ReplicaId::tier),
        }
    }

    /// Whether it needs no room in `tiers`. An empty buffer counts as being in every tier.
    pub(crate) fn is_bound_for(&self, tiers: TierSet) -> bool {
        (self.destination()).is_some_and(|tier| self.size == 0 || tiers.contains(tier))
    }

    /// Whether no job keeps a pin of this mode waiting.
    pub(crate) fn is_usable(&self, mode: Mode) -> bool {
        match self.motion {
            Motion::None => true,
            Motion::Spilling { is_readable } => is_readable && mode == Mode::Read,
            _ => false,
        }
    }

    /// How others hold it, if that keeps out a lock of this mode.
    pub(crate) fn conflict(&self, mode: Mode) -> Option<&'static str> {
        match (self.locks, self.is_written, mode) {
            (0, ..) | (_, false, Mode::Read) => None,
            (_, true, _) => Some("for writing"),
            (_, false, Mode::Write) => Some("for reading"),
        }
    }
}

/// A count that has saturated stays saturated, so that the buffer leaks rather than being freed
/// early.
pub(super) fn count_down(count: &mut u32) {
    *count -= u32::from(*count != u32::MAX);
}
