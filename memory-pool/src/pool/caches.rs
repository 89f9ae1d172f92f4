//! The per-thread caches of small blocks.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use memory_core::internal::PerThread;

use super::shelves::{Class, LARGEST, Shelves};
use super::stash::{Closed, Gate, Stash};
use super::state::{Piece, State};
use crate::spin::SpinLock;

/// Bounds the bookkeeping for tiny blocks, and the time for which a flush holds the lock.
const MOST_IN_A_CLASS: usize = 512;
/// How many blocks a refill takes at most, and up to how many bytes of them it cuts anew.
const BATCH: usize = 32;
const FRESH_BYTES: usize = 16 << 10;

struct Cache {
    shelves: Stash<Shelves>,
    /// A copy of the shelves' total, for statistics.
    bytes: AtomicUsize,
}

pub(super) struct Caches {
    /// The largest block that is cached.
    largest: usize,
    /// The most bytes in one cache, and in the depot through which caches pass blocks on.
    capacity: usize,
    gate: Gate,
    threads: PerThread<Cache>,
}

impl Caches {
    pub(super) fn new(capacity: usize) -> Self {
        // A cache that holds only a few blocks of a size would do nothing but flush them.
        let largest = (capacity / 8)
            .checked_ilog2()
            .map_or(0, |power| LARGEST.min(1 << power));
        Self {
            largest,
            capacity,
            gate: Gate::default(),
            threads: PerThread::new(),
        }
    }

    #[inline]
    pub(super) fn largest(&self) -> usize {
        self.largest
    }

    pub(super) fn bytes(&self) -> usize {
        self.threads
            .iter()
            .map(|cache| cache.bytes.load(Ordering::Relaxed))
            .sum()
    }

    /// Runs `work` on this thread's shelves, unless it has none or they are being drained.
    #[inline(always)]
    fn with_own<R>(&self, work: impl FnOnce(&mut Shelves) -> Option<R>) -> Option<R> {
        let cache = self.threads.get()?;
        let counted = |shelves: &mut Shelves| {
            let result = work(shelves)?;
            cache.bytes.store(shelves.bytes(), Ordering::Relaxed);
            Some(result)
        };
        // SAFETY: `PerThread` gives this cache to one live thread, no `work` in this file comes
        // back here, and there is one gate.
        unsafe { cache.shelves.enter(&self.gate, counted) }
    }

    fn create_own(&self) {
        self.threads.get_or(|| Cache {
            shelves: Stash::new(Shelves::new()),
            bytes: 0.into(),
        });
    }

    #[inline(always)]
    pub(super) fn take(&self, class: Class, state: &SpinLock<State>) -> Option<Piece> {
        self.with_own(|shelves| shelves.pop(class))
            .or_else(|| self.refill_and_take(class, state))
    }

    #[cold]
    #[inline(never)]
    fn refill_and_take(&self, class: Class, state: &SpinLock<State>) -> Option<Piece> {
        self.create_own();
        self.with_own(|shelves| self.refill(shelves, class, state))
    }

    /// Keeps `piece` for this thread if that needs no further work, and returns whether it did.
    #[inline(always)]
    pub(super) fn put(&self, class: Class, piece: Piece) -> bool {
        let keep = |shelves: &mut Shelves| {
            let fits = shelves.bytes() + class.size() <= self.capacity && shelves.has_slot(class);
            fits.then(|| shelves.push(class, piece))
        };
        self.with_own(keep).is_some()
    }

    /// Keeps `piece` for this thread, making room for it. Returns `false` if it has no cache now.
    pub(super) fn flush_and_put(
        &self,
        class: Class,
        piece: Piece,
        state: &SpinLock<State>,
    ) -> bool {
        self.create_own();
        let keep = |shelves: &mut Shelves| {
            if shelves.bytes() + class.size() > self.capacity {
                self.flush(shelves, Class::all(), state);
            } else if shelves.count(class) >= MOST_IN_A_CLASS {
                self.flush(shelves, [class].into_iter(), state);
            }
            shelves.push(class, piece);
            Some(())
        };
        self.with_own(keep).is_some()
    }

    fn refill(
        &self,
        shelves: &mut Shelves,
        class: Class,
        state: &SpinLock<State>,
    ) -> Option<Piece> {
        let room = (self.capacity - shelves.bytes()) / class.size() + 1;
        let mut state = state.lock();
        let passed_on = state.depot.count(class).min(BATCH).min(room);
        for _ in 0..passed_on {
            shelves.push(class, state.depot.pop(class)?);
        }
        state.used += passed_on * class.size();
        if passed_on == 0 {
            let fresh = (FRESH_BYTES / class.size()).clamp(1, BATCH).min(room);
            (0..fresh)
                .map_while(|_| state.take_idle(class.size()))
                .for_each(|piece| shelves.push(class, piece));
        }
        shelves.pop(class)
    }

    /// Passes on the older half of each of `classes`.
    fn flush(
        &self,
        shelves: &mut Shelves,
        classes: impl Iterator<Item = Class>,
        state: &SpinLock<State>,
    ) {
        let mut state = state.lock();
        for class in classes {
            for piece in shelves.take_oldest(class, shelves.count(class).div_ceil(2)) {
                let has_room = state.depot.bytes() + class.size() <= self.capacity;
                if has_room && state.depot.count(class) < 2 * MOST_IN_A_CLASS {
                    state.depot.push(class, piece);
                    state.used -= class.size();
                } else {
                    state.free_idle(piece.node());
                }
            }
        }
    }

    /// Empties every cache and the depot. They stay empty until the result is dropped.
    pub(super) fn drain(&self, state: &SpinLock<State>) -> Closed<'_> {
        let closed = self.gate.close();
        for cache in self.threads.iter() {
            let empty = |shelves: &mut Shelves| {
                if shelves.bytes() != 0 {
                    state.lock().free_shelves(shelves);
                    cache.bytes.store(0, Ordering::Relaxed);
                }
            };
            // SAFETY: there is one gate.
            unsafe { closed.visit(&cache.shelves, empty) };
        }
        state.lock().free_depot();
        closed
    }
}
