//! How a graph keeps the memory that it uses from being freed.
//!
//! A graph can be launched at any time, so its work is never over. A region that it uses therefore
//! lists one more stream, a [`GraphHold`], which gives no fence until the graph's scopes have ended.
//! Whoever frees a region waits for its streams, so every owner of memory honours the hold.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{fmt, mem};

use crate::internal::{ForkStamp, lock};
use crate::stream::{queue_of, retain_stream};
use crate::{Error, ErrorKind, Fence, Queue, Result, Stream};

/// The launches of one graph, as a queue.
pub struct GraphHold {
    /// The stream on which the capture begins, and the graph is launched.
    origin: Stream,
    /// One for each pool that has a scope for the capture.
    scopes: AtomicUsize,
    is_capturing: AtomicBool,
    fork: ForkStamp,
    /// The frees that wait for the last scope to end.
    deferred: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

// SAFETY: it takes no work of its own, and its fence is behind the launches on the origin.
unsafe impl Queue for GraphHold {
    fn record(&self) -> Result<Fence> {
        if self.is_live() {
            let detail = "a graph uses the memory, and its capture scope has not been dropped";
            return Err(Error::new(ErrorKind::Unsupported, "record a fence", detail));
        }
        self.origin.record()
    }
}

impl GraphHold {
    /// A hold for a capture that is about to begin on `origin`, with no scope yet.
    pub fn for_capture(origin: &Stream) -> Stream {
        Stream::new(Self {
            origin: retain_stream(origin),
            scopes: AtomicUsize::new(0),
            is_capturing: AtomicBool::new(true),
            fork: ForkStamp::now(),
            deferred: Mutex::default(),
        })
    }

    pub fn origin(&self) -> &Stream {
        &self.origin
    }

    pub fn add_scope(&self) {
        self.scopes.fetch_add(1, SeqCst);
    }

    pub fn end_capture(&self) {
        self.is_capturing.store(false, SeqCst);
    }

    pub fn end_scope(&self) {
        if self.scopes.fetch_sub(1, SeqCst) == 1 && !self.fork.is_inherited() {
            let deferred = mem::take(&mut *lock(&self.deferred));
            deferred.into_iter().for_each(|free| free());
        }
    }

    /// Whether the capture that the origin is in has the number `id`.
    pub fn is_for_capture(&self, id: u64) -> bool {
        queue_of(&self.origin)
            .capture_id()
            .is_ok_and(|own| own == Some(id))
    }

    fn is_live(&self) -> bool {
        self.scopes.load(SeqCst) > 0
    }
}

impl fmt::Debug for GraphHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GraphHold").field(&self.origin).finish()
    }
}

/// Whether `stream` is the hold of a graph that can still be launched.
pub fn is_live_hold(stream: &Stream) -> bool {
    stream.queue::<GraphHold>().is_some_and(GraphHold::is_live)
}

/// What a use of the memory must wait for, where a region lists `stream`. Unlike a free, it waits
/// only for the launches of a graph that are queued.
pub(crate) fn queued_work(stream: Stream) -> Option<Stream> {
    match stream.queue::<GraphHold>() {
        Some(hold) if hold.is_capturing.load(SeqCst) => None,
        Some(hold) => Some(hold.origin.clone()),
        None => Some(stream),
    }
}

/// Calls `free` with `streams` as soon as no graph among them can be launched, which is usually at
/// once.
pub fn after_graphs(streams: &[Stream], free: impl FnOnce(&[Stream]) + Send + 'static) {
    for hold in streams.iter().filter_map(Stream::queue::<GraphHold>) {
        // A thread of the parent may have had the lock, and a child must not free this anyway.
        if hold.fork.is_inherited() {
            return mem::forget(free);
        }
        let mut deferred = lock(&hold.deferred);
        if hold.is_live() {
            let streams = streams.to_vec();
            return deferred.push(Box::new(move || after_graphs(&streams, free)));
        }
    }
    free(streams);
}
