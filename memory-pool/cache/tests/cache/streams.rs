//! Work that has not ended, from a stream and a tier that the test controls.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory_core::{
    Access, Allocation, BackendInfo, Fence, Move, Progress, Queue, Result, Signal, Transfer,
};

use crate::*;

/// Work that ends when the test says so.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gate(Arc<Mutex<Option<Progress>>>);

impl Gate {
    pub(crate) fn open(&self) {
        self.set(Progress::Done);
    }

    fn set(&self, progress: Progress) {
        *self.0.lock().unwrap() = Some(progress);
    }
}

// SAFETY: it stands for no work on memory, and no test changes it once it has stopped.
unsafe impl Signal for Gate {
    fn poll(&self) -> Progress {
        self.0.lock().unwrap().clone().unwrap_or(Progress::Running)
    }
}

// SAFETY: every fence ends with the gate.
unsafe impl Queue for Gate {
    fn record(&self) -> Result<Fence> {
        Ok(Fence::new(Arc::new(self.clone())))
    }
}

/// Host memory that the CPU may not touch, and whose reads wait for a gate.
#[derive(Debug)]
pub(crate) struct GatedReads {
    host: HostBackend,
    info: BackendInfo,
    pub(crate) gate: Gate,
    pub(crate) reads: AtomicUsize,
}

impl GatedReads {
    pub(crate) fn new() -> Arc<Self> {
        let host = HostBackend::new();
        let info = host.info().clone().with_access(Access::Opaque);
        let (gate, reads) = Default::default();
        Arc::new(Self {
            host,
            info,
            gate,
            reads,
        })
    }
}

// SAFETY: the memory is the host's, with less access.
unsafe impl Backend for GatedReads {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.host.allocate(request) }
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.host.release(allocation, streams) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }
}

// SAFETY: it copies exactly the spans, after `after`, and has ended when it returns.
unsafe impl Transfer for GatedReads {
    fn supports(&self, _: &Move<'_>) -> bool {
        true
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        Fence::all(after.iter().cloned()).wait(Deadline::NEVER)?;
        for Move { src, dst, .. } in moves {
            if src.access() == Access::Opaque {
                self.reads.fetch_add(src.size() / BLOCK, SeqCst);
                self.gate.record()?.wait(PATIENCE)?;
            }
            // SAFETY: both sides are host memory in these tests, and the caller holds them.
            unsafe { std::ptr::copy(src.as_ptr(), dst.as_ptr(), src.size()) };
        }
        Ok(Fence::done())
    }

