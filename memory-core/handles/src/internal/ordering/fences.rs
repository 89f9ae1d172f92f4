//! Recording, polling and waiting for the fences of pending frees, outside the owner's lock.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use crate::internal::{Backoff, is_live_hold, queue_of, retain_stream, stream_id};
use crate::{Deadline, Error, Fence, Progress, Result, Stream};

use super::stream_state::Shortcut;
use super::{FreeLists, ListId, PendingFrees, Stamp};
use crate::internal::spin::SpinLock;

/// How long a pool waits for a device, or for another thread's driver call, when the caller has
/// given no deadline.
pub const DEFAULT_WAIT: Duration = Duration::from_secs(30);

/// How long one stream is waited for before the others are looked at.
const WAIT_SLICE: Duration = Duration::from_millis(1);
/// How often a stream may fail to give a fence before a wait for it ends.
const MOST_FAILURES: u32 = 3;

/// A stream that has stalled keeps no more fences than this, each of which is a driver's event.
const MOST_FENCES: usize = 64;

/// What came of looking at the streams.
pub enum Outcome {
    /// Memory got past a fence.
    Released,
    /// Work is still running.
    Running,
    /// Nothing waits on a stream, or a capture forbids looking.
    Nothing,
}

/// How much to do for one stream.
#[derive(Clone, Copy, PartialEq)]
enum Effort {
    /// Fence only the blocks that wait, and leave the free list to its stream.
    Waiting,
    /// Fence all that it has freed, and leave the free list to its stream.
    Fence,
    /// Also make idle what is complete in the free list.
    Release,
}

/// What was seen of one stream.
#[derive(Default)]
struct Polled {
    released: bool,
    /// Another thread is polling it.
    busy: bool,
    oldest: Option<Fence>,
    newest: Option<(Fence, Stamp)>,
    error: Option<Error>,
}

/// The fences of the pending frees in the tables `T`.
pub struct Fences<'a, T>(pub &'a SpinLock<T>);

