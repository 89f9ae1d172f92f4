//! Keeping a pool out of the way of CUDA and HIP graph capture.

use std::fmt;
use std::sync::Arc;

use memory_core::Stream;

use super::engine::{Engine, PATIENCE};
use crate::placement::NodeId;

/// Names a scope in the token of each block allocated inside it. Zero is no scope.
pub(super) type ScopeId = u32;

struct Scope {
    id: ScopeId,
    stream: Stream,
    capturing: bool,
    held: Vec<(NodeId, Vec<Stream>)>,
}

#[derive(Default)]
pub(super) struct Captures {
    scopes: Vec<Scope>,
    last_id: ScopeId,
}

impl Captures {
    pub(super) fn is_capturing(&self) -> bool {
        self.scopes.iter().any(|scope| scope.capturing)
    }

    /// The scope that is capturing `stream`.
    pub(super) fn capturing(&self, stream: &Stream) -> Option<ScopeId> {
        self.scopes
            .iter()
            .find(|scope| scope.capturing && scope.stream == *stream)
            .map(|scope| scope.id)
    }

    /// Holds a freed block if it was allocated in a scope that is still alive, or is used on a
    /// stream that is being captured. Returns whether it did.
    pub(super) fn hold(&mut self, node: NodeId, born_in: ScopeId, streams: &[Stream]) -> bool {
        let claims = |scope: &&mut Scope| {
            scope.id == born_in || scope.capturing && streams.contains(&scope.stream)
        };
        let holder = self.scopes.iter_mut().find(claims);
        holder
            .map(|scope| scope.held.push((node, streams.to_vec())))
            .is_some()
    }
}

/// Holds the memory of a captured graph. See [`Pool::begin_capture`](super::Pool::begin_capture).
///
/// Keep it for as long as the graph can be launched. When it is dropped its blocks go back behind
/// the captured stream, so launches on any other stream must have finished by then.
#[must_use = "dropping the scope lets the pool reuse the graph's memory"]
pub struct CaptureScope {
    engine: Arc<Engine>,
    id: ScopeId,
}

impl CaptureScope {
    pub(super) fn begin(engine: Arc<Engine>, stream: &Stream) -> Self {
        if engine.fork.is_inherited() {
            return Self { engine, id: 0 };
        }
        // A graph may be launched on any stream, so it gets only idle memory. This is the last
        // chance to make more of it.
        engine.harvest_all(PATIENCE.into());
        let id = {
            let captures = &mut engine.state.lock().captures;
            captures.last_id = captures.last_id.checked_add(1).unwrap_or(1);
            let id = captures.last_id;
            captures.scopes.push(Scope {
                id,
                stream: stream.clone(),
                capturing: true,
                held: Vec::new(),
            });
            id
        };
        Self { engine, id }
    }

    /// Says that the capture has ended, so the pool may poll and decommit again. The scope goes on
    /// holding its blocks, including those that are freed later.
    pub fn end_capture(&mut self) {
        if !self.engine.fork.is_inherited() {
            let scopes = &mut self.engine.state.lock().captures.scopes;
            scopes
                .iter_mut()
                .filter(|scope| scope.id == self.id)
                .for_each(|scope| scope.capturing = false);
        }
    }
}

impl Drop for CaptureScope {
    fn drop(&mut self) {
        if self.engine.fork.is_inherited() {
            return;
        }
        let ended = self
            .engine
            .state
            .lock()
            .captures
            .scopes
            .extract_if(.., |scope| scope.id == self.id)
            .next();
        let Some(Scope { stream, held, .. }) = ended else {
            return;
        };
        for (node, mut streams) in held {
            if !streams.contains(&stream) {
                streams.push(stream.clone());
            }
            self.engine.free_ordered(node, 0, &streams);
        }
    }
}

impl fmt::Debug for CaptureScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaptureScope")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
