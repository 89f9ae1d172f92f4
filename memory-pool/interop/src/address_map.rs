//! A table by address that is split into shards, for many threads.

use std::mem;

use hashbrown::HashTable;
use memory_core_handles::internal::spin::{Guard, SpinLock};
use memory_core_handles::internal::{ForkStamp, PerThread};
use memory_core_handles::{Error, ErrorKind, Result};

const SHARED_BITS: u32 = 6;
/// For each entry that another thread had to search for, a thread puts this many in shared shards.
const SHARED_AFTER_A_SEARCH: usize = 64;
const MOST_TO_SHARE: usize = 1 << 16;

/// Most addresses are freed by the thread that allocated them, so each thread has a shard, and then
/// touches no cache line of another's. A thread whose addresses go to others uses shards that are
/// chosen by address, which spares those threads a search of every shard.
///
/// An entry stays in its shard, so a search cannot miss it.
pub(crate) struct AddressMap<T: Send> {
    own: PerThread<SpinLock<Shard<T>>>,
    shared: Box<[SpinLock<Shard<T>>]>,
    fork: ForkStamp,
}

pub(crate) struct Shard<T> {
    pub(crate) entries: T,
    /// How many of its thread's next entries go to the shared shards.
    to_share: usize,
}

impl<T: Default> Shard<T> {
    fn new() -> SpinLock<Self> {
        SpinLock::new(Self {
            entries: T::default(),
            to_share: 0,
        })
    }
}

impl<T: Default + Send> AddressMap<T> {
    pub(crate) fn new() -> Self {
        Self {
            own: PerThread::new(),
            shared: (0..1 << SHARED_BITS).map(|_| Shard::new()).collect(),
            fork: ForkStamp::now(),
        }
    }

    /// Whether this process is a fork of the one that made it. A thread of the parent may have held
    /// a lock at the fork, so a child must call nothing else.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.fork.is_inherited()
    }

    #[inline]
    pub(crate) fn check_process(&self, operation: &'static str) -> Result<()> {
        if self.is_inherited() {
            let detail = "the allocator belongs to the process from which this one was forked";
            return Err(Error::new(ErrorKind::Unavailable, operation, detail));
        }
        Ok(())
    }

    /// The shard for a new entry at `addr`.
    #[inline(always)]
    pub(crate) fn shard_for(&self, addr: usize) -> Guard<'_, Shard<T>> {
        if let Some(own) = self.own.get_or(Shard::new) {
            let mut own = own.lock();
            if own.to_share == 0 {
                return own;
            }
            own.to_share -= 1;
        }
        self.shared(addr).lock()
    }

    /// Shows `look` this thread's shard, under its lock.
    #[inline(always)]
    pub(crate) fn find_own<R>(&self, look: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        look(&mut self.own.get()?.lock().entries)
    }

    /// Shows `look` the shards that may have `addr`, each under its lock, until it finds something.
    pub(crate) fn find<R>(&self, addr: usize, look: impl Fn(&mut T) -> Option<R>) -> Option<R> {
        let found = (self.find_own(&look)).or_else(|| look(&mut self.shared(addr).lock().entries));
        found.or_else(|| {
            self.own.iter().find_map(|shard| {
                let mut shard = shard.lock();
                let found = look(&mut shard.entries)?;
                shard.to_share = MOST_TO_SHARE.min(shard.to_share + SHARED_AFTER_A_SEARCH);
                Some(found)
            })
        })
    }

    /// Empties every shard.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = T> {
        let shards = self.own.iter().chain(&self.shared);
        shards.map(|shard| mem::take(&mut shard.lock().entries))
    }

    fn shared(&self, addr: usize) -> &SpinLock<Shard<T>> {
        // The table within a shard uses the lowest bits of the hash and the highest.
        &self.shared[(mix(addr) >> 40) as usize % (1 << SHARED_BITS)]
    }
}

/// The plain kind of shard: a value for each address.
pub(crate) struct ByAddress<V>(HashTable<(usize, V)>);

impl<V> Default for ByAddress<V> {
    fn default() -> Self {
        Self(HashTable::new())
    }
}

impl<V> ByAddress<V> {
    /// `addr` has no value yet.
    pub(crate) fn insert(&mut self, addr: usize, value: V) {
        self.0
            .insert_unique(mix(addr), (addr, value), |it| mix(it.0));
    }

    pub(crate) fn remove(&mut self, addr: usize) -> Option<V> {
        let found = self.0.find_entry(mix(addr), |it| it.0 == addr);
        let ((_, value), _) = found.ok()?.remove();
        Some(value)
    }

    pub(crate) fn into_values(self) -> impl Iterator<Item = V> {
        self.0.into_iter().map(|(_, value)| value)
    }
}

impl<T: Send> Drop for AddressMap<T> {
    fn drop(&mut self) {
        // The fork may have caught a table half changed.
        if self.fork.is_inherited() {
            mem::forget((mem::take(&mut self.own), mem::take(&mut self.shared)));
        }
    }
}

/// The low bits of an address are mostly alignment, so both halves of a product are folded.
#[inline]
pub(crate) fn mix(addr: usize) -> u64 {
    let product = addr as u128 * 0x9E37_79B9_7F4A_7C15;
    (product >> 64) as u64 ^ product as u64
}
