//! What a request does when the quick search fails: look harder, grow, make room, and wait.

use std::time::Duration;
use std::{mem, slice};

use memory_core_handles::internal::{Backoff, ByteSize, Holders, wait};
use memory_core_handles::{Deadline, Error, ErrorKind, Reclaim, Request, Result};

use super::growth::{Grower, Limits};
use super::heap::{Heap, LINE};
use super::request::{Attempt, Effort, Miss, Shortage, USUAL_TRIES};
use super::state::State;
use super::taken_node::TakenNode;
use super::waste::WasteSteps;
use crate::placement::bin_of;
use memory_core_handles::internal::ordering::{DEFAULT_WAIT, Outcome, SetId, lock_for};

/// While a request waits, the upstream and the holders get this much of its deadline at a time, so
/// that blocks freed into the pool meanwhile are noticed.
const UPSTREAM_WAIT: Duration = Duration::from_millis(20);

/// Other threads can free and take memory for ever without leaving enough, so an attempt stops
/// after this many rounds of apparent progress.
const MOST_ROUNDS: u32 = 256;

pub(super) struct SlowPath<'a> {
    pub(super) heap: &'a Heap,
    pub(super) limits: Limits,
    /// The pools and tiers that are built on this pool.
    pub(super) holders: &'a Holders,
    pub(super) after_join: &'a dyn Fn(),
}

