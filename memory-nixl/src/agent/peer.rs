//! Reading and writing another agent's memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use memory_core_handles::{NixlDescriptor, Operation, Region, RegionMut, Result};
use nixl_sys::XferOp;

use super::batch::Batch;
use super::state::AgentState;
use super::transfer;

/// Another agent, from [`NixlAgent::connect`](crate::NixlAgent::connect).
#[derive(Clone, Debug)]
pub struct Peer {
    agent: Arc<AgentState>,
    name: String,
}

impl Peer {
    pub(super) fn new(agent: Arc<AgentState>, name: String) -> Self {
        Self { agent, name }
    }

    /// The name of its agent.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Copies each region to the range beside it in the peer's memory, behind the streams that use
    /// it. The peer gets `notification` when all of it has arrived.
    ///
    /// The regions must be registered here and of one class of memory, and likewise the ranges
    /// there; otherwise nothing starts, and the error gives the regions back. NIXL cannot cancel,
    /// so after a timeout they are held until the transfer ends, and after a failure for ever.
    /// A failure also disconnects the peer, so that a retry gets its regions back.
    pub fn write<R: Region + 'static>(
        &self,
        pairs: Vec<(R, NixlDescriptor)>,
        notification: Option<&[u8]>,
    ) -> Operation<Vec<(R, NixlDescriptor)>> {
        Operation::start(pairs, |pairs| {
            let mut batch = Batch::new(&self.agent, &self.name);
            let added = (pairs.iter())
                .try_for_each(|(ours, theirs)| batch.add(XferOp::Write, ours.span(), *theirs));
            // SAFETY: the operation holds the regions in place until the fence has stopped.
            unsafe { transfer::start(batch, added, notification) }
        })
    }

    /// Copies each range of the peer's memory to the region beside it. The peer gets
    /// `notification` when all of it has been read. It fails as [`write`](Self::write) does.
    ///
    /// The regions cannot be touched meanwhile:
    ///
    /// ```compile_fail,E0382
    /// # use memory_nixl::prelude::*;
    /// fn peek(peer: &memory_nixl::Peer, theirs: memory_core::NixlDescriptor, block: Block) {
    ///     std::mem::forget(peer.read(vec![(theirs, block)], None));
    ///     block.read_at(0, &mut [0u8]).unwrap();
    /// }
    /// ```
    pub fn read<R: RegionMut + 'static>(
        &self,
        pairs: Vec<(NixlDescriptor, R)>,
        notification: Option<&[u8]>,
    ) -> Operation<Vec<(NixlDescriptor, R)>> {
        Operation::start(pairs, |pairs| {
            let mut batch = Batch::new(&self.agent, &self.name);
            let added = (pairs.iter_mut())
                .try_for_each(|(theirs, ours)| batch.add(XferOp::Read, ours.span_mut(), *theirs));
            // SAFETY: the operation holds the regions, uniquely, until the fence has stopped.
            unsafe { transfer::start(batch, added, notification) }
        })
    }

    /// Sends a message with no transfer. Success means that it is queued, not that it has arrived.
    pub fn notify(&self, message: &[u8]) -> Result<()> {
        self.agent.notify(&self.name, message)
    }

    /// Forgets the peer and its memory, for every clone of this handle, so that a new process can
    /// take its name. Fails while a transfer with it is running.
    pub fn disconnect(&self) -> Result<()> {
        let agent = self.agent.raw("disconnect")?;
        self.agent.connections.disconnect(agent, &self.name)
    }
}
