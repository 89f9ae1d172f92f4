//! A wrapper that fails calls on demand and counts what is outstanding.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use memory_core_handles::{
    Allocation, Backend, BackendInfo, Error, ErrorKind, Fence, Granted, Move, Reclaim,
    Registration, Request, Result, Span, Stream, StreamOrder, Transfer, VirtualMemory, delegate,
};

/// The controls of one or more [`Faulty`] backends. Clones share them.
///
/// The calls that count, and can fail, are `allocate`, `reserve`, `commit` and `remap`, which run
/// out of memory, and `submit` and `fill`, which meet an I/O error.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    calls: AtomicU64,
    /// The number of the next call to fail, or zero.
    next: AtomicU64,
    period: AtomicU64,
    injected: AtomicU64,
    held: AtomicUsize,
    reservations: AtomicUsize,
}

impl Faults {
    /// Controls that fail nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails the `n`-th call from now, counted from one, and no other. Zero fails none.
    pub fn fail_nth(&self, n: u64) {
        self.0.period.store(0, SeqCst);
        self.0.next.store(
            if n == 0 {
                0
            } else {
                self.calls().saturating_add(n)
            },
            SeqCst,
        );
    }

    /// Fails one call in every `period`. Zero fails none.
    pub fn fail_every(&self, period: u64) {
        self.0.next.store(0, SeqCst);
        self.0.period.store(period, SeqCst);
    }

    /// The calls so far.
    pub fn calls(&self) -> u64 {
        self.0.calls.load(SeqCst)
    }

    /// The calls that were made to fail.
    pub fn injected(&self) -> u64 {
        self.0.injected.load(SeqCst)
    }

    /// The bytes that are allocated or committed.
    pub fn held_bytes(&self) -> usize {
        self.0.held.load(SeqCst)
    }

    /// Whether every allocation, page and reservation has come back.
    pub fn is_clean(&self) -> bool {
        self.held_bytes() == 0 && self.0.reservations.load(SeqCst) == 0
    }

    fn fails(&self, call: u64) -> bool {
        call == self.0.next.load(SeqCst) || call.is_multiple_of(self.0.period.load(SeqCst))
    }

    fn is_due(&self) -> bool {
        self.fails(self.0.calls.load(SeqCst) + 1)
    }

    fn call(&self, kind: ErrorKind, operation: &'static str) -> Result<()> {
        let call = self.0.calls.fetch_add(1, SeqCst) + 1;
        if self.fails(call) {
            self.0.injected.fetch_add(1, SeqCst);
            return Err(Error::new(kind, operation, "injected fault"));
        }
        Ok(())
    }
}

/// A backend whose calls fail when its [`Faults`] say so.
#[derive(Debug)]
pub struct Faulty<B> {
    upstream: B,
    faults: Faults,
}

impl<B: Backend> Faulty<B> {
    /// Puts `upstream` under the control of `faults`.
    pub fn new(upstream: B, faults: &Faults) -> Self {
        Self {
            upstream,
            faults: faults.clone(),
        }
    }

    fn paging(&self) -> &dyn VirtualMemory {
        self.upstream
            .virtual_memory()
            .expect("offered only when the upstream has it")
    }

    fn mover(&self) -> &dyn Transfer {
        self.upstream
            .transfer()
            .expect("offered only when the upstream has it")
    }
}

// SAFETY: a call either fails without effect or reaches the upstream unchanged.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> Backend for Faulty<B> {
    delegate! {
        to self.upstream;
        fn info(&self) -> &BackendInfo;
        fn ordering(&self) -> Option<&dyn StreamOrder>;
        fn registration(&self) -> Option<&dyn Registration>;
        fn subscribe(&self, holder: Weak<dyn Reclaim>);
        fn find_layer(&self, kind: std::any::TypeId) -> Option<&dyn std::any::Any>;
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        self.faults.call(ErrorKind::OutOfMemory, "allocate")?;
        // SAFETY: the caller's duties are the same.
        let allocation = unsafe { self.upstream.allocate(request) }?;
        self.faults.0.held.fetch_add(allocation.size(), SeqCst);
        Ok(allocation)
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        self.faults.0.held.fetch_sub(allocation.size(), SeqCst);
        // SAFETY: the caller's duties are the same.
        unsafe { self.upstream.release(allocation, streams) }
    }

    unsafe fn resize(
        &self,
        allocation: Allocation,
        request: &Request<'_>,
        streams: &[Stream],
    ) -> Option<Allocation> {
        // The fault is left for the allocation that follows, which can report it.
        if self.faults.is_due() {
            return None;
        }
        // SAFETY: the caller's duties are the same.
        let resized = unsafe { self.upstream.resize(allocation, request, streams) }?;
        self.faults.0.calls.fetch_add(1, SeqCst);
        self.faults.0.held.fetch_add(resized.size(), SeqCst);
        self.faults.0.held.fetch_sub(allocation.size(), SeqCst);
        Some(resized)
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        self.upstream.transfer().and(Some(self))
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.upstream.virtual_memory().and(Some(self))
    }
}

