//! One NIXL request, from checking its ranges to knowing that it has stopped.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use memory_core_handles::internal::lock;
use memory_core_handles::internal::{ForkStamp, record_all};
use memory_core_handles::{
    Error, ErrorKind, Fence, NixlDescriptor, NixlMemType, Progress, Result, Signal, Span, Stream,
};
use nixl_sys::{NixlError, OptArgs, XferDescList, XferOp, XferRequest, XferStatus};

use super::error::{error, failure};
use super::registrations::{RegisteredRange, mem_type};
use super::state::{AgentState, PeerGuard};

const TRANSFER: &str = "transfer";

fn invalid(detail: String) -> Error {
    error(ErrorKind::InvalidInput, TRANSFER, detail)
}

/// Ranges that have been checked, and whatever must outlive their transfer.
pub(super) struct Batch {
    direction: XferOp,
    /// Ours, then the peer's.
    pairs: Vec<[NixlDescriptor; 2]>,
    notification: Option<Vec<u8>>,
    streams: Vec<Stream>,
    registrations: Vec<Arc<RegisteredRange>>,
    peer: String,
    connection: Option<PeerGuard>,
    agent: Arc<AgentState>,
}

impl Batch {
    pub(super) fn new(agent: &Arc<AgentState>, peer: &str) -> Self {
        Self {
            direction: XferOp::Write,
            pairs: Vec::new(),
            notification: None,
            streams: Vec::new(),
            registrations: Vec::new(),
            peer: peer.into(),
            connection: None,
            agent: agent.clone(),
        }
    }

    pub(super) fn add(
        &mut self,
        direction: XferOp,
        ours: Span<'_>,
        theirs: NixlDescriptor,
    ) -> Result<()> {
        if ours.size() != theirs.size || theirs.addr.checked_add(theirs.size as u64).is_none() {
            return Err(invalid(format!("{ours:?} do not match {theirs:?}")));
        }
        if theirs.size == 0 {
            return Ok(());
        }
        let pair = [self.hold(ours)?, theirs];
        let classes = |pair: &[NixlDescriptor; 2]| pair.map(|range| range.mem_type);
        if let Some(first) = self.pairs.first()
            && (classes(first), self.direction) != (classes(&pair), direction)
        {
            let detail = "one batch cannot mix classes of memory, or reads and writes of files";
            return Err(invalid(detail.into()));
        }
        self.direction = direction;
        self.pairs.push(pair);
        Ok(())
    }

    /// Adds a copy between two of the agent's own regions. NIXL wants a file on the far side.
    pub(super) fn add_copy(&mut self, src: Span<'_>, dst: Span<'_>) -> Result<()> {
        let (direction, near, far) = match describe(src)?.mem_type {
            NixlMemType::File => (XferOp::Read, dst, src),
            _ => (XferOp::Write, src, dst),
        };
        let far = match far.size() {
            0 => describe(far)?,
            _ => self.hold(far)?,
        };
        self.add(direction, near, far)
    }

    fn hold(&mut self, span: Span<'_>) -> Result<NixlDescriptor> {
        self.agent.raw(TRANSFER)?;
        let range = describe(span)?;
        let entry =
            self.agent.registrations.find(&range).ok_or_else(|| {
                invalid(format!("{span:?} are not registered with {:?}", self.agent))
            })?;
        self.registrations.push(entry);
        span.collect_streams(&mut self.streams);
        Ok(range)
    }

    /// Starts the transfer, unless `added` is an error.
    ///
    /// # Safety
    ///
    /// Every span came from a region, and each destination from `span_mut`. Until the fence has
    /// stopped they stay alive and in place, nothing writes a source and nothing touches a
    /// destination.
    pub(super) unsafe fn start(mut self, added: Result<()>, notification: Option<&[u8]>) -> Fence {
        self.notification = notification.map(Vec::from);
        added
            .and_then(|()| self.launch())
            .unwrap_or_else(Fence::failed)
    }

    fn launch(mut self) -> Result<Fence> {
        let agent = self.agent.clone();
        agent.raw(TRANSFER)?;
        if self.pairs.is_empty() {
            if let Some(message) = &self.notification {
                agent.notify(&self.peer, message)?;
            }
            return Ok(Fence::done());
        }
        self.connection = Some(agent.use_peer(TRANSFER, &self.peer)?);
        let fences = record_all(&self.streams)?;
        let transfer = Arc::new(Transfer {
            stage: Mutex::new(Stage::AfterStreams(Fence::all(fences), self)),
            fork: ForkStamp::now(),
        });
        // First, so that a failure to start the thread finds nothing posted.
        let watched = Arc::clone(&transfer);
        agent
            .poller
            .watch(move || !matches!(watched.poll(), Progress::Running))?;
        transfer.poll();
        Ok(Fence::new(transfer))
    }

