//! A wrapper that registers whatever its upstream hands out.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use memory_core_handles::internal::{ForkStamp, lock};
use memory_core_handles::{
    Allocation, Backend, BackendInfo, NixlDescriptor, Reclaim, Registration, Request, Result,
    Stream, StreamOrder, Transfer, VirtualMemory, delegate,
};

use crate::registrar::{NixlRegistrar, registered};

/// A backend whose every allocation is registered, from before it is handed out until it is freed.
///
/// Put a pool, an arena or a block pool on top: each chunk is then registered once, and every
/// buffer in it has a [`nixl_descriptor`](memory_core_handles::MemoryDescriptor::nixl_descriptor). It
/// offers no virtual memory, so registered pages are never decommitted or moved. A peer may be
/// writing them, so they give no slice; `read_at`, `write_at` and copies work.
#[derive(Debug)]
pub struct NixlBackend<B> {
    /// In an `Arc` so that it can be leaked along with memory that would not deregister.
    upstream: Arc<B>,
    registrar: Box<dyn NixlRegistrar>,
    info: BackendInfo,
    /// By address.
    ranges: Mutex<BTreeMap<usize, NixlDescriptor>>,
    process: ForkStamp,
}

impl<B: Backend> NixlBackend<B> {
    /// Registers the memory of `upstream` with `registrar`.
    pub fn new(upstream: B, registrar: impl NixlRegistrar) -> Self {
        let info = upstream.info();
        Self {
            info: info.clone().with_access(registered(info.access())),
            upstream: Arc::new(upstream),
            registrar: Box::new(registrar),
            ranges: Mutex::default(),
            process: ForkStamp::now(),
        }
    }

    /// `None` in a forked child, which must leave its parent's registrations alone.
    fn ranges(&self) -> Option<MutexGuard<'_, BTreeMap<usize, NixlDescriptor>>> {
        (!self.process.is_inherited()).then(|| lock(&self.ranges))
    }

    /// Calls the registrar. If it panics, the memory may be registered, so the upstream is leaked.
    fn call_registrar(&self, call: impl FnOnce(&dyn NixlRegistrar) -> Result<()>) -> Result<()> {
        let upstream = mem::ManuallyDrop::new(Arc::clone(&self.upstream));
        let outcome = call(&*self.registrar);
        drop(mem::ManuallyDrop::into_inner(upstream));
        outcome
    }
}

// SAFETY: the memory is the upstream's, with no more access, and goes back only when the registrar
// has deregistered it.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> Backend for NixlBackend<B> {
    delegate! {
        to self.upstream;
        fn transfer(&self) -> Option<&dyn Transfer>;
        fn ordering(&self) -> Option<&dyn StreamOrder>;
        fn subscribe(&self, holder: Weak<dyn Reclaim>);
        fn find_layer(&self, kind: std::any::TypeId) -> Option<&dyn std::any::Any>;
    }

    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        self.process.check("allocate")?;
        let mut range = NixlDescriptor::of(self.info.kind(), 0, request.size())?;
        // A peer knows nothing of streams, so it must not get memory that one is still using.
        // SAFETY: the caller's duties are the same.
        let allocation = unsafe { self.upstream.allocate(&request.without_stream()) }?;
        range.addr = allocation.addr() as u64;
        // SAFETY: the allocation is not empty, and `release` deregisters it before it goes back.
        if let Err(error) = self.call_registrar(|registrar| unsafe { registrar.register(&range) }) {
            // SAFETY: it is the upstream's, and has not been handed out.
            unsafe { self.upstream.release(allocation, &[]) };
            return Err(error.with_requested(request.size()));
        }
        lock(&self.ranges).insert(allocation.addr(), range);
        Ok(allocation)
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        let range = (self.ranges()).and_then(|mut ranges| ranges.remove(&allocation.addr()));
        let deregister = |range| {
            // SAFETY: `allocate` registered the range, and it has just left the map.
            self.call_registrar(|registrar| unsafe { registrar.deregister(&range) })
        };
        match range.map(deregister) {
            // SAFETY: the caller's duties are the same.
            Some(Ok(())) => unsafe { self.upstream.release(allocation, streams) },
            _ => mem::forget(Arc::clone(&self.upstream)),
        }
    }

    /// Peers know the registered range, so it cannot change.
    unsafe fn resize(&self, _: Allocation, _: &Request<'_>, _: &[Stream]) -> Option<Allocation> {
        None
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    fn registration(&self) -> Option<&dyn Registration> {
        Some(self)
    }
}

impl<B: Backend> Registration for NixlBackend<B> {
    fn descriptor(&self, addr: usize, size: usize) -> Option<NixlDescriptor> {
        let ranges = self.ranges()?;
        let (start, range) = ranges.range(..=addr).next_back()?;
        range.narrow(addr - start, size)
    }
}
