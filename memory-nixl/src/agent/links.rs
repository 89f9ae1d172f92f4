//! Which peers have transfers running, and which have been lost.

use std::collections::HashMap;
use std::sync::Mutex;

use memory_core::internal::lock;
use memory_core::{ErrorKind, Result};

use super::{NixlAgent, error, failure};

/// By name, the peers that have a transfer running.
#[derive(Default)]
pub(super) struct Links(Mutex<HashMap<String, Link>>);

#[derive(Default)]
struct Link {
    running: usize,
    lost: bool,
}

/// Keeps a peer's keys from being destroyed under a transfer.
pub(super) struct InUse {
    agent: NixlAgent,
    peer: String,
}

impl NixlAgent {
    pub(super) fn use_peer(&self, operation: &'static str, peer: &str) -> Result<InUse> {
        let mut links = lock(&self.0.links.0);
        let link = links.entry(peer.into()).or_default();
        if link.lost {
            let detail = format!("the connection to {peer} has failed");
            return Err(error(ErrorKind::Unavailable, operation, detail));
        }
        link.running += 1;
        Ok(InUse {
            agent: self.clone(),
            peer: peer.into(),
        })
    }

    pub(super) fn forget_peer(&self, peer: &str) -> Result<()> {
        let agent = self.0.raw("disconnect")?;
        // Held so that no transfer starts meanwhile.
        let links = lock(&self.0.links.0);
        if links.contains_key(peer) {
            let detail = format!("a transfer with {peer} is still running");
            return Err(error(ErrorKind::InvalidInput, "disconnect", detail));
        }
        match agent.invalidate_remote_md(peer) {
            // It had been forgotten already.
            Ok(()) | Err(nixl_sys::NixlError::InvalidParam) => Ok(()),
            Err(cause) => Err(failure("disconnect", peer, &cause)),
        }
    }
}

impl InUse {
    /// Refuses new transfers, and forgets the peer once the running ones have ended. NIXL would
    /// go on accepting transfers to a dead peer, and each would cost its buffers.
    pub(super) fn lose(self) {
        // A failed file transfer says nothing about the agent itself.
        if self.peer != self.agent.name()
            && let Some(link) = lock(&self.agent.0.links.0).get_mut(&self.peer)
        {
            link.lost = true;
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut links = lock(&self.agent.0.links.0);
        let Some(link) = links.get_mut(&self.peer) else {
            return;
        };
        link.running -= 1;
        if link.running == 0 && links.remove(&self.peer).is_some_and(|link| link.lost) {
            let _ = self.agent.0.raw.invalidate_remote_md(&self.peer);
        }
    }
}