impl<T: FreeLists> Fences<'_, T> {
    /// Records the fences that frees have made due.
    #[cold]
    #[inline(never)]
    pub fn record_due(&self) {
        loop {
            let mut tables = self.0.lock();
            let pending = tables.pending();
            let Some(due) = (!pending.is_capturing())
                .then(|| pending.due.pop())
                .flatten()
            else {
                return;
            };
            if let Some(state) = pending.find(due.id) {
                state.is_due = false;
            }
            drop(tables);
            // A stream in error keeps its memory, and the request that misses it will say so.
            self.poll_one(
                due.id,
                if due.close {
                    Effort::Release
                } else {
                    Effort::Fence
                },
            );
        }
    }

    fn stream_ids(&self) -> Vec<usize> {
        let mut tables = self.0.lock();
        let streams = &tables.pending().streams;
        streams.iter().map(|state| state.id).collect()
    }

    /// Fences what has been freed, and makes idle what is complete, without waiting. It leaves the
    /// free list of `except` alone. Fails if all that is left waits on streams that are in error.
    pub fn poll(&self, except: Option<&Stream>) -> Result<Outcome> {
        self.poll_all(except, &mut Vec::new())
    }

    fn poll_all(&self, except: Option<&Stream>, running: &mut Vec<Fence>) -> Result<Outcome> {
        let (mut released, mut busy, mut error) = (false, false, None);
        for id in self.stream_ids() {
            let is_skipped = except.is_some_and(|stream| stream_id(stream) == id);
            let polled = self.poll_one(
                id,
                if is_skipped {
                    Effort::Waiting
                } else {
                    Effort::Release
                },
            );
            released |= polled.released;
            busy |= polled.busy;
            running.extend(polled.oldest);
            error = polled.error.or(error);
        }
        match error {
            _ if released => Ok(Outcome::Released),
            _ if busy || !running.is_empty() => Ok(Outcome::Running),
            Some(error) => Err(error),
            None => Ok(Outcome::Nothing),
        }
    }

    /// [Polls](Self::poll) until memory is released, nothing is left, or `deadline` passes.
    pub fn wait_any(&self, except: Option<&Stream>, deadline: Deadline) -> Result<Outcome> {
        let (mut backoff, mut round) = (Backoff::new(), 0);
        loop {
            let mut running = Vec::new();
            match self.poll_all(except, &mut running)? {
                Outcome::Running if !deadline.has_passed() => {
                    let next = running.get(round % running.len().max(1));
                    self.wait_briefly(next, deadline, &mut backoff);
                    round += 1;
                }
                outcome => return Ok(outcome),
            }
        }
    }

    /// Waits for everything that has been freed so far, and makes it idle.
    pub fn wait_all(&self, deadline: Deadline) {
        let ids = self.stream_ids();
        // Every fence is recorded before any is waited for.
        let stamps: Vec<_> = ids
            .iter()
            .map(|&id| self.start_wait(id, Effort::Release))
            .collect();
        for (id, stamp) in ids.into_iter().zip(stamps) {
            if let Some(stamp) = stamp {
                self.finish_wait(id, stamp, Effort::Release, deadline);
            }
        }
    }

    /// Waits for what `stream` has freed so far, which stays in its list. Returns whether it ended.
    pub fn wait_for(&self, stream: &Stream, deadline: Deadline) -> bool {
        let id = stream_id(stream);
        self.start_wait(id, Effort::Fence)
            .is_none_or(|stamp| self.finish_wait(id, stamp, Effort::Fence, deadline))
    }

    /// Fences a stream, and returns the stamp that its frees had, unless they are complete.
    fn start_wait(&self, id: usize, effort: Effort) -> Option<Stamp> {
        let stamp = (self.0.lock().pending().find(id))
            .filter(|state| !is_live_hold(&state.stream))?
            .in_flight
            .newest;
        self.poll_one(id, effort);
        self.is_in_flight(id, stamp).then_some(stamp)
    }

    fn is_in_flight(&self, id: usize, stamp: Stamp) -> bool {
        let mut tables = self.0.lock();
        let state = tables.pending().find(id);
        state.is_some_and(|state| state.in_flight.contains(stamp) && !state.is_quiet())
    }

    fn finish_wait(&self, id: usize, stamp: Stamp, effort: Effort, deadline: Deadline) -> bool {
        let (mut backoff, mut failures) = (Backoff::new(), 0);
        loop {
            let polled = self.poll_one(id, effort);
            if !self.is_in_flight(id, stamp) {
                return true;
            }
            failures += u32::from(polled.error.is_some());
            let is_capturing = self.0.lock().pending().is_capturing();
            if failures == MOST_FAILURES || is_capturing || deadline.has_passed() {
                return false;
            }
            self.wait_briefly(polled.oldest.as_ref(), deadline, &mut backoff);
        }
    }

    /// The next poll tells how the wait ended.
    fn wait_briefly(&self, fence: Option<&Fence>, deadline: Deadline, backoff: &mut Backoff) {
        let has_passed = fence.is_some_and(|fence| {
            let slice = deadline.min(WAIT_SLICE.into());
            WaitGuard::enter(self.0).is_some_and(|_guard| fence.wait(slice).is_ok())
        });
        if !has_passed {
            backoff.pause(deadline);
        }
    }

    /// Makes `asker` wait, on the device, for one other stream, and gives it what that stream has
    /// freed. A stream whose list is `enough` by itself goes first. Returns whether memory moved.
    pub fn wait_on_device(&self, asker: &Stream, enough: impl Fn(&T, ListId) -> bool) -> bool {
        let mut tables = self.0.lock();
        if tables.pending().is_capturing() {
            return false;
        }
        if PendingFrees::claim_waiting(&mut *tables, asker) {
            return true;
        }
        let streams = tables.pending().streams.iter();
        let mut others: Vec<(usize, Option<ListId>, bool)> = streams
            .filter(|state| state.id != stream_id(asker))
            .map(|state| (state.id, state.list, !state.waiting.is_empty()))
            .collect();
        others.retain(|&(_, list, waits)| waits || list.is_some_and(|it| !tables.is_empty(it)));
        others.sort_by_cached_key(|&(_, list, _)| !list.is_some_and(|it| enough(&tables, it)));
        drop(tables);
        others.into_iter().any(|(id, ..)| self.join(id, asker))
    }

    fn join(&self, id: usize, asker: &Stream) -> bool {
        let mut polled = Polled::default();
        self.with_fences(id, Effort::Release, &mut polled, |polled| {
            // If no fence could be recorded now, an older one may cover nothing that is left.
            let (fence, last) = polled.newest.as_ref().filter(|_| polled.error.is_none())?;
            let waits = queue_of(asker).try_wait_for(fence).is_ok_and(|waits| waits);
            waits.then_some((*last, asker))
        });
        polled.released
    }

    fn poll_one(&self, id: usize, effort: Effort) -> Polled {
        let mut polled = Polled::default();
        self.with_fences(id, effort, &mut polled, |_| None);
        polled
    }

    /// Records and polls the fences of one stream. Before another thread can touch them, `receiver`
    /// may name a stream that now waits for the fence which covers a stamp.
    fn with_fences<'s>(
        &self,
        id: usize,
        effort: Effort,
        polled: &mut Polled,
        receiver: impl FnOnce(&Polled) -> Option<(Stamp, &'s Stream)>,
    ) {
        let Some(mut taken) = TakenFences::take(self.0, id, effort, polled) else {
            return;
        };
        if let Some(stamp) = taken.to_cover {
            match taken.stream.record() {
                Ok(fence) => {
                    // The new fence covers all that the one before it does.
                    taken.fences.truncate(MOST_FENCES - 1);
                    taken.fences.push_back((fence, stamp));
                    taken.to_cover = None;
                }
                Err(error) => polled.error = Some(error),
            }
        }
        while let Some((fence, stamp)) = taken.fences.front() {
            match fence.poll() {
                Progress::Done | Progress::Failed(_) => taken.completed = Some(*stamp),
                Progress::Failing(error) => {
                    polled.error = Some(error);
                    break;
                }
                _ => {
                    polled.oldest = Some(fence.clone());
                    polled.newest = taken.fences.back().cloned();
                    break;
                }
            }
            taken.fences.pop_front();
        }
        let receiver = receiver(polled);
        polled.released = taken.put_back(effort, receiver);
    }
}

