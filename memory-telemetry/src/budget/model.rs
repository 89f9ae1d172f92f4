//! Budgets under every interleaving: `RUSTFLAGS="--cfg loom" cargo test --lib model`.
//!
//! In `loom` a timed wait never times out, so a lost wake-up shows as a deadlock and is not hidden
//! by the waiter's next attempt.

use std::sync::{Arc, OnceLock, Weak};

use loom::sync::atomic::{AtomicU64, Ordering::SeqCst};
use loom::thread;
use memory_core_handles::{Deadline, Reclaim};

use crate::{Budget, Lease, MemoryBudget, MemoryResource};

/// Tests run side by side, so each names a resource, and with it an account, of its own.
fn budget(resource: &str, capacity: u64) -> Budget {
    let resource = MemoryResource::adaptive_device(resource, "").with_capacity(capacity, None);
    Budget::new(&resource, MemoryBudget::Bytes(capacity)).unwrap()
}

fn model(scenario: fn()) {
    model_with(3, scenario);
}

fn model_with(preemptions: usize, scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(scenario);
}

/// Gives up its lease when asked, after leasing as much from `lower` if it has one.
struct Spiller {
    lease: Lease,
    lower: OnceLock<Lease>,
}

impl Spiller {
    fn holding(budget: &Budget, bytes: u64) -> Arc<Self> {
        let spiller = Arc::new(Self {
            lease: budget.lease("spiller", bytes).unwrap(),
            lower: OnceLock::new(),
        });
        let holder: Weak<Self> = Arc::downgrade(&spiller);
        spiller.lease.subscribe(holder);
        spiller
    }
}

impl Reclaim for Spiller {
    fn reclaim(&self, _bytes: usize, _deadline: Deadline) -> usize {
        let bytes = self.lease.bytes();
        let spilled = (self.lower.get()).map(|lower| lower.grow_until(bytes, Deadline::NEVER));
        if matches!(spilled, Some(Err(_))) {
            return 0;
        }
        self.lease.shrink(bytes);
        bytes as usize
    }

    fn idle_bytes(&self) -> usize {
        0
    }
}

#[test]
fn waiters_take_turns_and_never_exceed_the_budget() {
    model(|| {
        let budget = budget("turns", 3);
        let in_use = Arc::new(AtomicU64::new(0));
        let take_a_turn = {
            let budget = budget.clone();
            move || {
                let _lease = budget.lease_until("turn", 2, Deadline::NEVER).unwrap();
                assert!(in_use.fetch_add(2, SeqCst) + 2 <= 3);
                in_use.fetch_sub(2, SeqCst);
            }
        };
        let others = [(); 2].map(|()| thread::spawn(take_a_turn.clone()));
        take_a_turn();
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!((budget.held_bytes(), budget.peak_bytes()), (0, 2));
    });
}

#[test]
fn one_release_wakes_every_waiter_that_fits() {
    model(|| {
        let outer = budget("wake-all", 2);
        let blocker = outer.lease("blocker", 2).unwrap();
        let waiters = [(); 2].map(|()| {
            let inner = outer.nested("inner", MemoryBudget::Bytes(1));
            thread::spawn(move || inner.lease_until("waiter", 1, Deadline::NEVER).unwrap())
        });
        blocker.shrink(2);
        let _leases = waiters.map(|waiter| waiter.join().unwrap());
        assert_eq!(outer.held_bytes(), 2);
    });
}

#[test]
fn a_release_in_one_budget_wakes_a_waiter_in_another_on_the_same_resource() {
    model(|| {
        let (first, second) = (budget("shared", 2), budget("shared", 2));
        let blocker = first.lease("blocker", 2).unwrap();
        let waiter = thread::spawn(move || second.lease_until("waiter", 1, Deadline::NEVER));
        drop(blocker);
        assert_eq!(waiter.join().unwrap().unwrap().bytes(), 1);
    });
}

#[test]
fn a_waiter_that_moves_from_an_inner_line_to_an_outer_one_misses_no_release() {
    model(|| {
        let outer = budget("moves", 2);
        let inner = outer.nested("inner", MemoryBudget::Bytes(2));
        let blockers = [&inner, &outer].map(|budget| budget.lease("blocker", 1).unwrap());
        let waiter = thread::spawn(move || inner.lease_until("waiter", 2, Deadline::NEVER));
        drop(blockers);
        assert_eq!(waiter.join().unwrap().unwrap().bytes(), 2);
    });
}

#[test]
fn a_holder_may_be_dropped_while_it_is_asked() {
    model(|| {
        let budget = budget("dropped", 2);
        let spiller = Spiller::holding(&budget, 2);
        let dropper = thread::spawn(move || drop(spiller));
        let _lease = budget.lease_until("asker", 2, Deadline::NEVER).unwrap();
        dropper.join().unwrap();
        assert_eq!(budget.held_bytes(), 2);
    });
}

#[test]
fn holders_that_spill_into_each_others_full_budgets_do_not_deadlock() {
    // Four requests are in flight, and a third preemption takes over a minute.
    model_with(2, || {
        let budgets = [budget("east", 1), budget("west", 1)];
        let spillers = budgets.each_ref().map(|budget| Spiller::holding(budget, 1));
        for (spiller, other) in spillers.iter().zip(budgets.iter().rev()) {
            spiller.lower.set(other.lease("lower", 0).unwrap()).unwrap();
        }
        let [east, west] = budgets;
        let other = thread::spawn(move || west.lease_until("asker", 1, Deadline::NOW).is_err());
        assert!(east.lease_until("asker", 1, Deadline::NOW).is_err());
        assert!(other.join().unwrap());
    });
}
