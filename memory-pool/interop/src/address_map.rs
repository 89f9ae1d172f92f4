//! A table from addresses to their owners, for many threads.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::mem;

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

pub(crate) type Entries<T> = HashMap<usize, T, BuildHasherDefault<AddressHasher>>;

pub(crate) struct Shard<T> {
    pub(crate) entries: Entries<T>,
    /// How many of its thread's next entries go to the shared shards.
    to_share: usize,
}

impl<T> Shard<T> {
    fn new() -> SpinLock<Self> {
        SpinLock::new(Self {
            entries: Entries::default(),
            to_share: 0,
        })
    }
}

impl<T: Send> AddressMap<T> {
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

    /// `addr` is not in the map.
    pub(crate) fn insert(&self, addr: usize, value: T) {
        self.shard_for(addr).entries.insert(addr, value);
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

    /// Removes the entry of `addr` and gives it to `then`, with no lock held. Each way of finding
    /// it has its own call, so that the usual one copies the entry only once, and whole.
    #[inline(always)]
    pub(crate) fn remove_and<R>(
        &self,
        addr: usize,
        then: impl FnOnce((usize, T)) -> R,
    ) -> Option<R> {
        if let Some(own) = self.own.get() {
            let mut own = own.lock();
            if let Some(entry) = own.entries.remove_entry(&addr) {
                drop(own);
                return Some(then(entry));
            }
        }
        self.remove_elsewhere_and(addr, then)
    }

    #[inline(never)]
    fn remove_elsewhere_and<R>(
        &self,
        addr: usize,
        then: impl FnOnce((usize, T)) -> R,
    ) -> Option<R> {
        self.search(addr, |entries| entries.remove_entry(&addr))
            .map(then)
    }

    #[inline(always)]
    pub(crate) fn remove(&self, addr: usize) -> Option<T> {
        self.remove_and(addr, |(_, value)| value)
    }

    /// Shows `look` the shards that may have `addr`, each under its lock, until it finds something.
    #[inline(always)]
    pub(crate) fn find<R>(
        &self,
        addr: usize,
        look: impl Fn(&mut Entries<T>) -> Option<R>,
    ) -> Option<R> {
        if let Some(own) = self.own.get()
            && let Some(found) = look(&mut own.lock().entries)
        {
            return Some(found);
        }
        self.search(addr, look)
    }

    #[inline(never)]
    fn search<R>(&self, addr: usize, look: impl Fn(&mut Entries<T>) -> Option<R>) -> Option<R> {
        let found = look(&mut self.shared(addr).lock().entries);
        found.or_else(|| {
            self.own.iter().find_map(|shard| {
                let mut shard = shard.lock();
                let found = look(&mut shard.entries)?;
                shard.to_share = MOST_TO_SHARE.min(shard.to_share + SHARED_AFTER_A_SEARCH);
                Some(found)
            })
        })
    }

    fn shared(&self, addr: usize) -> &SpinLock<Shard<T>> {
        // The table within a shard uses the lowest bits of the hash and the highest.
        &self.shared[(mix(addr) >> 40) as usize % (1 << SHARED_BITS)]
    }
}

impl<T: Send> Drop for AddressMap<T> {
    fn drop(&mut self) {
        // The fork may have caught a table half changed.
        if self.is_inherited() {
            mem::forget((mem::take(&mut self.own), mem::take(&mut self.shared)));
        }
    }
}

/// The low bits of an address are mostly alignment, so both halves of a product are folded.
#[inline]
fn mix(addr: usize) -> u64 {
    let product = addr as u128 * 0x9E37_79B9_7F4A_7C15;
    (product >> 64) as u64 ^ product as u64
}

#[derive(Default)]
pub(crate) struct AddressHasher(u64);

impl Hasher for AddressHasher {
    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    #[inline]
    fn write_usize(&mut self, addr: usize) {
        self.0 = mix(addr ^ self.0 as usize);
    }
}
