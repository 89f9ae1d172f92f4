//! What a backend hands out and takes back.

use std::fmt;

use crate::{Label, PageType, Request};

/// The properties that memory really has, whatever was preferred.
///
/// Only what holds for every byte is claimed. The default claims nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(align(4))]
#[must_use]
pub struct Granted {
    node: u16,
    page_type: PageType,
    flags: u8,
}

const ON_NODE: u8 = 1;
const LOCKED: u8 = 2;
const DIRECT_IO: u8 = 4;
const ZEROED: u8 = 8;

impl Granted {
    #[inline]
    fn with_flag(mut self, flag: u8, on: bool) -> Self {
        self.flags = if on {
            self.flags | flag
        } else {
            self.flags & !flag
        };
        self
    }

    /// Claims a page type.
    pub fn with_page_type(mut self, page_type: PageType) -> Self {
        self.page_type = page_type;
        self
    }

    /// Claims that all of it was placed on one NUMA node, or withdraws the claim.
    pub fn with_node(mut self, node: Option<u16>) -> Self {
        self.node = node.unwrap_or(0);
        self.with_flag(ON_NODE, node.is_some())
    }

    /// Claims that it cannot be swapped out.
    pub fn with_locked(self, locked: bool) -> Self {
        self.with_flag(LOCKED, locked)
    }

    /// Claims that its I/O bypasses the page cache.
    pub fn with_direct_io(self, direct: bool) -> Self {
        self.with_flag(DIRECT_IO, direct)
    }

    /// The page type.
    pub fn page_type(self) -> PageType {
        self.page_type
    }

    /// The NUMA node on which all of it was placed.
    pub fn node(self) -> Option<u16> {
        (self.flags & ON_NODE != 0).then_some(self.node)
    }

    /// Whether it cannot be swapped out.
    pub fn is_locked(self) -> bool {
        self.flags & LOCKED != 0
    }

    /// Whether its I/O bypasses the page cache.
    pub fn is_direct_io(self) -> bool {
        self.flags & DIRECT_IO != 0
    }

    /// What holds for both `self` and `other`.
    pub fn intersect(self, other: Self) -> Self {
        let same_pages = self.page_type == other.page_type;
        Self {
            node: 0,
            page_type: if same_pages {
                self.page_type
            } else {
                PageType::Default
            },
            flags: self.flags & other.flags,
        }
        .with_node(self.node().filter(|&node| other.node() == Some(node)))
    }
}

impl fmt::Debug for Granted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Granted")
            .field("page_type", &self.page_type)
            .field("node", &self.node())
            .field("locked", &self.is_locked())
            .field("direct_io", &self.is_direct_io())
            .finish()
    }
}

/// The receipt that a [`Backend`](crate::Backend) gives for memory and takes back on release.
///
/// It is plain data and frees nothing when dropped. Users hold a [`Block`](crate::Block) instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Allocation {
    addr: usize,
    size: usize,
    token: u64,
    label: Label,
    /// Also holds the zeroed flag, which keeps the receipt at four words.
    granted: Granted,
}

impl Allocation {
    /// The answer to `request` at `addr`, with the request's size and label.
    ///
    /// For memory that the CPU can address, `addr` is a pointer whose provenance is exposed.
    #[inline]
    pub fn new(addr: usize, request: &Request<'_>) -> Self {
        Self {
            addr,
            size: request.size(),
            token: 0,
            label: request.label(),
            granted: Granted::default(),
        }
    }

    /// Attaches a value that the backend wants back on release.
    #[inline]
    pub fn with_token(mut self, token: u64) -> Self {
        self.token = token;
        self
    }

    /// Says which properties the memory has.
    #[inline]
    pub fn with_granted(mut self, granted: Granted) -> Self {
        self.granted = granted.with_flag(ZEROED, self.is_zeroed());
        self
    }

    /// Says whether every byte is zero, which saves clearing it for a zeroed request.
    #[inline]
    pub fn with_zeroed(mut self, zeroed: bool) -> Self {
        self.granted = self.granted.with_flag(ZEROED, zeroed);
        self
    }

    pub(crate) fn narrowed(mut self, offset: usize, size: usize) -> Self {
        self.addr += offset;
        self.size = size;
        self
    }

    /// The address of the first byte; in a file, its offset.
    #[inline]
    pub fn addr(&self) -> usize {
        self.addr
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The backend's own value.
    #[inline]
    pub fn token(&self) -> u64 {
        self.token
    }

    /// The request's label.
    #[inline]
    pub fn label(&self) -> Label {
        self.label
    }

    /// The properties of the memory.
    #[inline]
    pub fn granted(&self) -> Granted {
        self.granted.with_flag(ZEROED, false)
    }

    /// Whether every byte was zero when it was handed out. It means nothing on release.
    #[inline]
    pub fn is_zeroed(&self) -> bool {
        self.granted.flags & ZEROED != 0
    }
}
