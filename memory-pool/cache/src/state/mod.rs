//! Where each block is, who holds it, and what to copy next.

mod entry;
mod index;
mod jobs;
mod planner;
mod request;
mod room;
mod slots;

pub(crate) use entry::{Link, MAX_BLOCKS, MAX_TIERS};
pub(crate) use index::{Index, Recovered};
pub(crate) use jobs::{BlockCopy, Job, Purpose};
pub(crate) use planner::{Planner, Wakes};
pub(crate) use request::{Demand, Grant, Held, Ticket};
pub(crate) use slots::Slots;
