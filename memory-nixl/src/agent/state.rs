//! What the handles, the peers and the transfers of one agent share.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use memory_core_handles::internal::ForkStamp;
use memory_core_handles::{ErrorKind, Result};

use super::connections::Connections;
use super::error::{error, failure};
use super::file_queue::FileQueue;
use super::notification::{Inbox, Notification};
use super::poller::Poller;
use super::registrations::Registrations;

pub(super) const RECEIVE: &str = "receive a notification";

pub(super) struct AgentState {
    pub(super) raw: ManuallyDrop<nixl_sys::Agent>,
    pub(super) name: String,
    pub(super) registrations: Registrations,
    pub(super) connections: Connections,
    pub(super) file_queue: Arc<FileQueue>,
    pub(super) inbox: Inbox,
    pub(super) poller: Arc<Poller>,
    fork: ForkStamp,
}

impl AgentState {
    pub(super) fn new(agent: nixl_sys::Agent) -> Self {
        Self {
            name: agent.name(),
            raw: ManuallyDrop::new(agent),
            registrations: Registrations::default(),
            connections: Connections::default(),
            file_queue: Arc::default(),
            inbox: Inbox::default(),
            poller: Arc::default(),
            fork: ForkStamp::now(),
        }
    }

    /// A forked child has the agent's memory and sockets, but none of its threads.
    fn is_inherited(&self) -> bool {
        self.fork.is_inherited()
    }

    pub(super) fn raw(&self, operation: &'static str) -> Result<&nixl_sys::Agent> {
        if self.is_inherited() {
            let detail = "the agent belongs to the process that this one was forked from";
            return Err(error(ErrorKind::Unavailable, operation, detail));
        }
        Ok(&self.raw)
    }

    /// `None` while the peer's metadata is about to be replaced.
    pub(super) fn try_use_peer(
        self: &Arc<Self>,
        operation: &'static str,
        peer: &str,
    ) -> Result<Option<PeerGuard>> {
        let is_ready = self.connections.try_acquire(operation, peer)?;
        Ok(is_ready.then(|| PeerGuard {
            agent: self.clone(),
            peer: peer.into(),
        }))
    }

    pub(super) fn notify(&self, peer: &str, message: &[u8]) -> Result<()> {
        let sent = self.raw("notify")?.send_notification(peer, message, None);
        sent.map_err(|cause| failure("notify", peer, &cause))
    }

    pub(super) fn take_notification(&self) -> Result<Option<Notification>> {
        self.fetch_notifications().map(|()| self.inbox.pop())
    }

    pub(super) fn fetch_notifications(&self) -> Result<()> {
        let fetched = self.inbox.fetch(self.raw(RECEIVE)?);
        fetched.map_err(|cause| failure(RECEIVE, &self.name, &cause))
    }
}

impl Drop for AgentState {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(std::mem::take(&mut self.registrations));
        } else {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.raw) };
        }
    }
}

impl fmt::Debug for AgentState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NixlAgent({:?})", self.name)
    }
}

/// Keeps a peer's keys from being destroyed while a transfer uses them.
pub(super) struct PeerGuard {
    agent: Arc<AgentState>,
    peer: String,
}

impl PeerGuard {
    pub(super) fn mark_lost(self) {
        // A failed file transfer says nothing about the agent itself.
        if self.peer != self.agent.name {
            self.agent.connections.mark_lost(&self.peer);
        }
    }
}

impl Drop for PeerGuard {
    fn drop(&mut self) {
        self.agent.connections.release(&self.agent.raw, &self.peer);
    }
}