impl SlowPath<'_> {
    /// Finds the bytes for `miss`, and says which capture set they belong to.
    pub(super) fn obtain(&self, mut miss: Miss<'_>) -> Result<(TakenNode, Option<SetId>)> {
        let deadline = miss.request.deadline();
        let mut has_searched = self.heap.waiters.is_empty();
        let found = match has_searched {
            true => self.search(&mut miss)?,
            false => None,
        };
        let piece = match found {
            Some(piece) => piece,
            None => wait::in_turn(deadline, || {
                self.attempt(&mut miss, mem::take(&mut has_searched))
            })?,
        };
        miss.set
            .inspect(|&set| self.heap.state.lock().pending.note_allocated(set));
        Ok((piece, miss.set))
    }

    /// Looks harder than the quick search, and finds out whether the request is in a capture.
    fn search(&self, miss: &mut Miss<'_>) -> Result<Option<TakenNode>> {
        let stream = miss.request.stream();
        let mut state = lock_for(&self.heap.state, stream.map_or(&[], slice::from_ref));
        state.check_awake()?;
        miss.set = stream.and_then(|stream| Some(state.pending.member(stream)?.set));
        if state.placement.is_full() {
            drop(state);
            let detail = "the pool has too many blocks";
            let error = Error::new(ErrorKind::OutOfMemory, "allocate", detail);
            return Err(self.explain(Some(error), &miss.request));
        }
        let found = miss.search(&mut state, USUAL_TRIES).or_else(|| {
            let asker = miss.reuses.filter(|_| miss.set.is_none());
            state.pending.has_other_streams(asker).then_some(())?;
            let own = miss.own_bin(&mut state).map(|own| own.bin);
            state.placement.release_idle_parts(own);
            miss.search(&mut state, USUAL_TRIES)
        });
        if found.is_none() {
            let reserved = state.reserved;
            state.pending.note_miss(miss.reuses, reserved);
        } else if wait::is_first_attempt() {
            state.counts.hits += 1;
        }
        Ok(found)
    }

    /// Does all that it can for a request, short of waiting for other owners.
    fn attempt(&self, miss: &mut Miss<'_>, has_searched: bool) -> Result<TakenNode> {
        let fits = self.check_size(miss.size.max(miss.request.size()), &miss.request);
        let idle = {
            let state = self.heap.state.lock();
            state.check_awake()?;
            state.idle()
        };
        let is_admitted =
            fits.is_ok() && (self.heap.waiters).admits(LINE, miss.size as u64, idle as u64);
        if is_admitted
            && !has_searched
            && let Some(piece) = self.search(miss)?
        {
            return Ok(piece);
        }
        self.heap.state.lock().counts.misses += u64::from(wait::is_first_attempt());
        fits.inspect_err(|_| wait::note_ceiling(self.limits.limit))?;
        if !is_admitted {
            let error = self.explain(None, &miss.request);
            return Err(error.with_context("earlier requests are waiting"));
        } else if !wait::may_block() {
            self.heap.waiters.join(LINE, miss.size as u64);
            return Err(self.explain(None, &miss.request));
        }
        let outcome = self.make_room(miss);
        // It may have made more room than it took, or held some for a while.
        self.heap.waiters.wake(LINE);
        outcome
    }

    /// Refuses what does not fit the limit or its whole pages, for which no wait could help.
    fn check_size(&self, size: usize, request: &Request<'_>) -> Result<()> {
        match self.heap.paging() {
            _ if size > self.limits.limit => Err(self.explain(None, request)),
            Some((_, page)) if size > self.limits.limit / page * page => {
                Err(self.explain(None, request).with_context(format_args!(
                    "the pool holds whole pages of {}",
                    ByteSize(page)
                )))
            }
            _ => Ok(()),
        }
    }

    fn make_room(&self, miss: &Miss<'_>) -> Result<TakenNode> {
        let deadline = miss.request.deadline();
        // Memory that only waits for a fence is reused before the pool grows.
        let mut stream_error = self.heap.fences().poll(miss.reuses).err();
        let mut effort = Effort {
            // The pool makes what room it can before it spends any of the deadline upstream.
            deadline: deadline.map(|_| Deadline::NOW),
            ..Effort::default()
        };
        let mut waste_steps = WasteSteps::default();
        let mut wait_until: Option<Deadline> = None;
        let mut drained = None;
        let mut has_spent_time = false;
        let mut rounds: u32 = 0;
        let mut may_wait_for_all = deadline.is_none();
        loop {
            let joins = wait::joins();
            let attempt = Grower {
                heap: self.heap,
                limits: self.limits,
                miss,
                effort: &effort,
            }
            .attempt()?;
            effort.deadline = deadline.map(|_| Deadline::NOW);
            let shortage = match attempt {
                Attempt::Got(piece) => return Ok(piece),
                Attempt::Wasteful(bytes) => {
                    effort.may_waste = !waste_steps.try_next(self.heap, miss, bytes);
                    continue;
                }
                Attempt::Short(shortage) => shortage,
            };
            let reserved = self.heap.state.lock().reserved;
            if wait::give_up_above_ceiling(miss.size.max(miss.request.size()), reserved) {
                return Err(self.explain(shortage.refusal, &miss.request));
            }
            if shortage.refusal.is_some() && wait::joins() == joins {
                wait::poll_again(wait::UPSTREAM_POLL);
            }
            self.heap.waiters.join(LINE, miss.size as u64);
            (self.after_join)();
            if wait::is_held() {
                return Err(self.explain(shortage.refusal, &miss.request));
            }
            (effort.exact_size, effort.may_waste) = (true, true);
            effort.was_refused |= shortage.refusal.is_some();
            let wait_until =
                *wait_until.get_or_insert_with(|| deadline.unwrap_or_else(|| DEFAULT_WAIT.into()));
            if drained.is_none() {
                drained = Some(self.heap.caches.drain(&self.heap.state));
                continue;
            }
            rounds = rounds.saturating_add(1);
            // Each fence takes a round, and the request may need more fences than it has rounds.
            if rounds == MOST_ROUNDS && mem::take(&mut may_wait_for_all) {
                (self.heap.waiters).timed(|| self.heap.fences().wait_all(wait_until));
                rounds = 0;
                continue;
            }
            let waiting = deadline.filter(|deadline| !deadline.has_passed());
            if rounds < MOST_ROUNDS {
                if self.make_more_idle(miss, &shortage, waiting, wait_until, &mut stream_error) {
                    continue;
                }
                // Inside a reclaim, the growth that is under way may be this thread's own.
                let state = self.heap.state.lock();
                let is_contended =
                    shortage.contended && (state.releasing != 0 || !wait::is_reclaiming());
                let has_progressed = state.progress() != shortage.progress;
                drop(state);
                if is_contended || has_progressed {
                    self.wait_for_other_threads(wait_until);
                    continue;
                }
                if let Some(deadline) = waiting.filter(|_| shortage.refusal.is_some())
                    && !mem::replace(&mut has_spent_time, true)
                {
                    effort.deadline = Some(deadline.min(UPSTREAM_WAIT.into()));
                    continue;
                }
            }
            if rounds >= MOST_ROUNDS || stream_error.is_some() {
                wait::poll_again(wait::FENCE_POLL);
            }
            let error = self.explain(shortage.refusal, &miss.request);
            return Err(stream_error.into_iter().fold(error, |error, cause| {
                error.with_context(format_args!("freed memory waits on a stream ({cause})"))
            }));
        }
    }

    /// Takes the cheapest step that may make room, and returns whether there was one.
    fn make_more_idle(
        &self,
        miss: &Miss<'_>,
        shortage: &Shortage,
        waiting: Option<Deadline>,
        wait_until: Deadline,
        stream_error: &mut Option<Error>,
    ) -> bool {
        if self
            .heap
            .release_idle(shortage.bytes, shortage.keep.clone())
            > 0
        {
            return true;
        }
        let enough = |state: &State, list| {
            let largest = state.placement.largest_nodes(bin_of(list)).next();
            largest.is_some_and(|node| state.placement.range(node).len() >= miss.size)
        };
        let asker = miss.reuses.filter(|_| miss.set.is_none());
        if asker.is_some_and(|asker| self.heap.fences().wait_on_device(asker, enough)) {
            return true;
        }
        // With a deadline, other threads' frees count too, so a fence gets only a short wait.
        let by = match wait::can_wait() {
            true => wait::fence_wait(wait_until),
            false => wait_until,
        };
        let wait_for_a_fence = || self.heap.fences().wait_any(None, by);
        *stream_error = match self.heap.waiters.timed(wait_for_a_fence) {
            Ok(Outcome::Released) => return true,
            Ok(Outcome::Running) => Some(Error::new(
                ErrorKind::TimedOut,
                "wait",
                "its work is still running",
            )),
            Ok(Outcome::Nothing) => None,
            Err(error) => Some(error),
        };
        if !shortage.keep.is_empty() && self.heap.release_idle(shortage.bytes, 0..0) > 0 {
            return true;
        }
        // An upstream that refuses has asked the holders itself.
        let by = waiting.map_or(Deadline::NOW, |it| it.min(UPSTREAM_WAIT.into()));
        let gives = |holder: &dyn Reclaim| wait::ask(holder, shortage.bytes, by) > 0;
        shortage.refusal.is_none() && self.holders.any(gives)
    }

    /// Waits until another thread's growth or trimming has ended.
    fn wait_for_other_threads(&self, deadline: Deadline) {
        let mut backoff = Backoff::new();
        let seen = self.heap.state.lock().progress();
        let undecided = || {
            let state = self.heap.state.lock();
            let is_changing = state.releasing != 0 || state.is_changing() && !wait::is_reclaiming();
            is_changing && state.progress() == seen
        };
        // The other thread may be waiting for this one, inside a reclaim, so the wait is short.
        let deadline = deadline.min(UPSTREAM_WAIT.into());
        while undecided() && backoff.pause(deadline) {}
    }

    /// The upstream's refusal, or else the pool's own, in terms of the caller's request.
    fn explain(&self, refusal: Option<Error>, request: &Request<'_>) -> Error {
        let stats = self.heap.stats();
        let error = refusal.unwrap_or_else(|| {
            let error = Error::new(ErrorKind::OutOfMemory, "allocate", "");
            match self.limits.limit {
                usize::MAX => error,
                limit => error.with_ceiling("the pool's limit", limit),
            }
        });
        let error = if error.backend().is_some() {
            error
        } else {
            error.with_backend(self.heap.upstream.info().name())
        };
        let error = if error.held().is_some() {
            error
        } else {
            error.with_usage(stats.reserved_bytes, stats.idle_bytes)
        };
        error.with_requested(request.size())
    }
}
