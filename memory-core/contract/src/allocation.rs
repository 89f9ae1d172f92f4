//! What a backend hands out and takes back.

use std::fmt;

use crate::{Label, PageType, Request};

/// The properties that memory really has, whatever was preferred.
///
/// Only what holds for every byte is claimed. The default claims nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Granted(
    /// One word, so that it moves in a register: the node, the page type, and flags.
    u32,
);

const NODE: u32 = 0xFFFF;
const ON_NODE: u32 = 1 << 16;
const LOCKED: u32 = 1 << 17;
const DIRECT_IO: u32 = 1 << 18;
const ZEROED: u32 = 1 << 19;
const PAGE_TYPE_SHIFT: u32 = 24;
const PAGE_TYPE: u32 = 0xFF << PAGE_TYPE_SHIFT;

impl Granted {
    #[inline]
    fn with_field(self, field: u32, bits: u32) -> Self {
        Self(self.0 & !field | bits)
    }

    #[inline]
    fn with_flag(self, flag: u32, on: bool) -> Self {
        self.with_field(flag, if on { flag } else { 0 })
    }

    /// Claims a page type.
    pub fn with_page_type(self, page_type: PageType) -> Self {
        self.with_field(PAGE_TYPE, (page_type as u32) << PAGE_TYPE_SHIFT)
    }

    /// Claims that all of it was placed on one NUMA node, or withdraws the claim.
    pub fn with_node(self, node: Option<u16>) -> Self {
        self.with_field(
            ON_NODE | NODE,
            node.map_or(0, |node| ON_NODE | u32::from(node)),
        )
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
        let stored = |page_type: &PageType| *page_type as u32 == self.0 >> PAGE_TYPE_SHIFT;
        PageType::ALL.into_iter().find(stored).unwrap_or_default()
    }

    /// One comparison, since the reserved page types come last.
    #[inline]
    pub(crate) fn has_reserved_pages(self) -> bool {
        self.0 >> PAGE_TYPE_SHIFT >= PageType::Huge2MB as u32
    }

    /// The NUMA node on which all of it was placed.
    pub fn node(self) -> Option<u16> {
        (self.0 & ON_NODE != 0).then_some((self.0 & NODE) as u16)
    }

    /// Whether it cannot be swapped out.
    pub fn is_locked(self) -> bool {
        self.0 & LOCKED != 0
    }

    /// Whether its I/O bypasses the page cache.
    pub fn is_direct_io(self) -> bool {
        self.0 & DIRECT_IO != 0
    }

    /// What holds for both `self` and `other`.
    pub fn intersect(self, other: Self) -> Self {
        let differing = [ON_NODE | NODE, LOCKED, DIRECT_IO, PAGE_TYPE]
            .into_iter()
            .filter(|field| (self.0 ^ other.0) & field != 0);
        differing.fold(self, |common, field| common.with_field(field, 0))
    }
}

impl fmt::Debug for Granted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Granted")
            .field("page_type", &self.page_type())
            .field("node", &self.node())
            .field("locked", &self.is_locked())
            .field("direct_io", &self.is_direct_io())
            .finish()
    }
}

/// The receipt that a [`Backend`](crate::Backend) gives for memory and takes back on release.
///
/// It is plain data and frees nothing when dropped. Users hold a `Block` instead.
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

    #[doc(hidden)]
    pub fn narrowed(mut self, offset: usize, size: usize) -> Self {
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
        self.granted.0 & ZEROED != 0
    }
}

/// `granted` as a number, for packing it beside other fields.
#[inline]
pub fn granted_to_bits(granted: Granted) -> u32 {
    granted.0
}

/// Undoes [`granted_to_bits`].
#[inline]
pub fn granted_from_bits(bits: u32) -> Granted {
    Granted(bits)
}
