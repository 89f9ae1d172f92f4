//! How a backend describes itself.

use crate::{Granted, StorageKind};

/// What the CPU may do with memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// The CPU can address it and only its holder changes it, so it gives slices.
    Direct,
    /// The CPU can address it but another process or a peer may change it: copies work, and there
    /// is no safe slice.
    Shared,
    /// The CPU cannot address it. Bytes go in and out through a [`Transfer`](crate::Transfer).
    Opaque,
}

impl Access {
    /// Whether addresses are pointers that the CPU may follow.
    #[inline]
    pub fn is_addressable(self) -> bool {
        self != Self::Opaque
    }
}

/// Whether a forked child gets a copy of its own of a backend's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFork {
    /// It does.
    Copied,
    /// It does, except of the allocations that are granted reserved huge pages.
    CopiedUnlessHuge,
    /// The memory is missing from the child, or shared with it.
    NotCopied,
}

impl OnFork {
    /// Whether a child gets a copy of an allocation that has these properties.
    #[inline]
    pub fn copies(self, granted: Granted) -> bool {
        self != Self::NotCopied && !granted.has_reserved_pages()
    }
}

/// The fixed facts of a backend. A wrapper usually returns those of its upstream.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct BackendInfo {
    name: String,
    kind: StorageKind,
    access: Access,
    alignment: usize,
    granularity: usize,
    is_one_region: bool,
    prefers_chunks: bool,
    on_fork: OnFork,
}

impl BackendInfo {
    /// A description with an alignment and a granularity of one byte. `name` appears in errors
    /// and reports, as in `host` or `cuda:0`.
    pub fn new(name: impl Into<String>, kind: StorageKind, access: Access) -> Self {
        Self {
            name: name.into(),
            kind,
            access,
            alignment: 1,
            granularity: 1,
            is_one_region: false,
            prefers_chunks: false,
            on_fork: OnFork::Copied,
        }
    }

    /// Sets [`alignment`](Self::alignment), rounded up to a power of two.
    pub fn with_alignment(mut self, alignment: usize) -> Self {
        self.alignment = alignment.min(1 << 40).next_power_of_two();
        self
    }

    /// Sets [`granularity`](Self::granularity).
    pub fn with_granularity(mut self, granularity: usize) -> Self {
        self.granularity = granularity.max(1);
        self
    }

    /// Changes the access, for a wrapper that opens memory to others.
    pub fn with_access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// Says that all allocations are parts of one region, so that neighbours form one range.
    #[doc(hidden)]
    pub fn in_one_region(mut self) -> Self {
        self.is_one_region = true;
        self
    }

    /// Says that a pool should use the backend's virtual memory only when it is asked to.
    #[doc(hidden)]
    pub fn with_chunks_preferred(mut self, prefers_chunks: bool) -> Self {
        self.prefers_chunks = prefers_chunks;
        self
    }

    /// Says what a fork does with memory that looks like the host's ordinary memory.
    #[doc(hidden)]
    pub fn with_on_fork(mut self, on_fork: OnFork) -> Self {
        self.on_fork = on_fork;
        self
    }

    #[doc(hidden)]
    pub fn on_fork(&self) -> OnFork {
        match (self.kind, self.access) {
            (StorageKind::System, Access::Direct) => self.on_fork,
            _ => OnFork::NotCopied,
        }
    }

    #[doc(hidden)]
    pub fn is_one_region(&self) -> bool {
        self.is_one_region
    }

    #[doc(hidden)]
    pub fn prefers_chunks(&self) -> bool {
        self.prefers_chunks
    }

    /// The name in errors and reports.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kind of all its memory.
    #[inline]
    pub fn kind(&self) -> StorageKind {
        self.kind
    }

    /// What the CPU may do with its memory.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// The alignment that every allocation has unasked. A pool keeps it for each block, so it is
    /// the least that this memory needs to be fast: a cache line, 256 bytes on a GPU, a sector.
    #[inline]
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// The unit in which an allocation uses up memory, such as a page.
    #[inline]
    pub fn granularity(&self) -> usize {
        self.granularity
    }
}
