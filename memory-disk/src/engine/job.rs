//! Operations in flight, and the signal that a batch of them has stopped.
//!
//! A job owns its batch, the batch owns its completion, and the completion of a batch with one job
//! owns that job. This cycle is kept for speed: it lets a waiting caller run the job itself, which
//! saves two thread switches. It ends when the caller or the engine takes the job.
#![allow(unsafe_code)]

use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;
use std::{io, mem};

use memory_core_handles::internal::{ForkStamp, lock, wake_all};
use memory_core_handles::{Deadline, Error, ErrorKind, Progress, Signal};

use crate::blocking;
use crate::bounce::BounceBuffer;
use crate::file::DiskFile;
use crate::plan::{Direction, Operation};

/// The state of a batch, which its fence reads.
#[derive(Debug)]
pub(super) struct Completion {
    state: Mutex<State>,
    stopped: Condvar,
    stamp: ForkStamp,
}

#[derive(Debug)]
struct State {
    progress: Progress,
    /// The only job of the batch, until an engine or a waiting caller begins it.
    only_job: Option<Job>,
    has_waiters: bool,
    wakers: Vec<Waker>,
}

impl Completion {
    fn wait_in<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        deadline: Deadline,
    ) -> MutexGuard<'a, State> {
        state.has_waiters = true;
        let running = |state: &mut State| !state.progress.has_stopped();
        match deadline.remaining() {
            None => {
                (self.stopped.wait_while(state, running)).unwrap_or_else(PoisonError::into_inner)
            }
            Some(left) => {
                let woken = self.stopped.wait_timeout_while(state, left, running);
                woken.unwrap_or_else(PoisonError::into_inner).0
            }
        }
    }

    /// Fails in a forked child, which has none of the I/O threads and may find the lock held.
    fn forked(&self) -> Option<Progress> {
        self.stamp.is_inherited().then(|| {
            let detail = "the copy belongs to the process that this one was forked from";
            Progress::Failed(Error::new(ErrorKind::Unavailable, "wait", detail))
        })
    }
}

// SAFETY: the progress changes once, when the batch is dropped after its last job, and the mutex
// publishes what the jobs wrote. None of the work runs in a forked child.
unsafe impl Signal for Completion {
    fn poll(&self) -> Progress {
        self.forked()
            .unwrap_or_else(|| lock(&self.state).progress.clone())
    }

    fn wait(&self, deadline: Deadline) -> Progress {
        if let Some(progress) = self.forked() {
            return progress;
        }
        let mut state = lock(&self.state);
        // Doing a lone operation here saves two thread switches, which take as long as it does.
        // A blocking call cannot time out, so this is only for a caller without a deadline.
        if deadline == Deadline::NEVER
            && let Some(job) = state.only_job.take()
        {
            drop(state);
            job.run(&mut BounceBuffer::default());
            state = lock(&self.state);
        }
        self.wait_in(state, deadline).progress.clone()
    }

    fn wake_when_ended(&self, waker: &Waker) -> bool {
        if self.forked().is_none() {
            let waker = waker.clone();
            let mut state = lock(&self.state);
            if !state.progress.has_stopped() {
                state.wakers.push(waker);
            }
        }
        true
    }
}

/// Completes when it is dropped, which is when its last job has stopped.
#[derive(Debug)]
pub(super) struct Batch {
    file: Option<Arc<DiskFile>>,
    first_error: OnceLock<Error>,
    completion: Arc<Completion>,
}

impl Batch {
    pub(super) fn new(file: &Arc<DiskFile>) -> Arc<Self> {
        let state = State {
            progress: Progress::Running,
            only_job: None,
            has_waiters: false,
            wakers: Vec::new(),
        };
        Arc::new(Self {
            file: Some(Arc::clone(file)),
            first_error: OnceLock::new(),
            completion: Arc::new(Completion {
                state: Mutex::new(state),
                stopped: Condvar::new(),
                stamp: ForkStamp::now(),
            }),
        })
    }

    pub(super) fn completion(&self) -> Arc<Completion> {
        Arc::clone(&self.completion)
    }

    pub(super) fn fail(&self, error: Error) {
        let _ = self.first_error.set(error);
    }

    fn file(&self) -> &DiskFile {
        let file = self.file.as_ref();
        file.expect("a batch keeps its file until it is dropped")
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        // Whoever is waiting may drop the storage next, and expect the file to be closed.
        self.file = None;
        let mut state = lock(&self.completion.state);
        state.progress = match self.first_error.take() {
            Some(error) => Progress::Failed(error),
            None => Progress::Done,
        };
        let (has_waiters, wakers) = (state.has_waiters, mem::take(&mut state.wakers));
        drop(state);
        if has_waiters {
            self.completion.stopped.notify_all();
        }
        wake_all(wakers);
    }
}

/// One operation of a batch. Dropping it without [`finish`](Self::finish) fails the batch.
#[derive(Debug)]
pub(super) struct Job {
    batch: Arc<Batch>,
    pub(super) direction: Direction,
    operation: Operation,
    finished: bool,
}

impl Job {
    /// # Safety
    ///
    /// Until the batch completes, the segments must be readable for a write to the file, and
    /// writable and unaliased for a read.
    pub(super) unsafe fn new(
        batch: &Arc<Batch>,
        direction: Direction,
        operation: Operation,
    ) -> Self {
        Self {
            batch: Arc::clone(batch),
            direction,
            operation,
            finished: false,
        }
    }

    pub(super) fn file(&self) -> &DiskFile {
        self.batch.file()
    }

    pub(super) fn operation(&self) -> &Operation {
        &self.operation
    }

    /// Lets a caller that waits for this, the only job of its batch, do it first.
    pub(super) fn share_with_waiter(self) -> QueuedJob {
        let completion = self.batch.completion();
        lock(&completion.state).only_job = Some(self);
        QueuedJob::Shared(completion)
    }

    pub(super) fn finish(mut self) {
        self.finished = true;
    }

    /// Fails the job's batch, because no thread could be started to run it.
    pub(super) fn fail_for_want_of_a_thread(self, cause: &io::Error) {
        self.batch.fail(self.file().error("start a thread", cause));
    }

    /// Does the job on this thread, unless its batch has failed already.
    pub(super) fn run(mut self, bounce: &mut BounceBuffer) {
        if self.batch.first_error.get().is_some() {
            return;
        }
        let file = self.batch.file();
        // SAFETY: this job keeps its batch from completing, so the promise made to `new` stands.
        match unsafe { blocking::run(file, self.direction, &mut self.operation, bounce) } {
            Ok(()) => self.finish(),
            Err(cause) => self.batch.fail(file.error(self.direction.verb(), &cause)),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.finished && self.batch.first_error.get().is_none() {
            let detail = "the operation was abandoned";
            self.batch
                .fail(Error::new(ErrorKind::Io, self.direction.verb(), detail));
        }
    }
}

/// A job in an engine's queue. A shared one may be run by a waiting caller first.
#[derive(Debug)]
pub(super) enum QueuedJob {
    Owned(Job),
    Shared(Arc<Completion>),
}

impl QueuedJob {
    /// The job, unless a waiting caller has taken it.
    pub(super) fn into_job(self) -> Option<Job> {
        match self {
            Self::Owned(job) => Some(job),
            Self::Shared(completion) => lock(&completion.state).only_job.take(),
        }
    }
}
