//! Reservations against a budget that others use too.

use std::sync::Arc;

use datafusion_common::DataFusionError;
use datafusion_execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool};
use hetmem_datafusion::BudgetPool;

use crate::{ENTRY, MIB, budget, cache, held_by, insert};

#[test]
fn a_refusal_lets_the_operator_spill_and_names_who_holds_the_memory() {
    let budget = budget(8 * MIB);
    let pool: Arc<dyn MemoryPool> = Arc::new(BudgetPool::new(&budget));
    assert!(matches!(pool.memory_limit(), MemoryLimit::Finite(limit) if limit == 8 * MIB));
    let [join, sort] = ["join", "sort"].map(|name| MemoryConsumer::new(name).register(&pool));
    join.try_grow(6 * MIB).unwrap();
    let Err(DataFusionError::ResourcesExhausted(message)) = sort.try_grow(3 * MIB) else {
        panic!("9 MiB were not refused as DataFusion expects");
    };
    assert!(
        message.starts_with("sort: ") && message.contains(r#""join" holds 6 MiB"#),
        "{message}"
    );
    assert_eq!(pool.reserved(), 6 * MIB);

    let part = join.split(MIB);
    drop(join);
    sort.try_grow(3 * MIB).unwrap();
    assert_eq!(
        (held_by(&budget, "join"), held_by(&budget, "sort")),
        (MIB, 3 * MIB)
    );
    drop((part, sort));
    assert_eq!((pool.reserved(), budget.holders()), (0, vec![]));
}

#[test]
fn growth_that_cannot_fail_makes_room_and_overdraws_only_for_the_rest() {
    let budget = budget(8 * MIB);
    let cache = cache(&budget);
    let _entries: Vec<_> = (0..6 * MIB / ENTRY)
        .map(|_| insert(&cache, 0).unwrap())
        .collect();
    let pool: Arc<dyn MemoryPool> = Arc::new(BudgetPool::new(&budget));
    let join = MemoryConsumer::new("join").register(&pool);
    join.grow(4 * MIB);
    assert!(budget.peak_bytes() <= 8 << 20 && held_by(&budget, "cache") > 0);

    join.grow(6 * MIB);
    assert_eq!((budget.held_bytes(), pool.reserved()), (10 << 20, 10 * MIB));
    assert!(join.try_grow(1).is_err());
    join.shrink(3 * MIB);
    join.try_grow(MIB).unwrap();
}

#[test]
fn a_policy_divides_the_budget_and_no_cache_gives_way_for_what_it_refuses() {
    let budget = budget(8 * MIB);
    let cache = cache(&budget);
    let _entries: Vec<_> = (0..6 * MIB / ENTRY)
        .map(|_| insert(&cache, 0).unwrap())
        .collect();
    let (before, policy) = (held_by(&budget, "cache"), FairSpillPool::new(8 * MIB));
    let pool: Arc<dyn MemoryPool> = Arc::new(BudgetPool::with_policy(&budget, policy));
    let spilling = |name| {
        MemoryConsumer::new(name)
            .with_can_spill(true)
            .register(&pool)
    };
    let [first, second] = ["first", "second"].map(spilling);
    assert!(first.try_grow(5 * MIB).is_err());
    assert_eq!(held_by(&budget, "cache"), before);
    first.try_grow(4 * MIB).unwrap();
    second.try_grow(4 * MIB).unwrap();
}
