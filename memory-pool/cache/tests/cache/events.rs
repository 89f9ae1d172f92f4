//! What a router and a monitoring system see.

use std::collections::HashMap;

use memory_core::{Measure, MetricValue};
use memory_pool_cache::CacheEvent::{self, Gap, Moved, Removed, Stored};
use serde::Deserialize;
use serde_json::json;

use crate::*;

/// A router's picture of a cache: the tier of each key.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Router(pub(crate) HashMap<u128, usize>);

impl Router {
    pub(crate) fn apply(&mut self, events: Vec<CacheEvent>) -> &Self {
        for event in events {
            let is_consistent = match event {
                Stored { key, tier, .. } => self.0.insert(key, tier).is_none(),
                Moved { key, tier } => self.0.insert(key, tier).is_some_and(|old| old != tier),
                Removed { key } => self.0.remove(&key).is_some(),
                _ => false,
            };
            assert!(is_consistent, "{event:?}");
        }
        self
    }
}

#[test]
fn a_block_is_stored_moved_and_removed() {
    let cache = in_memory(&[1, 1]).events(16).build().unwrap();
    let stored = |key| Stored {
        key,
        parent: None,
        tier: 0,
    };
    let expected = [
        vec![stored(1)],
        vec![Moved { key: 1, tier: 1 }, stored(2)],
        vec![Removed { key: 1 }, Moved { key: 2, tier: 1 }, stored(3)],
    ];
    for (key, expected) in (1..).zip(expected) {
        serve(&cache, &[key]);
        assert_eq!(cache.events(Deadline::NOW).unwrap(), expected);
    }
    assert_eq!(cache.events(Duration::from_millis(1)).unwrap(), []);
}

#[test]
fn a_full_queue_reports_a_gap_and_a_resync_lists_parents_first() {
    let (cache, keys) = (in_memory(&[8]).events(2).build().unwrap(), chain(1, 5));
    serve(&cache, &keys);
    let stored = |at: usize| Stored {
        key: keys[at],
        parent: at.checked_sub(1).map(|before| keys[before]),
        tier: 0,
    };
    assert_eq!(
        cache.events(PATIENCE).unwrap(),
        [stored(0), stored(1), Gap { lost: 3 }]
    );
    assert_eq!(
        cache.resync_events().unwrap(),
        (0..5).map(stored).collect::<Vec<_>>()
    );
}

#[test]
fn keys_are_serialised_as_text_that_no_json_parser_rounds() {
    let (key, parent) = (u128::MAX - 1, Some(10));
    let events = [
        Stored {
            key,
            parent,
            tier: 0,
        },
        Stored {
            key,
            parent: None,
            tier: 0,
        },
        Moved { key, tier: 1 },
        Removed { key },
    ];
    let (high, low) = ("f".repeat(31) + "e", "0".repeat(31) + "a");
    let expected = json!([
        {"stored": {"key": high, "parent": low, "tier": 0}},
        {"stored": {"key": high, "parent": null, "tier": 0}},
        {"moved": {"key": high, "tier": 1}},
        {"removed": {"key": high}},
    ]);
    assert_eq!(serde_json::to_value(events).unwrap(), expected);
    assert_eq!(Vec::<CacheEvent>::deserialize(expected).unwrap(), events);
    let refused = CacheEvent::deserialize(json!({"removed": {"key": "no key"}}));
    assert!(refused.unwrap_err().to_string().contains("no key"));
}

#[test]
fn an_event_wakes_the_task_that_awaits_it() {
    let cache = in_memory(&[8]).events(2).build().unwrap();
    assert!(poll_once(pin!(cache.events_async())).is_pending());
    let events = cache.events_async();
    let router = thread::spawn(|| block_on(events));
    thread::sleep(Duration::from_millis(10));
    serve(&cache, &[7]);
    assert_eq!(router.join().unwrap().unwrap().len(), 1);
    let silent = in_memory(&[8]).build().unwrap();
    refusal(
        silent.events(Deadline::NEVER),
        ErrorKind::InvalidInput,
        "no queue",
    );
}

#[test]
fn metrics_count_hits_for_the_tier_that_had_the_block() {
    let cache = in_memory(&[4, 8]).build().unwrap();
    for keys in [chain(1, 3), chain(2, 4), chain(1, 4), chain(1, 2)] {
        serve(&cache, &keys);
    }
    let mut hits = Vec::new();
    cache.measure(&mut |metric| {
        if metric.name.ends_with("hits") || metric.name.ends_with("misses") {
            hits.push((
                metric.labels.first().map(|it| it.1.to_owned()),
                metric.value,
            ));
        }
    });
    let expected = [(None, 5), (None, 8), (Some("0"), 2), (Some("1"), 3)];
    let counter =
        |(tier, count): (Option<&str>, u64)| (tier.map(String::from), MetricValue::Counter(count));
    assert_eq!(hits, expected.map(counter));
}

#[test]
fn the_blocks_of_a_store_are_announced_parents_first() {
    let (folder, keys) = (folder(), chain(1, 4));
    let open = || stored(4, folder.path(), 16).events(16).build().unwrap();
    let cache = open();
    // A chain is demoted from its end.
    serve(&cache, &keys);
    (2..6).for_each(|name| _ = serve(&cache, &chain(name, 1)));
    drop(cache);
    let announced = |at: usize| Stored {
        key: keys[at],
        parent: at.checked_sub(1).map(|before| keys[before]),
        tier: 1,
    };
    let events = open().events(Deadline::NOW).unwrap();
    assert_eq!(events, [0, 1, 2, 3].map(announced));
}
