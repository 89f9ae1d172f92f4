//! The backend behind both host and NUMA memory: anonymous pages, placed by a [`Placer`].
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use memory_core_handles::{
    Access, Allocation, Backend, BackendInfo, Error, Granted, Need, PageType, Request, Result,
    StorageKind, Stream, Transfer, VirtualMemory,
};

use crate::capacity::UNCOMMITTED_BYTES;
use crate::mapping::CommitAccounting;
use crate::mlockall::{LockMode, future_lock_mode};
use crate::pages::check_supported;
use crate::{CpuTransfer, Extent, Mapping, page_size_of};
use memory_core_handles::internal::{ForkStamp, OnFork};

/// The alignment that keeps two blocks of host memory off one cache line.
pub const CACHE_LINE: usize = 64;

/// Decides which NUMA nodes new pages go to. The provided methods leave that to the kernel.
pub trait Placer: Debug + Send + Sync + 'static {
    /// Whether a page is placed the same way wherever it lies in a range, as virtual memory needs.
    fn is_uniform(&self) -> bool {
        true
    }

    /// Whether pages must be faulted in to verify where they are.
    fn must_verify(&self) -> bool {
        false
    }

    /// Sets the policy of a whole reservation before any commit, so that commits need not split it.
    fn prepare(&self, _reservation: Extent) -> Result<()> {
        Ok(())
    }

    /// Places new pages that hold `size` requested bytes. If `populate` is set it faults all of
    /// them in or fails. Returns the node that every page is known to be on.
    ///
    /// # Safety
    ///
    /// The pages are the caller's and hold nothing yet, so they may be discarded.
    unsafe fn place(&self, pages: Extent, _size: usize, populate: bool) -> Result<Option<u16>> {
        if populate {
            pages.populate()?;
        }
        Ok(None)
    }
}

/// The [`Placer`] that leaves placement to the kernel.
#[derive(Debug, Default)]
pub struct DefaultPlacer;

impl Placer for DefaultPlacer {}

/// A backend that makes one mapping for each allocation or reservation.
#[derive(Debug)]
pub struct MmapBackend<P> {
    info: BackendInfo,
    placer: P,
    page_type: PageType,
    page_need: Need,
    populate: bool,
    lock: Option<Need>,
    fork_stamp: ForkStamp,
    /// Set once a reservation had to be made inaccessible, so that commits must call `mprotect`.
    commits_open_pages: AtomicBool,
    /// Set once a reservation was kept out of `mlockall`, so that commits must lock their pages.
    commits_lock_pages: AtomicBool,
}

impl<P: Placer> MmapBackend<P> {
    /// A backend of default pages that are faulted in on first touch.
    pub fn new(name: &str, placer: P) -> Self {
        let info = BackendInfo::new(name, StorageKind::System, Access::Direct);
        Self {
            info: info
                .with_alignment(CACHE_LINE)
                .with_granularity(crate::page_size()),
            placer,
            page_type: PageType::Default,
            page_need: Need::Required,
            populate: false,
            lock: None,
            fork_stamp: ForkStamp::now(),
            commits_open_pages: AtomicBool::new(false),
            commits_lock_pages: AtomicBool::new(false),
        }
    }

    /// Chooses the type of page.
    pub fn with_page_type(mut self, page_type: PageType, need: Need) -> Self {
        (self.page_type, self.page_need) = (page_type, need);
        // Sizes are not rounded up to a preferred page size that this machine lacks.
        if need == Need::Preferred
            && let Err(error) = check_supported(page_type)
        {
            tracing::warn!(backend = self.info.name(), %error, "falling back to smaller pages");
            return self.with_page_type(fallback_page_type(page_type).unwrap_or_default(), need);
        }
        let on_fork = match page_type.huge_size() {
            Some(_) => OnFork::CopiedUnlessHuge,
            None => OnFork::Copied,
        };
        self.info = (self.info.with_granularity(page_size_of(page_type))).with_on_fork(on_fork);
        self
    }

    /// Faults every page in when it is allocated or committed.
    pub fn populated(mut self) -> Self {
        self.populate = true;
        self
    }

    /// Locks every page when it is allocated or committed.
    pub fn locked(mut self, need: Need) -> Self {
        self.lock = Some(need);
        self
    }

    /// The placer.
    pub fn placer(&self) -> &P {
        &self.placer
    }

    /// Gives new pages every property that was asked for.
    ///
    /// # Safety
    ///
    /// As for [`Placer::place`].
    unsafe fn apply_page_options(&self, pages: Extent, request: &Request<'_>) -> Result<Granted> {
        let collapse =
            pages.page_type() == PageType::TransparentHuge && self.page_need == Need::Required;
        let populate = self.populate
            || request.is_populated()
            || self.lock.is_some()
            || collapse
            || pages.is_reserved_huge()
            || self.placer.must_verify();
        // SAFETY: the caller's duty is the same.
        let node = unsafe { self.placer.place(pages, request.size(), populate) }?;
        if collapse {
            pages.collapse()?;
        }
        let locked = match self.lock {
            // These are never swapped.
            _ if pages.is_reserved_huge() => true,
            None => false,
            Some(Need::Preferred) => pages
                .lock(LockMode::AtOnce)
                .inspect_err(|error| tracing::warn!(%error, "going on with unlocked pages"))
                .is_ok(),
            Some(_) => pages.lock(LockMode::AtOnce).map(|()| true)?,
        };
        let granted = Granted::default().with_page_type(pages.page_type());
        Ok(granted.with_node(node).with_locked(locked))
    }

