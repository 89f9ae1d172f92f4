//! The public handle to an agent.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};
use std::{fmt, future};

use memory_core_handles::internal::{Backoff, lock};
use memory_core_handles::{
    Deadline, ErrorKind, NixlDescriptor, Operation, Region, RegionMut, Result,
};
use nixl_sys::{AgentConfig, ThreadSync};

use super::batch::Batch;
use super::error::{error, failure};
use super::notification::Notification;
use super::peer::Peer;
use super::state::{AgentState, RECEIVE};
use super::transfer;
use crate::registrar::NixlRegistrar;

/// One end of NIXL transfers. Clones share it.
///
/// ```no_run
/// use memory_nixl::prelude::*;
/// use memory_nixl::{NixlAgent, NixlRegistered};
/// # let (metadata, theirs): (Vec<u8>, memory_core::NixlDescriptor) = unimplemented!();
///
/// let agent = NixlAgent::new("decode")?;
/// let buffer = NixlRegistered::new(vec![0u8; theirs.size], agent.clone())?;
/// // SAFETY: the metadata came from the other process's agent.
/// let prefill = unsafe { agent.connect(&metadata) }?;
/// let reading = prefill.read(vec![(theirs, buffer)], Some(b"taken"));
/// let pairs = reading.wait(std::time::Duration::from_secs(5))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct NixlAgent(Arc<AgentState>);

impl NixlAgent {
    /// An agent with the plugins `UCX`, for peers, and `POSIX`, for files. No other agent that it
    /// meets may have the same name.
    ///
    /// Fails with [`ErrorKind::Unavailable`] if the NIXL library or a plugin is missing.
    pub fn new(name: &str) -> Result<Self> {
        Self::with_plugins(name, &["UCX", "POSIX"])
    }

    /// An agent with these plugins, each with its default parameters.
    pub fn with_plugins(name: &str, plugins: &[&str]) -> Result<Self> {
        const CREATE: &str = "make an agent";
        // Without the library any other call would abort the process.
        if nixl_sys::is_stub() {
            let detail = "libnixl_capi.so cannot be loaded; install NIXL, or add its folder to \
                          LD_LIBRARY_PATH";
            return Err(error(ErrorKind::Unavailable, CREATE, detail));
        }
        if name.is_empty() {
            return Err(error(ErrorKind::InvalidInput, CREATE, "the name is empty"));
        }
        let config = AgentConfig {
            thread_sync: ThreadSync::Strict,
            // UCX's thread wakes on events. With the default of zero it would spin between them.
            pthr_delay_us: 100_000,
            ..AgentConfig::default()
        };
        let raw = nixl_sys::Agent::new_configured(name, &config)
            .map_err(|cause| failure(CREATE, name, &cause))?;
        for plugin in plugins {
            raw.get_plugin_params(plugin)
                .and_then(|(_, defaults)| raw.create_backend(plugin, &defaults))
                .map_err(|cause| {
                    let detail = format!("the plugin {plugin} is missing or cannot start: {cause}");
                    error(ErrorKind::Unavailable, CREATE, detail)
                })?;
        }
        // SAFETY: nothing else has the agent, so only `metadata` can open it to peers.
        Ok(unsafe { Self::adopt(raw) })
    }

    /// Uses an agent that the application has made, with the plugins that it has. The local side
    /// of a transfer must still be registered through this crate.
    ///
    /// # Safety
    ///
    /// The agent can reach all that is registered from now on. Whatever the application does with
    /// it, publishing its metadata above all, must keep the duties of [`metadata`](Self::metadata).
    pub unsafe fn adopt(agent: nixl_sys::Agent) -> Self {
        Self(Arc::new(AgentState::new(agent)))
    }

    /// The name by which peers know it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What a peer needs in order to [`connect`](Self::connect), in NIXL's own format. It covers
    /// the memory registered so far: send it again after a pool has grown.
    ///
    /// # Safety
    ///
    /// Whoever has these bytes can read and write all that memory at any time. The caller arranges
    /// with every peer, usually through notifications, that it touches a range only while this
    /// process keeps that buffer allocated and registered, writes it only while nothing here reads
    /// or writes it, and reads it only while nothing here writes it.
    pub unsafe fn metadata(&self) -> Result<Vec<u8>> {
        const DESCRIBE: &str = "describe the agent";
        let metadata = self.0.raw(DESCRIBE)?.get_local_md();
        metadata.map_err(|cause| failure(DESCRIBE, self.name(), &cause))
    }

