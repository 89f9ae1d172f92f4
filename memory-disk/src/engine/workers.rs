//! Threads for blocking I/O. They start when jobs are queued and exit when idle.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{io, mem, thread};

use memory_core_handles::internal::lock;
use nix::sys::signal::{SigSet, Signal};

use super::job::QueuedJob;
use crate::bounce::BounceBuffer;

/// Also the queue depth that the device sees where io_uring is blocked.
const MAX_THREADS: usize = 32;
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Workers {
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Debug, Default)]
struct State {
    queue: VecDeque<QueuedJob>,
    threads: usize,
    idle: usize,
    closed: bool,
}

/// Whether a thread that queues a job may do I/O itself, should no worker start.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caller {
    MayBlock,
    MustNotBlock,
}

impl Workers {
    pub(super) fn push(self: &Arc<Self>, queued: QueuedJob, caller: Caller) {
        let mut state = lock(&self.state);
        state.queue.push_back(queued);
        let needs_thread = state.queue.len() > state.idle && state.threads < MAX_THREADS;
        state.threads += usize::from(needs_thread);
        drop(state);
        if !needs_thread {
            return self.work.notify_one();
        }
        let workers = Arc::clone(self);
        match spawn("memory-disk-io", move || workers.serve(IDLE_TIMEOUT)) {
            Ok(()) => {}
            // The caller does the work of the thread that was counted.
            Err(_) if caller == Caller::MayBlock => self.serve(Duration::ZERO),
            Err(cause) => self.uncount_thread(&cause),
        }
    }

    /// Leaves the queue to the other threads, or fails its jobs if there are none.
    fn uncount_thread(&self, cause: &io::Error) {
        let mut state = lock(&self.state);
        state.threads -= 1;
        if state.threads == 0 {
            let stranded = mem::take(&mut state.queue);
            drop(state);
            for job in stranded.into_iter().filter_map(QueuedJob::into_job) {
                job.fail_for_want_of_a_thread(cause);
            }
        }
    }

    /// Makes the threads exit as soon as the queue is empty.
    pub(super) fn close(&self) {
        lock(&self.state).closed = true;
        self.work.notify_all();
    }

    fn serve(&self, idle_timeout: Duration) {
        let mut bounce = BounceBuffer::default();
        while let Some(queued) = self.next(idle_timeout) {
            if let Some(job) = queued.into_job() {
                job.run(&mut bounce);
            }
        }
    }

    fn next(&self, idle_timeout: Duration) -> Option<QueuedJob> {
        let mut state = lock(&self.state);
        state.idle += 1;
        let (mut state, _) = self
            .work
            .wait_timeout_while(state, idle_timeout, |state| {
                state.queue.is_empty() && !state.closed
            })
            .unwrap_or_else(PoisonError::into_inner);
        state.idle -= 1;
        let queued = state.queue.pop_front();
        state.threads -= usize::from(queued.is_none());
        queued
    }
}

/// Starts a thread on which a write past the file size limit is an error and not a signal.
pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = thread::Builder::new().name(name.into()).spawn(|| {
        let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
        work();
    });
    thread.map(drop)
}
