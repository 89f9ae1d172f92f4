//! The backend behind an arena.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Mutex};

use memory_core_handles::internal::{ForkStamp, OnFork, lock};
use memory_core_handles::{
    Allocation, Backend, BackendInfo, Deadline, Error, ErrorKind, Failed, MemoryDescriptor,
    NixlDescriptor, RegionMut, Registration, Request, Result, Span, Stream, Transfer,
};

use crate::placement::{IDLE, NodeId, Placement};

pub(super) struct ArenaBackend<S> {
    /// Never moved or mutably borrowed again, so its span stays valid.
    storage: Arc<S>,
    base: usize,
    page: usize,
    capacity: usize,
    info: BackendInfo,
    registered: Option<NixlDescriptor>,
    fork: ForkStamp,
    pages: Mutex<Pages>,
}

struct Pages {
    placement: Placement,
    free_bytes: usize,
}

impl<S: RegionMut + MemoryDescriptor> ArenaBackend<S> {
    pub(super) fn new(storage: S, page: usize) -> Result<Self, Failed<S>> {
        if let Err(error) = make_ready(storage.span(), page) {
            return Err(Failed::new(error, Some(storage)));
        }
        let mut storage = Arc::new(storage);
        let registered = storage.nixl_descriptor();
        let span = Arc::get_mut(&mut storage)
            .expect("the only owner")
            .span_mut();
        let (base, capacity) = (span.addr(), span.size() / page * page);
        let on_fork = match span.is_copied_by_fork() {
            true => OnFork::Copied,
            false => OnFork::NotCopied,
        };
        let info = BackendInfo::new("arena", span.kind(), span.access())
            .with_alignment(1 << (base | page).trailing_zeros())
            .with_granularity(page)
            .with_on_fork(on_fork)
            .in_one_region();

        let mut placement = Placement::new();
        let whole = placement.add_extent(base..base + capacity);
        placement.free(whole, IDLE);
        let pages = Mutex::new(Pages {
            placement,
            free_bytes: capacity,
        });
        Ok(Self {
            storage,
            base,
            page,
            capacity,
            info,
            registered,
            fork: ForkStamp::now(),
            pages,
        })
    }
}

/// Checks that `storage` holds a page, and waits for its streams.
fn make_ready(storage: Span<'_>, page: usize) -> Result<()> {
    let size = storage.size();
    if page == 0 || page > size {
        let detail = format!("storage of {size} bytes has no page of {page} bytes");
        return Err(Error::invalid("make an arena", detail));
    }
    storage.settle(Deadline::NEVER)
}

impl<S> ArenaBackend<S> {
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn free_bytes(&self) -> usize {
        if self.fork.is_inherited() {
            0
        } else {
            lock(&self.pages).free_bytes
        }
    }

    fn refuse(&self, kind: ErrorKind, detail: &str, request: &Request<'_>) -> Error {
        Error::new(kind, "allocate", detail)
            .with_backend(self.info.name())
            .with_requested(request.size())
    }
}

// SAFETY: buffers are disjoint nodes of the placement, inside a region that is ours alone and stays
// in place. It offers no ordering, so a block waits for its streams before it comes back.
unsafe impl<S: RegionMut + 'static> Backend for ArenaBackend<S> {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        (self.fork.check("allocate")).map_err(|error| error.with_backend(self.info.name()))?;
        if request.align() > self.info.alignment() && self.info.alignment() != self.page {
            return Err(self.refuse(
                ErrorKind::Unsupported,
                "its pages do not have that alignment",
                request,
            ));
        }
        let size = request.size().next_multiple_of(self.page);
        let mut pages = lock(&self.pages);
        let found = if pages.placement.is_full() {
            None
        } else {
            pages
                .placement
                .take_aligned(IDLE, size, request.align(), usize::MAX)
        };
        let Some((node, addr)) = found else {
            let error = self.refuse(
                ErrorKind::OutOfMemory,
                "no run of free pages is long enough",
                request,
            );
            return Err(error
                .with_usage(self.capacity, pages.free_bytes)
                .with_limit("the arena's size", self.capacity));
        };
        pages.free_bytes -= size;
        Ok(Allocation::new(addr, request).with_token(node.into()))
    }

    unsafe fn release(&self, allocation: Allocation, _streams: &[Stream]) {
        if !self.fork.is_inherited() {
            let mut pages = lock(&self.pages);
            pages.free_bytes += allocation.size().next_multiple_of(self.page);
            pages.placement.free(allocation.token() as NodeId, IDLE);
        }
    }

    unsafe fn resize(
        &self,
        allocation: Allocation,
        request: &Request<'_>,
        _streams: &[Stream],
    ) -> Option<Allocation> {
        (!self.fork.is_inherited()).then_some(())?;
        let node = allocation.token() as NodeId;
        let [old, new] =
            [allocation.size(), request.size()].map(|it| it.next_multiple_of(self.page));
        let Pages {
            placement,
            free_bytes,
        } = &mut *lock(&self.pages);
        (!placement.is_full()).then_some(())?;
        if new < old {
            let tail = placement.split(node, new);
            placement.free(tail, IDLE);
        } else if new > old {
            let window = placement.window_after(node, new - old, 1, None)?;
            for segment in placement.claim_window(&window) {
                placement.absorb(node, segment.node);
            }
        }
        *free_bytes = *free_bytes + old - new;
        Some(Allocation::new(allocation.addr(), request).with_token(node.into()))
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        S::span(&self.storage).transfer()
    }

    fn registration(&self) -> Option<&dyn Registration> {
        self.registered.and(Some(self))
    }
}

impl<S: RegionMut> Registration for ArenaBackend<S> {
    fn descriptor(&self, addr: usize, size: usize) -> Option<NixlDescriptor> {
        self.registered?.narrow(addr.checked_sub(self.base)?, size)
    }
}

impl<S> fmt::Debug for ArenaBackend<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArenaAllocator")
            .field("kind", &self.info.kind())
            .field("page_size", &self.page)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
