//! A budget for each query, above one pool that the process's budget holds.

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Pool;
use memory_telemetry::{Budget, MemoryBudget, Tracker};

use crate::{MIB, budget};

const LIMIT: u64 = 8 << 20;

fn shared_pool(process: &Budget) -> Memory {
    let pool = Pool::new(process.wrap("pool", HostBackend::new())).unwrap();
    Memory::new(Tracker::new(pool)).erased()
}

#[test]
fn the_query_counts_its_blocks_and_the_process_counts_their_pages_once() {
    let process = budget(8 * MIB);
    let pool = shared_pool(&process);
    let queries = ["a", "b"].map(|name| process.nested(name, MemoryBudget::Bytes(6 << 20)));
    let [a, b] = (queries.each_ref()).map(|query| Memory::new(query.wrap("rows", pool.clone())));

    let block = a.alloc(6 * MIB).unwrap();
    let held = || (queries[0].held_bytes(), process.held_bytes());
    assert_eq!(held(), (6 << 20, 6 << 20));
    assert_eq!(process.holders().len(), 1);
    let limit = |error: Error| error.limit().unwrap().0.to_owned();
    assert_eq!(limit(a.alloc(1).unwrap_err()), r#"the budget "a""#);
    assert_eq!(limit(b.alloc(3 * MIB).unwrap_err()), r#"the budget "test""#);
    let _rest = b.alloc(2 * MIB).unwrap();

    drop(block);
    assert_eq!(held(), (0, LIMIT));
    // A lease is memory of its own, so it counts everywhere, and the pool gives way.
    let _lease = queries[0].lease("sort", 6 << 20).unwrap();
    assert_eq!((held(), process.peak_bytes()), ((6 << 20, LIMIT), LIMIT));
}

#[test]
fn each_budget_in_a_stack_of_wrappers_counts_a_block_once() {
    let process = budget(8 * MIB);
    let tenant = process.nested("tenant", MemoryBudget::Bytes(LIMIT));
    let query = tenant.nested("query", MemoryBudget::Bytes(LIMIT));
    let stranger = budget(8 * MIB);
    let memory = stranger.wrap("x", tenant.wrap("x", shared_pool(&process)));
    let memory = Memory::new(process.wrap("again", query.wrap("x", memory)));
    let all = [&process, &tenant, &query, &stranger];
    let block = memory.alloc(8 * MIB).unwrap();
    assert_eq!(all.map(Budget::held_bytes), [LIMIT; 4]);
    drop(block);
    assert_eq!(all.map(Budget::held_bytes), [LIMIT, 0, 0, 0]);
}
