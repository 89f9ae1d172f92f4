//! Futures, deadlines and the order of requests.

use std::sync::atomic::Ordering::SeqCst;

use crate::streams::GatedReads;
use crate::*;

fn blocks(count: usize) -> FetchOptions {
    FetchOptions::new().with_blocks(count)
}

/// A cache in which the first four blocks of chain 1 are in a tier whose reads wait.
fn with_gated_prefix() -> (PrefixCache, Arc<GatedReads>) {
    let lower = GatedReads::new();
    let cache = in_memory(&[8])
        .tier(lower.clone(), 32 * BLOCK)
        .build()
        .unwrap();
    serve(&cache, &chain(1, 4));
    drop(cache.fetch_with(&[], blocks(8)).unwrap());
    (cache, lower)
}

#[test]
fn leases_and_futures_can_be_owned_by_another_thread() {
    fn is_ownable<T: Send + 'static>(_: &T) {}
    fn is_send<T: Send>(_: &T) {}
    let cache = in_memory(&[4]).build().unwrap();
    let mut lease = cache.fetch_with(&[], blocks(1)).unwrap();
    is_ownable(&(
        cache.fetch_async(&[], blocks(1)),
        cache.flush_async(),
        cache.events_async(),
    ));
    is_ownable(&lease.block_mut(0));
    is_send(&lease.alloc_async(1, PATIENCE));
    assert_eq!(thread::spawn(move || lease.len()).join().unwrap(), 1);
}

#[test]
fn two_requests_share_one_fetch_and_no_poll_waits_for_it() {
    let ((cache, lower), keys) = (with_gated_prefix(), chain(1, 4));
    let mut futures = [(); 2].map(|()| Box::pin(cache.fetch_async(&keys, FetchOptions::new())));
    assert!(
        futures
            .iter_mut()
            .all(|it| poll_once(it.as_mut()).is_pending())
    );
    lower.gate.open();
    let leases = futures.map(|it| block_on(it).unwrap());
    assert_eq!(leases[0].block_ids(), leases[1].block_ids());
    check(&leases[1], &keys);
    assert_eq!(
        (lower.reads.load(SeqCst), cache.stats().leased_blocks),
        (4, 4)
    );
}

#[test]
fn a_fetch_that_is_dropped_or_times_out_gives_its_blocks_back() {
    let ((cache, lower), keys) = (with_gated_prefix(), chain(1, 6));
    assert!(poll_once(pin!(cache.fetch_async(&keys, whole(&keys)))).is_pending());
    let soon = || whole(&keys).with_deadline(Duration::from_millis(10));
    refusal(
        cache.fetch_with(&keys, soon()),
        ErrorKind::TimedOut,
        "still running",
    );
    refusal(
        block_on(cache.fetch_async(&keys, soon())),
        ErrorKind::TimedOut,
        "still running",
    );
    assert_eq!(cache.stats().leased_blocks, 0);
    lower.gate.open();
    assert_eq!((serve(&cache, &keys), lower.reads.load(SeqCst)), (4, 4));
}

#[test]
fn requests_are_served_in_order_and_a_dropped_one_lets_the_next_go() {
    let cache = in_memory(&[8]).build().unwrap();
    let holder = cache.fetch_with(&[], blocks(6)).unwrap();
    let mut large = Box::pin(cache.fetch_async(&[], blocks(8)));
    assert!(poll_once(large.as_mut()).is_pending());
    eventually(|| cache.stats().waiting == 1);
    let mut small = Box::pin(cache.fetch_async(&[], blocks(2)));
    assert!(
        poll_once(small.as_mut()).is_pending(),
        "it passed the large request"
    );
    drop(holder);
    let large = block_on(large).unwrap();
    let mut cancelled = Box::pin(cache.fetch_async(&[], blocks(8)));
    assert!(poll_once(small.as_mut()).is_pending() && poll_once(cancelled.as_mut()).is_pending());
    drop((large, cancelled));
    assert_eq!(block_on(small).unwrap().len(), 2);
    eventually(|| (cache.stats().waiting, cache.stats().leased_blocks) == (0, 0));
}

#[test]
fn a_wait_for_other_leases_ends_at_its_deadline() {
    let cache = in_memory(&[2]).build().unwrap();
    let _holder = cache.fetch_with(&[], blocks(2)).unwrap();
    let soon = || blocks(1).with_deadline(Duration::from_millis(10));
    refusal(
        cache.fetch_with(&[], soon()),
        ErrorKind::OutOfMemory,
        "leases hold 2",
    );
    refusal(
        block_on(cache.fetch_async(&[], soon())),
        ErrorKind::OutOfMemory,
        "leases hold 2",
    );
}

#[test]
fn a_lease_that_has_had_its_turn_grows_ahead_of_the_requests_that_wait_for_it() {
    let (cache, keys) = (in_memory(&[8]).build().unwrap(), chain(1, 2));
    serve(&cache, &keys);
    let mut running = cache.fetch_with(&keys, blocks(4)).unwrap();
    let mut large = Box::pin(cache.fetch_async(&[], blocks(8)));
    assert!(poll_once(large.as_mut()).is_pending());
    eventually(|| cache.stats().waiting == 1);
    running.alloc_with(1, Deadline::NOW).unwrap();
    block_on(running.alloc_async(1, Deadline::NOW)).unwrap();

    // This one took nothing, so it did not queue.
    let mut late = cache.fetch(&keys).unwrap();
    let refused = late.alloc_with(1, Deadline::NOW);
    refusal(refused, ErrorKind::OutOfMemory, "earlier requests");
    drop((running, late));
    assert_eq!(block_on(large).unwrap().len(), 8);
}

#[test]
fn a_lease_whose_prompt_was_all_cached_grows_ahead_of_later_requests() {
    let (cache, keys) = (in_memory(&[8]).build().unwrap(), chain(1, 2));
    serve(&cache, &keys);
    let mut running = [(); 2].map(|()| cache.fetch_with(&keys, whole(&keys)).unwrap());
    let mut large = Box::pin(cache.fetch_async(&[], blocks(8)));
    assert!(poll_once(large.as_mut()).is_pending());
    eventually(|| cache.stats().waiting == 1);
    running[0].alloc_with(1, Deadline::NOW).unwrap();
    block_on(running[1].alloc_async(1, Deadline::NOW)).unwrap();
    drop(running);
    assert_eq!(block_on(large).unwrap().len(), 8);
}

#[test]
fn a_duration_in_options_that_are_kept_counts_from_each_call() {
    let cache = in_memory(&[2]).build().unwrap();
    let _holder = cache.fetch_with(&[], blocks(2)).unwrap();
    let options = blocks(1).with_deadline(Duration::from_millis(40));
    for is_async in [false, false, true] {
        let start = Instant::now();
        let refused = match is_async {
            false => cache.fetch_with(&[], options.clone()),
            true => block_on(cache.fetch_async(&[], options.clone())),
        };
        refusal(refused, ErrorKind::OutOfMemory, "leases hold 2");
        assert!(start.elapsed() >= Duration::from_millis(20));
    }
}
