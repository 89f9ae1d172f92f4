//! Carrying out a job, with no lock held.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::task::Waker;
use std::{mem, ptr};

use memory_core_handles::Result;
use memory_core_handles::internal::contain_panic;

use super::transfer::Backends;
use super::unwind::catch_panic;
use crate::plan::{BufferCopy, Patience, Work};

thread_local! {
    /// The stack and the tier from whose backend this thread is taking memory.
    static GROWING: Cell<Option<(*const Backends, usize)>> = const { Cell::new(None) };
}

/// The tier of `backends` that this thread is growing, if it is.
pub(crate) fn growing_tier(backends: &Backends) -> Option<usize> {
    (GROWING.get()).and_then(|(stack, tier)| ptr::eq(stack, backends).then_some(tier))
}

/// A budget or a pool in whose queue a refused growth stays wakes `waker` when it may have room.
///
/// # Safety
///
/// The work is that of a job which the planner of these backends made ready, and is done once.
pub(super) unsafe fn execute(
    backends: &Backends,
    work: &mut Work,
    waker: impl FnOnce() -> Waker,
) -> Result<()> {
    let outer = GROWING.get();
    // SAFETY: the planner gives a job its ranges to itself, and makes it ready only after its streams.
    let outcome = catch_panic(|| unsafe {
        match work {
            Work::Copy { copies, .. } => backends.copy_all(copies),
            Work::Grow {
                tier,
                growth,
                patience,
                granted,
            } => {
                GROWING.set(Some((backends, *tier)));
                // Its turn may end with this job, and no lock is held here.
                let patience = mem::replace(patience, Patience::None);
                *granted = Some(backends.memories[*tier].grow(*growth, &patience, waker)?);
            }
            Work::Release { tier, release } => backends.memories[*tier].release(release),
            Work::Compact { tier, plan, .. } => backends.compact(*tier, plan)?,
            Work::Free(_) => {}
        }
        Ok(())
    });
    GROWING.set(outer);
    contain_panic(|| log(backends, work, &outcome));
    outcome
}

fn log(backends: &Backends, work: &Work, outcome: &Result<()>) {
    let name = |tier: &usize| backends.memories[*tier].name();
    match (work, outcome) {
        (Work::Copy { copies, is_spill }, _) => {
            let (from, to) = (name(&copies[0].from.tier), name(&copies[0].to.tier));
            let error = |copy: &BufferCopy| copy.outcome.clone()?.err();
            let copied = || copies.iter().filter(|copy| error(copy).is_none());
            let (buffers, bytes) = (copied().count(), copied().map(|it| it.len).sum::<usize>());
            match (buffers, is_spill) {
                (0, _) => {}
                (_, true) => tracing::debug!(from, to, buffers, bytes, "spilled"),
                (_, false) => tracing::debug!(from, to, buffers, bytes, "fetched"),
            }
            if let Some(error) = copies.iter().find_map(error) {
                tracing::warn!(from, to, %error, "a copy failed");
            }
        }
        (Work::Grow { tier, .. }, Err(error)) => {
            tracing::info!(tier = name(tier), %error, "a tier gave no room");
        }
        (Work::Compact { tier, plan, .. }, Ok(())) => {
            tracing::debug!(tier = name(tier), buffers = plan.moves.len(), "compacted");
        }
        (Work::Compact { tier, .. }, Err(error)) => {
            tracing::warn!(tier = name(tier), %error, "a copy failed");
        }
        _ => {}
    }
}
