//! The tracker as a backend.
//!
//! A block is recorded after the upstream allocates it and removed before the upstream frees it,
//! so a thread that gets the same address never finds the old record.
#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::sync::Weak;

use memory_core_handles::internal::{HeedsMayBlock, wait};
use memory_core_handles::{
    Allocation, Backend, BackendInfo, Granted, Label, Reclaim, Registration, Request, Result,
    Stream, StreamOrder, Transfer, VirtualMemory, delegate,
};

use super::counters::Mode;
use super::handle::Tracker;

impl<B: Backend> Tracker<B> {
    /// A future that has to wait makes several attempts, of which only the last can fail it.
    #[cold]
    #[inline(never)]
    fn count_failure(&self, label: Label) {
        if !wait::is_awaited_again() {
            self.counters.failed(label);
        }
    }

    #[cold]
    #[inline(never)]
    fn count_allocation_slowly(
        &self,
        addr: usize,
        size: usize,
        label: Label,
        stream: Option<&Stream>,
    ) {
        match self.counters.mode() {
            Mode::PerBlock => self
                .live_ranges
                .add(&self.counters, addr, size, label, stream),
            _ => self.counters.allocated(label, size),
        }
    }

    /// # Safety
    ///
    /// As for [`Backend::release`].
    #[cold]
    #[inline(never)]
    unsafe fn release_slowly(&self, allocation: Allocation, streams: &[Stream]) {
        match self.counters.mode() {
            _ if self.counters.process.is_inherited() => {}
            Mode::PerBlock => {
                // A trace has one stream for each free, so it gets the one that was added last.
                self.live_ranges.remove(
                    &self.counters,
                    allocation.addr(),
                    allocation.size(),
                    streams.last(),
                )
            }
            _ => self
                .counters
                .freed(allocation.label(), allocation.size(), 1),
        }
        // SAFETY: the caller's duties are the same.
        unsafe { self.upstream.release(allocation, streams) }
    }
}

// SAFETY: every call reaches the upstream unchanged, and its answer comes back unchanged.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> Backend for Tracker<B> {
    delegate! {
        to self.upstream;
        fn info(&self) -> &BackendInfo;
        fn transfer(&self) -> Option<&dyn Transfer>;
        fn ordering(&self) -> Option<&dyn StreamOrder>;
        fn registration(&self) -> Option<&dyn Registration>;
        fn subscribe(&self, holder: Weak<dyn Reclaim>);
    }

    #[inline(always)]
    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        self.counters.process.check("allocate")?;
        // SAFETY: the caller's duties are the same.
        let new = unsafe { self.upstream.allocate(request) }
            .inspect_err(|_| self.count_failure(request.label()))?;
        if self
            .counters
            .try_allocated(new.label(), new.size())
            .is_none()
        {
            self.count_allocation_slowly(new.addr(), new.size(), new.label(), request.stream());
        }
        Ok(new)
    }

    #[inline]
    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        // SAFETY: the caller's duties are the same, either way.
        unsafe {
            match self
                .counters
                .try_freed(allocation.label(), allocation.size())
            {
                Some(()) => self.upstream.release(allocation, streams),
                None => self.release_slowly(allocation, streams),
            }
        }
    }

    /// It counts as a free and an allocation.
    unsafe fn resize(
        &self,
        allocation: Allocation,
        request: &Request<'_>,
        streams: &[Stream],
    ) -> Option<Allocation> {
        let is_listed = self.own_counters()?.mode() == Mode::PerBlock;
        let record = is_listed.then(|| self.live_ranges.set_aside(allocation.addr()));
        // SAFETY: the caller's duties are the same.
        let new = unsafe { self.upstream.resize(allocation, request, streams) }?;
        match record {
            Some(record) => record.free(&self.counters, streams.last()),
            None => (self.counters).freed(allocation.label(), allocation.size(), 1),
        }
        self.count_allocation_slowly(new.addr(), new.size(), new.label(), request.stream());
        Some(new)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.upstream.virtual_memory().and(Some(Paging::of(self)))
    }

    fn find_layer(&self, kind: TypeId) -> Option<&dyn Any> {
        let may_write = kind == TypeId::of::<HeedsMayBlock>() && self.live_ranges.is_recorded();
        self.upstream.find_layer(kind).filter(|_| !may_write)
    }
}

/// Keeps `VirtualMemory` out of the tracker's public API: it is reached only through
/// `Backend::virtual_memory`, and so only when the upstream has it.
#[repr(transparent)]
struct Paging<B>(Tracker<B>);

impl<B: Backend> Paging<B> {
    fn of(tracker: &Tracker<B>) -> &Self {
        // SAFETY: `Paging` is a transparent wrapper of the tracker, and the lifetime is kept.
        unsafe { &*std::ptr::from_ref(tracker).cast() }
    }

    fn upstream(&self) -> &dyn VirtualMemory {
        self.0
            .upstream
            .virtual_memory()
            .expect("a backend's capabilities never change")
    }

    fn count_commit(&self, addr: usize, request: &Request<'_>, outcome: &Result<Granted>) {
        let (ranges, Some(counters)) = (&self.0.live_ranges, self.0.own_counters()) else {
            return;
        };
        match outcome {
            Ok(_) => ranges.add(counters, addr, request.size(), request.label(), None),
            Err(_) => counters.failed(request.label()),
        }
    }

    fn count_decommit(&self, addr: usize, size: usize) {
        if let Some(counters) = self.0.own_counters() {
            self.0.live_ranges.remove(counters, addr, size, None);
        }
    }
}

// SAFETY: as for `Backend`.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> VirtualMemory for Paging<B> {
    delegate! {
        to self.upstream();
        fn page_size(&self) -> usize;
        unsafe fn reserve(&self, request: &Request<'_>) -> Result<Allocation>;
        unsafe fn unreserve(&self, reservation: Allocation);
    }

    unsafe fn commit(&self, addr: usize, request: &Request<'_>) -> Result<Granted> {
        self.0.counters.process.check("commit")?;
        // SAFETY: the caller's duties are the same.
        let outcome = unsafe { self.upstream().commit(addr, request) };
        self.count_commit(addr, request, &outcome);
        outcome
    }

    unsafe fn decommit(&self, addr: usize, size: usize) {
        self.count_decommit(addr, size);
        // SAFETY: the caller's duties are the same.
        unsafe { self.upstream().decommit(addr, size) }
    }

    unsafe fn remap(&self, from: usize, to: usize, request: &Request<'_>) -> Result<Granted> {
        self.count_decommit(from, request.size());
        // SAFETY: the caller's duties are the same.
        let outcome = unsafe { self.upstream().remap(from, to, request) };
        self.count_commit(to, request, &outcome);
        outcome
    }
}
