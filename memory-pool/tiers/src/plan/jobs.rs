//! The queue of jobs: gathering copies into batches, and limiting how many run at once.

use std::collections::VecDeque;

use memory_core_handles::{Result, Stream};

use super::copy::{BufferCopy, Place, add_streams};
use super::job::{Job, Work};
use crate::options::MAX_TIERS;
use crate::state::{Id, MAX_BATCH_BYTES, MAX_BATCH_LEN, State};

/// Several of each kind, so that one is checksummed while the others keep the device busy.
const MAX_COPY_JOBS_PER_KIND: usize = 4;
/// Spills ahead of need only keep the device busy. More would delay the next fetch.
const MAX_SPILLS_AHEAD: usize = 2;
/// Every job that waits for streams is polled whenever one of them ends. Beyond this many, frees
/// gather into larger jobs.
const MAX_FENCED_JOBS: usize = 64;

#[derive(Default)]
pub(crate) struct JobQueue {
    /// Fetches that are in no batch yet, each with its streams.
    fetches: VecDeque<(BufferCopy, Vec<Stream>)>,
    /// For each tier, the spills of a batch that is still being put together, and their streams.
    pub(super) open_spills: [(Vec<BufferCopy>, Vec<Stream>); MAX_TIERS],
    /// Jobs that wait for streams. They hold no thread meanwhile.
    pub(crate) fenced: Vec<Job>,
    /// One of those is new, or may have stopped waiting.
    pub(crate) has_fences_to_check: bool,
    ready: VecDeque<Job>,
    /// The fetches and the spills that are ready or running.
    copy_jobs: [usize; 2],
    unfinished: usize,
}

impl JobQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.unfinished == 0 && self.fetches.is_empty()
    }

    pub(crate) fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub(super) fn can_spill(&self, is_urgent: bool) -> bool {
        self.copy_jobs[1]
            < if is_urgent {
                MAX_COPY_JOBS_PER_KIND
            } else {
                MAX_SPILLS_AHEAD
            }
    }

    pub(super) fn push(&mut self, job: Job) {
        self.unfinished += 1;
        if job.streams.is_empty() {
            self.make_ready(job);
        } else {
            self.fenced.push(job);
            self.has_fences_to_check = true;
        }
    }

    /// Queues a job whose streams have finished. Spills go last, since they run ahead of need.
    pub(crate) fn make_ready(&mut self, job: Job) {
        if let Work::Copy { is_spill, .. } = job.work {
            self.copy_jobs[usize::from(is_spill)] += 1;
        }
        let is_spill = |job: &Job| matches!(job.work, Work::Copy { is_spill: true, .. });
        let first_spill = self.ready.iter().position(is_spill);
        let position = first_spill.filter(|_| !is_spill(&job));
        self.ready.insert(position.unwrap_or(self.ready.len()), job);
    }

    pub(super) fn fetch(&mut self, state: &mut State, id: Id, to: Place) {
        let mut streams = Vec::new();
        let copy = BufferCopy::begin(state, id, to, false, &mut streams);
        self.fetches.push_back((copy, streams));
    }

    /// Makes jobs of the fetches and the frees that have gathered.
    pub(super) fn form_batches(&mut self, state: &mut State) {
        while self.copy_jobs[0] < MAX_COPY_JOBS_PER_KIND && !self.fetches.is_empty() {
            let (mut copies, mut streams, mut bytes) = (Vec::new(), Vec::new(), 0);
            while bytes < MAX_BATCH_BYTES
                && copies.len() < MAX_BATCH_LEN
                && let Some((copy, its_streams)) = self.fetches.pop_front()
            {
                bytes += copy.len;
                copies.push(copy);
                add_streams(&mut streams, its_streams);
            }
            let is_spill = false;
            self.push(Job::new(Work::Copy { copies, is_spill }, streams));
        }
        // Frees share a job only if they share their streams, so a stalled one holds back no others.
        while self.fenced.len() < MAX_FENCED_JOBS
            && let Some(first) = state.frees.pop()
        {
            let alike = (state.frees).extract_if(.., |free| free.streams == first.streams);
            let ranges = alike.map(|free| (free.tier, free.range));
            let ranges = ranges.chain([(first.tier, first.range)]).collect();
            self.push(Job::new(Work::Free(ranges), first.streams));
        }
    }

    /// The first ready job that `suits` the thread which asks.
    pub(crate) fn take(&mut self, suits: impl Fn(&Job) -> bool) -> Option<Job> {
        self.ready.remove(self.ready.iter().position(suits)?)
    }

    /// Ends a job that was taken, or with `was_ready` false one that never left `fenced`.
    pub(crate) fn finish(
        &mut self,
        state: &mut State,
        job: Job,
        was_ready: bool,
        outcome: Result<()>,
    ) {
        if let Work::Copy { is_spill, .. } = job.work {
            self.copy_jobs[usize::from(is_spill)] -= usize::from(was_ready);
        }
        self.unfinished -= 1;
        job.finish(state, outcome);
    }

    /// Every job that has not started.
    pub(crate) fn drain(&mut self) -> Vec<Job> {
        let streams = self.fetches.drain(..).flat_map(|(_, streams)| streams);
        let streams = streams.chain(self.open_spills.iter_mut().flat_map(|it| it.1.drain(..)));
        let unbatched = Job::new(Work::Free(Vec::new()), streams.collect());
        let jobs = self.fenced.drain(..).chain(self.ready.drain(..));
        jobs.chain([unbatched]).collect()
    }
}