/// The fences of one stream, while one thread records and polls them. The stream stays open.
struct TakenFences<'a, T: FreeLists> {
    tables: &'a SpinLock<T>,
    stream: Stream,
    fences: VecDeque<(Fence, Stamp)>,
    /// The stamp that has been closed, and has no fence yet.
    to_cover: Option<Stamp>,
    completed: Option<Stamp>,
    is_back: bool,
}

impl<'a, T: FreeLists> TakenFences<'a, T> {
    fn take(lock: &'a SpinLock<T>, id: usize, effort: Effort, polled: &mut Polled) -> Option<Self> {
        let mut tables = lock.lock();
        let pending = Some(tables.pending()).filter(|pending| !pending.is_capturing())?;
        pending.shortcut = Shortcut::NONE;
        let state = pending.find(id)?;
        // No wait would get back what a graph holds.
        let is_skipped =
            is_live_hold(&state.stream) || effort == Effort::Waiting && state.waiting.is_empty();
        polled.busy = state.is_polled && !is_skipped;
        if state.is_polled || is_skipped {
            return None;
        }
        let unfenced = match effort {
            Effort::Waiting => state.unfenced_waiting,
            Effort::Fence | Effort::Release => state.unfenced,
        };
        // Frees from here on get a new stamp, since the fence may be recorded before their work.
        let to_cover = (unfenced > 0).then(|| {
            (state.unfenced, state.unfenced_waiting) = (0, 0);
            let next = state.in_flight.newest.next();
            mem::replace(&mut state.in_flight.newest, next)
        });
        state.is_polled = true;
        Some(Self {
            tables: lock,
            stream: retain_stream(&state.stream),
            fences: mem::take(&mut state.fences),
            to_cover,
            completed: None,
            is_back: false,
        })
    }

    /// Returns whether memory was released.
    fn put_back(&mut self, effort: Effort, receiver: Option<(Stamp, &Stream)>) -> bool {
        self.is_back = true;
        let mut guard = self.tables.lock();
        let tables = &mut *guard;
        let before = tables.pending().releases;
        let at = tables.pending().position(stream_id(&self.stream));
        let at = at.expect("a stream that is being polled stays open");
        let state = &mut tables.pending().streams[at];
        (state.fences, state.is_polled) = (mem::take(&mut self.fences), false);
        if self.to_cover.is_some() {
            (state.unfenced, state.unfenced_waiting) = (1, 1);
        }
        if let Some(last) = self.completed {
            PendingFrees::complete(tables, at, last);
        }
        if let Some((last, receiver)) = receiver {
            PendingFrees::hand_over(tables, at, last, receiver);
        }
        let state = &mut tables.pending().streams[at];
        let (list, in_flight, is_quiet) = (state.list, state.in_flight, state.is_quiet());
        if effort == Effort::Release
            && (mem::take(&mut state.has_completed) || is_quiet)
            && let Some(list) = list.filter(|&list| !tables.is_empty(list))
        {
            tables.release_completed(list, in_flight, None);
            tables.pending().releases += 1;
        }
        // This thread has a handle of its own, so the stream is not destroyed under the lock.
        if effort == Effort::Release && is_quiet && list.is_none_or(|list| tables.is_empty(list)) {
            tables.pending().close(at);
        }
        tables.pending().releases != before
    }
}

impl<T: FreeLists> Drop for TakenFences<'_, T> {
    /// A fence may panic when it is polled or dropped.
    fn drop(&mut self) {
        if !self.is_back {
            self.put_back(Effort::Fence, None);
        }
    }
}

/// Keeps a capture from beginning while a thread waits for a fence.
struct WaitGuard<'a, T: FreeLists>(&'a SpinLock<T>);

impl<'a, T: FreeLists> WaitGuard<'a, T> {
    /// `None` if a capture has begun.
    fn enter(lock: &'a SpinLock<T>) -> Option<Self> {
        let mut tables = lock.lock();
        let pending = Some(tables.pending()).filter(|pending| !pending.is_capturing())?;
        pending.waiting_threads += 1;
        Some(Self(lock))
    }
}

impl<T: FreeLists> Drop for WaitGuard<'_, T> {
    fn drop(&mut self) {
        self.0.lock().pending().waiting_threads -= 1;
    }
}
