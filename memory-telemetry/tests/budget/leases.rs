//! Leases, nesting and the account that budgets share.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use memory_core::{Deadline, ErrorKind};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::rig::{AGES, Holder, budget, eventually, resource};

#[test]
fn a_lease_grows_shrinks_and_is_released_on_any_thread() {
    let budget = budget(100);
    let lease = budget.lease("sort", 60).unwrap();
    lease.grow(40).unwrap();
    assert_eq!(lease.grow(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    lease.shrink(30);
    assert_eq!((lease.bytes(), budget.available_bytes()), (70, 30));
    thread::spawn(|| drop(lease)).join().unwrap();
    assert_eq!((budget.held_bytes(), budget.peak_bytes()), (0, 100));
}

#[test]
fn shrinking_too_far_releases_nothing_of_anothers() {
    let budget = budget(100);
    let [small, _large] = [10, 50].map(|bytes| budget.lease("lease", bytes).unwrap());
    small.shrink(u64::MAX);
    drop(small);
    assert_eq!(budget.held_bytes(), 50);
}

#[test]
fn a_forgotten_lease_stays_charged() {
    let budget = budget(100);
    std::mem::forget(budget.lease("forgotten", 60).unwrap());
    assert!(budget.lease("next", 41).is_err());
    assert_eq!(budget.lease("next", 40).unwrap().bytes(), 40);
}

#[test]
fn sizes_near_the_end_of_the_range_do_not_overflow() {
    let budget = budget(u64::MAX);
    let lease = budget.lease("all", u64::MAX - 1).unwrap();
    assert!(lease.grow(2).is_err() && budget.lease("more", u64::MAX).is_err());
    assert_eq!(budget.held_bytes(), u64::MAX - 1);
}

#[test]
fn budgets_on_one_resource_share_its_account() {
    let resource = resource(100);
    let [first, second] = [(); 2].map(|()| Budget::new(&resource, "70".parse().unwrap()).unwrap());
    let _held = first.lease("first", 70).unwrap();
    assert_eq!((second.held_bytes(), second.available_bytes()), (0, 30));
    let error = second.lease("second", 31).unwrap_err();
    assert_eq!(error.limit().unwrap().1, 100);
    assert!(
        error.to_string().contains(r#""first" holds 70 B"#),
        "{error}"
    );
}

#[test]
fn automatic_budgets_together_leave_the_same_margin_as_one() {
    let resource = resource(100);
    let [first, second] = [(); 2].map(|()| Budget::new(&resource, MemoryBudget::Auto).unwrap());
    let _held = first.lease("first", 50).unwrap();
    assert_eq!((second.limit_bytes(), second.available_bytes()), (80, 30));
}

#[test]
fn a_share_of_an_unknown_capacity_is_refused_and_a_size_is_not() {
    let unknown = MemoryResource::adaptive_device("mystery", "Mystery");
    let error = Budget::new(&unknown, MemoryBudget::Auto).unwrap_err();
    assert!(error.to_string().contains("give a size"), "{error}");
    let budget = Budget::new(&unknown, MemoryBudget::Bytes(9)).unwrap();
    budget.refresh().unwrap();
    assert_eq!(budget.available_bytes(), 9);
}

#[test]
fn a_nested_budget_is_bound_by_its_own_limit_and_by_those_around_it() {
    let outer = budget(100);
    let inner = outer.nested("inner", "60%".parse().unwrap());
    let limit = |bytes| {
        let error = inner.lease("query", bytes).unwrap_err();
        error.limit().map(|(name, limit)| format!("{name} {limit}"))
    };
    assert_eq!(limit(61).unwrap(), r#"the budget "inner" 60"#);
    let sibling = outer.lease("sibling", 50).unwrap();
    assert_eq!(limit(51).unwrap(), r#"the budget "test" 100"#);
    assert_eq!(outer.nested("auto", MemoryBudget::Auto).limit_bytes(), 40);

    let lease = inner.lease("query", 50).unwrap();
    drop((inner, sibling));
    assert_eq!(outer.held_bytes(), 50);
    drop(lease);
    assert_eq!(outer.held_bytes(), 0);
}

#[test]
fn the_largest_chunk_fits_and_one_more_item_does_not() {
    let budget = budget(1000);
    let _held = budget.lease("held", 100).unwrap();
    assert_eq!(budget.largest_chunk(50, 100, u64::MAX), 8);
    assert_eq!(budget.largest_chunk(100, 100, u64::MAX), 8);
    assert_eq!(budget.largest_chunk(50, 100, 3), 3);
    assert_eq!(budget.largest_chunk(900, 0, 3), 3);
    assert_eq!(budget.largest_chunk(901, 0, 3), 0);
}

#[test]
fn a_waiter_gets_what_another_thread_releases() {
    let budget = budget(100);
    let blocker = Holder::pool(&budget, "blocker", 100, 0);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| budget.lease_until("waiter", 80, AGES));
        eventually("the waiter asks", || blocker.asked() > 0);
        blocker.lease.shrink(80);
        assert_eq!(waiter.join().unwrap().unwrap().bytes(), 80);
    });
}

#[test]
fn a_wait_ends_at_its_deadline_and_names_the_largest_holders() {
    let budget = budget(100);
    let _small: Vec<_> = (1..=5)
        .map(|n| budget.lease(format!("small {n}"), n))
        .collect();
    let stuck = Holder::new(&budget, "stuck", 30, |_, _| 0);
    stuck.idle.store(7, SeqCst);
    let _twins = [20, 20].map(|bytes| budget.lease("twins", bytes));

    let deadline = Instant::now() + Duration::from_millis(30);
    let error = budget.lease_until("late", 16, deadline).unwrap_err();
    assert!(Instant::now() >= deadline);
    let expected = concat!(
        r#"lease: out of memory: "twins" holds 40 B (0 B idle), "stuck" holds 30 B (7 B idle), "#,
        r#""small 5" holds 5 B (0 B idle), "small 4" holds 4 B (0 B idle), "#,
        r#""small 3" holds 3 B (0 B idle), and 2 more "#,
        r#"(asked for 16 B; 85 B held, 7 B idle; the budget "test" is 100 B)"#,
    );
    assert!(error.to_string().ends_with(expected), "{error}");
}

#[test]
fn a_request_that_can_never_fit_neither_waits_nor_disturbs_anyone() {
    let budget = budget(100);
    let pool = Holder::pool(&budget, "pool", 10, 10);
    assert!(budget.lease_until("huge", 101, Deadline::NEVER).is_err());
    let lease = budget.lease("growing", 60).unwrap();
    assert!(lease.grow_until(41, Deadline::NEVER).is_err());
    assert_eq!(pool.asked(), 0);
}

#[test]
fn many_threads_never_exceed_the_budget_and_none_is_left_waiting() {
    let outer = budget(1000);
    let inner = outer.nested("inner", MemoryBudget::Bytes(400));
    let in_use = AtomicU64::new(0);
    thread::scope(|scope| {
        for (seed, budget) in (0..8).zip([&outer, &inner].into_iter().cycle()) {
            let in_use = &in_use;
            scope.spawn(move || {
                for turn in 0..300 {
                    let bytes = 1 + (seed * 131 + turn * 97) % 400;
                    let _lease = budget.lease_until("worker", bytes, AGES).unwrap();
                    assert!(in_use.fetch_add(bytes, SeqCst) + bytes <= 1000);
                    if turn % 16 == 0 {
                        thread::yield_now();
                    }
                    in_use.fetch_sub(bytes, SeqCst);
                }
            });
        }
    });
    assert!(outer.peak_bytes() <= 1000 && inner.peak_bytes() <= 400);
    assert_eq!(outer.held_bytes(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_lease_is_granted_exactly_when_every_limit_has_room(
        steps in prop::collection::vec((0..3usize, 0..60u64, any::<bool>()), 0..80)
    ) {
        let resource = resource(150);
        let outer = Budget::new(&resource, MemoryBudget::Bytes(100)).unwrap();
        let inner = outer.nested("inner", MemoryBudget::Bytes(50));
        let neighbour = Budget::new(&resource, MemoryBudget::Bytes(90)).unwrap();
        let budgets = [outer, inner, neighbour];
        let mut leases = [const { Vec::new() }; 3];
        let mut held = [0; 3];
        for (which, bytes, is_release) in steps {
            if is_release {
                held[which] -= leases[which].pop().map_or(0, |(_, bytes)| bytes);
            } else {
                let mut next = held;
                next[which] += bytes;
                let [outer, inner, neighbour] = next;
                let fits = inner <= 50 && outer + inner <= 100 && neighbour <= 90
                    && outer + inner + neighbour <= 150;
                prop_assert_eq!(bytes <= budgets[which].available_bytes(), fits);
                let lease = budgets[which].lease("lease", bytes);
                prop_assert_eq!(lease.is_ok(), fits);
                if fits {
                    leases[which].push((lease, bytes));
                    held = next;
                }
            }
            let reported = budgets.each_ref().map(Budget::held_bytes);
            prop_assert_eq!(reported, [held[0] + held[1], held[1], held[2]]);
        }
    }
}

#[test]
fn an_overdrawn_lease_stops_other_requests_until_the_excess_is_gone() {
    let outer = budget(100);
    let pool = Holder::pool(&outer, "pool", 50, 50);
    let lease = outer
        .nested("query", MemoryBudget::Bytes(40))
        .lease("sort", 40)
        .unwrap();
    lease.overdraw(30);
    assert_eq!(
        (lease.bytes(), outer.held_bytes(), pool.asked()),
        (70, 120, 0)
    );
    assert!(outer.available_bytes() == 0 && lease.grow(1).is_err());

    let _other = outer.lease("other", 10).unwrap();
    assert_eq!(pool.lease.bytes(), 20);
    lease.overdraw(u64::MAX);
    assert_eq!(outer.held_bytes(), u64::MAX);
    drop(lease);
    assert_eq!(outer.held_bytes(), 30);
}

#[test]
fn a_refusal_names_the_path_of_its_budget_and_of_each_holder() {
    let tenant = budget(1000).nested("tenant", MemoryBudget::Bytes(100));
    let _sorts = [("query 1", 60), ("query 2", 30)].map(|(name, bytes)| {
        let query = tenant.nested(name, MemoryBudget::Bytes(100));
        query.lease("sort", bytes).unwrap()
    });
    let error = tenant.lease("join", 20).unwrap_err().to_string();
    let expected = concat!(
        r#"in "test/tenant": "sort" holds 60 B (0 B idle) in "test/tenant/query 1", "#,
        r#""sort" holds 30 B (0 B idle) in "test/tenant/query 2" (asked"#,
    );
    assert!(error.contains(expected), "{error}");
}
