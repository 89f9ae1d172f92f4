//! A batch in flight, from waiting for its turn to knowing that it has stopped.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::{fmt, mem};

use memory_core_handles::internal::{ForkStamp, lock, record_all, wake_all};
use memory_core_handles::{ErrorKind, Fence, Progress, Result, Signal};
use nixl_sys::{NixlError, XferRequest, XferStatus};

use super::batch::{Batch, TRANSFER};
use super::error::{error, failure};
use super::file_queue::Slots;
use super::state::PeerGuard;

/// Starts the transfer of `batch`, unless `added` is an error.
///
/// # Safety
///
/// Every span of the batch came from a region, and each destination from `span_mut`. Until the
/// fence has stopped they stay alive and in place, nothing writes a source and nothing touches a
/// destination.
pub(super) unsafe fn start(
    mut batch: Batch,
    added: Result<()>,
    notification: Option<&[u8]>,
) -> Fence {
    batch.notification = notification.map(Vec::from);
    (added.and_then(|()| launch(batch))).unwrap_or_else(Fence::failed)
}

fn launch(batch: Batch) -> Result<Fence> {
    let agent = batch.agent.clone();
    agent.raw(TRANSFER)?;
    if batch.len() == 0 {
        if let Some(message) = &batch.notification {
            agent.notify(&batch.peer, message)?;
        }
        return Ok(Fence::done());
    }
    let is_for_a_file = batch.is_for_a_file();
    let work = Work {
        connection: agent.try_use_peer(TRANSFER, &batch.peer)?,
        after: Fence::all(record_all(&batch.streams)?),
        posted_pairs: 0,
        batch,
    };
    let transfer = Arc::new(Transfer {
        state: Mutex::new(State {
            stage: Stage::Waiting(work),
            wakers: Vec::new(),
        }),
        is_for_a_file,
        fork: ForkStamp::now(),
    });
    // First, so that a failure to start the thread finds nothing posted.
    let watched = Arc::clone(&transfer);
    (agent.poller).watch(move || !matches!(watched.advance(), Progress::Running))?;
    transfer.poll();
    Ok(Fence::new(transfer))
}

/// A batch with no request running. One for a file may take several requests, one after another.
struct Work {
    connection: Option<PeerGuard>,
    /// The streams that use its memory.
    after: Fence,
    posted_pairs: usize,
    batch: Batch,
}

impl Work {
    /// Posts the next request, unless it must wait for the streams, the peer or the file queue.
    fn try_post(mut self) -> Result<Stage> {
        match self.after.poll() {
            Progress::Running => return Ok(Stage::Waiting(self)),
            progress => progress.into_result()?,
        }
        let agent = &self.batch.agent;
        if self.connection.is_none() {
            self.connection = agent.try_use_peer(TRANSFER, &self.batch.peer)?;
        }
        let (first, left) = (self.posted_pairs, self.batch.len() - self.posted_pairs);
        let slots = (self.batch.is_for_a_file()).then(|| agent.file_queue.try_take(left));
        if self.connection.is_none() || matches!(slots, Some(None)) {
            return Ok(Stage::Waiting(self));
        }
        let slots = slots.flatten();
        self.posted_pairs += slots.as_ref().map_or(left, |slots| slots.count);
        let request = self.batch.request(first..self.posted_pairs)?;
        let running = agent.raw.post_xfer_req(&request, None);
        let posted = Posted {
            request,
            slots,
            work: self,
        };
        Ok(posted.next(running))
    }
}

/// The request is declared first, so that it is released before its registrations.
struct Posted {
    request: XferRequest,
    slots: Option<Slots>,
    work: Work,
}

impl Posted {
    fn check(self) -> Stage {
        let status = self.work.batch.agent.raw.get_xfer_status(&self.request);
        self.next(status.map(|status| status == XferStatus::InProgress))
    }

    fn next(mut self, running: Result<bool, NixlError>) -> Stage {
        let work = &mut self.work;
        match running {
            Ok(true) => Stage::Posted(self),
            Ok(false) if work.posted_pairs < work.batch.len() => Stage::Waiting(self.work),
            Ok(false) => Stage::Finished(Progress::Done),
            Err(cause) => {
                let error = failure(TRANSFER, format_args!("with {}", work.batch.peer), &cause);
                // One part has failed, and NIXL does not say whether the others have stopped.
                // Releasing the request does not wait for them, so it is leaked with its registrations.
                if let Some(peer) = work.connection.take() {
                    peer.mark_lost();
                }
                self.slots = None;
                mem::forget(self);
                Stage::Finished(Progress::Failing(error))
            }
        }
    }
}

enum Stage {
    Waiting(Work),
    Posted(Posted),
    /// A thread has taken the last stage out to call NIXL.
    Busy,
    Finished(Progress),
}

impl Stage {
    fn progress(&self) -> Progress {
        match self {
            Self::Finished(progress) => progress.clone(),
            _ => Progress::Running,
        }
    }
}

/// The poller holds it for as long as it runs, so it is never dropped while posted.
struct Transfer {
    state: Mutex<State>,
    /// NIXL may do file I/O inside its calls, so only the poller makes those.
    is_for_a_file: bool,
    fork: ForkStamp,
}

struct State {
    stage: Stage,
    wakers: Vec<Waker>,
}

impl Transfer {
    fn advance(&self) -> Progress {
        let mut state = lock(&self.state);
        if let Stage::Busy | Stage::Finished(_) = state.stage {
            return state.stage.progress();
        }
        let taken = mem::replace(&mut state.stage, Stage::Busy);
        drop(state);
        let failed = |error| Stage::Finished(Progress::Failed(error));
        let next = match taken {
            Stage::Waiting(work) => work.try_post().unwrap_or_else(failed),
            Stage::Posted(posted) => posted.check(),
            other => other,
        };
        let progress = next.progress();
        let mut state = lock(&self.state);
        state.stage = next;
        if !matches!(progress, Progress::Running) {
            let wakers = mem::take(&mut state.wakers);
            drop(state);
            wake_all(wakers);
        }
        progress
    }
}

// SAFETY: it is done only when NIXL says so of its last request, and failed only with no request
// running. Either is final, and the mutex publishes it. In a forked child none of the work runs.
unsafe impl Signal for Transfer {
    fn poll(&self) -> Progress {
        if self.fork.is_inherited() {
            let detail = "it belongs to the process that this one was forked from";
            Progress::Failing(error(ErrorKind::Unavailable, TRANSFER, detail))
        } else if self.is_for_a_file {
            lock(&self.state).stage.progress()
        } else {
            self.advance()
        }
    }

    fn wake_when_ended(&self, waker: &Waker) -> bool {
        if !self.fork.is_inherited() {
            let waker = waker.clone();
            let mut state = lock(&self.state);
            if !matches!(state.stage, Stage::Finished(_)) {
                state.wakers.push(waker);
            }
        }
        true
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
