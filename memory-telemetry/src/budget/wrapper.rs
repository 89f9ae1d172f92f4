//! The wrapper that holds any backend to a budget.
#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::sync::Weak;

use memory_core_handles::internal::{contain_panic, find_layer, offer};
use memory_core_handles::{
    Allocation, Backend, BackendInfo, Error, Granted, Reclaim, Registration, Request, Result,
    StorageKind, Stream, StreamOrder, Transfer, VirtualMemory, delegate,
};

use super::handle::Budget;
use super::lease::Lease;
use crate::discovery::MemoryResourceKind;

/// A backend held to a [`Budget`], from [`Budget::wrap`].
///
/// An allocation is charged its size, rounded up to the backend's granularity, and so are committed
/// pages. Reserved addresses cost nothing. A pool or tiers above it are asked to reclaim when
/// anyone under the same limit runs short.
#[derive(Debug)]
pub struct Budgeted<B> {
    /// Before the lease, so that its memory is freed before its charge is released.
    upstream: B,
    lease: Lease,
    charged_to: ChargedTo,
}

/// The budgets of a wrapper and of the wrappers beneath it.
#[derive(Clone, Debug, Default)]
struct ChargedTo(Vec<Budget>);

impl Budget {
    /// Holds `backend` to this budget. Errors and listings call it `holder`.
    ///
    /// Put it beneath a pool: it then counts what the pool takes, and can ask the pool to trim.
    ///
    /// If `backend` is already held to a budget, as a shared pool may be, no budget or resource is
    /// charged for it again. A query's budget that is nested in the pool's thus counts the query's
    /// blocks, while the pool's counts its pages.
    ///
    /// It logs a warning if `backend` does not allocate from this budget's resource.
    pub fn wrap<B: Backend>(&self, holder: impl Into<String>, backend: B) -> Budgeted<B> {
        let info = backend.info();
        // Memory that the CPU addresses may get its pages only when it is first touched.
        let is_eager =
            !info.access().is_addressable() || matches!(info.kind(), StorageKind::Disk(_));
        if self.is_elsewhere(info.kind()) {
            tracing::warn!(
                budget = self.name(),
                resource = self.resource().id,
                backend = info.name(),
                "a budget wraps a backend whose memory is not on its resource"
            );
        }
        let lease = Lease::empty(self, holder.into(), is_eager);
        let mut charged_to = find_layer::<ChargedTo>(&backend)
            .cloned()
            .unwrap_or_default();
        lease.exempt_from(&charged_to.0);
        charged_to.0.push(self.clone());
        Budgeted {
            lease,
            charged_to,
            upstream: backend,
        }
    }

    /// Refuses a backend that [`wrap`](Self::wrap) would warn about.
    #[doc(hidden)]
    pub fn check_can_limit(&self, backend: &impl Backend) -> Result<()> {
        if !self.is_elsewhere(backend.info().kind()) {
            return Ok(());
        }
        let (budget, resource, backend) = (self.name(), self.resource().id, backend.info().name());
        let detail = format!("the budget `{budget}` is on {resource}, and cannot limit {backend}");
        Err(Error::invalid("use a budget", detail))
    }

    /// Whether memory of this kind is known not to come from this budget's resource.
    fn is_elsewhere(&self, kind: StorageKind) -> bool {
        let resource = self.resource();
        let is_another_device = |vendor: &str, ordinal: u32| {
            let is_numbered = ["cuda:", "rocm:"]
                .iter()
                .any(|it| resource.id.starts_with(it));
            let is_another = is_numbered && resource.id != format!("{vendor}:{ordinal}");
            // An AMD APU's runtime may allocate device memory from the pinned resource.
            resource.id != format!("pinned:rocm:{ordinal}")
                && (resource.kind != MemoryResourceKind::Device || is_another)
        };
        match kind {
            StorageKind::System | StorageKind::Pinned => !resource.is_host_memory(),
            StorageKind::Disk(_) => resource.kind != MemoryResourceKind::Disk,
            StorageKind::Device(ordinal) => is_another_device("cuda", ordinal),
            StorageKind::RocmDevice(ordinal) => is_another_device("rocm", ordinal),
            // Unified memory moves between the host and a GPU, and a third party's may be anywhere.
            _ => false,
        }
    }
}

impl<B: Backend> Budgeted<B> {
    /// The budget that it is held to.
    pub fn budget(&self) -> &Budget {
        self.lease.budget()
    }

    /// The backend inside.
    pub fn upstream(&self) -> &B {
        &self.upstream
    }

