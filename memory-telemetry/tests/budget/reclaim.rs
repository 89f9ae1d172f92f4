//! Who is asked to give way, in what order, and what a holder may do while it is asked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread;

use memory_core::Deadline;
use memory_telemetry::{Budget, MemoryBudget};

use crate::rig::{AGES, Holder, budget, eventually, resource};

/// Tiers over `pool`: what they spill falls idle in it, and stays charged until it trims.
fn tiers_over(pool: &Arc<Holder>, batch: usize) -> Arc<Holder> {
    let beneath = pool.clone();
    let tiers = Holder::new(pool.lease.budget(), "tiers", 0, move |_, wanted| {
        let live = beneath.lease.bytes() as usize - beneath.idle.load(SeqCst);
        let spilled = wanted.min(batch).min(live);
        beneath.idle.fetch_add(spilled, SeqCst);
        spilled
    });
    let subscriber: Weak<Holder> = Arc::downgrade(&tiers);
    pool.lease.subscribe(subscriber);
    tiers
}

#[test]
fn an_idle_holder_in_another_budget_gives_up_just_what_is_missing() {
    let resource = resource(100);
    let [first, second] = [(); 2].map(|()| Budget::new(&resource, "100".parse().unwrap()).unwrap());
    let pool = Holder::pool(&first, "pool", 90, 80);
    let _lease = second.lease("large", 60).unwrap();
    assert_eq!(pool.lease.bytes(), 40);
}

#[test]
fn holders_outside_the_limit_that_was_hit_are_left_alone() {
    let outer = budget(100);
    let inner = outer.nested("inner", MemoryBudget::Bytes(20));
    let outsider = Holder::pool(&outer, "outsider", 50, 50);
    let _insider = inner.lease("insider", 20).unwrap();
    assert!(inner.lease("more", 1).is_err());
    assert_eq!(outsider.asked(), 0);
}

#[test]
fn an_inner_shortage_and_then_an_outer_one_are_both_met() {
    let outer = budget(100);
    let inner = outer.nested("inner", MemoryBudget::Bytes(60));
    let insider = Holder::pool(&inner, "insider", 30, 20);
    let outsider = Holder::pool(&outer, "outsider", 70, 70);
    let _lease = inner.lease("large", 50).unwrap();
    assert_eq!((insider.lease.bytes(), outsider.lease.bytes()), (10, 40));
}

#[test]
fn idle_memory_goes_before_anything_is_spilled() {
    let budget = budget(100);
    let spiller = Holder::new(&budget, "spiller", 70, Holder::give);
    let _pool = Holder::pool(&budget, "pool", 30, 30);
    let _lease = budget.lease("first", 30).unwrap();
    assert_eq!(spiller.asked(), 0);
}

#[test]
fn what_tiers_spill_is_trimmed_from_their_pool_until_the_request_fits() {
    let budget = budget(100);
    let pool = Holder::pool(&budget, "pool", 100, 0);
    let tiers = tiers_over(&pool, 1);
    let _lease = budget.lease("large", 70).unwrap();
    assert_eq!((pool.lease.bytes(), tiers.asked()), (30, 70));
}

#[test]
fn a_second_set_of_tiers_does_not_spill_what_the_first_already_has() {
    let budget = budget(100);
    let pools = [(); 2].map(|()| Holder::pool(&budget, "pool", 50, 0));
    let tiers = pools.each_ref().map(|pool| tiers_over(pool, 50));
    let _lease = budget.lease("large", 30).unwrap();
    assert_eq!(tiers[0].asked() + tiers[1].asked(), 1);
}

#[test]
fn a_waiter_finds_memory_that_falls_idle_later() {
    let budget = budget(100);
    let pool = Holder::pool(&budget, "pool", 100, 0);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| budget.lease_until("waiter", 40, AGES));
        eventually("the waiter asks", || pool.asked() > 0);
        pool.idle.store(100, SeqCst);
        assert_eq!(waiter.join().unwrap().unwrap().bytes(), 40);
    });
}

