//! A large request among threads that keep taking and freeing small amounts.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use memory_core::prelude::*;

use crate::stacks::{Source, UNITS, on_every_pair};

/// Each of twelve threads holds one unit at a time, and asks again as soon as it has freed that.
fn serve_among_small_requests(
    small: &Source,
    large: &Source,
    hold: Duration,
    by: Option<Deadline>,
) {
    let (is_done, all_hold) = (AtomicBool::new(false), Barrier::new(UNITS + 1));
    let churn = |seed: usize| {
        let mut unit = small.take(1, Some(Deadline::NEVER));
        all_hold.wait();
        thread::sleep(hold * seed as u32 / UNITS as u32);
        while !is_done.load(SeqCst) {
            drop(unit);
            unit = small.take(1, by);
            thread::sleep(hold);
        }
    };
    thread::scope(|scope| {
        (0..UNITS).for_each(|seed| drop(scope.spawn(move || churn(seed))));
        all_hold.wait();
        let outcome = large.take(UNITS, Some(Duration::from_secs(20).into()));
        is_done.store(true, SeqCst);
        outcome.map(drop).unwrap();
    });
}

#[test]
fn a_large_request_is_served_among_small_ones_that_have_a_deadline() {
    for hold in [2, 100].map(Duration::from_millis) {
        on_every_pair("with deadlines", |small, large| {
            serve_among_small_requests(&small, &large, hold, Some(Deadline::NEVER));
        });
    }
}

#[test]
fn a_large_request_is_served_among_small_ones_that_do_not_wait() {
    for by in [None, Some(Deadline::NOW)] {
        on_every_pair("without deadlines", |small, large| {
            serve_among_small_requests(&small, &large, Duration::from_millis(2), by);
        });
    }
}