    fn request(&self) -> Result<XferRequest, NixlError> {
        let list = |side: usize| {
            let mut list = XferDescList::new(mem_type(&self.pairs[0][side]))?;
            for range in self.pairs.iter().map(|pair| pair[side]) {
                list.add_desc(range.addr as usize, range.size, range.device_id);
            }
            Ok::<_, NixlError>(list)
        };
        let mut options = OptArgs::new()?;
        if let Some(message) = &self.notification {
            options.set_has_notification(true)?;
            options.set_notification_message(message)?;
        }
        // NIXL takes any plugin that knows both ranges. File plugins know host memory, but cannot
        // copy within it.
        let in_memory = matches!(
            self.pairs[0][1].mem_type,
            NixlMemType::Dram | NixlMemType::Vram
        );
        if in_memory
            && self.peer == self.agent.name
            && let Some(ucx) = self.agent.raw.get_backend("UCX")
        {
            options.add_backend(&ucx)?;
        }
        let (ours, theirs) = (list(0)?, list(1)?);
        self.agent
            .raw
            .create_xfer_req(self.direction, &ours, &theirs, &self.peer, Some(&options))
    }

    fn post(self) -> Stage {
        let Ok(request) = self.request() else {
            // NIXL gives the same answer to all of these.
            return Stage::Finished(Progress::Failed(invalid(format!(
                "a range is not registered in the metadata of {}, that peer is gone, or no \
                 plugin joins the two classes of memory",
                self.peer
            ))));
        };
        let running = self.agent.raw.post_xfer_req(&request, None);
        Posted {
            request,
            batch: self,
        }
        .next(running)
    }
}

fn describe(span: Span<'_>) -> Result<NixlDescriptor> {
    NixlDescriptor::of(span.kind(), span.addr(), span.size())
}

/// The request is declared first, so that it is released before its registrations.
struct Posted {
    request: XferRequest,
    batch: Batch,
}

impl Posted {
    fn check(self) -> Stage {
        let status = self.batch.agent.raw.get_xfer_status(&self.request);
        self.next(status.map(|status| status == XferStatus::InProgress))
    }

    fn next(mut self, running: Result<bool, NixlError>) -> Stage {
        match running {
            Ok(true) => Stage::Posted(self),
            Ok(false) => Stage::Finished(Progress::Done),
            Err(cause) => {
                let error = failure(TRANSFER, format_args!("with {}", self.batch.peer), &cause);
                // One part has failed, and NIXL does not say whether the others have stopped.
                // Releasing the request does not wait for them, so it is leaked with its registrations.
                if let Some(peer) = self.batch.connection.take() {
                    peer.mark_lost();
                }
                mem::forget(self);
                Stage::Finished(Progress::Failing(error))
            }
        }
    }
}

enum Stage {
    /// Waiting for the streams that use its memory.
    AfterStreams(Fence, Batch),
    Posted(Posted),
    /// A thread has taken the last stage out to call NIXL.
    Busy,
    Finished(Progress),
}

/// The poller holds it for as long as it runs, so it is never dropped while posted.
struct Transfer {
    stage: Mutex<Stage>,
    fork: ForkStamp,
}

// SAFETY: it is done only when NIXL says so, and failed only if it was never posted. Either is
// final, and the mutex publishes it. In a forked child none of the work runs.
unsafe impl Signal for Transfer {
    fn poll(&self) -> Progress {
        if self.fork.is_inherited() {
            let detail = "it belongs to the process that this one was forked from";
            return Progress::Failing(error(ErrorKind::Unavailable, TRANSFER, detail));
        }
        let mut stage = lock(&self.stage);
        if let Stage::Finished(progress) = &*stage {
            return progress.clone();
        }
        let taken = mem::replace(&mut *stage, Stage::Busy);
        drop(stage);
        let next = match taken {
            Stage::AfterStreams(fence, batch) => match fence.poll() {
                Progress::Done => batch.post(),
                Progress::Failed(error) | Progress::Failing(error) => {
                    Stage::Finished(Progress::Failed(error))
                }
                _ => Stage::AfterStreams(fence, batch),
            },
            Stage::Posted(posted) => posted.check(),
            Stage::Busy | Stage::Finished(_) => return Progress::Running,
        };
        let progress = match &next {
            Stage::Finished(progress) => progress.clone(),
            _ => Progress::Running,
        };
        *lock(&self.stage) = next;
        progress
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
