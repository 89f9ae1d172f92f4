//! The blocks of one shard of an [`AddressAllocator`](crate::AddressAllocator), by address.

use hashbrown::HashTable;
use memory_core_handles::internal::RawBlock;
use memory_core_handles::{Block, SharedBlock};

use crate::address_map::{ByAddress, mix};

pub(crate) enum Entry {
    Raw(RawBlock),
    Owned(Block),
    /// Since a call of `get`.
    Shared(SharedBlock),
}

/// Most blocks are only ever freed. Those stay raw, in a table with entries of five words, because
/// most of a free's time goes to loading its entry.
#[derive(Default)]
pub(crate) struct LiveBlocks {
    raw: HashTable<RawBlock>,
    others: ByAddress<Entry>,
}

impl LiveBlocks {
    #[inline(always)]
    pub(crate) fn insert_raw(&mut self, block: RawBlock) {
        (self.raw).insert_unique(mix(block.addr()), block, |it| mix(it.addr()));
    }

    #[inline(always)]
    pub(crate) fn remove_raw(&mut self, addr: usize) -> Option<RawBlock> {
        let found = self.raw.find_entry(mix(addr), |it| it.addr() == addr);
        Some(found.ok()?.remove().0)
    }

    /// No live block has `addr`.
    pub(crate) fn insert(&mut self, addr: usize, entry: Entry) {
        self.others.insert(addr, entry);
    }

    pub(crate) fn remove(&mut self, addr: usize) -> Option<Entry> {
        (self.remove_raw(addr).map(Entry::Raw)).or_else(|| self.others.remove(addr))
    }

    pub(crate) fn into_entries(self) -> impl Iterator<Item = Entry> {
        let others = self.others.into_values();
        self.raw.into_iter().map(Entry::Raw).chain(others)
    }
}
