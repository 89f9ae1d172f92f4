//! A ledger shared between threads: charging, waiting for room and waking those who wait.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, TryLockError, Weak};
use std::time::Duration;

#[cfg(all(test, loom))]
use loom::sync::{Condvar, Mutex, MutexGuard};
#[cfg(not(all(test, loom)))]
use std::{
    sync::{Condvar, Mutex, MutexGuard},
    thread::sleep,
};

use memory_core::internal::Backoff;
use memory_core::{Deadline, Reclaim};
use memory_os::ForkStamp;

use super::book::{Book, Entry, Id, Role, Shortage};
use super::reclaim;

/// A release wakes a waiter at once. Memory that falls idle inside a pool tells nobody, so a waiter
/// also asks again after a pause that doubles between these two.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(32);
/// How many pauses, about an eighth of a second in all, a request with no deadline gives to
/// reclaims that other threads have begun.
const COURTESY_PAUSES: u32 = 8;
/// In a forked child, a lock that is held for this long has lost its thread.
const ORPHANED_AFTER: Duration = Duration::from_secs(1);

#[cfg(all(test, loom))]
fn sleep(_: Duration) {
    loom::thread::yield_now();
}

/// One lock covers a whole tree, so a charge is all or nothing and there is no lock order to keep.
#[derive(Debug)]
struct Ledger {
    book: Mutex<Book>,
    has_room: Condvar,
    made: ForkStamp,
    is_orphaned: AtomicBool,
}

/// An open account, closed on drop. Its owner keeps the account above it open.
#[derive(Debug)]
pub(super) struct Account {
    ledger: Arc<Ledger>,
    pub(super) id: Id,
}

/// What a holder asks of its ledger.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    pub(super) bytes: u64,
    /// What the holder has and cannot release while it waits.
    pub(super) kept: u64,
    pub(super) deadline: Option<Deadline>,
}

impl Account {
    /// An account beneath `parent`, or the root of a new ledger.
    pub(super) fn open(parent: Option<&Self>, name: String, role: Role, limit: u64) -> Self {
        let ledger = parent.map_or_else(Ledger::new, |parent| parent.ledger.clone());
        let id = ledger.lock().open(parent.map(|p| p.id), name, role, limit);
        Self { ledger, id }
    }

    /// No code of a user's may run, and no account be dropped, while the guard lives.
    pub(super) fn book(&self) -> MutexGuard<'_, Book> {
        self.ledger.lock()
    }

    pub(super) fn read<T>(&self, figure: impl FnOnce(&Entry) -> T) -> T {
        figure(self.book().entry(self.id))
    }

    /// Changes the limit or the role, either of which may make room.
    pub(super) fn amend(&self, change: impl FnOnce(&mut Entry)) {
        self.make_room(|book| change(book.entry_mut(self.id)));
    }

    /// Whether the ledger is that of the process from which this one was forked.
    pub(super) fn is_inherited(&self) -> bool {
        self.ledger.made.is_inherited()
    }

    pub(super) fn subscribe(&self, holder: Weak<dyn Reclaim>) {
        let mut book = self.book();
        let subscribers = &mut book.entry_mut(self.id).subscribers;
        subscribers.retain(|known| known.strong_count() > 0);
        if !subscribers.iter().any(|known| known.ptr_eq(&holder)) {
            subscribers.push(holder);
        }
    }

    pub(super) fn credit(&self, bytes: u64) {
        self.make_room(|book| book.credit(self.id, bytes));
    }

    /// Charges at once if there is room; otherwise asks for reclaim and then waits. `observe` is
    /// called when a resource's capacity, which may be out of date, is what stands in the way.
    pub(super) fn charge(&self, charge: Charge, observe: impl Fn()) -> Result<(), Shortage> {
        let attempt = |book: &mut Book| book.charge(self.id, charge.bytes, charge.kept);
        let Err(mut shortage) = attempt(&mut self.book()) else {
            return Ok(());
        };
        // Inside a reclaim, the request that would free the memory may be the one further up this
        // very stack.
        let deadline = charge.deadline.filter(|_| !reclaim::is_running());
        let is_patient = charge.deadline.is_none() && !reclaim::is_running();
        let (mut pause, mut pauses) = (FIRST_PAUSE, 0);
        loop {
            if shortage.is_resource {
                observe();
            }
            let mut is_charged = false;
            reclaim::until_met(self, charge.deadline, || {
                let outcome = attempt(&mut self.book());
                is_charged = outcome.is_ok();
                let shortage = outcome.err().filter(|shortage| !shortage.is_hopeless)?;
                Some((shortage.account, shortage.missing))
            });
            if is_charged {
                return Ok(());
            }

            // The lock is held from the last look until the wait, so no release falls between.
            let mut book = self.book();
            shortage = match attempt(&mut book) {
                Ok(()) => return Ok(()),
                Err(shortage) => shortage,
            };
            let left = deadline.map_or(Duration::ZERO, |d| d.remaining().unwrap_or(pause));
            if shortage.is_hopeless {
                return Err(shortage);
            } else if !left.is_zero() {
                book.waiters += 1;
                let woken = self.ledger.has_room.wait_timeout(book, left.min(pause));
                woken.unwrap_or_else(PoisonError::into_inner).0.waiters -= 1;
            } else if is_patient && book.reclaims > 0 && pauses < COURTESY_PAUSES {
                // Memory that another thread is reclaiming is no longer idle, and not yet free.
                drop(book);
                sleep(pause);
                pauses += 1;
            } else {
                return Err(shortage);
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn make_room(&self, change: impl FnOnce(&mut Book)) {
        let Some(mut book) = self.ledger.lock_unless_orphaned() else {
            return;
        };
        change(&mut book);
        let is_awaited = book.waiters > 0;
        drop(book);
        if is_awaited {
            // Waiters want different amounts under different limits, so any may be the one to fit.
            self.ledger.has_room.notify_all();
        }
    }
}

impl Ledger {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            book: Mutex::default(),
            has_room: Condvar::new(),
            made: ForkStamp::now(),
            is_orphaned: AtomicBool::new(false),
        })
    }

    /// A forked child must be able to drop what it inherited, even if a thread that it did not
    /// inherit held the lock.
    fn lock_unless_orphaned(&self) -> Option<MutexGuard<'_, Book>> {
        if !self.made.is_inherited() {
            return Some(self.lock());
        }
        let (mut backoff, deadline) = (Backoff::new(), Deadline::from(ORPHANED_AFTER));
        loop {
            match self.book.try_lock() {
                Ok(book) => return Some(book),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(_) if !self.is_orphaned.load(Relaxed) && backoff.pause(deadline) => {}
                Err(_) => {
                    self.is_orphaned.store(true, Relaxed);
                    return None;
                }
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.make_room(|book| book.close(self.id));
    }
}
