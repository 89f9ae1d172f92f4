//! The per-thread caches of small blocks.
#![allow(unsafe_code)]

use std::mem;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use memory_core_handles::Stream;
use memory_core_handles::internal::{Closed, Gate, PerThread, StealableCell};

use super::size_classes::{Cache, Class, LARGEST, StreamLists};
use super::state::State;
use super::taken_node::TakenNode;
use memory_core_handles::internal::ordering::Fences;
use memory_core_handles::internal::spin::SpinLock;

/// Bounds the bookkeeping for tiny blocks, and the time for which a flush holds the lock.
const MOST_IN_A_CLASS: usize = 512;
/// How many blocks a refill takes at most, and up to how many bytes of them it cuts anew.
const BATCH: usize = 32;
const FRESH_BYTES: usize = 16 << 10;

struct ThreadCache {
    cache: StealableCell<Cache>,
    /// A copy of the cache's total, for statistics.
    bytes: AtomicUsize,
    /// Only the cache's own thread writes it.
    hits: AtomicU64,
}

/// What must wait until the thread has left its cache and the lock, since it runs the user's code.
#[derive(Default)]
struct Deferred {
    /// Streams that have lost their lists, to be dropped.
    evicted: Vec<Stream>,
    fences_are_due: bool,
}

pub(super) struct Caches {
    /// The largest block that is cached.
    largest: usize,
    /// The most bytes in one cache, and in the depot through which caches pass blocks on.
    capacity: usize,
    gate: Gate,
    /// How many of the gate's closures have no guard.
    suspensions: AtomicUsize,
    threads: PerThread<ThreadCache>,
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
            suspensions: AtomicUsize::new(0),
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
            .map(|own| own.bytes.load(Ordering::Relaxed))
            .sum()
    }

    pub(super) fn hits(&self) -> u64 {
        let hits = |own: &ThreadCache| own.hits.load(Ordering::Relaxed);
        self.threads.iter().map(hits).sum()
    }

    /// Runs `work` on this thread's cache, unless it has none or the caches are closed. If it
    /// succeeds, `is_hit` says whether it has served a request.
    #[inline(always)]
    fn with_own<R>(&self, is_hit: bool, work: impl FnOnce(&mut Cache) -> Option<R>) -> Option<R> {
        let own = self.threads.get()?;
        let counted = |cache: &mut Cache| {
            let result = work(cache)?;
            own.bytes.store(cache.bytes, Ordering::Relaxed);
            if is_hit {
                (own.hits).store(own.hits.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
            }
            Some(result)
        };
        // SAFETY: `PerThread` gives this cache to one live thread, no `work` in this file comes
        // back here or runs the user's code, and there is one gate.
        unsafe { own.cache.enter(&self.gate, counted) }
    }

    /// Like [`with_own`](Self::with_own), and first makes the cache, and lists for `stream`.
    fn with_lists<R>(
        &self,
        stream: Option<&Stream>,
        state: &SpinLock<State>,
        work: impl FnOnce(&mut Cache, &mut Deferred) -> Option<R>,
    ) -> Option<R> {
        self.threads.get_or(|| ThreadCache {
            cache: StealableCell::new(Cache::new()),
            bytes: 0.into(),
            hits: 0.into(),
        });
        let mut deferred = Deferred::default();
        let admit_and_work = |cache: &mut Cache| {
            if let Some(old) = cache.admit(stream) {
                let mut state = state.lock();
                let bytes = evict(&mut state, old, &mut deferred);
                (cache.bytes, state.used) = (cache.bytes - bytes, state.used - bytes);
            }
            Some(work(cache, &mut deferred))
        };
        let result = self.with_own(false, admit_and_work)?;
        if deferred.fences_are_due {
            Fences(state).record_due();
        }
        result
    }

    /// A block from this thread's cache that is idle, or that only `stream` may be using.
    #[inline(always)]
    pub(super) fn take(&self, class: Class, stream: Option<&Stream>) -> Option<TakenNode> {
        self.with_own(true, |cache| {
            let piece = cache.lists(stream)?.pop(class)?;
            cache.bytes -= class.size();
            Some(piece)
        })
    }

    /// Keeps `piece` for this thread if that needs no further work, and returns whether it did.
    #[inline(always)]
    pub(super) fn put(&self, class: Class, piece: TakenNode, stream: Option<&Stream>) -> bool {
        let keep = |cache: &mut Cache| {
            let bytes = cache.bytes + class.size();
            let lists = cache.lists(stream)?;
            (bytes <= self.capacity && lists.has_slot(class)).then(|| lists.push(class, piece))?;
            cache.bytes = bytes;
            Some(())
        };
        self.with_own(false, keep).is_some()
    }

    /// Like [`take`](Self::take), and fetches a batch of blocks first.
    pub(super) fn refill_and_take(
        &self,
        class: Class,
        stream: Option<&Stream>,
        state: &SpinLock<State>,
    ) -> Option<TakenNode> {
        self.with_lists(stream, state, |cache, _| {
            let room = (self.capacity - cache.bytes) / class.size() + 1;
            let lists = cache.lists(stream)?;
            let before = lists.count(class);
            let state = &mut *state.lock();
            if let Some(depot) = state.depot.lists(stream) {
                (0..BATCH.min(room))
                    .map_while(|_| depot.pop(class))
                    .for_each(|piece| lists.push(class, piece));
            }
            let passed_on = (lists.count(class) - before) * class.size();
            state.depot.bytes -= passed_on;
            state.note_used(passed_on);
            if passed_on == 0 {
                (0..(FRESH_BYTES / class.size()).clamp(1, BATCH).min(room))
                    .map_while(|_| match stream {
                        Some(stream) => state.take_on_stream(class.size(), stream),
                        None => state.take_idle(class.size()),
                    })
                    .for_each(|piece| lists.push(class, piece));
            }
            let piece = lists.pop(class)?;
            state.counts.hits += 1;
            let after = lists.count(class);
            cache.bytes = cache.bytes + after * class.size() - before * class.size();
            Some(piece)
        })
    }

    /// Like [`put`](Self::put), and makes room first. It fails only if the thread has no cache for
    /// `stream` now.
    pub(super) fn flush_and_put(
        &self,
        class: Class,
        piece: TakenNode,
        stream: Option<&Stream>,
        state: &SpinLock<State>,
    ) -> bool {
        let keep = |cache: &mut Cache, deferred: &mut Deferred| {
            let count = cache.lists(stream)?.count(class);
            if cache.bytes + class.size() > self.capacity {
                self.flush(cache, None, &mut state.lock(), deferred);
            } else if count >= MOST_IN_A_CLASS {
                self.flush(cache, Some((class, stream)), &mut state.lock(), deferred);
            }
            cache.lists(stream)?.push(class, piece);
            cache.bytes += class.size();
            Some(())
        };
        self.with_lists(stream, state, keep).is_some()
    }

    /// Passes on the older half of every list, or `only` of one.
    fn flush(
        &self,
        cache: &mut Cache,
        only: Option<(Class, Option<&Stream>)>,
        state: &mut State,
        deferred: &mut Deferred,
    ) {
        let mut flushed = 0;
        for (stream, lists) in cache.all() {
            if only.is_some_and(|(_, only)| only != stream) {
                continue;
            }
            if let Some(old) = state.depot.admit(stream) {
                state.depot.bytes -= evict(state, old, deferred);
            }
            let classes = Class::all().take_while(|_| only.is_none());
            for class in only.map(|(class, _)| class).into_iter().chain(classes) {
                for piece in lists.take_oldest(class, lists.count(class).div_ceil(2)) {
                    flushed += class.size();
                    self.pass_on(class, piece, stream, state);
                }
            }
        }
        (cache.bytes, state.used) = (cache.bytes - flushed, state.used - flushed);
        deferred.fences_are_due |= state.pending.is_due();
    }

    fn pass_on(&self, class: Class, piece: TakenNode, stream: Option<&Stream>, state: &mut State) {
        let has_room = state.depot.bytes + class.size() <= self.capacity;
        match state.depot.lists(stream) {
            Some(depot) if has_room && depot.count(class) < 2 * MOST_IN_A_CLASS => {
                depot.push(class, piece);
                state.depot.bytes += class.size();
            }
            _ => state.free_cached(piece.node(), stream),
        }
    }

    /// Empties every cache and the depot. They stay empty until the result is dropped.
    pub(super) fn drain(&self, state: &SpinLock<State>) -> Closed<'_> {
        let closed = self.gate.close();
        for own in self.threads.iter() {
            let mut taken = Cache::new();
            let take = |cache: &mut Cache| {
                mem::swap(cache, &mut taken);
                if taken.bytes != 0 {
                    let mut state = state.lock();
                    state.used -= taken.bytes;
                    state.free_cache(&mut taken);
                    own.bytes.store(0, Ordering::Relaxed);
                }
            };
            // SAFETY: there is one gate.
            unsafe { closed.visit(&own.cache, take) };
        }
        let mut depot = Cache::new();
        let mut state = state.lock();
        mem::swap(&mut state.depot, &mut depot);
        state.free_cache(&mut depot);
        drop(state);
        closed
    }

    /// Empties the caches, which stay empty until a matching [`resume`](Self::resume).
    pub(super) fn suspend(&self, state: &SpinLock<State>) {
        mem::forget(self.drain(state));
        self.suspensions.fetch_add(1, Ordering::AcqRel);
    }

    pub(super) fn resume(&self) {
        let one_less = |count: usize| count.checked_sub(1);
        let suspensions = &self.suspensions;
        if (suspensions.fetch_update(Ordering::AcqRel, Ordering::Acquire, one_less)).is_ok() {
            // SAFETY: each suspension forgot a guard, and this call has taken one off the count.
            unsafe { self.gate.reopen() };
        }
    }
}

/// Frees the blocks of lists that have lost their place, and returns their bytes.
fn evict(state: &mut State, mut old: Box<StreamLists>, deferred: &mut Deferred) -> usize {
    let bytes = state.free_lists(&mut old.lists, Some(&old.stream));
    deferred.evicted.push(old.stream);
    deferred.fences_are_due |= state.pending.is_due();
    bytes
}
