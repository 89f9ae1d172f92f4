//! Batches of copies, from the decision to make them until they have ended.

use std::collections::VecDeque;

use memory_core_handles::{Result, Stream};

use super::entry::Link;

/// Jobs that may run at once. Fetches have more, since one on a stream also waits for that stream.
const MOST_RUNNING: [usize; 2] = [8, 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) tier: usize,
    pub(crate) slot: u32,
}

/// Its job has `to` to itself, and nothing writes or frees `from` until the job has ended.
pub(crate) struct BlockCopy {
    pub(super) id: u32,
    pub(crate) link: Link,
    pub(crate) from: Place,
    pub(crate) to: Place,
    /// What a disk's bytes should sum to, and afterwards what was written to one.
    pub(crate) checksum: u64,
    pub(crate) outcome: Result<()>,
}

pub(crate) enum Purpose {
    /// Copies to the top tier for the request with this ticket, on its stream if it has one.
    Fetch(u64, Option<Stream>),
    /// Copies to a lower tier.
    Write,
}

/// Copies to one tier. Those of a job without a stream also come from one tier.
pub(crate) struct Job {
    pub(crate) purpose: Purpose,
    pub(crate) copies: Vec<BlockCopy>,
}

impl Job {
    fn queue(&self) -> usize {
        usize::from(matches!(self.purpose, Purpose::Write))
    }
}

pub(super) struct Jobs {
    /// The most blocks in a job without a stream.
    pub(super) batch: usize,
    queued: [VecDeque<Job>; 2],
    running: [usize; 2],
}

impl Jobs {
    pub(super) fn new(batch: usize) -> Self {
        Self {
            batch,
            queued: Default::default(),
            running: [0; 2],
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running == [0; 2] && self.queued.iter().all(VecDeque::is_empty)
    }

    pub(super) fn push(&mut self, job: Job) {
        self.queued[job.queue()].push_back(job);
    }

    /// Splits `copies`, which are sorted by their tiers, into jobs.
    pub(super) fn push_batches(&mut self, copies: Vec<BlockCopy>, purpose: impl Fn() -> Purpose) {
        let mut rest = copies.into_iter().peekable();
        while let Some(first) = rest.next() {
            let route = (first.from.tier, first.to.tier);
            let mut copies = vec![first];
            while copies.len() < self.batch
                && let Some(next) = rest.next_if(|it| (it.from.tier, it.to.tier) == route)
            {
                copies.push(next);
            }
            let purpose = purpose();
            self.push(Job { purpose, copies });
        }
    }

    /// Queues copies to lower tiers. Neighbouring blocks get neighbouring slots, where those were
    /// free, so that their copies can be merged. In memory that takes neighbours at the source. A
    /// disk gathers from anywhere, so it keeps the order of demotion, which is that of the chains
    /// that will be read and dropped together.
    pub(super) fn push_writes(&mut self, mut copies: Vec<BlockCopy>, is_disk: &[bool]) {
        copies.sort_by_key(|&BlockCopy { from, to, .. }| {
            (to.tier, from.tier, (!is_disk[to.tier]).then_some(from.slot))
        });
        let mut places: Vec<_> = copies.iter().map(|copy| copy.to).collect();
        places.sort_unstable();
        copies
            .iter_mut()
            .zip(places)
            .for_each(|(copy, to)| copy.to = to);
        self.push_batches(copies, || Purpose::Write);
    }

    /// The next job that a worker may run.
    pub(super) fn start_next(&mut self) -> Option<Job> {
        let may_start =
            |&at: &usize| self.running[at] < MOST_RUNNING[at] && !self.queued[at].is_empty();
        let queue = (0..2).find(may_start)?;
        self.running[queue] += 1;
        self.queued[queue].pop_front()
    }

    /// A fetch without a stream that the caller with `ticket` can run itself.
    pub(super) fn start_own(&mut self, ticket: u64) -> Option<Job> {
        let is_own = |job: &Job| matches!(job.purpose, Purpose::Fetch(own, None) if own == ticket);
        let at = self.queued[0].iter().position(is_own)?;
        self.running[0] += 1;
        self.queued[0].remove(at)
    }

    pub(super) fn end(&mut self, job: &Job) {
        self.running[job.queue()] -= 1;
    }
}