    /// Learns of a peer and its registered memory. Newer metadata of the same peer adds to it.
    ///
    /// If the peer has registered anew some addresses that it had freed, the newer metadata replaces
    /// the old. That happens once the running transfers with the peer have ended, and transfers that
    /// are started meanwhile wait for it.
    ///
    /// # Safety
    ///
    /// The bytes are the unchanged metadata of an agent that is trusted: the transports follow
    /// the addresses and lengths in them unchecked.
    pub unsafe fn connect(&self, metadata: &[u8]) -> Result<Peer> {
        let name = (self.0.connections).connect(self.0.raw("connect")?, metadata)?;
        Ok(Peer::new(self.0.clone(), name))
    }

    /// Waits for the next notification from any peer. Each goes to one caller.
    ///
    /// This and [`notification`](Self::notification) take all that an adopted agent receives.
    pub fn wait_for_notification(&self, deadline: impl Into<Deadline>) -> Result<Notification> {
        let (deadline, mut backoff) = (deadline.into(), Backoff::new());
        loop {
            if let Some(notification) = self.0.take_notification()? {
                return Ok(notification);
            }
            if !backoff.pause(deadline) {
                return Err(error(ErrorKind::TimedOut, RECEIVE, "none has come"));
            }
        }
    }

    /// Awaits the next notification, on any executor. Dropping the future loses none.
    pub async fn notification(&self) -> Result<Notification> {
        // The poller takes the waker when it wakes it, and gives up when this is dropped.
        let slot: Arc<Mutex<Option<Waker>>> = Arc::default();
        future::poll_fn(|context| {
            if let Some(notification) = self.0.take_notification()? {
                return Poll::Ready(Ok(notification));
            }
            let waker = context.waker().clone();
            let earlier = lock(&slot).replace(waker);
            if earlier.is_none() {
                let (agent, slot) = (Arc::downgrade(&self.0), Arc::downgrade(&slot));
                self.0
                    .poller
                    .watch(move || wake_on_notification(&agent, &slot))?;
            }
            Poll::Pending
        })
        .await
    }

    /// Copies the first region of each pair to the second, both registered here: to a file, from a
    /// file, or within memory. It fails as [`Peer::write`] does.
    ///
    /// NIXL has no bounce buffers, so a file with direct I/O takes only aligned copies, and any
    /// other fails with [`ErrorKind::InvalidInput`] before it starts.
    pub fn start_batch<S, D>(&self, pairs: Vec<(S, D)>) -> Operation<Vec<(S, D)>>
    where
        S: Region + 'static,
        D: RegionMut + 'static,
    {
        Operation::start(pairs, |pairs| {
            let mut batch = Batch::new(&self.0, self.name());
            let added = (pairs.iter_mut())
                .try_for_each(|(src, dst)| batch.add_copy(S::span(src), dst.span_mut()));
            // SAFETY: the operation holds the regions in place until the fence has stopped.
            unsafe { transfer::start(batch, added, None) }
        })
    }
}

/// Wakes the task if a notification has come. Returns whether there is no more to wait for.
fn wake_on_notification(agent: &Weak<AgentState>, slot: &Weak<Mutex<Option<Waker>>>) -> bool {
    let (Some(slot), Some(agent)) = (slot.upgrade(), agent.upgrade()) else {
        return true;
    };
    // After an error the task polls again, and gets the same error.
    let wake = agent.fetch_notifications().is_err() || !agent.inbox.is_empty();
    drop(agent);
    if wake {
        let waker = lock(&slot).take();
        waker.into_iter().for_each(Waker::wake);
    }
    wake
}

// SAFETY: transfers own their regions, and peers get in only through `metadata` or `adopt`. The
// table refuses to deregister a range while a transfer may be using it.
unsafe impl NixlRegistrar for NixlAgent {
    unsafe fn register(&self, range: &NixlDescriptor) -> Result<()> {
        self.0
            .registrations
            .register(self.0.raw("register")?, range)
    }

    unsafe fn deregister(&self, range: &NixlDescriptor) -> Result<()> {
        self.0.raw("deregister")?;
        self.0.registrations.deregister(range)
    }
}

impl fmt::Debug for NixlAgent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
