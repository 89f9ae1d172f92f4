//! A request that has missed the quick search, and what can come of an attempt to serve it.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use memory_core_handles::{Deadline, Error, ErrorKind, Request, Result, Stream};

use super::state::State;
use super::taken_node::TakenNode;
use crate::placement::{BinId, IDLE, NodeId, Window, bin_of};
use memory_core_handles::internal::ordering::{InFlight, SetId};

/// How many unpromising nodes a search looks at while memory is not short.
pub(super) const USUAL_TRIES: usize = 32;

/// A request, as the pool will place it.
pub(super) struct Miss<'a> {
    pub(super) size: usize,
    pub(super) align: usize,
    pub(super) request: Request<'a>,
    /// The stream whose freed memory it may take.
    pub(super) reuses: Option<&'a Stream>,
    /// The set of the capture that its stream is in.
    pub(super) set: Option<SetId>,
    /// The live block that these bytes must follow, to make it as large as the request.
    pub(super) extends: Option<NodeId>,
}

/// The bin that only the request's stream may take from.
#[derive(Clone, Copy)]
pub(super) struct OwnBin {
    pub(super) bin: BinId,
    /// `None` in a capture, whose blocks have no stamps.
    pub(super) in_flight: Option<InFlight>,
}

impl Miss<'_> {
    /// It is valid until the lock is released.
    pub(super) fn own_bin(&self, state: &mut State) -> Option<OwnBin> {
        let (list, in_flight) = if let Some(set) = self.set {
            let member = state.pending.member(self.reuses?);
            (member.filter(|member| member.set == set)?.list?, None)
        } else {
            let own = state.pending.list_of(self.reuses?)?;
            (own.list, Some(own.in_flight))
        };
        let bin = bin_of(list);
        Some(OwnBin { bin, in_flight })
    }

    /// Looks for one free node that holds the block.
    pub(super) fn search(&self, state: &mut State, tries: usize) -> Option<TakenNode> {
        self.extends.is_none().then_some(())?;
        let own = self.own_bin(state).map(|own| own.bin);
        let take = |bin| (state.placement).take_aligned(bin, self.size, self.align, tries);
        let found = own.into_iter().chain([IDLE]).find_map(take)?;
        Some(state.hand_out(found, self.size))
    }

    /// The best place for the block, across free nodes and holes of whole `page`s.
    pub(super) fn window(
        &self,
        state: &State,
        page: usize,
        own: Option<OwnBin>,
        tries: usize,
    ) -> Option<Window> {
        let (placement, own) = (&state.placement, own.map(|own| own.bin));
        match self.extends {
            Some(node) => placement.window_after(node, self.size, page, own),
            None => placement.cheapest_window(self.size, self.align, page, own, tries),
        }
    }

    /// What to ask of the upstream. Pool memory serves any stream, so none is named.
    pub(super) fn upstream_request(&self, size: usize, effort: &Effort) -> Request<'static> {
        let request = Request::new(size).with_label(self.request.label());
        let request = if self.request.is_populated() {
            request.populated()
        } else {
            request
        };
        (effort.deadline).map_or(request, |deadline| request.with_deadline(deadline))
    }
}

/// How hard an attempt tries.
#[derive(Default)]
pub(super) struct Effort {
    /// Memory is short, so it searches everywhere and asks for no more than the request needs.
    pub(super) exact_size: bool,
    /// The upstream has refused, so it prefers moving pages to asking again.
    pub(super) was_refused: bool,
    /// It may grow past the bound on waste.
    pub(super) may_waste: bool,
    /// For the upstream.
    pub(super) deadline: Option<Deadline>,
}

impl Effort {
    pub(super) fn tries(&self) -> usize {
        if self.exact_size {
            usize::MAX
        } else {
            USUAL_TRIES
        }
    }
}

pub(super) enum Attempt {
    Got(TakenNode),
    /// Growing would pass the bound on waste, unless this many more bytes become idle.
    Wasteful(usize),
    Short(Shortage),
}

pub(super) struct Shortage {
    /// How much to give back before trying again.
    pub(super) bytes: usize,
    /// Addresses that the next attempt is likely to need.
    pub(super) keep: Range<usize>,
    /// The upstream's error; `None` if the pool's own limit is in the way.
    pub(super) refusal: Option<Error>,
    /// Whether other threads were growing or trimming the pool, and its `progress` at the time.
    pub(super) contended: bool,
    pub(super) progress: u64,
}

impl Shortage {
    pub(super) fn new(state: &State, bytes: usize, keep: Range<usize>) -> Self {
        Self {
            bytes,
            keep,
            refusal: None,
            contended: state.is_changing(),
            progress: state.progress(),
        }
    }

    /// Only a lack of memory can be cured by making room.
    pub(super) fn refused(mut self, failure: Failure) -> Result<Attempt> {
        let error = match failure {
            Failure::Error(error) => error,
            Failure::Panic(payload) => resume_unwind(payload),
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
pub(super) enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

pub(super) fn ask_upstream<T>(call: impl FnOnce() -> Result<T>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(call))
        .map_err(Failure::Panic)?
        .map_err(Failure::Error)
}
