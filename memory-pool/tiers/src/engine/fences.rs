//! Waiting for a job's streams without holding a thread.

use std::pin::Pin;
use std::task::{Context, Poll};

use memory_core_handles::internal::record_all;
use memory_core_handles::{Fence, Operation, Result};

use crate::plan::{Job, Work};

/// Once the job's streams have stopped using its memory, they are dropped.
pub(super) fn poll_fences(job: &mut Job, context: &mut Context<'_>) -> Poll<Result<()>> {
    if job.fences.is_none() {
        let fences = record_all(&job.streams)?;
        job.fences = Some(Operation::start((), |()| Fence::all(fences)));
    }
    let fences = job.fences.as_mut().expect("they have been recorded");
    let outcome = std::task::ready!(Pin::new(fences).poll(context));
    job.fences = None;
    if let Err(failed) = outcome {
        // Work that has failed and stopped may have left a buffer half written, but can be freed.
        let error = failed.error().clone();
        if failed.into_buffers().is_none() || !matches!(job.work, Work::Free(_)) {
            return Poll::Ready(Err(error));
        }
    }
    job.streams.clear();
    Poll::Ready(Ok(()))
}
