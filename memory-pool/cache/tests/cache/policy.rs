//! The default policy beside LRU. `CACHE_POLICY_SEED` draws other workloads.

use std::env;

use memory_pool_cache::CachePolicy;

use crate::workloads::Requests;
use crate::*;

const REQUESTS: usize = 1500;

fn random() -> Random {
    Random(env::var("CACHE_POLICY_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

fn hit_percent(requests: &Requests, blocks: usize, policy: CachePolicy) -> f64 {
    let cache = in_memory(&[blocks]).policy(policy).build().unwrap();
    for keys in requests {
        cache
            .fetch_with(keys, whole(keys))
            .unwrap()
            .publish(keys)
            .unwrap();
    }
    let stats = cache.stats();
    100.0 * stats.hits as f64 / (stats.hits + stats.misses) as f64
}

/// Checks that it is never half a point behind LRU, and returns its largest lead.
#[track_caller]
fn lead(requests: Requests) -> f64 {
    let lead = |blocks| {
        let [ours, lru] =
            [CachePolicy::Adaptive, CachePolicy::Lru].map(|it| hit_percent(&requests, blocks, it));
        println!("with {blocks} blocks it hits {ours:.2}%, and LRU {lru:.2}%");
        assert!(ours >= lru - 0.5);
        ours - lru
    };
    [128, 400, 1000]
        .map(lead)
        .into_iter()
        .fold(f64::MIN, f64::max)
}

#[test]
fn it_keeps_up_with_lru_on_one_shared_prompt() {
    lead(random().shared_prompt(REQUESTS));
}

#[test]
fn it_keeps_up_with_lru_on_long_chats() {
    lead(random().chats(REQUESTS, 24, 20));
}

#[test]
fn it_keeps_up_with_lru_through_scans() {
    lead(random().scans(REQUESTS));
}

#[test]
fn it_keeps_up_with_lru_when_the_workload_changes_half_way() {
    let (mut random, half) = (random(), REQUESTS / 2);
    lead([random.documents(half, 500), random.chats(half, 24, 12)].concat());
    lead([random.shared_prompt(half), random.retries(half)].concat());
    lead([random.cycle(half, 60), random.documents(half, 100)].concat());
}

#[test]
fn it_beats_lru_whether_a_second_use_promises_a_third_or_rules_it_out() {
    assert!(lead(random().documents(REQUESTS, 1000)) > 2.0);
    assert!(lead(random().retries(REQUESTS)) > 2.0);
}

#[test]
fn it_keeps_part_of_a_cycle_that_lru_always_misses() {
    assert!(lead(random().cycle(REQUESTS, 60)) > 20.0);
}
