//! The decisions: who is served next, and which buffers move where. Like the state, this calls no
//! backend and never waits. It queues jobs, which the engine carries out and reports back.

mod copy;
mod defragment;
mod eviction;
mod job;
mod jobs;
mod patience;
mod planner;
mod prefetch;
mod refusal;
mod request;
mod room;
mod shrink;
mod waiter;
mod waiters;

pub(crate) use copy::{BufferCopy, Checksum, Place};
pub(crate) use job::{Job, Work};
pub(crate) use patience::Patience;
pub(crate) use planner::Planner;
pub(crate) use request::{Request, Subject};
pub(crate) use waiter::Ticket;
