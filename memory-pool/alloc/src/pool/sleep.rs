//! Giving back all of a pool's pages, and putting new ones at the same addresses.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, mem};

use memory_core_handles::internal::ordering::DEFAULT_WAIT;
use memory_core_handles::internal::{Backoff, ByteSize, OwnedAllocation, retain_stream};
use memory_core_handles::{
    Block, Deadline, Error, ErrorKind, Failed, Memory, Request, Result, Span, Stream, StreamSet,
    VirtualMemory,
};

use super::engine::Engine;
use super::heap::{Heap, LINE};
use super::offload::Offload;
use super::state::Phase;

/// Giving pages back could break the capture.
const CAPTURING: &str = "a graph is being captured";

/// A [`Pool`](super::Pool) that has no memory behind its addresses, with its blocks and whatever
/// was offloaded. It comes from [`Pool::sleep`](super::Pool::sleep).
///
/// Dropping it frees those blocks and copies. If that leaves the pool empty, it serves requests
/// again. Otherwise it sleeps for good, as it does if this value is forgotten.
#[must_use = "dropping it frees the pool's blocks and loses their contents"]
pub struct SleepingPool {
    /// `None` once the pool has woken.
    engine: Option<Arc<Engine>>,
    blocks: Vec<Block>,
    offload: Offload,
}

impl SleepingPool {
    /// Puts the pool to sleep. With `owned`, it refuses unless those are all the live allocations.
    ///
    /// # Safety
    ///
    /// `owned` come from this pool, and nothing uses them from now on but the work on their
    /// streams, until the pool wakes. With `None`, nothing at all uses any live block.
    pub(super) unsafe fn new(
        engine: &Arc<Engine>,
        owned: Option<&[OwnedAllocation<'_>]>,
        offload: Option<&Memory>,
    ) -> Result<Self> {
        let (heap, paging, _) = pages_of(engine, "sleep")?;
        let deadline = Deadline::from(DEFAULT_WAIT);
        // Idle pages need no copy. Those that are freed after this only make the copy larger.
        heap.trim();
        let mut change = PhaseChange::close(heap)?;
        wait_for_other_threads(heap, deadline)?;
        owned.map_or(Ok(()), |owned| check_all_live(heap, owned))?;
        let streams = owned.into_iter().flatten().flat_map(|it| &it.streams);
        wait_for_streams(heap, streams, deadline)?;

        let ranges = heap.committed_ranges();
        if total(&ranges) != heap.state.lock().reserved {
            let detail = "the upstream panicked while it took pages back, and may still have them";
            return Err(Error::new(ErrorKind::Unavailable, "sleep", detail));
        }
        // SAFETY: the pool neither hands out nor gives back memory in this phase. The work on freed
        // blocks has ended, as has that on the live ones, for which the caller vouches.
        let saved = offload.map(|to| unsafe { Offload::save(&*heap.upstream, &ranges, to) });
        let offload = (saved.transpose())
            .map_err(|error| error.with_context("the pool's contents could not be offloaded"))?;
        // After a panic in the upstream nobody knows which pages are there, so all are leaked.
        change.to = Phase::Changing;
        for range in &ranges {
            // SAFETY: these are whole, committed pages of one reservation, and unused as above.
            unsafe { paging.decommit(range.start, range.len()) };
        }
        change.to = Phase::Asleep;
        Ok(Self {
            engine: Some(engine.clone()),
            blocks: Vec::new(),
            offload: offload.unwrap_or_default(),
        })
    }

    pub(super) fn holding(mut self, blocks: Vec<Block>) -> Self {
        self.blocks = blocks;
        self
    }

    /// Puts memory behind every live block again, restores what was offloaded, and gives back the
    /// blocks in the order in which they came. Discarded bytes are initialised but unspecified.
    ///
    /// A budget beneath the pool may make it wait for room until `deadline`. On failure the pool
    /// is still asleep and holds no memory, and the error has this value, for another try.
    pub fn wake(mut self, deadline: impl Into<Deadline>) -> Result<Vec<Block>, Failed<Self>> {
        match self.restore(deadline.into()) {
            Ok(()) => {
                self.engine = None;
                Ok(mem::take(&mut self.blocks))
            }
            Err(error) => Err(Failed::new(error, Some(self))),
        }
    }

    fn restore(&self, deadline: Deadline) -> Result<()> {
        let engine = self.engine.as_ref().expect("waking consumes the value");
        let (heap, paging, page) = pages_of(engine, "wake")?;
        // What has been freed meanwhile needs no pages.
        heap.reclaim(usize::MAX, Deadline::NOW);
        let mut change = PhaseChange::from_asleep(heap);
        if heap.state.lock().pending.is_capturing() {
            return Err(Error::invalid("wake", CAPTURING));
        }
        let ranges = heap.committed_ranges();
        let mut committed = Committed(paging, &[]);
        for (at, range) in ranges.iter().enumerate() {
            let request = (Request::new(range.len()).with_step(page)).with_deadline(deadline);
            // SAFETY: these are whole steps of one reservation, which were decommitted for the
            // sleep. The pool commits nothing else in this phase.
            let granted = unsafe { paging.commit(range.start, &request) }.map_err(|error| {
                let needed = ByteSize(total(&ranges));
                error.with_context(format_args!("the pool needs {needed} to wake"))
            })?;
            committed.1 = &ranges[..=at];
            heap.state.lock().note_granted(granted);
        }
        // SAFETY: the pages are committed, and nothing uses the pool's memory until it has woken.
        unsafe { self.offload.restore(&*heap.upstream, &ranges) }?;
        mem::forget(committed);
        change.to = Phase::Awake;
        Ok(())
    }
}

impl Drop for SleepingPool {
    fn drop(&mut self) {
        self.blocks.clear();
        if let Some(heap) = self.engine.as_ref().and_then(|engine| engine.own_heap()) {
            heap.trim();
            let mut change = PhaseChange::from_asleep(heap);
            if heap.state.lock().reserved == 0 {
                change.to = Phase::Awake;
            }
        }
    }
}

impl fmt::Debug for SleepingPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SleepingPool")
            .field("blocks", &self.blocks.len())
            .finish_non_exhaustive()
    }
}