    fn cost(&self, size: usize) -> u64 {
        let unit = self.upstream.info().granularity() as u64;
        (size as u64).div_ceil(unit).saturating_mul(unit)
    }

    /// Charges first, so that the budget holds at every instant, and refunds if `take` fails.
    fn charged<T>(
        &self,
        bytes: u64,
        request: &Request<'_>,
        operation: &'static str,
        take: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        (self.lease).charge(bytes, || 0, request.deadline(), operation)?;
        let refund = Refund(&self.lease, bytes);
        take().inspect(|_| std::mem::forget(refund))
    }

    fn paging(&self) -> &dyn VirtualMemory {
        (self.upstream.virtual_memory()).expect("a backend's capabilities never change")
    }
}

/// Gives a charge back on drop, which covers an upstream that panics too.
struct Refund<'a>(&'a Lease, u64);

impl Drop for Refund<'_> {
    fn drop(&mut self) {
        self.0.shrink(self.1);
    }
}

// SAFETY: a call is either refused before it has any effect, or reaches the upstream unchanged.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> Backend for Budgeted<B> {
    delegate! {
        to self.upstream;
        fn info(&self) -> &BackendInfo;
        fn transfer(&self) -> Option<&dyn Transfer>;
        fn ordering(&self) -> Option<&dyn StreamOrder>;
        fn registration(&self) -> Option<&dyn Registration>;
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        // SAFETY: the request is the caller's, who has checked it.
        let take = || unsafe { self.upstream.allocate(request) };
        self.charged(self.cost(request.size()), request, "allocate", take)
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        let _refund = Refund(&self.lease, self.cost(allocation.size()));
        // SAFETY: every allocation of this wrapper is one of the upstream's.
        unsafe { self.upstream.release(allocation, streams) };
    }

    /// Only the difference is charged.
    unsafe fn resize(
        &self,
        allocation: Allocation,
        request: &Request<'_>,
        streams: &[Stream],
    ) -> Option<Allocation> {
        let (old, new) = (self.cost(allocation.size()), self.cost(request.size()));
        let more = new.saturating_sub(old);
        if more > 0 {
            (self
                .lease
                .charge(more, || old, request.deadline(), "resize"))
            .ok()?;
        }
        let mut refund = Refund(&self.lease, more);
        // SAFETY: every allocation of this wrapper is one of the upstream's.
        let resized = unsafe { self.upstream.resize(allocation, request, streams) }?;
        refund.1 = old.saturating_sub(new);
        // A refund can reach a waker, whose panic must not hide that the size has changed.
        contain_panic(|| drop(refund));
        Some(resized)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.upstream.virtual_memory().map(|_| self as _)
    }

    fn subscribe(&self, holder: Weak<dyn Reclaim>) {
        self.lease.subscribe(holder.clone());
        self.upstream.subscribe(holder);
    }

    fn find_layer(&self, kind: TypeId) -> Option<&dyn Any> {
        offer(&self.charged_to, kind).or_else(|| self.upstream.find_layer(kind))
    }
}

// SAFETY: a commit is refused whole or reaches the upstream unchanged, as the other calls all do.
#[deny(clippy::missing_trait_methods)]
unsafe impl<B: Backend> VirtualMemory for Budgeted<B> {
    delegate! {
        to self.paging();
        fn page_size(&self) -> usize;
        unsafe fn reserve(&self, request: &Request<'_>) -> Result<Allocation>;
        unsafe fn unreserve(&self, reservation: Allocation);
    }

    unsafe fn commit(&self, addr: usize, request: &Request<'_>) -> Result<Granted> {
        // SAFETY: the caller's reservation is one of the upstream's.
        let take = || unsafe { self.paging().commit(addr, request) };
        self.charged(request.size() as u64, request, "commit", take)
    }

    unsafe fn decommit(&self, addr: usize, size: usize) {
        let _refund = Refund(&self.lease, size as u64);
        // SAFETY: the caller's pages were committed by the upstream.
        unsafe { self.paging().decommit(addr, size) };
    }

    /// The charge stays in place, so no other holder can take the room in between.
    unsafe fn remap(&self, from: usize, to: usize, request: &Request<'_>) -> Result<Granted> {
        let refund = Refund(&self.lease, request.size() as u64);
        // SAFETY: both ranges lie in reservations of the upstream.
        unsafe { self.paging().remap(from, to, request) }.inspect(|_| std::mem::forget(refund))
    }
}
