//! Work that has not ended, from a stream and a tier that the test controls.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory_core::{
    Access, Allocation, BackendInfo, Fence, Move, Progress, Queue, Result, Signal, Transfer,
};

use crate::*;

/// Work that ends when the test says so.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gate(Arc<OnceLock<Progress>>);

impl Gate {
    pub(crate) fn open(&self) {
        let _ = self.0.set(Progress::Done);
    }
}

// SAFETY: it stands for no work on memory, and its answer changes only once.
unsafe impl Signal for Gate {
    fn poll(&self) -> Progress {
        self.0.get().cloned().unwrap_or(Progress::Running)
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
    let failure = Error::new(ErrorKind::Device, "launch", "the kernel failed");
    gate.0.set(Progress::Failed(failure)).unwrap();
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
