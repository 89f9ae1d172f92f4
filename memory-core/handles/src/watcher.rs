//! Acting when a fence ends: waking a task, starting dependent work, or freeing buffers.
//!
//! A signal that can take a waker reports its own end. Background threads poll the others.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use crate::internal::{ForkStamp, PerProcess, lock};
use crate::{Error, Fence, Progress, Result};

/// Looks at some work, and returns `true` when there is no more to do.
type Check = Box<dyn FnMut() -> bool + Send>;

struct Job {
    check: Check,
    since: Instant,
}

#[derive(Default)]
struct Inbox {
    jobs: Vec<Job>,
    has_thread: bool,
}

/// A thread that is started on demand, and exits when it has been idle for a while.
struct Watcher {
    name: &'static str,
    longest_pause: Duration,
    /// The jobs that the thread has not taken yet, and the signal that there are some.
    inbox: PerProcess<(Mutex<Inbox>, Condvar)>,
}

static WAKING: Watcher = Watcher::new("memory-waker", Duration::from_millis(1));
/// Kept apart, since a buffer's destructor may wait for a stream, and so for a sleeping task.
static RELEASING: Watcher = Watcher::new("memory-reaper", Duration::from_millis(250));

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const IDLE_EXIT: Duration = Duration::from_secs(1);

/// Calls `then` on a background thread once `fence` has stopped, and otherwise never.
pub(crate) fn when_stopped(fence: Fence, then: impl FnOnce() + Send + 'static) {
    let (mut then, watched) = (Some(then), fence.clone());
    let check = move || watched.poll().has_stopped() && then.take().map(|then| then()).is_some();
    let waker = Waker::from(Arc::new(Release(Mutex::new(Some(Box::new(check))))));
    if !fence.wake_when_ended(&waker) || !is_running(&fence) {
        waker.wake();
    }
}

/// Passes a job to the releasing thread when it is woken. A destructor may block, so it cannot run
/// in the waker.
struct Release(Mutex<Option<Check>>);

impl Wake for Release {
    fn wake(self: Arc<Self>) {
        let check = lock(&self.0).take();
        if let Some(check) = check {
            // With no thread to be had, the job stays queued until the next one is submitted.
            let _ = RELEASING.submit(check);
        }
    }
}

/// Calls `then` with the outcome of `fence`, on the thread that polls awaited fences, so `then`
/// must not block. If that thread cannot be started, it is called at once with that error.
pub fn when_ended(fence: Fence, then: impl FnOnce(Result<()>) + Send + 'static) {
    let then = Arc::new(Mutex::new(Some(then)));
    let call_once = move |outcome| {
        let then = lock(&then).take();
        if let Some(then) = then {
            then(outcome);
        }
    };
    let on_end = call_once.clone();
    let check = move || match fence.poll() {
        Progress::Running => false,
        progress => {
            on_end(progress.into_result());
            true
        }
    };
    if let Err(cause) = WAKING.submit(Box::new(check)) {
        call_once(Err(Error::from_io("start a thread", WAKING.name, &cause)));
    }
}

/// Wakes each of `wakers` for a signal that has ended. One that panics harms neither the others
/// nor the calling thread, which has other work to finish.
pub fn wake_all(wakers: Vec<Waker>) {
    for waker in wakers {
        contain_panic(|| waker.wake());
    }
}

fn is_running(fence: &Fence) -> bool {
    matches!(fence.poll(), Progress::Running)
}

/// Wakes a task when a fence may no longer be running. Dropping it cancels that.
///
/// Signals are given this and not the task's own waker, so that they hold one waker however often
/// the task is polled, and do not keep a cancelled task alive.
#[derive(Default)]
pub(crate) struct WakeUp {
    task: Arc<Task>,
    is_arranged: bool,
    process: ForkStamp,
}

#[derive(Default)]
struct Task(Mutex<Option<Waker>>);

impl Task {
    /// Returns the old waker, which must not be dropped under the lock.
    fn replace(&self, waker: Option<Waker>) -> Option<Waker> {
        mem::replace(&mut lock(&self.0), waker)
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.replace(None).into_iter().for_each(Waker::wake);
    }
}

impl WakeUp {
    /// Makes `waker` the one to wake. The caller then polls `fence`, which may have ended already.
    pub(crate) fn arrange(&mut self, fence: &Fence, waker: &Waker) {
        if self.process.is_inherited() {
            *self = Self::default();
        }
        self.task.replace(Some(waker.clone()));
        if self.is_arranged {
            return;
        }
        let waker = Waker::from(Arc::clone(&self.task));
        self.is_arranged = fence.wake_when_ended(&waker) || self.poll_in_background(fence);
        if !self.is_arranged {
            // With no thread to be had, the task has to poll.
            waker.wake();
        }
    }

    fn poll_in_background(&self, fence: &Fence) -> bool {
        let (task, fence) = (Arc::downgrade(&self.task), fence.clone());
        let check = move || {
            let over = task.strong_count() == 0 || !is_running(&fence);
            if over && let Some(task) = task.upgrade() {
                task.wake();
            }
            over
        };
        WAKING.submit(Box::new(check)).is_ok()
    }
}

impl Drop for WakeUp {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            self.task.replace(None);
        }
    }
}

impl Watcher {
    const fn new(name: &'static str, longest_pause: Duration) -> Self {
        Self {
            name,
            longest_pause,
            inbox: PerProcess::new(),
        }
    }

    /// Fails if no thread is there to do the job, which then waits for the next submission.
    fn submit(&'static self, check: Check) -> io::Result<()> {
        let (inbox, arrival) = self.inbox.get_or_default();
        let mut inbox = lock(inbox);
        inbox.jobs.push(Job {
            check,
            since: Instant::now(),
        });
        if !inbox.has_thread {
            let thread = thread::Builder::new().name(self.name.into());
            thread.spawn(|| self.run())?;
            inbox.has_thread = true;
        }
        arrival.notify_one();
        Ok(())
    }

    fn run(&self) {
        let (inbox, arrival) = self.inbox.get_or_default();
        let mut jobs: Vec<Job> = Vec::new();
        loop {
            jobs.retain_mut(|job| contain_panic(&mut job.check) == Some(false));
            // Pausing for a share of the youngest job's age bounds the delay that polling adds.
            let youngest = jobs.iter().map(|job| job.since.elapsed()).min();
            let pause = youngest.map_or(IDLE_EXIT, |age| {
                (age / 8).clamp(SHORTEST_PAUSE, self.longest_pause)
            });
            let (mut inbox, _) = arrival
                .wait_timeout_while(lock(inbox), pause, |inbox| inbox.jobs.is_empty())
                .unwrap_or_else(PoisonError::into_inner);
            jobs.append(&mut inbox.jobs);
            if jobs.is_empty() {
                inbox.has_thread = false;
                return;
            }
        }
    }
}

/// A panic in a user's destructor or waker must not strand the other jobs, and nor must one in the
/// destructor of that panic's payload.
fn contain_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    let dispose = |payload| {
        catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(mem::forget);
    };
    catch_unwind(AssertUnwindSafe(call)).map_err(dispose).ok()
}
