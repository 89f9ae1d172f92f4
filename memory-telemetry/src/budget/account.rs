//! A ledger shared between threads: charging, waiting for room and waking those who wait.

use std::sync::{Arc, PoisonError, Weak};
use std::time::Duration;

#[cfg(loom)]
use loom::sync::{Condvar, Mutex, MutexGuard};
#[cfg(not(loom))]
use std::sync::{Condvar, Mutex, MutexGuard};

use memory_core::{Deadline, Reclaim};

use super::book::{Book, Entry, Id, Role, Shortage};
use super::reclaim;

/// A release wakes a waiter at once. Memory that falls idle inside a pool tells nobody, so a waiter
/// also asks again after a pause that doubles between these two.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(32);

/// One lock covers a whole tree, so a charge is all or nothing and there is no lock order to keep.
#[derive(Debug, Default)]
struct Ledger {
    book: Mutex<Book>,
    has_room: Condvar,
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
        let ledger = parent.map_or_else(Arc::default, |parent| parent.ledger.clone());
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
        let mut pause = FIRST_PAUSE;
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
            if shortage.is_hopeless || left.is_zero() {
                return Err(shortage);
            }
            book.waiters += 1;
            let woken = self.ledger.has_room.wait_timeout(book, left.min(pause));
            woken.unwrap_or_else(PoisonError::into_inner).0.waiters -= 1;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn make_room(&self, change: impl FnOnce(&mut Book)) {
        let mut book = self.book();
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
    fn lock(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.make_room(|book| book.close(self.id));
    }
}
