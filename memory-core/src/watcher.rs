//! The background thread that wakes awaiting tasks and outwaits abandoned work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use crate::internal::lock;
use crate::{Fence, Progress};

/// Looks at some work, and returns `true` when there is no more to do.
type Look = Box<dyn FnMut() -> bool + Send>;

struct Job {
    look: Look,
    since: Instant,
    longest_pause: Duration,
}

struct Inbox {
    jobs: Vec<Job>,
    /// The process in which the thread runs. A forked child inherits the value but no thread.
    running_in: Option<u32>,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox {
    jobs: Vec::new(),
    running_in: None,
});
static ARRIVAL: Condvar = Condvar::new();

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const IDLE_EXIT: Duration = Duration::from_secs(1);

/// Calls `then` on the background thread once `fence` has stopped, and otherwise never.
pub(crate) fn when_stopped(fence: Fence, then: impl FnOnce() + Send + 'static) {
    let mut then = Some(then);
    let look = move || fence.poll().has_stopped() && then.take().map(|then| then()).is_some();
    submit(Box::new(look), Duration::from_millis(250));
}

/// Wakes a task when a fence is no longer running. Dropping it cancels that.
pub(crate) struct Alarm(Arc<Mutex<Option<Waker>>>);

impl Alarm {
    pub(crate) fn new(fence: Fence, waker: &Waker) -> Self {
        let alarm = Self(Arc::new(Mutex::new(Some(waker.clone()))));
        let slot = Arc::downgrade(&alarm.0);
        let look = move || {
            let over = slot.strong_count() == 0 || !matches!(fence.poll(), Progress::Running);
            if over {
                ring(&slot);
            }
            over
        };
        if !submit(Box::new(look), Duration::from_millis(1)) {
            // With no thread to be had, the task has to poll.
            ring(&Arc::downgrade(&alarm.0));
        }
        alarm
    }

    pub(crate) fn is_pending(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub(crate) fn set_waker(&self, waker: &Waker) {
        let mut waker = waker.clone();
        if let Some(old) = &mut *lock(&self.0) {
            mem::swap(old, &mut waker);
        }
    }
}

fn ring(slot: &Weak<Mutex<Option<Waker>>>) {
    if let Some(waker) = slot.upgrade().and_then(|slot| lock(&slot).take()) {
        waker.wake();
    }
}

/// Returns whether a thread is there to do the job. If not, it waits for the next submission.
fn submit(look: Look, longest_pause: Duration) -> bool {
    let this_process = process::id();
    let mut inbox = lock(&INBOX);
    inbox.jobs.push(Job {
        look,
        since: Instant::now(),
        longest_pause,
    });
    if inbox.running_in != Some(this_process) {
        let spawned = thread::Builder::new()
            .name("memory-watcher".into())
            .spawn(run);
        inbox.running_in = spawned.is_ok().then_some(this_process);
    }
    ARRIVAL.notify_one();
    inbox.running_in.is_some()
}

fn run() {
    let mut jobs: Vec<Job> = Vec::new();
    loop {
        // A panic in a user's destructor or waker must not strand the other jobs.
        jobs.retain_mut(|job| !catch_unwind(AssertUnwindSafe(&mut job.look)).unwrap_or(true));
        // Pausing for a share of the youngest job's age bounds the delay that polling adds.
        let pauses = jobs
            .iter()
            .map(|job| (job.since.elapsed() / 8).clamp(SHORTEST_PAUSE, job.longest_pause));
        let pause = pauses.min().unwrap_or(IDLE_EXIT);
        let (mut inbox, _) = ARRIVAL
            .wait_timeout_while(lock(&INBOX), pause, |inbox| inbox.jobs.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        jobs.append(&mut inbox.jobs);
        if jobs.is_empty() {
            inbox.running_in = None;
            return;
        }
    }
}