    fn allocate_as(&self, page_type: PageType, request: &Request<'_>) -> Result<Allocation> {
        let attempt = (self.check_process(page_type, "allocate"))
            .and_then(|()| Mapping::new(request.size(), request.align(), page_type))
            .and_then(|mapping| {
                // SAFETY: the mapping is new.
                let granted = unsafe { self.apply_page_options(mapping.extent(), request) }?;
                Ok(into_allocation(mapping, request)
                    .with_granted(granted)
                    .with_zeroed(true))
            });
        match (attempt, fallback_page_type(page_type)) {
            (Err(error), Some(smaller)) if self.page_need == Need::Preferred => {
                tracing::warn!(backend = self.info.name(), %error, "falling back to smaller pages");
                self.allocate_as(smaller, request)
            }
            (attempt, _) => attempt,
        }
    }

    fn reserve_range(&self, request: &Request<'_>) -> Result<Allocation> {
        let map = |accounting| {
            Mapping::with_accounting(request.size(), request.align(), self.page_type, accounting)
        };
        // One usable mapping stays one entry of `vm.max_map_count` however scattered the commits.
        // Only where overcommit is forbidden must each commit be a change of protection.
        let mapping = map(CommitAccounting::Uncounted).or_else(|_| {
            let mapping = map(CommitAccounting::AddressesOnly)?;
            self.commits_open_pages.store(true, Ordering::SeqCst);
            Ok::<_, Error>(mapping)
        })?;
        (self.commits_lock_pages).fetch_or(mapping.escaped_mlockall(), Ordering::SeqCst);
        // Otherwise a crash would write terabytes of zeros to the core file.
        let _ = mapping.extent().advise(libc::MADV_DONTDUMP);
        self.placer.prepare(mapping.extent())?;
        UNCOMMITTED_BYTES.fetch_add(request.size(), Ordering::Relaxed);
        Ok(into_allocation(mapping, request))
    }

    /// A forked child does not inherit reserved huge pages; their addresses may have been reused.
    fn lost_ranges_in_fork(&self) -> bool {
        self.page_type.huge_size().is_some() && self.fork_stamp.is_inherited()
    }

    /// Blocks are told from their parent's by the process that made the backend, so a forked child
    /// needs a backend of its own for reserved huge pages.
    fn check_process(&self, page_type: PageType, operation: &'static str) -> Result<()> {
        (page_type.huge_size()).map_or(Ok(()), |_| self.fork_stamp.check(operation))
    }

    fn with_backend_name(&self, error: Error) -> Error {
        error.with_backend(self.info.name())
    }
}

fn fallback_page_type(page_type: PageType) -> Option<PageType> {
    match page_type {
        PageType::Default | PageType::Small => None,
        PageType::TransparentHuge => Some(PageType::Default),
        _ => Some(PageType::TransparentHuge),
    }
}

/// The token owns the mapping until [`free_allocation`].
fn into_allocation(mapping: Mapping, request: &Request<'_>) -> Allocation {
    let allocation = Allocation::new(mapping.extent().addr(), request);
    allocation.with_token(Box::into_raw(Box::new(mapping)).expose_provenance() as u64)
}

/// # Safety
///
/// The allocation comes from [`into_allocation`], is passed once, and is no longer used.
unsafe fn free_allocation(allocation: Allocation) {
    let mapping = ptr::with_exposed_provenance_mut::<Mapping>(allocation.token() as usize);
    // SAFETY: the token is the box that `into_allocation` leaked.
    drop(unsafe { Box::from_raw(mapping) });
}

