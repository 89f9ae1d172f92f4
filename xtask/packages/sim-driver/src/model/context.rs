//! Contexts, and the stack of them that each thread has.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::stream::Role;
use super::{CaptureMode, Driver, Handle, Ordinal};
use crate::cards::Vendor;
use crate::error::{Error, Result};
use crate::pose::POSE;
use crate::report::{self, refuse};

pub(super) struct Context {
    pub(super) device: Ordinal,
    /// The context is usable while this is above zero.
    retains: usize,
    pub(super) legacy_stream: Handle,
    pub(super) peers: BTreeSet<Ordinal>,
}

#[derive(Default)]
pub(super) struct Thread {
    stack: Vec<Handle>,
    pub(super) capture_mode: CaptureMode,
    /// The per-thread default stream of each context.
    pub(super) streams: BTreeMap<Handle, Handle>,
}

/// Has no destructor, so it still works in the caller's thread-local destructors.
pub(super) fn thread_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(LAST.fetch_add(1, Relaxed) + 1);
    }
    ID.get()
}

impl Driver {
    pub(super) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_id()).or_default()
    }

    pub(crate) fn add_context(&mut self, device: Ordinal, retains: usize) -> Handle {
        let handle = self.new_handle();
        let legacy_stream = self.add_stream(handle, Role::Legacy);
        self.contexts.insert(
            handle,
            Context {
                device,
                retains,
                legacy_stream,
                peers: BTreeSet::new(),
            },
        );
        handle
    }

    pub(crate) fn retain_primary(&mut self, device: Ordinal) -> Result<Handle> {
        let primary = self.device(device)?.primary;
        self.contexts
            .entry(primary)
            .and_modify(|context| context.retains += 1);
        Ok(primary)
    }

    pub(crate) fn is_active(&self, context: Handle) -> bool {
        self.contexts
            .get(&context)
            .is_some_and(|context| context.retains > 0)
    }

    /// The last release destroys everything that was made in the context.
    pub(crate) fn release_context(&mut self, handle: Handle) -> Result {
        let Some(context) = self
            .contexts
            .get_mut(&handle)
            .filter(|context| context.retains > 0)
        else {
            return Err(refuse(Error::InvalidContext, "the context is not retained"));
        };
        context.retains -= 1;
        if context.retains > 0 {
            return Ok(());
        }
        context.peers.clear();
        self.advance(&self.context_clock(handle));
        let owned = self
            .allocations
            .values()
            .filter(|found| found.context == Some(handle));
        for (start, len) in owned
            .map(|found| (found.start, found.len))
            .collect::<Vec<_>>()
        {
            report::leak(&format!(
                "{len} bytes at {start:#x}, destroyed with their context"
            ));
            self.remove(start);
        }
        self.events.retain(|_, event| event.context != handle);
        self.streams
            .retain(|_, stream| stream.context != handle || !stream.is_callers());
        Ok(())
    }

    /// The top of this thread's stack. A thread that is new to HIP is on device 0.
    pub(crate) fn top_context(&self) -> Option<Handle> {
        let top = self
            .threads
            .get(&thread_id())
            .and_then(|thread| thread.stack.last().copied());
        let first = self.devices.first().filter(|_| self.vendor == Vendor::Amd);
        top.or(first.map(|device| device.primary))
    }

    /// The context of a call that needs one.
    pub(crate) fn current(&self) -> Result<Handle> {
        match self.top_context() {
            None => Err(refuse(
                Error::InvalidContext,
                "the thread has no current context",
            )),
            Some(context) if self.is_active(context) => Ok(context),
            Some(_) => Err(refuse(
                Error::ContextDestroyed,
                "the current context is destroyed",
            )),
        }
    }

    pub(crate) fn current_device(&self) -> Result<Ordinal> {
        self.device_of(self.current()?)
    }

    pub(crate) fn device_of(&self, context: Handle) -> Result<Ordinal> {
        self.contexts
            .get(&context)
            .map(|context| context.device)
            .ok_or(Error::InvalidContext)
    }

    pub(crate) fn push_context(&mut self, context: Handle) -> Result {
        self.device_of(context)?;
        self.thread().stack.push(context);
        Ok(())
    }

    pub(crate) fn pop_context(&mut self) -> Result<Handle> {
        let top = self.thread().stack.pop();
        top.ok_or_else(|| refuse(Error::InvalidContext, "the context stack is empty"))
    }

    /// Replaces the top of the stack; 0 only removes it.
    pub(crate) fn set_context(&mut self, context: Handle) -> Result {
        if context != 0 {
            self.device_of(context)?;
        }
        let stack = &mut self.thread().stack;
        stack.pop();
        stack.extend((context != 0).then_some(context));
        Ok(())
    }

    pub(crate) fn can_access_peer(&self, device: Ordinal, peer: Ordinal) -> Result<bool> {
        let cards = [self.device(device)?.card, self.device(peer)?.card];
        Ok(POSE.peer_access && device != peer && cards.iter().all(|card| card.instance.is_none()))
    }

    pub(crate) fn enable_peer(&mut self, peer: Ordinal) -> Result {
        let current = self.current()?;
        if !self.can_access_peer(self.device_of(current)?, peer)? {
            return Err(Error::PeerUnsupported);
        }
        let added = self
            .contexts
            .get_mut(&current)
            .is_some_and(|context| context.peers.insert(peer));
        if added {
            Ok(())
        } else {
            Err(Error::PeerEnabled)
        }
    }
}
