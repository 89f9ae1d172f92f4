//! One request across its attempts, and what the layers that an attempt reaches can learn of it.

use std::cell::{Cell, RefCell};
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;
use std::time::{Duration, Instant};

use memory_core_contract::{Deadline, ErrorKind, Reclaim, Result};

use super::line::Ticket;
use super::lines::{Lines, Place};

/// The longest pause between looks at a fence.
pub const FENCE_POLL: Duration = Duration::from_millis(1);
/// The longest pause between attempts on a driver, the kernel or a user's holder, none of which
/// says when it has room.
pub const UPSTREAM_POLL: Duration = Duration::from_millis(32);
const SHORTEST_POLL: Duration = Duration::from_micros(50);
/// A thread that is blocked on a fence misses its wake-ups, so it blocks for no longer than this.
const FENCE_WAIT: Duration = Duration::from_millis(20);

static NEXT_TICKET: AtomicU64 = AtomicU64::new(0);

// Neither has a destructor, so both can be used while a thread exits.
#[cfg(not(all(test, loom)))]
thread_local! {
    static CURRENT: RefCell<ManuallyDrop<Option<Waiter>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
    static RECLAIMS: Cell<u32> = const { Cell::new(0) };
}
#[cfg(all(test, loom))]
loom::thread_local! {
    static CURRENT: RefCell<ManuallyDrop<Option<Waiter>>> = RefCell::new(ManuallyDrop::new(None));
    static RECLAIMS: Cell<u32> = Cell::new(0);
}

/// Where an attempt runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// On the thread that asked, which sleeps in between.
    Blocking,
    /// Inside a future's first poll.
    Poll,
    /// On a worker, for a future.
    Background,
    /// Wherever the owner of a `Turn` likes. That owner sees every error.
    Owned,
}

/// What to do after an attempt.
pub(super) enum Next<T> {
    Return(Result<T>),
    /// Attempt again when woken, or at this time.
    Sleep(Deadline),
}

pub(super) struct Waiter {
    pub(super) deadline: Option<Deadline>,
    pub(super) mode: Mode,
    /// Its ticket and the time at which it took that.
    pub(super) arrival: Option<(Ticket, Instant)>,
    pub(super) waker: Waker,
    places: Vec<Place>,
    attempts: u64,
    pub(super) attempt: Attempt,
}

/// What the layers have noted during the current attempt.
#[derive(Default)]
pub(super) struct Attempt {
    /// The deadline had not passed when it began. It is read once, so that the layers and the
    /// caller agree on which attempt is the last.
    pub(super) can_wait: bool,
    /// It took a place after it had looked for room, and so may have missed a release.
    pub(super) must_repeat: bool,
    pub(super) is_held: bool,
    pub(super) joins: u64,
    /// How many calls of `in_turn` it is inside, apart from its own.
    pub(super) depth: u32,
    ceiling: Option<usize>,
    retry_at: Option<Instant>,
}

impl Waiter {
    pub(super) fn new(deadline: Option<Deadline>, mode: Mode, waker: Waker) -> Self {
        Self {
            deadline,
            mode,
            arrival: None,
            waker,
            places: Vec::new(),
            attempts: 0,
            attempt: Attempt::default(),
        }
    }

    pub(super) fn arrive(&mut self) -> (Ticket, Instant) {
        let take_ticket = || (NEXT_TICKET.fetch_add(1, Relaxed), Instant::now());
        *self.arrival.get_or_insert_with(take_ticket)
    }

    /// Its place in a line, if this attempt has asked for one.
    pub(super) fn place(&mut self, lines: &Arc<Lines>, key: usize) -> Option<&mut Place> {
        (self.places.iter_mut()).find(|place| place.is_renewed && place.is_in(lines, key))
    }

