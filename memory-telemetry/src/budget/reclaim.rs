//! Asking the holders beneath an account to give memory back.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

#[cfg(all(test, loom))]
use loom::thread_local;

use memory_core_handles::internal::contain_panic;
use memory_core_handles::{Deadline, Reclaim};
use serde::Serialize;

use super::account::Account;
use super::account_tree::Id;
use super::wait;

/// The longest that one holder is given. It allows for a spill, and bounds the delay from a holder
/// that is stuck.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit on rounds that are past the deadline, or that leave as much missing as before because
/// other threads take what is freed or a holder reports more than it freed.
const MAX_STALLED_ROUNDS: u32 = 16;
/// How deeply reclaims may nest. Each level is a spill into a tier that is itself full.
const MAX_DEPTH: usize = 4;

#[cfg(not(all(test, loom)))]
thread_local!(static ACTIVE_RECLAIMS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });
#[cfg(all(test, loom))]
thread_local!(static ACTIVE_RECLAIMS: RefCell<Vec<usize>> = RefCell::new(Vec::new()));

/// The leases and wrapped backends of one name in one budget.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BudgetHolder {
    /// The name that they were given.
    pub name: String,
    /// The names of their budget and those around it, outermost first, as in `process/query 17`.
    pub budget: String,
    /// The bytes charged to them.
    pub held_bytes: u64,
    /// The part that they say is unused.
    pub idle_bytes: u64,
}

/// A copy of a holder's account, taken so that its subscribers can be called with no lock.
struct HolderState {
    id: Id,
    name: String,
    budget: String,
    held: u64,
    subscribers: Vec<Weak<dyn Reclaim>>,
}

/// Asks for memory until `need`, which gives an account and the bytes that it lacks, gives `None`,
/// or no holder makes progress. After `None`, `need` is not called again.
pub(super) fn until_met(
    requester: &Account,
    deadline: Option<Deadline>,
    mut need: impl FnMut() -> Option<(Id, u64)>,
) -> Option<()> {
    let (mut nearest, mut stalled_rounds) = (u64::MAX, 0);
    let (mut short, mut missing) = need()?;
    while stalled_rounds < MAX_STALLED_ROUNDS {
        let (asked_for, mut has_progressed) = (short, false);
        let holders = holder_states(requester, short);
        for (holder, top) in reclaim_order(&holders, requester.id) {
            // What a holder releases may only become idle in the ones beneath it, as when tiers
            // spill from a pool. Those are asked next, before anyone else gives up live data.
            for subscriber in holder.subscribers[..=top].iter().rev() {
                let freed = call_reclaim(requester, &holder.name, subscriber, missing, deadline);
                (short, missing) = need()?;
                has_progressed |= freed > 0;
                if freed == 0 {
                    break;
                }
            }
        }
        if !has_progressed && short == asked_for {
            break;
        }
        stalled_rounds +=
            u32::from(missing >= nearest || deadline.is_some_and(Deadline::has_passed));
        nearest = nearest.min(missing);
    }
    if stalled_rounds == MAX_STALLED_ROUNDS {
        wait::poll_again(wait::UPSTREAM_POLL);
    }
    Some(())
}

/// Asks every holder beneath `top` for what it says is idle, and for no more.
pub(super) fn idle_memory(top: &Account) {
    for holder in holder_states(top, top.id) {
        for subscriber in holder.subscribers.iter().rev() {
            let idle = idle_bytes(subscriber);
            if idle > 0 {
                call_reclaim(top, &holder.name, subscriber, idle, None);
            }
        }
    }
}

/// Who holds the memory beneath the account `top` in the tree of `account`, the largest first.
pub(super) fn holders(account: &Account, top: Id) -> Vec<BudgetHolder> {
    let mut by_name = BTreeMap::<(String, String), (u64, u64)>::new();
    for holder in holder_states(account, top) {
        let idle = holder.subscribers.iter().map(idle_bytes);
        let sums = by_name.entry((holder.name, holder.budget)).or_default();
        sums.0 += holder.held;
        // A subscriber may span several backends, and reports for all of them.
        sums.1 += idle.fold(0, u64::saturating_add).min(holder.held);
    }
    let holder = |((name, budget), (held_bytes, idle_bytes))| BudgetHolder {
        name,
        budget,
        held_bytes,
        idle_bytes,
    };
    let mut holders: Vec<_> = by_name.into_iter().map(holder).collect();
    holders.sort_by_key(|holder| Reverse(holder.held_bytes));
    holders
}

fn holder_states(account: &Account, top: Id) -> Vec<HolderState> {
    let Some(tree) = account.own_tree() else {
        return Vec::new();
    };
    let states = tree
        .holders(top)
        .into_iter()
        .map(|(id, entry)| HolderState {
            id,
            name: entry.name.clone(),
            budget: tree.budget_path(id),
            held: entry.held,
            subscribers: entry.subscribers.clone(),
        });
    states.collect()
}

/// The cheapest first: idle memory before live data, pools before the tiers above them, and other
/// holders before the requester, which is about to need its memory.
fn reclaim_order(holders: &[HolderState], requester: Id) -> Vec<(&HolderState, usize)> {
    let mut places: Vec<(&HolderState, usize)> = (holders.iter())
        .flat_map(|holder| (0..holder.subscribers.len()).map(move |layer| (holder, layer)))
        .collect();
    places.sort_by_cached_key(|&(holder, layer)| {
        let idle = idle_bytes(&holder.subscribers[layer]);
        (idle == 0, layer, holder.id == requester, Reverse(idle))
    });
    places
}

fn idle_bytes(subscriber: &Weak<dyn Reclaim>) -> u64 {
    subscriber.upgrade().map_or(0, |s| s.idle_bytes() as u64)
}

fn call_reclaim(
    requester: &Account,
    name: &str,
    subscriber: &Weak<dyn Reclaim>,
    bytes: u64,
    by: Option<Deadline>,
) -> usize {
    let Some(subscriber) = subscriber.upgrade() else {
        return 0;
    };
    let Some(_guard) = ReclaimGuard::begin(requester, Arc::as_ptr(&subscriber).addr()) else {
        return 0;
    };
    let deadline = by.unwrap_or(Deadline::NEVER).min(RECLAIM_TIMEOUT.into());
    let freed = wait::ask(
        &*subscriber,
        bytes.try_into().unwrap_or(usize::MAX),
        deadline,
    );
    if freed > 0 {
        contain_panic(|| tracing::debug!(holder = name, asked = bytes, freed, "reclaimed memory"));
    }
    freed
}

/// Marks a subscriber as being asked on this thread, until dropped, even by a panic.
struct ReclaimGuard<'a>(&'a Account);

impl<'a> ReclaimGuard<'a> {
    /// `None` if asking would recurse.
    fn begin(requester: &'a Account, subscriber: usize) -> Option<Self> {
        let begin = |asked: &RefCell<Vec<usize>>| {
            let mut asked = asked.borrow_mut();
            (asked.len() < MAX_DEPTH && !asked.contains(&subscriber)).then(|| {
                asked.push(subscriber);
                requester.tree().reclaims += 1;
                Self(requester)
            })
        };
        ACTIVE_RECLAIMS.try_with(begin).ok().flatten()
    }
}

impl Drop for ReclaimGuard<'_> {
    fn drop(&mut self) {
        ACTIVE_RECLAIMS.with(|asked| asked.borrow_mut().pop());
        self.0.tree().reclaims -= 1;
    }
}
