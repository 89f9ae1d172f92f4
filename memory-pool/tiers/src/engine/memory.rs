//! One tier's backend: taking memory from it, giving it back, and describing parts of it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use memory_core_handles::internal::wait::{Turn, in_turn};
use memory_core_handles::internal::{ForkStamp, OnFork};
use memory_core_handles::{
    Allocation, Backend, Block, Deadline, ErrorKind, Label, Memory, Region, RegionMut, Request,
    Result, Span,
};

use crate::layout::Layout;
use crate::plan::Patience;
use crate::space::{Growth, GrowthKind, Release, Supply};

/// No reservation takes more than this share of what `RLIMIT_AS` leaves, unless it must.
const ADDRESS_SHARE: u64 = 8;

pub(crate) struct TierMemory {
    pub(crate) backend: Arc<dyn Backend>,
    layout: Layout,
    label: Label,
    /// An empty block, whose span has all but the range of any other.
    template: Block,
    process: ForkStamp,
    is_copied_by_fork: bool,
}

impl TierMemory {
    pub(crate) fn new(backend: Arc<dyn Backend>, layout: Layout, label: Label) -> Result<Self> {
        Ok(Self {
            template: Memory::new(Arc::clone(&backend)).alloc(0)?,
            process: ForkStamp::now(),
            is_copied_by_fork: backend.info().on_fork() == OnFork::Copied,
            backend,
            layout,
            label,
        })
    }

    pub(crate) fn name(&self) -> &str {
        self.backend.info().name()
    }

    #[inline]
    pub(crate) fn span(&self, addr: usize, size: usize) -> Span<'_> {
        let of = self.template.span();
        Span::new(addr, size, of.kind(), of.access())
            .with_transfer(of.transfer())
            .made_by(self.process, self.is_copied_by_fork)
    }

    /// `size` bytes at `addr`, as a region.
    ///
    /// # Safety
    ///
    /// The range is backed. While the region exists no stream uses it, nothing else writes it, and
    /// nothing else reads it if the region is written.
    pub(super) unsafe fn region(&self, addr: usize, size: usize) -> TierRegion<'_> {
        TierRegion(self.span(addr, size))
    }

    /// Asks for less and less, until the backend agrees or refuses even the least.
    ///
    /// # Safety
    ///
    /// The growth was planned on this tier's map, and no other is running.
    pub(super) unsafe fn grow(
        &self,
        growth: Growth,
        patience: &Patience,
        waker: impl FnOnce() -> Waker,
    ) -> Result<(Range<usize>, Option<Allocation>)> {
        let unit = self.layout.supply.unit();
        let mut size = growth.most;
        if growth.kind == GrowthKind::Reserve
            && !self.layout.is_disk
            && let Some(room) = memory_os::address_room()
        {
            size = size.min((room / ADDRESS_SHARE) as usize);
        }
        let ask = |size, may_wait: bool| {
            let request = Request::new(size).with_label(self.label);
            let request = if may_wait {
                request
            } else {
                request.with_deadline(Deadline::NOW)
            };
            // SAFETY: the size is whole units within the plan, and the caller vouches for that.
            unsafe { self.ask(growth.kind, request) }
        };
        // Spare bytes are not worth a wait.
        while size / unit * unit > growth.least {
            match ask(size / unit * unit, false) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => size /= 4,
                outcome => return outcome,
            }
        }
        let attempt = || ask(growth.least, patience.may_wait());
        match patience {
            Patience::None | Patience::Passes => attempt(),
            Patience::GivesWay => in_turn(Some(Deadline::NOW), attempt),
            Patience::Queues { turn, .. } => match turn.try_lock() {
                Ok(mut turn) => turn
                    .get_or_insert_with(|| Turn::new(waker()))
                    .attempt(attempt),
                // Another tier is growing in this turn, perhaps further up this thread's stack.
                Err(_) => attempt(),
            },
        }
    }

    /// # Safety
    ///
    /// The request is for a non-zero number of units. Pages to commit are reserved and uncommitted.
    unsafe fn ask(
        &self,
        kind: GrowthKind,
        request: Request<'_>,
    ) -> Result<(Range<usize>, Option<Allocation>)> {
        let request = match (kind, self.layout.supply) {
            (GrowthKind::Reserve, supply) => request.with_align(supply.unit()),
            (_, Supply::Chunks(_)) => request.with_align(self.layout.align(request.size())),
            _ => request,
        };
        request.check()?;
        let range = |addr: usize| addr..addr + request.size();
        // SAFETY: the request is checked, and the caller vouches for the rest.
        let allocation = unsafe {
            match (kind, self.backend.virtual_memory()) {
                (GrowthKind::Commit { addr }, Some(paging)) => {
                    return paging.commit(addr, &request).map(|_| (range(addr), None));
                }
                (GrowthKind::Reserve, Some(paging)) => paging.reserve(&request)?,
                _ => self.backend.allocate(&request)?,
            }
        };
        Ok((range(allocation.addr()), Some(allocation)))
    }

    /// # Safety
    ///
    /// The memory has left this tier's map, nothing uses it, and it is released only once.
    pub(super) unsafe fn release(&self, release: &Release) {
        // SAFETY: the map had these pages, reservations and chunks from this backend, and a range
        // of pages lies in one reservation. Reservations come only with all of their pages.
        unsafe {
            if let Some(paging) = self.backend.virtual_memory() {
                (release.pages.iter()).for_each(|it| paging.decommit(it.start, it.len()));
                (release.reservations.iter()).for_each(|&it| paging.unreserve(it));
            }
            (release.chunks.iter()).for_each(|&it| self.backend.release(it, &[]));
        }
    }
}

/// A range that a job has to itself.
pub(super) struct TierRegion<'a>(Span<'a>);

// SAFETY: the caller of `TierMemory::region` vouches for the range, and the rest of the span is the
// backend's own description.
unsafe impl Region for TierRegion<'_> {
    fn span(&self) -> Span<'_> {
        self.0
    }
}

// SAFETY: that caller also vouches that a region which is written has no other user.
unsafe impl RegionMut for TierRegion<'_> {
    fn span_mut(&mut self) -> Span<'_> {
        self.0
    }
}