    /// Keeps its place in a line for this attempt, or makes one.
    pub(super) fn renew(&mut self, lines: &Arc<Lines>, key: usize, wanted: u64) -> &mut Place {
        let is_it = |place: &Place| place.is_in(lines, key);
        let at = self.places.iter().position(is_it).unwrap_or_else(|| {
            let (ticket, _) = self.arrive();
            self.attempt.must_repeat = true;
            self.places.push(Place {
                lines: lines.clone(),
                key,
                ticket,
                since: Instant::now(),
                wanted,
                is_renewed: true,
                guard: None,
            });
            self.places.len() - 1
        });
        self.attempt.joins += 1;
        let place = &mut self.places[at];
        (place.is_renewed, place.wanted) = (true, place.wanted.max(wanted));
        place
    }

    pub(super) fn retry_by(&mut self, time: Instant) {
        let retry_at = &mut self.attempt.retry_at;
        *retry_at = Some(retry_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// Pausing for a share of the time waited so far bounds the delay that polling adds.
    pub(super) fn poll_again(&mut self, longest_pause: Duration) {
        let (now, (_, since)) = (Instant::now(), self.arrive());
        self.retry_by(
            now + (now.saturating_duration_since(since) / 8).clamp(SHORTEST_POLL, longest_pause),
        );
    }

    fn will_retry(&self) -> bool {
        self.mode == Mode::Poll || self.places.iter().any(|place| place.is_renewed)
    }

    fn forget_renewals(&mut self) {
        (self.places.iter_mut()).for_each(|place| place.is_renewed = false);
    }

    /// Makes attempts until there is an outcome or nothing to do but sleep.
    pub(super) fn advance<T>(&mut self, attempt: &mut impl FnMut() -> Result<T>) -> Next<T> {
        loop {
            self.forget_renewals();
            self.attempts += 1;
            self.attempt = Attempt {
                can_wait: self.deadline.is_some_and(|deadline| !deadline.has_passed()),
                ..Attempt::default()
            };
            let outcome = {
                let _current = Current::enter(self);
                attempt()
            };
            let is_curable = matches!(&outcome, Err(it) if it.kind() == ErrorKind::OutOfMemory);
            if !is_curable || !self.will_retry() {
                return Next::Return(outcome);
            }
            self.places.retain(|place| place.is_renewed);
            if self.mode == Mode::Poll {
                return Next::Sleep(Deadline::NOW);
            } else if !self.attempt.must_repeat {
                let retry_at = self.attempt.retry_at.map(Deadline::from);
                let times = retry_at.into_iter().chain(self.deadline);
                return Next::Sleep(times.min().unwrap_or(Deadline::NEVER));
            }
        }
    }
}

/// Lends a waiter to this thread until it is dropped, even by a panic.
struct Current<'a> {
    home: &'a mut Waiter,
    outer: Option<Waiter>,
}

impl<'a> Current<'a> {
    fn enter(home: &'a mut Waiter) -> Self {
        let waiter = mem::replace(home, Waiter::new(None, home.mode, Waker::noop().clone()));
        let outer = CURRENT.with(|current| current.borrow_mut().replace(waiter));
        Self { home, outer }
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        let swap = |current: &RefCell<ManuallyDrop<_>>| {
            mem::replace(&mut **current.borrow_mut(), self.outer.take())
        };
        if let Some(waiter) = CURRENT.with(swap) {
            *self.home = waiter;
        }
    }
}

/// Runs `work` on the waiter whose attempt is running, if it is inside that many reclaims.
pub(super) fn at_depth<R>(reclaims: u32, work: impl FnOnce(&mut Waiter) -> R) -> Option<R> {
    (RECLAIMS.with(Cell::get) == reclaims).then(|| at_any_depth(work))?
}

/// A waker that `work` calls may release memory, and then finds no waiter here.
pub(super) fn at_any_depth<R>(work: impl FnOnce(&mut Waiter) -> R) -> Option<R> {
    CURRENT.with(|current| current.try_borrow_mut().ok()?.as_mut().map(work))
}

/// Asks a holder for memory. Requests inside that call make room for the request that is further up
/// this stack, so they pass every queue and never wait for other owners.
pub fn ask(holder: &dyn Reclaim, bytes: usize, deadline: Deadline) -> usize {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            RECLAIMS.with(|depth| depth.set(depth.get() - 1));
        }
    }
    RECLAIMS.with(|depth| depth.set(depth.get() + 1));
    let (_leave, before) = (Leave, joins());
    let released = holder.reclaim(bytes, deadline);
    if joins() == before {
        poll_again(UPSTREAM_POLL);
    }
    released
}