fn total(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}

/// The pool's heap, its upstream's virtual memory and the size of its pages.
fn pages_of<'a>(
    engine: &'a Engine,
    operation: &'static str,
) -> Result<(&'a Heap, &'a dyn VirtualMemory, usize)> {
    engine.fork.check(operation)?;
    let (paging, page) = engine.heap.paging().ok_or_else(|| {
        let detail = "a pool that grows by chunks cannot keep its addresses; \
                      build it with `Growth::Pages`";
        Error::new(ErrorKind::Unsupported, operation, detail).with_backend(engine.info.name())
    })?;
    Ok((&engine.heap, paging, page))
}

/// Keeps the pool in [`Phase::Changing`], and leaves it in `to`. The thread caches are off in every
/// phase but [`Phase::Awake`].
struct PhaseChange<'a> {
    heap: &'a Heap,
    to: Phase,
}

impl<'a> PhaseChange<'a> {
    fn close(heap: &'a Heap) -> Result<Self> {
        heap.caches.suspend(&heap.state);
        let mut state = heap.state.lock();
        let obstacle = match state.phase {
            Phase::Awake if state.pending.is_capturing() => CAPTURING,
            Phase::Awake => {
                state.phase = Phase::Changing;
                drop(state);
                // Requests that wait for room must hear that none will come.
                heap.waiters.wake(LINE);
                let to = Phase::Awake;
                return Ok(Self { heap, to });
            }
            Phase::Changing | Phase::Asleep => "the pool is asleep already",
        };
        drop(state);
        heap.caches.resume();
        Err(Error::invalid("sleep", obstacle))
    }

    fn from_asleep(heap: &'a Heap) -> Self {
        heap.state.lock().phase = Phase::Changing;
        let to = Phase::Asleep;
        Self { heap, to }
    }
}

impl Drop for PhaseChange<'_> {
    fn drop(&mut self) {
        self.heap.state.lock().enter(self.to);
        if self.to == Phase::Awake {
            self.heap.caches.resume();
            self.heap.waiters.wake(LINE);
        }
    }
}

/// Pages that a wake has committed, and must give back unless it succeeds.
struct Committed<'a>(&'a dyn VirtualMemory, &'a [Range<usize>]);

impl Drop for Committed<'_> {
    fn drop(&mut self) {
        for range in self.1 {
            // SAFETY: each was one commit, and any copy into it has stopped.
            unsafe { self.0.decommit(range.start, range.len()) };
        }
    }
}

/// Waits for the threads that began to grow or trim the pool before it closed.
fn wait_for_other_threads(heap: &Heap, deadline: Deadline) -> Result<()> {
    let is_changing = || {
        let state = heap.state.lock();
        state.growing + state.releasing + state.moving != 0
    };
    let mut backoff = Backoff::new();
    while is_changing() {
        if !backoff.pause(deadline) {
            let detail = "another thread is still growing or trimming the pool";
            return Err(Error::new(ErrorKind::TimedOut, "sleep", detail));
        }
    }
    Ok(())
}

/// Fails unless `owned` are all the live blocks. The thread caches are empty.
fn check_all_live(heap: &Heap, owned: &[OwnedAllocation<'_>]) -> Result<()> {
    let state = heap.state.lock();
    let ends: HashMap<usize, usize> = (state.placement.taken_ranges())
        .map(|range| (range.start, range.end))
        .collect();
    let size_in_pool = |Range { start, .. }: &Range<usize>| Some(ends.get(start)? - start);
    let given: usize = owned.iter().filter_map(|it| size_in_pool(&it.range)).sum();
    if given == state.used {
        return Ok(());
    }
    let missing = ByteSize(state.used.abs_diff(given));
    let detail = format!("{missing} of the pool's live blocks are not among those given");
    Err(Error::invalid("sleep", detail))
}

/// Waits for the work on `of_live` blocks, on freed blocks, and on those that graphs hold.
fn wait_for_streams<'a>(
    heap: &Heap,
    of_live: impl Iterator<Item = &'a Stream>,
    deadline: Deadline,
) -> Result<()> {
    let of_freed: Vec<Stream> = {
        let pending = &heap.state.lock().pending;
        let streams = pending.streams().chain(pending.held_streams());
        streams.map(retain_stream).collect()
    };
    let streams = StreamSet::of(None);
    of_live.for_each(|stream| streams.insert(stream));
    of_freed.iter().for_each(|stream| streams.insert(stream));
    // A span knows that a graph's hold stands for the stream on which the graph is launched.
    let info = heap.upstream.info();
    let everything = Span::new(0, 0, info.kind(), info.access()).with_streams(Some(&streams));
    (everything.settle(deadline))
        .map_err(|error| error.with_context("the pool cannot sleep while work may use its memory"))
}
