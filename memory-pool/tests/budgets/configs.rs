//! Stacks that are built from a configuration.

use memory_core::prelude::*;
use memory_pool::StackConfig;
use serde_json::{Value, json};

use crate::{MIB, budget};

fn config(value: Value) -> StackConfig {
    serde_json::from_value(value).unwrap()
}

#[test]
fn every_part_is_built_and_the_pool_and_the_tiers_share_the_budget() {
    let dir = tempfile::tempdir().unwrap();
    let trace = dir.path().join("trace.csv");
    let config = config(json!({
        "backend": "host", "name": "model", "dir": dir.path(), "budget": "16 MiB",
        "pool": { "limit": "12MiB", "initial": 1 << 20, "growth": "pages", "step": "1M",
                  "max_waste": 0.5, "idle_threshold": "1GiB", "thread_cache": 0 },
        "tracker": { "detail": "blocks", "record_to": trace },
        "tiers": [{ "backend": "host" }, { "backend": "disk", "capacity": "64MiB" }],
        "watermarks": [1, 1],
    }));
    let text = serde_json::to_string(&config).unwrap();
    assert_eq!(serde_json::from_str::<StackConfig>(&text).unwrap(), config);

    let stack = config.build().unwrap();
    assert_eq!(stack.pool().stats().reserved_bytes, MIB);
    let tiers = stack.tiers().unwrap();
    let fill = |_| tiers.alloc(MIB).unwrap().unpin();
    let _buffers: Vec<_> = (0..14).map(fill).collect();
    let block = stack.memory().alloc(12 * MIB).unwrap();
    let error = stack.memory().alloc(1).unwrap_err();
    assert_eq!(error.limit(), Some(("the pool's limit", 12 * MIB)));

    let (budget, tracker) = (stack.budget().unwrap(), stack.tracker().unwrap());
    assert_eq!(budget.name(), "model");
    assert!((14 << 20..=16 << 20).contains(&budget.peak_bytes()));
    assert_eq!(tracker.snapshot().blocks[0].address, block.addr() as u64);
    tracker.flush().unwrap();
    assert!(
        std::fs::read_to_string(trace)
            .unwrap()
            .contains("alloc,1,12582912")
    );
}

#[test]
fn stacks_under_one_budget_share_it_and_keep_their_own() {
    let shared = budget(8 * MIB);
    let small = config(json!({ "backend": "host", "budget": "25%" }));
    let small = small.build_under(&shared).unwrap();
    let large = StackConfig::default().build_under(&shared).unwrap();
    assert!(small.memory().alloc(3 * MIB).is_err());
    let block = small.memory().alloc(2 * MIB).unwrap();
    assert!(large.memory().alloc(7 * MIB).is_err());
    drop(block);
    large.memory().alloc(7 * MIB).unwrap();
}

#[test]
fn a_budget_on_the_host_counts_a_tier_on_one_of_its_nodes() {
    let shared = budget(8 * MIB);
    let on_node = config(json!({ "backend": "host", "tiers": [{ "backend": "numa:0" }] }));
    let stack = on_node.build_under(&shared).unwrap();
    let _pin = stack.tiers().unwrap().alloc(6 * MIB).unwrap();
    assert!(stack.memory().alloc(4 * MIB).is_err());
}

#[test]
fn a_budget_on_other_memory_is_refused() {
    let on_disk = config(json!({ "backend": "disk" }));
    let error = on_disk.build_under(&budget(MIB)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let cause = "the budget `test` is on host, and cannot limit disk";
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn an_error_names_its_field() {
    let host = |capacity| json!({ "backend": "host", "capacity": capacity });
    for (field, mut value) in [
        ("backend", json!({ "backend": "gpu" })),
        ("backend", json!({ "backend": "pinned" })),
        ("backend", json!({ "backend": "cuda:4000" })),
        ("dir", json!({ "backend": "disk", "dir": "/dev/null/none" })),
        ("budget", json!({ "budget": "110%" })),
        ("buget", json!({ "buget": "1GiB" })),
        ("pool.limit", json!({ "pool": { "limit": "4 parsecs" } })),
        ("pool.initial", json!({ "pool": { "initial": -1 } })),
        (
            "pool.initial",
            json!({ "pool": { "initial": "2M", "limit": "1M" } }),
        ),
        (
            "pool.initial",
            json!({ "pool": { "initial": "2M" }, "budget": "1M" }),
        ),
        ("pool.step", json!({ "pool": { "step": 0 } })),
        ("pool.growth", json!({ "pool": { "growth": "fast" } })),
        ("pool.max_waste", json!({ "pool": { "max_waste": -1 } })),
        ("tracker.detail", json!({ "tracker": { "detail": true } })),
        (
            "tracker.record_to",
            json!({ "tracker": { "record_to": "/dev/null/none" } }),
        ),
        (
            "tiers[1].capacity",
            json!({ "tiers": [host("1M"), host("big")] }),
        ),
        ("tiers[0].capacity", json!({ "tiers": [host("nothing")] })),
        (
            "tiers[0].capacity",
            json!({ "tiers": [{ "backend": "host" }] }),
        ),
        (
            "tiers[0].backend",
            json!({ "tiers": [{ "backend": "pinned" }] }),
        ),
        ("tiers", json!({ "tiers": vec![host("1M"); 9] })),
        (
            "watermarks",
            json!({ "tiers": [host("1M")], "watermarks": [0.9, 0.1] }),
        ),
        ("watermarks", json!({ "watermarks": [0.1, 0.9] })),
    ] {
        value
            .as_object_mut()
            .unwrap()
            .entry("backend")
            .or_insert("host".into());
        let message = match serde_json::from_str::<StackConfig>(&value.to_string()) {
            Ok(config) => config.build().unwrap_err().to_string(),
            Err(error) => error.to_string(),
        };
        assert!(
            message.contains(&format!("`{field}`")),
            "{value}: {message}"
        );
    }
    let missing = serde_json::from_str::<StackConfig>("{}").unwrap_err();
    assert!(missing.to_string().starts_with("missing field `backend`"));
}