/// Whether this thread is inside [`ask`].
pub fn is_reclaiming() -> bool {
    RECLAIMS.with(Cell::get) > 0
}

/// Whether the request is attempted again if it joins a queue and fails.
pub fn can_wait() -> bool {
    at_depth(0, |waiter| waiter.attempt.can_wait).unwrap_or(false)
}

/// Whether the caller will never see this attempt's lack of memory, which so needs no explanation.
pub fn will_retry() -> bool {
    at_depth(0, |waiter| {
        waiter.mode != Mode::Owned && waiter.will_retry()
    })
    .unwrap_or(false)
}

/// Like [`will_retry`], for a wrapper that lies between a future and the first layer that queues.
pub fn is_awaited_again() -> bool {
    let is_outermost =
        |waiter: &mut Waiter| waiter.mode != Mode::Blocking && waiter.attempt.depth == 0;
    at_depth(0, is_outermost).unwrap_or(false) && will_retry()
}

/// Whether no earlier attempt can have counted this request.
pub fn is_first_attempt() -> bool {
    at_depth(0, |waiter| waiter.attempts == 1).unwrap_or(true)
}

/// Whether a queue has given this attempt a place behind earlier requests.
pub fn is_held() -> bool {
    at_depth(0, |waiter| waiter.attempt.is_held).unwrap_or(false)
}

/// Inside a poll an attempt may only take what is free. It must not call an upstream or a holder.
pub fn may_block() -> bool {
    at_any_depth(|waiter| waiter.mode != Mode::Poll).unwrap_or(true)
}

/// Rises whenever the waiter joins a queue. If it stays the same across a call that gave too
/// little, the callee will wake nobody and has to be [polled](poll_again).
pub fn joins() -> u64 {
    at_any_depth(|waiter| waiter.attempt.joins).unwrap_or(0)
}

/// Has the request attempted again within `longest_pause`, though nothing wakes it.
pub fn poll_again(longest_pause: Duration) {
    at_any_depth(|waiter| {
        waiter
            .attempt
            .can_wait
            .then(|| waiter.poll_again(longest_pause))
    });
}

/// Says that a request was refused by a limit on all that may be held. An error's own limit cannot
/// tell a pool that, since it may be only what is free on a disk or a node just now.
pub fn note_ceiling(limit: usize) {
    at_depth(0, |waiter| waiter.attempt.ceiling = Some(limit));
}

/// Ends the request's wait, and returns `true`, if a pool that has `held` bytes and needs `size` for
/// it has just [met a ceiling](note_ceiling) below that. A budget that has shrunk may allow less
/// than the pool holds, and then the pool's own frees can still help.
pub fn give_up_above_ceiling(size: usize, held: usize) -> bool {
    let give_up = |waiter: &mut Waiter| {
        let is_hopeless = |limit: &usize| size > held.max(*limit);
        waiter.attempt.ceiling = waiter.attempt.ceiling.filter(is_hopeless);
        waiter.attempt.ceiling.map(|_| waiter.forget_renewals())
    };
    at_depth(0, give_up).flatten().is_some()
}

/// How long an attempt that [can wait](can_wait) may block on a fence. A worker is shared, so it
/// only polls.
pub fn fence_wait(deadline: Deadline) -> Deadline {
    match at_depth(0, |waiter| waiter.mode) {
        Some(Mode::Poll | Mode::Background | Mode::Owned) => Deadline::NOW,
        _ => deadline.min(FENCE_WAIT.into()),
    }
}
