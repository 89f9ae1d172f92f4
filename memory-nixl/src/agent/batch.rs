//! The ranges of a transfer: checked, held, and turned into NIXL's requests.

use std::ops::Range;
use std::sync::Arc;

use memory_core_handles::{Error, ErrorKind, NixlDescriptor, NixlMemType, Result, Span, Stream};
use nixl_sys::{NixlError, OptArgs, XferDescList, XferOp, XferRequest};

use super::error::error;
use super::file_rules::FileRules;
use super::registrations::{RegisteredRange, mem_type};
use super::state::AgentState;

pub(super) const TRANSFER: &str = "transfer";
/// NIXL makes one system call of each range of a file, and Linux moves under 2 GiB in one.
const LONGEST_FILE_RANGE: usize = 1 << 30;

fn invalid(detail: String) -> Error {
    error(ErrorKind::InvalidInput, TRANSFER, detail)
}

/// Ranges that have been checked, and whatever must outlive their transfer.
pub(super) struct Batch {
    direction: XferOp,
    /// Ours, then the peer's.
    pairs: Vec<[NixlDescriptor; 2]>,
    pub(super) notification: Option<Vec<u8>>,
    pub(super) streams: Vec<Stream>,
    registrations: Vec<Arc<RegisteredRange>>,
    pub(super) peer: String,
    pub(super) agent: Arc<AgentState>,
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
        let pair = [self.hold(ours)?.0, theirs];
        let classes = |pair: &[NixlDescriptor; 2]| pair.map(|range| range.mem_type);
        if let Some(first) = self.pairs.first()
            && (classes(first), self.direction) != (classes(&pair), direction)
        {
            let detail = "one batch cannot mix classes of memory, or reads and writes of files";
            return Err(invalid(detail.into()));
        }
        self.direction = direction;
        let step = match theirs.mem_type {
            NixlMemType::File => LONGEST_FILE_RANGE,
            _ => theirs.size,
        };
        self.pairs
            .extend((0..theirs.size).step_by(step).map(|offset| {
                pair.map(|range| NixlDescriptor {
                    addr: range.addr + offset as u64,
                    size: step.min(range.size - offset),
                    ..range
                })
            }));
        Ok(())
    }

    /// Adds a copy between two of the agent's own regions. NIXL wants a file on the far side.
    pub(super) fn add_copy(&mut self, src: Span<'_>, dst: Span<'_>) -> Result<()> {
        let (direction, near, far) = match describe(src)?.mem_type {
            NixlMemType::File => (XferOp::Read, dst, src),
            _ => (XferOp::Write, src, dst),
        };
        let (far, file) = match far.size() {
            0 => (describe(far)?, None),
            _ => self.hold(far)?,
        };
        self.add(direction, near, far)?;
        let (near, Some(file)) = (describe(near)?, file) else {
            return Ok(());
        };
        if direction == XferOp::Write {
            file.check_writable(&far)?;
        }
        // The plugins for GPUDirect Storage have bounce buffers of their own.
        if near.mem_type == NixlMemType::Dram && self.agent.raw.get_backend("POSIX").is_some() {
            file.check_aligned(&near, &far)?;
        }
        Ok(())
    }

    fn hold(&mut self, span: Span<'_>) -> Result<(NixlDescriptor, Option<FileRules>)> {
        self.agent.raw(TRANSFER)?;
        let range = describe(span)?;
        let entry =
            self.agent.registrations.find(&range).ok_or_else(|| {
                invalid(format!("{span:?} are not registered with {:?}", self.agent))
            })?;
        let file = entry.file;
        self.registrations.push(entry);
        span.collect_streams(&mut self.streams);
        Ok((range, file))
    }

    pub(super) fn len(&self) -> usize {
        self.pairs.len()
    }

    pub(super) fn is_for_a_file(&self) -> bool {
        (self.pairs.first()).is_some_and(|[_, far]| far.mem_type == NixlMemType::File)
    }

    /// A request for these pairs. The one for the last pair carries the notification.
    pub(super) fn request(&self, pairs: Range<usize>) -> Result<XferRequest> {
        // NIXL gives the same answer to all of these.
        self.create_request(pairs).map_err(|_| {
            invalid(format!(
                "a range is not registered in the metadata of {}, that peer is gone, or no \
                 plugin joins the two classes of memory",
                self.peer
            ))
        })
    }

    fn create_request(&self, pairs: Range<usize>) -> Result<XferRequest, NixlError> {
        let list = |side: usize| {
            let mut list = XferDescList::new(mem_type(&self.pairs[0][side]))?;
            for range in self.pairs[pairs.clone()].iter().map(|pair| pair[side]) {
                list.add_desc(range.addr as usize, range.size, range.device_id);
            }
            Ok::<_, NixlError>(list)
        };
        let mut options = OptArgs::new()?;
        if let Some(message) = &self.notification
            && pairs.end == self.len()
        {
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
}

fn describe(span: Span<'_>) -> Result<NixlDescriptor> {
    NixlDescriptor::of(span.kind(), span.addr(), span.size())
}
