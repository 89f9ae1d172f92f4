//! The background threads that all futures and tiers of a process share, and their timers.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{mem, thread};

use memory_core_contract::internal::{ForkStamp, PerProcess, lock};
use memory_core_contract::{Deadline, Error};

/// More than one, so that a holder which spills to a slow disk does not delay unrelated requests.
const MOST_QUEUED_AT_ONCE: usize = 4;
/// Only work that must not wait for any other starts a thread beyond these.
const USUAL_THREADS: usize = 8;
const IDLE_EXIT: Duration = Duration::from_secs(1);

/// Work for a background thread.
pub trait Task: Send + Sync {
    /// It may block.
    fn run(self: Arc<Self>);

    /// There is no thread to run it.
    fn fail(&self, error: Error);
}

#[derive(Default)]
struct State {
    queued: VecDeque<Arc<dyn Task>>,
    /// Tasks for each of which there is a thread.
    starting: VecDeque<Arc<dyn Task>>,
    timers: BTreeMap<(Instant, u64), Waker>,
    last_timer: u64,
    threads: usize,
    /// The threads that are inside a task, and those of them whose task was queued.
    busy: usize,
    busy_with_queued: usize,
}

impl State {
    /// The threads that should be free now: one for each task that may run, and one for the timers.
    fn wanted(&self) -> usize {
        let queued = (self.queued.len()).min(MOST_QUEUED_AT_ONCE - self.busy_with_queued);
        queued + self.starting.len() + usize::from(!self.timers.is_empty())
    }

    /// The next task, and whether it was queued.
    fn next_task(&mut self) -> Option<(Arc<dyn Task>, bool)> {
        let may_dequeue = self.busy_with_queued < MOST_QUEUED_AT_ONCE;
        let started = self.starting.pop_front().map(|task| (task, false));
        started.or_else(|| Some((self.queued.pop_front_if(|_| may_dequeue)?, true)))
    }
}

/// Threads that start on demand and end when idle.
#[derive(Default)]
pub struct Workers {
    stamp: ForkStamp,
    state: Mutex<State>,
    arrival: Condvar,
}

/// Dropping it cancels the wake-up.
pub struct Timer(&'static Workers, (Instant, u64));

impl Drop for Timer {
    fn drop(&mut self) {
        if !self.0.stamp.is_inherited() {
            let _waker = lock(&self.0.state).timers.remove(&self.1);
        }
    }
}

impl Workers {
    /// This process's workers. A forked child makes its own, and never touches its parent's lock.
    pub fn get() -> &'static Self {
        static WORKERS: PerProcess<Workers> = PerProcess::new();
        WORKERS.get_or_default()
    }

    /// Runs `task` once the few tasks that are ahead of it have ended.
    pub(super) fn submit(&'static self, task: Arc<dyn Task>) {
        let mut state = lock(&self.state);
        state.queued.push_back(task);
        self.call_a_thread(state);
    }

    /// Runs `task` at once if the usual threads suffice or it `is_essential`, and says whether.
    pub fn start(&'static self, task: Arc<dyn Task>, is_essential: bool) -> bool {
        let mut state = lock(&self.state);
        let starts = is_essential || state.busy + state.starting.len() < USUAL_THREADS;
        if starts {
            state.starting.push_back(task);
            self.call_a_thread(state);
        }
        starts
    }

    /// Wakes `waker` at `time`, unless that is never.
    pub fn wake_at(&'static self, time: Deadline, waker: Waker) -> Option<Timer> {
        let time = Instant::now().checked_add(time.remaining()?)?;
        let mut state = lock(&self.state);
        state.last_timer += 1;
        let key = (time, state.last_timer);
        state.timers.insert(key, waker);
        if state.timers.keys().next() == Some(&key) {
            self.call_a_thread(state);
        }
        Some(Timer(self, key))
    }

    /// Has a thread that is not busy look for work, and starts one if need be.
    fn call_a_thread(&'static self, mut state: MutexGuard<'_, State>) {
        if state.threads - state.busy >= state.wanted() {
            drop(state);
            return self.arrival.notify_one();
        }
        state.threads += 1;
        drop(state);
        let builder = thread::Builder::new().name("memory-worker".into());
        if let Err(cause) = builder.spawn(|| self.work()) {
            let mut state = lock(&self.state);
            state.threads -= 1;
            if state.threads == 0 {
                let mut stranded = mem::take(&mut state.queued);
                stranded.append(&mut state.starting);
                drop(state);
                let error = Error::from_io("wait for memory", "start a thread", &cause);
                stranded.iter().for_each(|task| task.fail(error.clone()));
            }
        }
    }

    fn work(&'static self) {
        let mut state = lock(&self.state);
        let mut idle_since = Instant::now();
        loop {
            let now = Instant::now();
            let next_timer = state.timers.first_key_value().map(|(key, _)| key.0);
            if next_timer.is_some_and(|time| time <= now) {
                let due = state.timers.pop_first();
                drop(state);
                contain_panic(|| due.into_iter().for_each(|(_, waker)| waker.wake()));
                state = lock(&self.state);
            } else if let Some((task, was_queued)) = state.next_task() {
                state.busy += 1;
                state.busy_with_queued += usize::from(was_queued);
                // The task may block, so another thread sees to whatever else there is.
                if state.wanted() == 0 {
                    drop(state);
                } else {
                    self.call_a_thread(state);
                }
                contain_panic(|| task.run());
                (state, idle_since) = (lock(&self.state), Instant::now());
                state.busy -= 1;
                state.busy_with_queued -= usize::from(was_queued);
            } else {
                let is_needed = next_timer.is_some() && state.threads - state.busy == 1;
                let is_extra = state.threads > USUAL_THREADS;
                if !is_needed && (is_extra || now - idle_since >= IDLE_EXIT) {
                    state.threads -= 1;
                    // This may be the only thread that has seen the next timer.
                    return self.arrival.notify_one();
                }
                let pause = next_timer.map_or(IDLE_EXIT, |time| IDLE_EXIT.min(time - now));
                let woken = self.arrival.wait_timeout(state, pause);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

/// A panic in a user's waker or destructor must not end a thread on which other tasks count. This
/// file has its own copy, because the budgets' loom models compile it outside this crate.
fn contain_panic(call: impl FnOnce()) {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(mem::forget);
}
