//! Waiting as a future.
//!
//! After the first poll, workers make the attempts and the task is woken only for the outcome. So
//! no poll blocks, and a future that is not being polled does not hold up those behind it.

use std::future::poll_fn;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::thread;

use memory_core_contract::internal::{ForkStamp, lock};
use memory_core_contract::{Deadline, Error, Result};

use super::waiter::{Mode, Next, Waiter};
use super::workers::{Task, Timer, Workers};

/// Like [`in_turn`](super::in_turn). If `heeds_may_block`, every layer that `attempt` can reach
/// asks [`may_block`](super::may_block), and the first attempt runs in the poll.
pub async fn in_turn_async<T: Send + 'static>(
    deadline: Deadline,
    heeds_may_block: bool,
    attempt: impl FnMut() -> Result<T> + Send + 'static,
) -> Result<T> {
    let job = CancelOnDrop(
        Arc::new(Job(Mutex::new(State {
            work: None,
            is_scheduled: true,
            is_woken: false,
            is_cancelled: false,
            outcome: None,
            task: None,
        }))),
        ForkStamp::now(),
    );
    {
        let mut work = Work {
            waiter: Waiter::new(Some(deadline), Mode::Poll, job.0.clone().into()),
            timer: None,
            attempt: Box::new(attempt),
        };
        if heeds_may_block && let Next::Return(outcome) = work.waiter.advance(&mut work.attempt) {
            return outcome;
        }
        work.waiter.arrive();
        work.waiter.mode = Mode::Background;
        lock(&job.0.0).work = Some(work);
    }
    Workers::get().submit(job.0.clone());
    poll_fn(|context| {
        job.1.check("wait for memory")?;
        job.0.poll(context.waker())
    })
    .await
}

struct Work<T> {
    /// First, so that it leaves its queues while `attempt` keeps their owners alive.
    waiter: Waiter,
    timer: Option<Timer>,
    attempt: Box<dyn FnMut() -> Result<T> + Send>,
}

struct State<T> {
    /// `None` while a worker has it, and once it has ended.
    work: Option<Work<T>>,
    /// It is running or about to run, or has ended.
    is_scheduled: bool,
    /// It was woken after its latest run began.
    is_woken: bool,
    is_cancelled: bool,
    outcome: Option<thread::Result<Result<T>>>,
    task: Option<Waker>,
}

/// Nothing is dropped or woken under its lock, since a block's destructor wakes other jobs.
struct Job<T>(Mutex<State<T>>);

impl<T> Job<T> {
    fn poll(&self, waker: &Waker) -> Poll<Result<T>> {
        let mut task = Some(waker.clone());
        let mut state = lock(&self.0);
        let outcome = state.outcome.take();
        mem::swap(&mut state.task, &mut task);
        drop(state);
        match outcome {
            Some(outcome) => Poll::Ready(outcome.unwrap_or_else(|panic| resume_unwind(panic))),
            None => Poll::Pending,
        }
    }

    fn finish(&self, outcome: thread::Result<Result<T>>) {
        let mut state = lock(&self.0);
        if state.is_cancelled {
            drop(state);
            return drop(outcome);
        }
        state.outcome = Some(outcome);
        let task = state.task.take();
        drop(state);
        task.into_iter().for_each(Waker::wake);
    }

    fn take_work(&self) -> Option<Work<T>> {
        let mut state = lock(&self.0);
        state.is_woken = false;
        state.work.take()
    }
}

impl<T: Send + 'static> Task for Job<T> {
    fn run(self: Arc<Self>) {
        let Some(mut work) = self.take_work() else {
            return;
        };
        let advance = AssertUnwindSafe(|| work.waiter.advance(&mut work.attempt));
        let outcome = match catch_unwind(advance) {
            Ok(Next::Return(outcome)) => Ok(outcome),
            Err(panic) => Err(panic),
            Ok(Next::Sleep(until)) => {
                work.timer = Workers::get().wake_at(until, self.clone().into());
                let mut state = lock(&self.0);
                if state.is_cancelled {
                    return drop(state);
                }
                let is_woken = state.is_woken;
                (state.work, state.is_scheduled) = (Some(work), is_woken);
                drop(state);
                if is_woken {
                    Workers::get().submit(self);
                }
                return;
            }
        };
        // By the time the task sees the outcome, nothing of the request is left here.
        drop(work);
        self.finish(outcome);
    }

    fn fail(&self, error: Error) {
        drop(self.take_work());
        self.finish(Ok(Err(error)));
    }
}

impl<T: Send + 'static> Wake for Job<T> {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.0);
        state.is_woken = true;
        let was_scheduled = mem::replace(&mut state.is_scheduled, true);
        drop(state);
        if !was_scheduled {
            Workers::get().submit(self);
        }
    }
}

/// If a worker is in the middle of an attempt, that worker drops whatever comes of it.
struct CancelOnDrop<T>(Arc<Job<T>>, ForkStamp);

impl<T> Drop for CancelOnDrop<T> {
    fn drop(&mut self) {
        if self.1.is_inherited() {
            // A worker of the parent may have been in the middle of it.
            return mem::forget(Arc::clone(&self.0));
        }
        let mut state = lock(&self.0.0);
        (state.is_cancelled, state.is_scheduled) = (true, true);
        let left = (state.outcome.take(), state.work.take(), state.task.take());
        drop(state);
        drop(left);
    }
}
