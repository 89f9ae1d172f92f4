//! Getting more memory from the upstream, by pages or by chunks, with the lock released.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::slice;

use memory_core::{Deadline, Error, ErrorKind, Granted, Request, Result, Stream, VirtualMemory};

use super::engine::{Engine, Supply};
use super::state::{Piece, State};
use crate::placement::{BinId, HOLES, IDLE, Pane, Window};
use crate::spin::Guard;

/// Addresses reserved at a time by a pool with no limit. A full range is followed by another.
const UNLIMITED_RANGE: usize = 256 << 30;
/// The bounds of a chunk whose size follows the pool's.
const CHUNK_SIZES: Range<usize> = 2 << 20..256 << 20;

/// A request, as the pool will place it.
pub(super) struct Want<'a> {
    pub(super) size: usize,
    pub(super) align: usize,
    pub(super) request: Request<'a>,
    /// The stream whose freed memory it may take.
    pub(super) reuses: Option<&'a Stream>,
}

impl Want<'_> {
    fn own_bin(&self, state: &State) -> Option<BinId> {
        state.lanes.bin(self.reuses?)
    }

    /// Looks everywhere that needs no driver call.
    pub(super) fn search(&self, state: &mut State) -> Option<Piece> {
        let own = self.own_bin(state);
        state.take(self.size, self.align, own).or_else(|| {
            // The stream's own memory and idle memory beside it may be enough together.
            let window = state
                .placement
                .cheapest_window(self.size, self.align, 1, Some(own?))?;
            let panes = (window.cost == 0).then(|| state.placement.claim_window(&window))?;
            Some(fuse(state, &panes, &window))
        })
    }

    /// What to ask of the upstream. Pool memory serves any stream, so none is named.
    fn upstream_request(&self, size: usize, deadline: Option<Deadline>) -> Request<'static> {
        let request = Request::new(size).with_label(self.request.label());
        let request = if self.request.is_populated() {
            request.populated()
        } else {
            request
        };
        deadline.map_or(request, |deadline| request.with_deadline(deadline))
    }
}

pub(super) enum Attempt {
    Got(Piece),
    Short(Shortage),
}

pub(super) struct Shortage {
    /// How much to give back before trying again.
    pub(super) bytes: usize,
    /// Addresses that the next attempt is likely to want.
    pub(super) keep: Range<usize>,
    /// The upstream's error; `None` if the pool's own limit is in the way.
    pub(super) refusal: Option<Error>,
    /// Whether other threads were growing or trimming the pool, and its `progress` at the time.
    pub(super) crowded: bool,
    pub(super) progress: u64,
}

impl Shortage {
    fn new(state: &State, bytes: usize, keep: Range<usize>) -> Self {
        Self {
            bytes,
            keep,
            refusal: None,
            crowded: state.is_changing(),
            progress: state.progress,
        }
    }

    /// Only a want of memory can be cured by making room.
    fn refused(mut self, setback: Setback) -> Result<Attempt> {
        let error = match setback {
            Setback::Error(error) => error,
            Setback::Panic(payload) => resume_unwind(payload),
        };
        if error.kind() != ErrorKind::OutOfMemory {
            return Err(error);
        }
        self.refusal = Some(error);
        Ok(Attempt::Short(self))
    }
}

/// Why the upstream gave nothing. It may call a user's `Reclaim`, and if that panics the pool puts
/// its tables right, as after an error, before the panic goes on.
enum Setback {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

fn ask_upstream<T>(call: impl FnOnce() -> Result<T>) -> Result<T, Setback> {
    catch_unwind(AssertUnwindSafe(call))
        .map_err(Setback::Panic)?
        .map_err(Setback::Error)
}

impl Engine {
    /// The upstream's virtual memory, if the pool grows by pages.
    pub(super) fn paging(&self) -> Option<(&dyn VirtualMemory, usize)> {
        match self.supply {
            Supply::Pages { page, .. } => Some((self.upstream.virtual_memory()?, page)),
            Supply::Chunks { .. } => None,
        }
    }

