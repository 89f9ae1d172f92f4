//! The blocks of one shard of an [`AddressAllocator`](crate::AddressAllocator), by address.

use hashbrown::HashTable;
use memory_core_handles::internal::RawBlock;
use memory_core_handles::{Block, SharedBlock};

use crate::address_map::mix;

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
    others: HashTable<(usize, Entry)>,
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
        (self.others).insert_unique(mix(addr), (addr, entry), |it| mix(it.0));
    }

    pub(crate) fn remove(&mut self, addr: usize) -> Option<Entry> {
        self.remove_raw(addr).map(Entry::Raw).or_else(|| {
            let found = self.others.find_entry(mix(addr), |it| it.0 == addr);
            let ((_, entry), _) = found.ok()?.remove();
            Some(entry)
        })
    }

    pub(crate) fn into_entries(self) -> impl Iterator<Item = Entry> {
        let others = self.others.into_iter().map(|(_, entry)| entry);
        self.raw.into_iter().map(Entry::Raw).chain(others)
    }
}
