//! Waiting for memory in order of arrival, for pools, block pools and budgets alike.
//!
//! A request is a series of *attempts*, none of which waits for another owner. [`in_turn`] makes
//! them on the caller's thread and [`in_turn_async`] in the background. During an attempt the
//! thread carries the request's *waiter*, so every layer that the attempt reaches can put that one
//! waiter in its [`WaitQueue`]. A request that a pool passes to a budget thus keeps its place in
//! both, and a release in either wakes it. Tickets come from one counter, so all queues agree on
//! the order and no two waiters can each be behind the other.
//!
//! A layer does three things:
//!
//! 1. Its fast path declines unless the queue [is empty](WaitQueue::is_empty).
//! 2. An attempt fails unless the queue [admits](WaitQueue::admits) it, and
//!    [joins](WaitQueue::join) the queue if memory is short.
//! 3. It [wakes](WaitQueue::wake) the queue after it has made room under its own lock.
//!
//! No wake-up is lost, because an attempt that has newly joined a queue is repeated before the
//! waiter sleeps. The layer's lock orders that repeat against the release: either the repeat sees
//! the room, or the release sees the waiter.
//!
//! The loom model of budgets compiles these files into its own crate, so they name no path of this
//! one.

mod blocking;
mod future;
mod line;
mod lines;
mod passing;
mod primitives;
mod queue;
mod request;
mod turn;
mod waiter;
mod workers;

pub use blocking::{Parker, in_turn};
pub use future::in_turn_async;
pub use lines::WaitStats;
pub use passing::{Passing, SHORT_HOLD};
pub use queue::WaitQueue;
pub use request::OwnedRequest;
pub use turn::Turn;
pub use waiter::{
    FENCE_POLL, UPSTREAM_POLL, ask, can_wait, fence_wait, give_up_above_ceiling, is_awaited_again,
    is_first_attempt, is_held, is_reclaiming, joins, may_block, note_ceiling, poll_again,
    will_retry,
};
pub use workers::{Task, Timer, Workers};
