//! The calls that wait, on the caller's thread or as futures.
//!
//! A request waits twice. First it waits in turn until other leases leave it enough of the top
//! tier, which is then promised to it. After that it waits only for copies, which always end.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use memory_core_handles::internal::wait::{Parker, Workers, in_turn, in_turn_async};
use memory_core_handles::{Deadline, Error, ErrorKind, Result, Stream};

use crate::engine::{Engine, LINE};
use crate::state::{Demand, Grant, Planner, Ticket, Wakes};

const LEASE: &str = "lease blocks";

/// A caller that the planner knows by a ticket. Dropping it cancels its request, if it has one.
pub(crate) struct Caller {
    engine: Arc<Engine>,
    ticket: Ticket,
    wakes: Wakes,
    has_ended: bool,
}

impl Caller {
    /// One that waits for something other than blocks.
    pub(crate) fn watching(engine: &Arc<Engine>, wakes: Wakes) -> Result<Self> {
        let ticket = engine.lock()?.new_ticket();
        Ok(Self::new(engine, ticket, wakes))
    }

    fn new(engine: &Arc<Engine>, ticket: Ticket, wakes: Wakes) -> Self {
        Self {
            engine: engine.clone(),
            ticket,
            wakes,
            has_ended: false,
        }
    }

    /// Asks `outcome`, and has `waker` woken if that gives none. Wakers are the user's code, so
    /// they are cloned and dropped with no lock held.
    fn poll<T>(
        &mut self,
        waker: &Waker,
        outcome: impl FnOnce(&mut Planner) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut spare = Some(waker.clone());
        let (outcome, _replaced) = self.engine.update(|planner| {
            planner.plan();
            let outcome = outcome(planner);
            let replaced = match spare.take_if(|_| outcome.is_none()) {
                Some(waker) => planner.sleep(self.ticket, self.wakes, waker),
                None => planner.stop_sleeping(self.ticket),
            };
            (outcome, replaced)
        })?;
        self.has_ended = outcome.is_some();
        Ok(outcome)
    }

    /// Waits on this thread, and returns `None` at the deadline. With no deadline it does its own
    /// fetches, which saves two thread switches.
    pub(crate) fn wait<T>(
        mut self,
        deadline: Deadline,
        mut outcome: impl FnMut(&mut Planner) -> Option<T>,
    ) -> Result<Option<T>> {
        let (parker, ticket) = (Parker::new(), self.ticket);
        let waker = Waker::from(parker.clone());
        loop {
            let mut own_job = None;
            let found = self.poll(&waker, |planner| {
                let found = outcome(planner);
                if found.is_none() && deadline == Deadline::NEVER {
                    own_job = planner.start_own_job(ticket);
                }
                found
            })?;
            match own_job {
                Some(job) => self.engine.run(job),
                None if found.is_some() || deadline.has_passed() => return Ok(found),
                None => parker.sleep(deadline),
            }
        }
    }

    /// [`wait`](Self::wait) as a future, which leaves all jobs to the workers.
    pub(crate) async fn wait_async<T>(
        mut self,
        deadline: Deadline,
        mut outcome: impl FnMut(&mut Planner) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut timer = None;
        poll_fn(|context| match self.poll(context.waker(), &mut outcome) {
            Ok(None) if !deadline.has_passed() => {
                timer = Workers::get().wake_at(deadline, context.waker().clone());
                Poll::Pending
            }
            ended => Poll::Ready(ended),
        })
        .await
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if !self.has_ended {
            let _waker = self.engine.update(|planner| {
                planner.cancel(self.ticket);
                planner.stop_sleeping(self.ticket)
            });
        }
    }
}

/// What the lease that asks has already.
#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    pub(crate) blocks: usize,
    /// It has had its turn, and does not queue again: those in the queue may be waiting for it to end.
    pub(crate) has_turn: bool,
}

/// One attempt to be admitted.
fn admit(engine: &Arc<Engine>, demand: Demand<'_>, held: Standing) -> Result<Caller> {
    let capacity = engine.capacity;
    let refuse = |detail| Err(Error::new(ErrorKind::OutOfMemory, LEASE, detail));
    let mut has_turn = held.has_turn || engine.waiters.is_empty();
    loop {
        let mut planner = engine.lock()?;
        let ((blocks, wanted), leased) = (planner.measure(demand), planner.leased());
        let (blocks, room) = (blocks.saturating_add(held.blocks), capacity - leased);
        // A prefix that other leases hold is given out of turn, but a new block never is.
        if blocks <= capacity && wanted <= room && (has_turn || wanted == 0) {
            let ticket = planner.admit(demand, has_turn);
            return Ok(Caller::new(engine, ticket, Wakes::Request));
        }
        drop(planner);
        if blocks > capacity {
            return refuse(format!(
                "the lease would have {blocks} blocks, and the top tier has room for {capacity}"
            ));
        } else if wanted > room {
            engine.waiters.join(LINE, wanted as u64);
            return refuse(format!(
                "{wanted} more blocks are needed, and leases hold {leased} of the top tier's {capacity}"
            ));
        } else if !engine.waiters.admits(LINE, wanted as u64, room as u64) {
            return refuse("earlier requests are waiting for the free blocks".into());
        }
        has_turn = true;
    }
}

fn timed_out() -> Error {
    let detail = "copies between the tiers are still running";
    Error::new(ErrorKind::TimedOut, LEASE, detail)
}

/// With no deadline it fails where only the end of another lease could help.
pub(crate) fn acquire(
    engine: &Arc<Engine>,
    demand: Demand<'_>,
    held: Standing,
    deadline: Option<Deadline>,
) -> Result<Grant> {
    let (begun, mut ended) = engine.lock()?.deferrals;
    let can_fit = |it: &Planner| it.measure(demand).0 <= engine.capacity - held.blocks;
    loop {
        let caller = match in_turn(deadline, || admit(engine, demand, held)) {
            // A lease that has been dropped and waits for its streams is no other holder.
            Err(_) if deadline.is_none() && ended < begun && can_fit(&*engine.lock()?) => {
                let more = |it: &mut Planner| Some(it.deferrals.1).filter(|&now| now > ended);
                let caller = Caller::watching(engine, Wakes::Progress)?;
                ended = caller.wait(Deadline::NEVER, more)?.unwrap_or(begun);
                continue;
            }
            admitted => admitted?,
        };
        let (ticket, deadline) = (caller.ticket, deadline.unwrap_or(Deadline::NEVER));
        let ended = caller.wait(deadline, |planner| planner.take(ticket))?;
        // Otherwise a block could not be read, and the prefix is now shorter.
        if let Some(grant) = ended.ok_or_else(timed_out)? {
            return Ok(grant);
        }
    }
}

pub(crate) async fn acquire_async(
    engine: &Arc<Engine>,
    (keys, blocks, stream): (Arc<[u128]>, usize, Option<Stream>),
    held: Standing,
    deadline: Deadline,
) -> Result<Grant> {
    loop {
        engine.check_owner()?;
        let (own, keys, stream) = (engine.clone(), keys.clone(), stream.clone());
        let attempt = move || {
            let (keys, stream) = (&*keys, stream.as_ref());
            admit(
                &own,
                Demand {
                    keys,
                    blocks,
                    stream,
                },
                held,
            )
        };
        let caller = in_turn_async(deadline, true, attempt).await?;
        let ticket = caller.ticket;
        let ended = caller.wait_async(deadline, |planner| planner.take(ticket));
        if let Some(grant) = ended.await?.ok_or_else(timed_out)? {
            return Ok(grant);
        }
    }
}