    /// Searches once more, and then grows if the limit and the upstream allow. If `frugal`, it asks
    /// for no more than the request needs.
    pub(super) fn attempt(
        &self,
        want: &Want<'_>,
        frugal: bool,
        deadline: Option<Deadline>,
    ) -> Result<Attempt> {
        loop {
            let mut state = self.state.lock();
            if let Some(piece) = want.search(&mut state) {
                return Ok(Attempt::Got(piece));
            }
            let (Some((paging, page)), Supply::Pages { stride, .. }) = (self.paging(), self.supply)
            else {
                return self.add_chunk(state, want, frugal, deadline);
            };
            let unit = if frugal { page } else { stride };
            match state
                .placement
                .cheapest_window(want.size, want.align, unit, want.own_bin(&state))
            {
                Some(window) => {
                    return self.commit_window(state, paging, &window, want, frugal, deadline);
                }
                None => drop(state),
            }
            self.reserve_range(paging, page, want)?;
        }
    }

    fn headroom(&self, state: &State) -> usize {
        self.limit - state.reserved - state.arriving
    }

    fn reserve_range(
        &self,
        paging: &dyn VirtualMemory,
        page: usize,
        want: &Want<'_>,
    ) -> Result<()> {
        // The slack lets the pool align the block, so the upstream need only align to its page.
        let slack = want.align.max(page) - paging.page_size();
        let least = want.size.next_multiple_of(page) + slack;
        // Live blocks never move, so a full pool needs spare addresses to place a large one.
        let usual = if self.limit == usize::MAX {
            UNLIMITED_RANGE
        } else {
            self.limit.min(1 << 40) * 4
        };
        let mut size = usual.next_multiple_of(page).max(least);
        let reservation = loop {
            let request = Request::new(size).with_align(paging.page_size());
            // SAFETY: the request is checked first, and is a non-zero number of the upstream's pages.
            let reserve = |()| unsafe { paging.reserve(&request) };
            match request.check().and_then(reserve) {
                Ok(reservation) => break reservation,
                Err(_) if size > least => size = (size / 4 / page * page).max(least),
                Err(error) => return Err(error.with_requested(want.request.size())),
            }
        };
        let (start, end) = (reservation.addr(), reservation.addr() + size);
        let usable = start.next_multiple_of(page)..end / page * page;
        let mut state = self.state.lock();
        state.extents.insert(usable.start, reservation);
        let node = state.placement.add_extent(usable);
        state.placement.free(node, HOLES, 0);
        Ok(())
    }

    fn commit_window(
        &self,
        mut state: Guard<'_, State>,
        paging: &dyn VirtualMemory,
        window: &Window,
        want: &Want<'_>,
        frugal: bool,
        deadline: Option<Deadline>,
    ) -> Result<Attempt> {
        let mut shortage = Shortage::new(&state, window.cost, window.block.clone());
        let headroom = self.headroom(&state);
        if window.cost > headroom {
            shortage.bytes -= headroom;
            return Ok(Attempt::Short(shortage));
        }
        // Claiming the whole window keeps it from other threads, and from a reclaim that the
        // upstream may start while we wait for it.
        let panes = state.placement.claim_window(window);
        state.expect(window.cost, frugal);
        drop(state);

        let outcome = commit_holes(paging, &panes, want, deadline);

        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.stop_expecting(window.cost, frugal);
        match outcome {
            Ok(granted) => {
                granted
                    .into_iter()
                    .for_each(|granted| state.arrived(window.cost, granted));
                let piece = fuse(state, &panes, window);
                self.note_growth(guard, window.cost);
                Ok(Attempt::Got(piece))
            }
            Err(setback) => {
                for pane in panes {
                    match want
                        .reuses
                        .filter(|_| pane.bin != IDLE && pane.bin != HOLES)
                    {
                        Some(stream) => state.lanes.free(
                            pane.node,
                            slice::from_ref(stream),
                            true,
                            &mut state.placement,
                        ),
                        None => _ = state.placement.free(pane.node, pane.bin, 0),
                    }
                }
                shortage.refused(setback)
            }
        }
    }

