//! The card, with one promise broken on purpose.

use memory_core::{
    Allocation, Backend, BackendInfo, Fence, Move, Request, Result, Stream, Transfer,
};

use crate::card::Card;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    Overlapping,
    Misaligned,
    LosingWrites,
}

#[derive(Debug)]
pub struct Broken(pub Card, pub Defect);

// SAFETY: it is not sound, which is the point; but a wrong address only ever indexes the card's
// own vectors, with bounds checks.
unsafe impl Backend for Broken {
    fn info(&self) -> &BackendInfo {
        self.0.info()
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation> {
        let wrong = match self.1 {
            Defect::Overlapping => request.with_size(request.size().div_ceil(2)),
            Defect::Misaligned => request.with_align(1),
            Defect::LosingWrites => *request,
        };
        // SAFETY: the request is still valid and not empty.
        Ok(Allocation::new(
            unsafe { self.0.allocate(&wrong) }?.addr(),
            request,
        ))
    }

    unsafe fn release(&self, allocation: Allocation, streams: &[Stream]) {
        // SAFETY: the card looks only at the address, which is its own.
        unsafe { self.0.release(allocation, streams) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }
}

// SAFETY: it does some of the moves that it is given.
unsafe impl Transfer for Broken {
    fn supports(&self, step: &Move<'_>) -> bool {
        self.0.supports(step)
    }

    unsafe fn submit(&self, moves: &[Move<'_>], after: &[Fence]) -> Result<Fence> {
        let lost = usize::from(self.1 == Defect::LosingWrites && moves.len() > 1);
        // SAFETY: the caller's duties cover any part of the batch.
        unsafe { self.0.submit(&moves[lost..], after) }
    }
}
