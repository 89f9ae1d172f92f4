//! An account tree that threads share: its lock, and the queue of requests that wait for room.

use std::sync::{Arc, PoisonError, Weak};

#[cfg(all(test, loom))]
use loom::sync::{Mutex, MutexGuard};
#[cfg(not(all(test, loom)))]
use std::sync::{Mutex, MutexGuard};

use memory_core_handles::internal::ForkStamp;
use memory_core_handles::{Reclaim, Result};

use super::account_tree::{AccountTree, Entry, Id, Role};
use super::wait::WaitQueue;

/// One lock covers a whole tree, so a charge is all or nothing and there is no lock order to keep.
#[derive(Debug)]
struct SharedAccounts {
    tree: Mutex<AccountTree>,
    /// A request waits in the line of the account whose limit it does not fit.
    waiters: WaitQueue,
    stamp: ForkStamp,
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
        let open = |mut tree: MutexGuard<'_, AccountTree>| {
            tree.open(parent.map(|p| p.id), name, role, limit)
        };
        // A forked child never looks at an inherited tree, so there the id means nothing.
        let id = shared.own_tree().map_or(0, open);
        Self { shared, id }
    }

    /// While the guard lives, do not run a user's code or drop an account: either may lock again.
    ///
    /// It is `None` in a forked child, which may have inherited the lock.
    pub(super) fn own_tree(&self) -> Option<MutexGuard<'_, AccountTree>> {
        self.shared.own_tree()
    }

    /// [`own_tree`](Self::own_tree), for a caller that has passed [`check`](Self::check).
    pub(super) fn tree(&self) -> MutexGuard<'_, AccountTree> {
        self.shared.lock()
    }

    /// Fails in a forked child.
    pub(super) fn check(&self, operation: &'static str) -> Result<()> {
        self.shared.stamp.check(operation)
    }

    pub(super) fn read<T: Default>(&self, figure: impl FnOnce(&Entry) -> T) -> T {
        let read = self.own_tree().map(|tree| figure(tree.entry(self.id)));
        read.unwrap_or_default()
    }

    /// Changes the limit or the role, either of which may make room.
    pub(super) fn update(&self, change: impl FnOnce(&mut Entry)) {
        let Some(mut tree) = self.own_tree() else {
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
        let Some(mut tree) = self.own_tree() else {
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
        })
    }

    fn own_tree(&self) -> Option<MutexGuard<'_, AccountTree>> {
        (!self.stamp.is_inherited()).then(|| self.lock())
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
