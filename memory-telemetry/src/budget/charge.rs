//! Charging an account: at once, or in its turn and after a reclaim.

#[cfg(not(all(test, loom)))]
use std::thread::sleep;
use std::time::Duration;

use memory_core_handles::Deadline;

use super::account::Account;
use super::account_tree::Shortage;
use super::{reclaim, wait};

/// A request with no deadline waits for reclaims that other threads have begun. It pauses this many
/// times, about an eighth of a second in all, for a time that doubles between the two bounds.
const MAX_RECLAIM_PAUSES: u32 = 8;
const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(32);

#[cfg(all(test, loom))]
fn sleep(_: Duration) {
    loom::thread::yield_now();
}

/// A request to add bytes to an account.
#[derive(Clone, Copy, Debug)]
pub(super) struct Charge {
    pub(super) bytes: u64,
    /// What the holder has and cannot release while it waits.
    pub(super) kept: u64,
    pub(super) deadline: Option<Deadline>,
}

impl Charge {
    fn apply(self, account: &Account) -> Result<(), Shortage> {
        account.tree().charge(account.id, self.bytes, self.kept)
    }

    /// Charges if it is the request's turn and there is room, or holders make some. `observe` is
    /// called when a resource's capacity, which may be out of date, refused the charge.
    pub(super) fn attempt(self, account: &Account, observe: impl Fn()) -> Result<(), Shortage> {
        self.check_turn(account)?;
        let join = |shortage: &Shortage| {
            if !shortage.can_never_fit {
                account.waiters().join(shortage.account, self.bytes);
            }
        };
        let waits_for_reclaims = self.deadline.is_none() && !wait::is_reclaiming();
        let mut pauses = (0..MAX_RECLAIM_PAUSES).map(|n| (MIN_PAUSE * (1 << n)).min(MAX_PAUSE));
        loop {
            let Err(shortage) = self.apply(account) else {
                return Ok(());
            };
            // From here on, later requests cannot take what the holders give back.
            join(&shortage);
            if !wait::may_block() {
                return Err(shortage);
            } else if shortage.is_resource {
                observe();
                // Other processes free memory without a word.
                wait::poll_again(wait::UPSTREAM_POLL);
            }
            let mut is_charged = false;
            reclaim::until_met(account, self.deadline, || {
                let outcome = self.apply(account);
                is_charged = outcome.is_ok();
                let shortage = outcome.err().filter(|shortage| !shortage.can_never_fit)?;
                Some((shortage.account, shortage.missing))
            });
            if is_charged {
                return Ok(());
            }
            let mut tree = account.tree();
            let Err(shortage) = tree.charge(account.id, self.bytes, self.kept) else {
                return Ok(());
            };
            // Memory that another thread is reclaiming is no longer idle, and not yet free.
            let may_come = waits_for_reclaims && tree.reclaims > 0 && !shortage.can_never_fit;
            drop(tree);
            match pauses.next().filter(|_| may_come) {
                Some(pause) => sleep(pause),
                None => {
                    join(&shortage);
                    return Err(shortage);
                }
            }
        }
    }

    /// Fails if an earlier request waits under one of this charge's limits.
    fn check_turn(self, account: &Account) -> Result<(), Shortage> {
        if account.waiters().is_empty() {
            return Ok(());
        }
        let tree = account.tree();
        let limits: Vec<Shortage> = tree.shortages(account.id, self.bytes, self.kept).collect();
        drop(tree);
        if limits.iter().any(|limit| limit.can_never_fit) {
            return Ok(());
        }
        let admits = |it: &Shortage| {
            (account.waiters()).admits(it.account, self.bytes, it.limit.saturating_sub(it.held))
        };
        match limits.into_iter().find(|limit| !admits(limit)) {
            Some(limit) => Err(Shortage {
                is_queued: true,
                ..limit
            }),
            None => Ok(()),
        }
    }
}
