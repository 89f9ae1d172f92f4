//! An account tree that threads share: its lock, and the queue of requests that wait for room.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, TryLockError, Weak};
use std::time::Duration;

#[cfg(all(test, loom))]
use loom::sync::{Mutex, MutexGuard};
#[cfg(not(all(test, loom)))]
use std::sync::{Mutex, MutexGuard};

use memory_core_handles::internal::{Backoff, ForkStamp};
use memory_core_handles::{Deadline, Reclaim};

use super::account_tree::{AccountTree, Entry, Id, Role};
use super::wait::WaitQueue;

/// In a forked child, a lock that is held for this long belongs to a thread of the parent.
const ORPHANED_AFTER: Duration = Duration::from_secs(1);

/// One lock covers a whole tree, so a charge is all or nothing and there is no lock order to keep.
#[derive(Debug)]
struct SharedAccounts {
    tree: Mutex<AccountTree>,
    /// A request waits in the line of the account whose limit it does not fit.
    waiters: WaitQueue,
    stamp: ForkStamp,
    is_orphaned: AtomicBool,
}

/// An open account, closed on drop. Its owner keeps the account above it open.
#[derive(Debug)]
pub(super) struct Account {
    shared: Arc<SharedAccounts>,
    pub(super) id: Id,
}

impl Account {
    /// An account beneath `parent`, or the root of a new tree.
    pub(super) fn open(parent: Option<&Self>, name: String, role: Role, limit: u64) -> Self {
        let shared = parent.map_or_else(SharedAccounts::new, |parent| parent.shared.clone());
        let id = shared.lock().open(parent.map(|p| p.id), name, role, limit);
        Self { shared, id }
    }

    /// While the guard lives, do not run a user's code or drop an account: either may lock again.
    pub(super) fn tree(&self) -> MutexGuard<'_, AccountTree> {
        self.shared.lock()
    }

    pub(super) fn read<T>(&self, figure: impl FnOnce(&Entry) -> T) -> T {
        figure(self.tree().entry(self.id))
    }

    /// Changes the limit or the role, either of which may make room.
    pub(super) fn update(&self, change: impl FnOnce(&mut Entry)) {
        let Some(mut tree) = self.shared.lock_unless_orphaned() else {
            return;
        };
        let entry = tree.entry_mut(self.id);
        let before = (entry.limit, entry.role);
        change(entry);
        let has_changed = before != (entry.limit, entry.role);
        drop(tree);
        // A budget's role also decides how much of the resource it may use, so any line may gain.
        if has_changed && !self.waiters().is_empty() {
            self.waiters().wake_lines(&self.waiters().keys());
        }
    }

    pub(super) fn waiters(&self) -> &WaitQueue {
        &self.shared.waiters
    }

    pub(super) fn shares_tree_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Whether the tree belongs to the process from which this one was forked.
    pub(super) fn is_inherited(&self) -> bool {
        self.shared.stamp.is_inherited()
    }

    pub(super) fn subscribe(&self, holder: Weak<dyn Reclaim>) {
        self.make_room(|tree| {
            let subscribers = &mut tree.entry_mut(self.id).subscribers;
            subscribers.retain(|known| known.strong_count() > 0);
            if !subscribers.iter().any(|known| known.ptr_eq(&holder)) {
                subscribers.push(holder);
            }
        });
    }

    /// Charges it if nobody waits and there is room, and returns whether it did.
    pub(super) fn charge_at_once(&self, bytes: u64) -> bool {
        bytes == 0 || self.waiters().is_empty() && self.tree().try_charge(self.id, bytes)
    }

    pub(super) fn uncharge(&self, bytes: u64) {
        self.make_room(|tree| tree.uncharge(self.id, bytes));
    }

    /// Makes a change that may help the requests that wait under any limit above this account.
    fn make_room(&self, change: impl FnOnce(&mut AccountTree)) {
        let Some(mut tree) = self.shared.lock_unless_orphaned() else {
            return;
        };
        if self.waiters().is_empty() {
            return change(&mut tree);
        }
        let lines: Vec<Id> = tree.charged_path(self.id).collect();
        change(&mut tree);
        drop(tree);
        self.waiters().wake_lines(&lines);
    }
}

impl SharedAccounts {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            tree: Mutex::default(),
            waiters: WaitQueue::new(),
            stamp: ForkStamp::now(),
            is_orphaned: AtomicBool::new(false),
        })
    }

    /// A forked child must be able to drop what it inherited, even if a thread that it did not
    /// inherit held the lock.
    fn lock_unless_orphaned(&self) -> Option<MutexGuard<'_, AccountTree>> {
        if !self.stamp.is_inherited() {
            return Some(self.lock());
        }
        let (mut backoff, deadline) = (Backoff::new(), Deadline::from(ORPHANED_AFTER));
        loop {
            match self.tree.try_lock() {
                Ok(tree) => return Some(tree),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(_) if !self.is_orphaned.load(Relaxed) && backoff.pause(deadline) => {}
                Err(_) => {
                    self.is_orphaned.store(true, Relaxed);
                    return None;
                }
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, AccountTree> {
        self.tree.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.make_room(|tree| tree.close(self.id));
    }
}
