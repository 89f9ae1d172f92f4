//! What is known of each peer, which have transfers running, and which have been lost.

use std::collections::HashMap;
use std::mem;
use std::sync::Mutex;

use memory_core_handles::internal::lock;
use memory_core_handles::{ErrorKind, Result};

use super::error::{error, failure};
use super::metadata::Metadata;

/// By name, the peers that are connected or have a transfer running.
#[derive(Default)]
pub(super) struct Connections(Mutex<HashMap<String, Connection>>);

#[derive(Default)]
struct Connection {
    running: usize,
    lost: bool,
    /// All the metadata that NIXL has, or will have once `replacement` is loaded.
    known: Option<Metadata>,
    /// Metadata that can be loaded only after the peer has been forgotten. That destroys the keys
    /// that running transfers use, so it waits for them, and new transfers wait for it.
    replacement: Vec<Vec<u8>>,
}

impl Connections {
    /// Gives `agent` a peer's metadata, and returns the peer's name.
    pub(super) fn connect(&self, agent: &nixl_sys::Agent, bytes: &[u8]) -> Result<String> {
        let Some((peer, metadata)) = Metadata::parse(bytes) else {
            return load(agent, bytes);
        };
        self.update(peer, |connection| {
            connection.check_alive("connect", peer)?;
            if (connection
                .known
                .take_if(|known| known.is_contradicted_by(&metadata)))
            .is_some()
            {
                connection.replacement = vec![bytes.into()];
            } else if connection.replacement.is_empty() {
                load(agent, bytes)?;
            } else {
                connection.replacement.push(bytes.into());
            }
            connection.known.get_or_insert_default().add(metadata);
            connection.refresh_if_idle(agent, peer)
        })?;
        Ok(peer.into())
    }

    /// Counts one more transfer with `peer`, unless its connection has failed. Returns `false`,
    /// counting nothing, while its metadata is about to be replaced.
    pub(super) fn try_acquire(&self, operation: &'static str, peer: &str) -> Result<bool> {
        self.update(peer, |connection| {
            connection.check_alive(operation, peer)?;
            let is_ready = connection.replacement.is_empty();
            connection.running += usize::from(is_ready);
            Ok(is_ready)
        })
    }

    /// Counts one transfer fewer.
    pub(super) fn release(&self, agent: &nixl_sys::Agent, peer: &str) {
        self.update(peer, |connection| {
            connection.running -= 1;
            // After a failure the peer is unknown, which the transfers that have waited report.
            let _ = connection.refresh_if_idle(agent, peer);
        });
    }

    /// Refuses new transfers with `peer`. NIXL would go on accepting transfers to a dead peer, and
    /// each would leak its buffers.
    pub(super) fn mark_lost(&self, peer: &str) {
        self.update(peer, |connection| connection.lost = true);
    }

    pub(super) fn disconnect(&self, agent: &nixl_sys::Agent, peer: &str) -> Result<()> {
        self.update(peer, |connection| {
            if connection.running > 0 {
                let detail = format!("a transfer with {peer} is still running");
                return Err(error(ErrorKind::InvalidInput, "disconnect", detail));
            }
            connection.known = None;
            forget(agent, peer)
        })
    }

    /// The lock keeps a transfer from starting while NIXL's idea of the peer changes.
    fn update<T>(&self, peer: &str, change: impl FnOnce(&mut Connection) -> T) -> T {
        let mut connections = lock(&self.0);
        let connection = connections.entry(peer.into()).or_default();
        let outcome = change(connection);
        if connection.running == 0 && connection.known.is_none() {
            connections.remove(peer);
        }
        outcome
    }
}

impl Connection {
    fn check_alive(&self, operation: &'static str, peer: &str) -> Result<()> {
        if self.lost {
            let detail = format!("the connection to {peer} has failed");
            return Err(error(ErrorKind::Unavailable, operation, detail));
        }
        Ok(())
    }

    /// Once no transfer is running, forgets a lost peer or replaces outdated metadata.
    fn refresh_if_idle(&mut self, agent: &nixl_sys::Agent, peer: &str) -> Result<()> {
        if self.running > 0 || !self.lost && self.replacement.is_empty() {
            return Ok(());
        }
        let Self {
            lost,
            known,
            replacement,
            ..
        } = mem::take(self);
        forget(agent, peer)?;
        if !lost {
            (replacement.iter()).try_for_each(|bytes| load(agent, bytes).map(drop))?;
            self.known = known;
        }
        Ok(())
    }
}

fn load(agent: &nixl_sys::Agent, metadata: &[u8]) -> Result<String> {
    let name = agent.load_remote_md(metadata);
    name.map_err(|cause| failure("connect", "the peer's metadata", &cause))
}

fn forget(agent: &nixl_sys::Agent, peer: &str) -> Result<()> {
    match agent.invalidate_remote_md(peer) {
        // It had been forgotten already.
        Ok(()) | Err(nixl_sys::NixlError::InvalidParam) => Ok(()),
        Err(cause) => Err(failure("disconnect", peer, &cause)),
    }
}