// SAFETY: each allocation is a private mapping of its own, zeroed by the kernel and aligned to at
// least a page, that lives until it is released. Reserved huge pages are always populated, so no
// touch can fault. The options change only while the value is owned, before it serves anyone.
unsafe impl<P: Placer> Backend for MmapBackend<P> {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        self.allocate_as(self.page_type, request)
            .map_err(|error| self.with_backend_name(error))
    }

    unsafe fn release(&self, allocation: Allocation, _: &[Stream]) {
        // SAFETY: the caller passes a live allocation of ours, once.
        unsafe { free_allocation(allocation) }
    }

    unsafe fn resize(
        &self,
        allocation: Allocation,
        request: &Request<'_>,
        _: &[Stream],
    ) -> Option<Allocation> {
        let mapping = ptr::with_exposed_provenance_mut::<Mapping>(allocation.token() as usize);
        // SAFETY: the token is the box that `into_allocation` leaked, and the caller owns it.
        let mapping = unsafe { &mut *mapping };
        let mut granted = allocation.granted();
        if request.size() > mapping.len() {
            // Once the pages have moved there is no way back, so nothing may be left that can fail.
            let is_plain = matches!(self.page_type, PageType::Default | PageType::Small)
                && !(self.populate || request.is_populated() || self.lock.is_some())
                && !self.placer.must_verify()
                && request.align() <= crate::page_size();
            is_plain.then_some(())?;
            granted = granted.with_node(None);
        }
        // Shares of nodes are shares of the size.
        self.placer.is_uniform().then_some(())?;
        // SAFETY: nothing uses the allocation, and the caller replaces it with the result.
        unsafe { mapping.resize(request.size()) }.then_some(())?;
        let resized = Allocation::new(mapping.extent().addr(), request);
        Some(resized.with_token(allocation.token()).with_granted(granted))
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(&CpuTransfer)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        // One range cannot change from reserved huge pages to others part of the way along.
        let may_change = self.page_need == Need::Preferred && self.page_type.huge_size().is_some();
        (self.placer.is_uniform() && !may_change).then_some(self)
    }
}

// SAFETY: a reservation is a private mapping of its own, so its pages are contiguous and read as
// zero or as what was last written. Each call touches only the pages that it is given.
unsafe impl<P: Placer> VirtualMemory for MmapBackend<P> {
    fn page_size(&self) -> usize {
        self.info.granularity()
    }

    unsafe fn reserve(&self, request: &Request<'_>) -> Result<Allocation> {
        self.reserve_range(request)
            .map_err(|error| self.with_backend_name(error))
    }

    unsafe fn commit(&self, addr: usize, request: &Request<'_>) -> Result<Granted> {
        (self.check_process(self.page_type, "commit"))
            .map_err(|error| self.with_backend_name(error))?;
        let pages = Extent::new(addr, request.size(), self.page_type);
        if self.commits_open_pages.load(Ordering::SeqCst) {
            pages.make_usable().map_err(|cause| {
                self.with_backend_name(
                    Error::from_io("commit", "mprotect", &cause).with_requested(pages.size()),
                )
            })?;
        }
        // The kernel is asked anew, since the program may have called `munlockall`.
        let may_lock = self.commits_lock_pages.load(Ordering::SeqCst);
        let lock_mode = may_lock.then(future_lock_mode).flatten();
        let request = match lock_mode {
            Some(LockMode::AtOnce) => request.populated(),
            _ => *request,
        };
        let lock = |granted: Granted| match lock_mode {
            Some(mode) if !granted.is_locked() => pages.lock(mode).map(|()| granted),
            _ => Ok(granted),
        };
        // SAFETY: the caller passes uncommitted pages of one of our reservations.
        let granted = unsafe {
            self.apply_page_options(pages, &request)
                .and_then(lock)
                .map_err(|error| {
                    pages.discard();
                    self.with_backend_name(error)
                })
        }?;
        UNCOMMITTED_BYTES.fetch_sub(pages.size(), Ordering::Relaxed);
        Ok(granted)
    }

    unsafe fn decommit(&self, addr: usize, size: usize) {
        UNCOMMITTED_BYTES.fetch_add(size, Ordering::Relaxed);
        if !self.lost_ranges_in_fork() {
            // SAFETY: the caller passes unused pages of one of our reservations.
            unsafe { Extent::new(addr, size, self.page_type).discard() }
        }
    }

    unsafe fn unreserve(&self, reservation: Allocation) {
        UNCOMMITTED_BYTES.fetch_sub(reservation.size(), Ordering::Relaxed);
        // SAFETY: the caller passes a live reservation of ours, once.
        unsafe { free_allocation(reservation) }
    }
}

/// Gives a tuple struct around a [`MmapBackend`] its options and its `Backend` implementation, which
/// keeps this crate out of that struct's public signatures.
#[macro_export]
macro_rules! forward_mmap_backend {
    ($backend:ty) => {
        impl $backend {
            /// Chooses the type of page. Sizes are rounded up to whole pages of that type.
            ///
            /// Required huge pages are faulted in at once, so that a shortage is an error. Preferred
            /// ones fall back to transparent huge pages and then to default ones;
            /// [`Block::granted`](memory_core_handles::Block::granted) says which a block has.
            #[must_use]
            pub fn with_page_type(
                self,
                page_type: memory_core_handles::PageType,
                need: memory_core_handles::Need,
            ) -> Self {
                Self(self.0.with_page_type(page_type, need))
            }

            /// Faults every page in when it is allocated or committed, with several threads. If the
            /// machine or the cgroup has no room for them, that is an error and nothing is killed.
            #[must_use]
            pub fn populated(self) -> Self {
                Self(self.0.populated())
            }

            /// Populates every page and keeps it out of swap, within `RLIMIT_MEMLOCK`.
            #[must_use]
            pub fn locked(self, need: memory_core_handles::Need) -> Self {
                Self(self.0.locked(need))
            }
        }

        memory_core_handles::forward_backend!([] $backend => 0);
    };
}
