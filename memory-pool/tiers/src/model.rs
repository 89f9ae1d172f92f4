//! `loom` models of the engine and its state machine, on real memory.
//!
//! Run them with `RUSTFLAGS="--cfg loom" cargo test -p memory-pool-tiers --lib --release`.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::Wake;

use loom::sync::Notify;
use loom::thread::{self, JoinHandle};
use memory_core_handles::{Deadline, RegionExt};
use memory_host::HeapBackend;

use super::{TieredBuffer, Tiers};

const SIZE: usize = 64;

thread_local! {
    /// loom runs all of a model's threads on one real thread.
    static THREADS: RefCell<Vec<JoinHandle<()>>> = const { RefCell::new(Vec::new()) };
}

/// Starts a thread that the model joins at its end.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) {
    let thread = thread::Builder::new().stack_size(1 << 18).spawn(work);
    THREADS.with_borrow_mut(|threads| threads.push(thread.unwrap()));
}

fn join_all() {
    while let Some(thread) = THREADS.with_borrow_mut(Vec::pop) {
        thread.join().unwrap();
    }
}

pub(crate) struct Parker(Notify);

impl Parker {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Notify::new()))
    }

    pub(crate) fn sleep(&self, _: Deadline) {
        self.0.wait();
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// Runs `scenario` on a top tier of two buffers that spills above `watermark`.
fn explore(watermark: f64, scenario: fn(&Tiers)) {
    let mut model = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` goes deeper.
    model.preemption_bound = model.preemption_bound.or(Some(2));
    model.max_branches = 10_000;
    let run = move || {
        let tiers = Tiers::builder().tier(HeapBackend::new(), 2 * SIZE);
        let tiers = tiers.tier(HeapBackend::new(), 8 * SIZE);
        let tiers = tiers.watermarks(watermark, watermark).build().unwrap();
        scenario(&tiers);
        join_all();
        for tier in tiers.stats() {
            assert_eq!((tier.used_bytes, tier.pinned_bytes), (0, 0));
        }
    };
    model.check(move || {
        let thread = thread::Builder::new().stack_size(1 << 18).spawn(run);
        thread.unwrap().join().unwrap();
    });
}

fn store(tiers: &Tiers, byte: u8) -> TieredBuffer {
    let mut pin = tiers.alloc(SIZE).unwrap();
    pin.fill_bytes(byte).unwrap();
    pin.unpin()
}

fn rewrite(buffer: &TieredBuffer, old: u8, new: u8) {
    let mut pin = buffer.write().unwrap();
    assert_eq!(pin.as_bytes().unwrap(), [old; SIZE]);
    pin.fill_bytes(new).unwrap();
    assert_eq!(buffer.tier(), Some(0));
}

fn check(buffer: &TieredBuffer, byte: u8) {
    let pin = buffer.read().unwrap();
    assert_eq!(buffer.tier(), Some(0));
    assert_eq!(pin.as_bytes().unwrap(), [byte; SIZE]);
}

#[test]
fn a_write_pin_against_a_spill_loses_no_write() {
    explore(0.0, |tiers| {
        let buffer = store(tiers, 1);
        rewrite(&buffer, 1, 2);
        tiers.settle(Deadline::NEVER).unwrap();
        assert_eq!(buffer.tier(), Some(1));
        check(&buffer, 2);
    });
}

#[test]
fn two_readers_and_a_free_against_a_spill_leak_nothing() {
    explore(0.0, |tiers| {
        let buffer = store(tiers, 1);
        let other = buffer.clone();
        spawn(move || check(&other, 1));
        check(&buffer, 1);
    });
}

#[test]
fn a_pin_against_an_allocation_that_needs_its_room_misses_no_wake_up() {
    explore(1.0, |tiers| {
        let buffers = [store(tiers, 1), store(tiers, 2)];
        let other = tiers.clone();
        spawn(move || drop(store(&other, 3)));
        rewrite(&buffers[0], 1, 4);
        join_all();
        check(&buffers[0], 4);
    });
}