    fn add_chunk(
        &self,
        mut state: Guard<'_, State>,
        want: &Want<'_>,
        frugal: bool,
        deadline: Option<Deadline>,
    ) -> Result<Attempt> {
        let mut shortage = Shortage::new(&state, want.size, 0..0);
        let headroom = self.headroom(&state);
        if want.size > headroom {
            shortage.bytes -= headroom;
            return Ok(Attempt::Short(shortage));
        }
        let usual = match self.supply {
            Supply::Chunks { size: Some(size) } => size,
            _ => (state.reserved / 4).clamp(CHUNK_SIZES.start, CHUNK_SIZES.end),
        };
        // A whole number of such blocks leaves no unusable tail when the size repeats.
        let blocks = (usual.min(headroom) / want.size).max(1);
        let unit = self
            .upstream
            .info()
            .granularity()
            .next_multiple_of(self.granule);
        let padded = |size: usize| {
            Some(size.next_multiple_of(unit))
                .filter(|&size| size <= headroom)
                .unwrap_or(size)
        };
        let size = padded(if frugal {
            want.size
        } else {
            blocks * want.size
        });
        let request = want.upstream_request(size, deadline).with_align(want.align);
        request.check()?;
        state.expect(size, frugal);
        drop(state);

        // SAFETY: the request is checked, and not empty.
        let outcome = ask_upstream(|| unsafe { self.upstream.allocate(&request) });

        let mut state = self.state.lock();
        state.stop_expecting(size, frugal);
        let chunk = match outcome {
            Ok(chunk) => chunk,
            Err(setback) => return shortage.refused(setback),
        };
        let addr = chunk.addr();
        state.extents.insert(addr, chunk);
        state.arrived(chunk.size(), chunk.granted());
        let node = state.placement.add_extent(addr..addr + chunk.size());
        let node = state
            .placement
            .fuse(node, [].into_iter(), &(addr..addr + want.size));
        let piece = state.hand_out((node, addr), want.size);
        self.note_growth(state, chunk.size());
        Ok(Attempt::Got(piece))
    }

    /// Unlocks first, since a subscriber is the user's code.
    fn note_growth(&self, state: Guard<'_, State>, bytes: usize) {
        let reserved = state.reserved;
        drop(state);
        tracing::debug!(backend = self.info.name(), bytes, reserved, "pool grew");
    }
}

/// Makes one block of the panes of `window`, all of which have pages.
fn fuse(state: &mut State, panes: &[Pane], window: &Window) -> Piece {
    let rest = panes[1..].iter().map(|pane| pane.node);
    let node = state.placement.fuse(panes[0].node, rest, &window.block);
    state.hand_out((node, window.block.start), window.block.len())
}

/// Commits all the holes among `panes` or none, and returns what holds for them, if there are any.
fn commit_holes(
    paging: &dyn VirtualMemory,
    panes: &[Pane],
    want: &Want<'_>,
    deadline: Option<Deadline>,
) -> Result<Option<Granted>, Setback> {
    let holes = || {
        panes
            .iter()
            .filter(|pane| pane.bin == HOLES)
            .map(|pane| &pane.range)
    };
    let mut all: Option<Granted> = None;
    for (done, hole) in holes().enumerate() {
        let request = want.upstream_request(hole.len(), deadline);
        // SAFETY: a hole is whole, uncommitted pages of a live reservation, and we have claimed it.
        match ask_upstream(|| unsafe { paging.commit(hole.start, &request) }) {
            Ok(granted) => all = Some(all.map_or(granted, |all| all.intersect(granted))),
            Err(setback) => {
                // SAFETY: these were committed just above, and nothing has seen them.
                holes()
                    .take(done)
                    .for_each(|hole| unsafe { paging.decommit(hole.start, hole.len()) });
                return Err(setback);
            }
        }
    }
    Ok(all)
}