    /// A stream that is failing has lost the copies.
    unsafe fn submit_on(&self, on: &Stream, all: &[Vec<Move<'_>>]) -> Option<Result<Vec<Fence>>> {
        let fence = on.record().unwrap();
        if !matches!(fence.poll(), Progress::Failing(_)) {
            // SAFETY: the caller's duties are the same.
            drop(unsafe { self.submit(&all.concat(), &[]) }.unwrap());
        }
        Some(Ok(vec![fence; all.len()]))
    }
}

fn failure() -> Error {
    Error::new(ErrorKind::Device, "launch", "the kernel failed")
}

/// A cache whose top tier takes copies on a stream, with keys `0..blocks` in the tier below.
fn with_demoted_blocks(blocks: usize) -> PrefixCache {
    let top = GatedReads::new();
    top.gate.open();
    let builder = in_memory(&[]).tier(top, blocks * BLOCK);
    let cache = builder.tier(HostBackend::new(), 2 * blocks * BLOCK);
    let (cache, all) = (cache.build().unwrap(), whole(&chain(0, blocks)));
    for key in 0..blocks as u128 {
        let mut lease = cache.fetch_with(&[], whole(&[key])).unwrap();
        lease.publish(&[key]).unwrap();
    }
    drop(cache.fetch_with(&[], all).unwrap());
    cache.settle(PATIENCE).unwrap();
    cache
}

fn published_on(cache: &PrefixCache, keys: &[u128], gate: &Gate) -> CacheLease {
    let mut lease = cache.fetch_with(keys, whole(keys)).unwrap();
    fill(&mut lease, keys);
    lease.use_on(&Stream::new(gate.clone()));
    lease.publish(keys).unwrap();
    lease
}

#[test]
fn others_get_published_blocks_only_when_the_stream_has_written_them() {
    let cache = in_memory(&[8, 8]).write_through(true).build().unwrap();
    let (keys, gate) = (chain(1, 3), Gate::default());
    let _lease = published_on(&cache, &keys, &gate);
    let soon = FetchOptions::new().with_deadline(Duration::from_millis(20));
    refusal(
        cache.fetch_with(&keys, soon),
        ErrorKind::TimedOut,
        "still running",
    );
    assert_eq!(cache.stats().tiers[1].used_blocks, 0);
    gate.open();
    assert_eq!(serve(&cache, &keys), 3);
}

#[test]
fn blocks_whose_stream_fails_are_never_handed_out() {
    let (cache, keys, gate) = (
        in_memory(&[8]).build().unwrap(),
        chain(1, 3),
        Gate::default(),
    );
    let lease = published_on(&cache, &keys, &gate);
    let mut waiting = pin!(cache.fetch_async(&keys, FetchOptions::new()));
    assert!(poll_once(waiting.as_mut()).is_pending());
    gate.set(Progress::Failed(failure()));
    assert_eq!(block_on(waiting).unwrap().len(), 0);
    drop(lease);
    cache.settle(PATIENCE).unwrap();
    assert_eq!(cache.stats().tiers[0].used_blocks, 0);
}

#[test]
fn a_dropped_lease_keeps_its_blocks_until_its_stream_has_finished() {
    let (cache, gate) = (in_memory(&[4]).build().unwrap(), Gate::default());
    let all = || FetchOptions::new().with_blocks(4);
    cache
        .fetch_with(&[], all())
        .unwrap()
        .use_on(&Stream::new(gate.clone()));
    let now = all().with_deadline(Deadline::NOW);
    refusal(
        cache.fetch_with(&[], now),
        ErrorKind::OutOfMemory,
        "leases hold 4",
    );
    thread::scope(|scope| {
        let with_no_deadline = scope.spawn(|| cache.fetch_with(&[], all()));
        thread::sleep(Duration::from_millis(20));
        assert!(!with_no_deadline.is_finished());
        gate.open();
        assert_eq!(with_no_deadline.join().unwrap().unwrap().len(), 4);
    });
}

#[test]
fn a_stream_that_takes_no_copies_gets_blocks_that_have_arrived() {
    let (cache, gate) = (in_memory(&[4, 8]).build().unwrap(), Gate::default());
    gate.open();
    (1..3).for_each(|name| _ = serve(&cache, &chain(name, 4)));
    let options = FetchOptions::new().on_stream(&Stream::new(gate));
    let lease = cache.fetch_with(&chain(1, 4), options).unwrap();
    lease.layer_fence(1).unwrap().wait(Deadline::NOW).unwrap();
    assert_eq!(lease.published(), 4);
    check(&lease, &chain(1, 4));
}

#[test]
fn a_fetch_whose_copies_could_not_be_queued_is_a_miss() {
    let (cache, gate) = (with_demoted_blocks(1), Gate::default());
    gate.set(Progress::Failing(failure()));
    let options = FetchOptions::new().on_stream(&Stream::new(gate.clone()));
    let hits = cache.fetch_with(&[0], options).unwrap().published();
    let used = cache.stats().tiers[0].used_blocks;
    gate.set(Progress::Failed(failure()));
    assert_eq!((hits, used), (0, 1), "the slot may still be written");
    eventually(|| cache.stats().tiers[0].used_blocks == 0);
}

#[test]
fn fetches_on_a_busy_stream_wait_neither_for_it_nor_for_each_other() {
    let (cache, gate) = (with_demoted_blocks(20), Gate::default());
    let options = || FetchOptions::new().with_deadline(PATIENCE / 10);
    let stream = Stream::new(gate.clone());
    let queued = (0..19).map(|key| cache.fetch_with(&[key], options().on_stream(&stream)));
    let mut leases: Vec<_> = queued.take_while(Result::is_ok).collect();
    leases.push(cache.fetch_with(&[19], options()));
    gate.open();
    let hits = leases.iter().flatten().map(CacheLease::published);
    assert_eq!(hits.sum::<usize>(), 20);
}

#[test]
fn a_stream_that_fails_and_does_not_stop_keeps_its_blocks_but_nobody_waiting() {
    let (cache, keys) = (in_memory(&[4]).build().unwrap(), chain(1, 3));
    let gate = Gate::default();
    drop(published_on(&cache, &keys, &gate));
    gate.set(Progress::Failing(failure()));
    cache.settle(PATIENCE / 10).unwrap();
    assert_eq!(cache.fetch(&keys).unwrap().len(), 0);
    let refused = cache.fetch_with(&keys, whole(&keys));
    refusal(refused, ErrorKind::OutOfMemory, "leases hold 3");
    gate.set(Progress::Failed(failure()));
    eventually(|| cache.stats().leased_blocks == 0);
}

#[test]
fn a_request_that_can_never_fit_waits_for_no_stream() {
    let (cache, gate) = (in_memory(&[4]).build().unwrap(), Gate::default());
    drop(published_on(&cache, &chain(1, 3), &gate));
    let request = thread::spawn(move || cache.fetch_with(&[], whole(&chain(2, 5))));
    eventually(|| request.is_finished());
    gate.open();
    let refused = request.join().unwrap();
    refusal(refused, ErrorKind::OutOfMemory, "has room for 4");
}

#[test]
fn a_clean_stop_writes_through_what_a_stream_was_still_writing() {
    let (folder, keys, gate) = (folder(), chain(1, 3), Gate::default());
    let open = || stored(8, folder.path(), 8).write_through(true).build();
    let cache = open().unwrap();
    drop(published_on(&cache, &keys, &gate));
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        gate.open();
    });
    drop(cache);
    assert_eq!(serve(&open().unwrap(), &keys), 3);
}
