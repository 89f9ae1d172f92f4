//! Taking several blocks at once, and what a request does when too few are free.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use memory_core_handles::internal::ordering::{Fences, Outcome, lock_for};
use memory_core_handles::internal::{Backoff, wait};
use memory_core_handles::{Access, Deadline, Error, ErrorKind, Label, Request, Result, Stream};

use super::maintenance::{MaintenanceGuard, may_wait};
use super::raw_block::RawBlock;
use super::records::{BlockState, FreeSlot};
use super::shared::{LINE, PoolTable, Shared};

/// While a request waits, the upstream gets this much of its deadline at a time, so that blocks
/// freed into the pool meanwhile are noticed.
const UPSTREAM_WAIT: Duration = Duration::from_millis(20);

/// How often a request that is past its deadline may still take blocks from another stream.
const MAX_LATE_ROUNDS: u32 = 256;

impl Shared {
    /// Takes `count` blocks or none, with the label, stream and deadline of `request`.
    #[inline(never)]
    pub(super) fn take<H>(
        self: &Arc<Self>,
        count: usize,
        state: BlockState,
        request: &Request<'_>,
        wrap: impl Fn(RawBlock) -> H,
    ) -> Result<Vec<H>> {
        self.fork_stamp.check("allocate blocks")?;
        let mut handles = Vec::new();
        if count > self.config.max_blocks || handles.try_reserve_exact(count).is_err() {
            return Err(self.full(count));
        }
        let stream = request.stream();
        let mut try_take = |is_late: bool| {
            let mut table = lock_for(&self.table, stream.map_or(&[], slice::from_ref));
            let (list, set) = stream.map_or((None, None), |stream| table.source_for(stream));
            let ready = table.records.idle().len() + list.map_or(0, |list| table.list(list).len());
            if ready < count {
                return count - ready;
            }
            while handles.len() < count
                && let Some(slot) = list
                    .and_then(|list| Some(table.list(list).pop_back()?.0))
                    .or_else(|| table.records.pop_idle())
            {
                table.note_taken(slot, state, request.label());
                if let Some(set) = set {
                    table.capture_sets.insert(slot.id, set);
                    table.pending.note_allocated(set);
                }
                // SAFETY: the slot has just left the table, which counts it as taken. Only the
                // request's stream may be using it, and `wrap` notes that.
                handles.push(wrap(unsafe { RawBlock::new(&table, slot) }));
            }
            table.counts.late_takes += if is_late { count as u64 } else { 0 };
            0
        };
        let is_late = || !wait::is_first_attempt();
        if count > 0 && (!self.waiters.is_empty() || try_take(false) != 0) {
            // The CPU may touch other memory at any time, so only a device's is reused early.
            let reuses = stream.filter(|_| self.access == Access::Opaque);
            wait::in_turn(request.deadline(), || {
                let idle = self.table.lock().records.idle().len();
                let is_admitted = self.waiters.admits(LINE, count as u64, idle as u64);
                if is_admitted && try_take(is_late()) == 0 {
                    return Ok(());
                }
                self.table.lock().counts.misses += if is_late() { 0 } else { count as u64 };
                if !is_admitted {
                    return Err(self
                        .full(count)
                        .with_context("earlier requests are waiting"));
                } else if !wait::may_block() {
                    self.waiters.join(LINE, count as u64);
                    return Err(self.full(count));
                }
                let outcome =
                    self.make_room(count, reuses, request.deadline(), &mut || try_take(true));
                // It may have made more room than it took.
                self.waiters.wake(LINE);
                outcome
            })?;
        }
        Ok(handles)
    }

    /// Takes one idle block, which the table counts as pinned. The caller must give it an owner.
    #[cold]
    #[inline(never)]
    pub(super) fn take_one(self: &Arc<Self>, owner: Label) -> Result<FreeSlot> {
        let request = Request::new(0).with_label(owner);
        Ok(self.take(1, BlockState::Pinned, &request, |raw| raw.slot())?[0])
    }

    /// Polls fences, grows the pool, and waits for streams, in that order, until `try_take`
    /// succeeds. `try_take` returns how many blocks it lacks.
    #[cold]
    fn make_room(
        self: &Arc<Self>,
        count: usize,
        reuses: Option<&Stream>,
        deadline: Option<Deadline>,
        try_take: &mut dyn FnMut() -> usize,
    ) -> Result<()> {
        // A request with no deadline waits for streams and maintenance, but not for other owners.
        let wait_until = deadline.unwrap_or(Deadline::NEVER);
        let mut backoff = Backoff::new();
        let mut late_rounds = 0;
        let (fences, mut table) = (Fences(&self.table), self.table.lock());
        let bytes = table.total * table.stride;
        table.pending.note_miss(reuses, bytes);
        drop(table);
        let join = || self.waiters.join(LINE, count as u64);
        loop {
            // A stream in error keeps its blocks, and the wait below will say so.
            let _ = fences.poll(reuses);
            let Some(guard) = MaintenanceGuard::try_take(&self.table) else {
                if try_take() == 0 {
                    return Ok(());
                } else if wait::can_wait() {
                    join();
                    wait::poll_again(wait::FENCE_POLL);
                } else if may_wait() && backoff.pause(wait_until) {
                    continue;
                }
                return Err(self.full(count));
            };
            let missing = try_take();
            if missing == 0 {
                return Ok(());
            }
            let by = deadline.map(|deadline| deadline.min(UPSTREAM_WAIT.into()));
            let (joins, is_at_limit) = (wait::joins(), missing > self.room_to_grow());
            let Err(refusal) = self.grow(&guard, missing, by) else {
                continue;
            };
            drop(guard);
            // A holder that the upstream asked for memory may have freed blocks of this pool.
            if try_take() == 0 {
                return Ok(());
            }
            let bytes = count * self.config.stride;
            let refusal = refusal.with_requested(bytes);
            let held = self.table.lock().total * self.config.stride;
            if wait::give_up_above_ceiling(bytes, held) {
                return Err(refusal);
            }
            if !is_at_limit && wait::joins() == joins {
                wait::poll_again(wait::UPSTREAM_POLL);
            }
            join();
            let could_fit = self.table.lock().taken() + count <= self.config.max_blocks;
            // Other threads can go on freeing and taking blocks without ever leaving enough.
            late_rounds += u32::from(wait_until.has_passed());
            let can_wait = could_fit && late_rounds < MAX_LATE_ROUNDS;
            if !(can_wait && self.wait_for_streams(reuses, missing, wait_until)?) {
                return Err(refusal);
            }
        }
    }

    /// Waits a little for the streams that hold free blocks, and returns whether to try again at
    /// once. If it can, it lets `requester` do the waiting on the device.
    fn wait_for_streams(
        &self,
        requester: Option<&Stream>,
        missing: usize,
        by: Deadline,
    ) -> Result<bool> {
        let fences = Fences(&self.table);
        let enough = |table: &PoolTable, list| table.lists[usize::from(list)].len() >= missing;
        if requester.is_some_and(|requester| fences.wait_on_device(requester, enough)) {
            return Ok(true);
        }
        match (self.waiters).timed(|| fences.wait_any(None, wait::fence_wait(by)))? {
            Outcome::Running if by.has_passed() => {
                let detail = "the free blocks are in use on a stream";
                Err(Error::new(ErrorKind::TimedOut, "allocate blocks", detail))
            }
            Outcome::Running if wait::can_wait() => {
                wait::poll_again(wait::FENCE_POLL);
                Ok(false)
            }
            Outcome::Released | Outcome::Running => Ok(true),
            Outcome::Nothing => Ok(false),
        }
    }
}