// SAFETY: as for `Backend`.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> VirtualMemory for Faulty<B> {
    fn page_size(&self) -> usize {
        self.paging().page_size()
    }

    unsafe fn reserve(&self, request: &Request<'_>) -> Result<Allocation> {
        self.faults.call(ErrorKind::OutOfMemory, "reserve")?;
        // SAFETY: the caller's duties are the same.
        let reservation = unsafe { self.paging().reserve(request) }?;
        self.faults.0.reservations.fetch_add(1, SeqCst);
        Ok(reservation)
    }

    unsafe fn commit(&self, addr: usize, request: &Request<'_>) -> Result<Granted> {
        self.faults.call(ErrorKind::OutOfMemory, "commit")?;
        // SAFETY: the caller's duties are the same.
        let granted = unsafe { self.paging().commit(addr, request) }?;
        self.faults.0.held.fetch_add(request.size(), SeqCst);
        Ok(granted)
    }

    unsafe fn decommit(&self, addr: usize, size: usize) {
        self.faults.0.held.fetch_sub(size, SeqCst);
        // SAFETY: the caller's duties are the same.
        unsafe { self.paging().decommit(addr, size) }
    }

    unsafe fn remap(&self, from: usize, to: usize, request: &Request<'_>) -> Result<Granted> {
        if let Err(fault) = self.faults.call(ErrorKind::OutOfMemory, "remap") {
            // SAFETY: the caller gives these pages up, whatever the outcome.
            unsafe { self.decommit(from, request.size()) };
            return Err(fault);
        }
        self.faults.0.held.fetch_sub(request.size(), SeqCst);
        // SAFETY: the caller's duties are the same.
        let granted = unsafe { self.paging().remap(from, to, request) }?;
        self.faults.0.held.fetch_add(request.size(), SeqCst);
        Ok(granted)
    }

    unsafe fn unreserve(&self, reservation: Allocation) {
        self.faults.0.reservations.fetch_sub(1, SeqCst);
        // SAFETY: the caller's duties are the same.
        unsafe { self.paging().unreserve(reservation) }
    }
}

// SAFETY: as for `Backend`, except that a failed batch is half done, and has stopped.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> Transfer for Faulty<B> {
    fn supports(&self, step: &Move<'_>) -> bool {
        self.mover().supports(step)
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        let Err(fault) = self.faults.call(ErrorKind::Io, "copy") else {
            // SAFETY: the caller's duties are the same.
            return unsafe { self.mover().submit(moves, after) };
        };
        if moves.len() > 1 {
            // SAFETY: the caller's duties cover any part of the batch.
            unsafe { self.mover().submit(&moves[..moves.len() / 2], after) }?
                .wait_until_stopped()?;
        }
        Ok(Fence::failed(fault))
    }

    unsafe fn copy_blocking(&self, _moves: &[Move<'_>], _streams: &[Stream]) -> Option<Result<()>> {
        // Every copy goes through `submit`, where it can be failed.
        None
    }

    unsafe fn submit_on(&self, _: &Stream, _: &[Vec<Move<'_>>]) -> Option<Result<Vec<Fence>>> {
        None
    }

    unsafe fn fill(&self, dst: Span<'_>, byte: u8, after: &[Fence]) -> Result<Fence> {
        self.faults.call(ErrorKind::Io, "fill")?;
        // SAFETY: the caller's duties are the same.
        unsafe { self.mover().fill(dst, byte, after) }
    }
}