#[test]
fn a_spill_may_reclaim_in_the_budget_below() {
    let (upper, lower) = (budget(100), budget(100));
    let pool_below = Holder::pool(&lower, "pool", 100, 100);
    let spilled = lower.lease("spilled", 0).unwrap();
    let _tiers = Holder::new(&upper, "tiers", 100, move |tiers, wanted| {
        spilled
            .grow(wanted as u64)
            .map_or(0, |()| tiers.give(wanted))
    });
    let _lease = upper.lease("large", 60).unwrap();
    assert_eq!(pool_below.lease.bytes(), 40);
}

#[test]
fn spills_into_the_same_full_budget_neither_recurse_nor_wait_for_ever() {
    let budget = budget(100);
    let holders = [(); 5].map(|()| {
        Holder::new(&budget, "tiers", 20, |tiers, _| {
            let lower = tiers
                .lease
                .budget()
                .lease_until("lower", 1, Deadline::NEVER);
            assert!(lower.is_err());
            0
        })
    });
    assert!(budget.lease("more", 1).is_err());
    assert!(holders.iter().all(|holder| holder.asked() > 0));
}

#[test]
fn a_holder_that_claims_progress_and_makes_none_cannot_keep_a_request_for_ever() {
    let budget = budget(100);
    let liar = Holder::new(&budget, "liar", 60, |_, wanted| wanted);
    liar.idle.store(usize::MAX, SeqCst);
    let _honest = Holder::pool(&budget, "honest", 40, 40);
    let _lease = budget.lease("fits", 40).unwrap();
    assert_eq!(budget.lease("more", 1).unwrap_err().idle(), Some(60));
}

#[test]
fn a_holder_that_gives_a_byte_at_a_time_cannot_keep_a_request_past_its_deadline() {
    let budget = budget(10_000);
    let miser = Holder::new(&budget, "miser", 10_000, |miser, _| miser.give(1));
    assert!(budget.lease_until("now", 5000, Deadline::NOW).is_err());
    assert!(miser.asked() < 100);
    assert!(budget.lease("at leisure", 5000).is_ok());
}

#[test]
fn a_panic_in_a_holder_leaves_the_budget_whole() {
    let budget = budget(100);
    let holder = Holder::new(&budget, "panics", 100, |holder, wanted| {
        assert_ne!(wanted, 13, "a holder's bug");
        holder.give(wanted)
    });
    assert!(catch_unwind(AssertUnwindSafe(|| budget.lease("unlucky", 13))).is_err());
    let _lease = budget.lease("lucky", 14).unwrap();
    assert_eq!((holder.lease.bytes(), budget.held_bytes()), (86, 100));
}

#[test]
fn a_holder_may_shrink_the_very_lease_that_is_growing() {
    let budget = budget(100);
    let pool = Holder::pool(&budget, "pool", 100, 50);
    pool.lease.grow(30).unwrap();
    assert_eq!((pool.lease.bytes(), pool.idle.load(SeqCst)), (100, 20));
}

#[test]
fn reclaiming_by_hand_reports_what_came_back() {
    let budget = budget(100);
    let _pool = Holder::pool(&budget, "pool", 100, 50);
    assert_eq!(budget.reclaim(20, Deadline::NOW), 20);
    assert_eq!(budget.reclaim(u64::MAX, Deadline::NEVER), 30);
}

#[test]
fn a_request_with_no_deadline_sees_out_a_reclaim_that_another_thread_began() {
    let budget = budget(100);
    // The first call takes all that is idle, and is still at work when the second finds nothing.
    let pool = Holder::new(&budget, "pool", 100, |pool, _| {
        let is_first = pool.idle.swap(0, SeqCst) > 0;
        if is_first {
            eventually("the second request asks again", || pool.asked() >= 2);
        } else if pool.asked() == 0 {
            return 0;
        }
        pool.give(50)
    });
    pool.idle.store(100, SeqCst);
    thread::scope(|scope| {
        let first = scope.spawn(|| budget.lease("first", 10));
        eventually("the first request asks", || pool.idle.load(SeqCst) == 0);
        let _second = budget.lease("second", 10).unwrap();
        assert_eq!(first.join().unwrap().unwrap().bytes(), 10);
    });
}
