//! The memory of PyTorch's CUDA graphs on one device.
//!
//! Graphs that share memory name the same *graph pool*, which is a set of capture scopes here.
//! PyTorch launches a graph, and reads its outputs, on any stream without telling the allocator.
//! So what a graph has used is *retired* when it is freed, and reused only after a wait for the
//! whole device. PyTorch's own allocator does the same, since `cudaFree` waits.

use std::collections::HashMap;
use std::mem;
use std::sync::Mutex;

use memory_core::internal::{lock, queue_of};
use memory_core::{Deadline, Error, ErrorKind, Result, Stream};
use memory_cuda::Gpu;
use memory_gpu::all_streams;
use memory_pool::{CaptureScope, Pool};

/// `c10::MempoolId_t`, a `std::pair` that is passed in two registers as this is.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GraphPoolId(u64, u64);

#[derive(Default)]
pub(super) struct Graphs {
    /// Held across a wait for the device, so that no capture begins and is broken by it. Requests
    /// and frees take only the other lock.
    scopes: Mutex<Scopes>,
    tensors: Mutex<Tensors>,
}

#[derive(Default)]
struct Scopes {
    pools: HashMap<GraphPoolId, GraphPool>,
    retired: Vec<CaptureScope>,
}

#[derive(Default)]
struct GraphPool {
    /// The newest is last.
    scopes: Vec<CaptureScope>,
    graphs: usize,
}

#[derive(Default)]
struct Tensors {
    /// Each running capture, and the stream on which it began.
    captures: Vec<(GraphPoolId, &'static Stream)>,
    /// The live tensors that a capture made, and their graph pool until its last graph is gone.
    captured: HashMap<usize, Option<GraphPoolId>>,
    /// Tensors that had outlived their own graphs when they were dropped during captures, with the
    /// graph pools that may use them. They retire with the last of those.
    awaiting_graphs: Vec<(usize, Vec<GraphPoolId>)>,
    retired: Vec<usize>,
}

fn unsupported(detail: &str) -> Error {
    Error::new(ErrorKind::Unsupported, "capture a graph", detail)
}

impl Graphs {
    pub(super) fn begin(
        &self,
        id: GraphPoolId,
        pool: &Pool,
        stream: &'static Stream,
    ) -> Result<()> {
        if queue_of(stream).capture_id()?.is_some() {
            return Err(unsupported(
                "the stream is being captured already, and conditional nodes are not supported",
            ));
        }
        let mut scopes = lock(&self.scopes);
        if lock(&self.tensors).captures.iter().any(|it| it.0 == id) {
            return Err(unsupported("another capture is using the same graph pool"));
        }
        let shared = scopes.pools.entry(id).or_default();
        let scope = match shared.scopes.last() {
            Some(earlier) => earlier.begin_shared(stream),
            None => pool.begin_capture(stream),
        };
        shared.scopes.push(scope);
        shared.graphs += 1;
        lock(&self.tensors).captures.push((id, stream));
        Ok(())
    }

    pub(super) fn end(&self, id: GraphPoolId) {
        let mut scopes = lock(&self.scopes);
        lock(&self.tensors).captures.retain(|it| it.0 != id);
        if let Some(scope) = (scopes.pools.get_mut(&id)).and_then(|it| it.scopes.last_mut()) {
            scope.end_capture();
        }
    }

    /// One graph of the pool has been destroyed.
    pub(super) fn release(&self, id: GraphPoolId) {
        let Scopes { pools, retired } = &mut *lock(&self.scopes);
        let Some(shared) = pools.get_mut(&id) else {
            return;
        };
        shared.graphs -= 1;
        if shared.graphs == 0 {
            retired.append(&mut shared.scopes);
            pools.remove(&id);
            let tensors = &mut *lock(&self.tensors);
            for pool in tensors.captured.values_mut() {
                pool.take_if(|pool| *pool == id);
            }
            let unused = tensors.awaiting_graphs.extract_if(.., |(_, users)| {
                users.retain(|user| *user != id);
                users.is_empty()
            });
            tensors.retired.extend(unused.map(|(addr, _)| addr));
        }
    }

    /// The graph pool of the capture that `stream` is in.
    pub(super) fn pool_of(&self, stream: &Stream) -> Result<Option<GraphPoolId>> {
        let captures = lock(&self.tensors).captures.clone();
        let own = captures.iter().find(|it| it.1 == stream);
        if own.is_some() || captures.is_empty() {
            return Ok(own.map(|it| it.0));
        }
        let Some(capture) = queue_of(stream).capture_id()? else {
            return Ok(None);
        };
        for (id, origin) in captures {
            if queue_of(origin).capture_id()? == Some(capture) {
                return Ok(Some(id));
            }
        }
        Err(unsupported(
            "PyTorch has not announced this stream's capture",
        ))
    }

    pub(super) fn add_tensor(&self, addr: usize, id: GraphPoolId) {
        lock(&self.tensors).captured.insert(addr, Some(id));
    }

    /// Notes a free, and returns whether the block must stay until it has been [collected].
    ///
    /// [collected]: Self::collect
    pub(super) fn retires(&self, addr: usize) -> bool {
        let mut tensors = lock(&self.tensors);
        // While the pool has graphs, its scopes hold the block.
        let has_outlived =
            !tensors.captured.is_empty() && tensors.captured.remove(&addr) == Some(None);
        if has_outlived && tensors.captures.is_empty() {
            tensors.retired.push(addr);
        } else if has_outlived {
            let users = tensors.captures.iter().map(|it| it.0).collect();
            tensors.awaiting_graphs.push((addr, users));
        }
        has_outlived
    }

    pub(super) fn has_retired(&self) -> bool {
        !lock(&self.scopes).retired.is_empty() || !lock(&self.tensors).retired.is_empty()
    }

    /// Waits for the device, drops the retired scopes and returns the retired tensors. Fails, and
    /// keeps them, during a capture.
    pub(super) fn collect(&self, gpu: Gpu) -> Result<Vec<usize>> {
        let mut scopes = lock(&self.scopes);
        // What is retired from here on may have work that the wait does not cover.
        let mut tensors = mem::take(&mut lock(&self.tensors).retired);
        all_streams(gpu)
            .synchronize(Deadline::NEVER)
            .inspect_err(|_| lock(&self.tensors).retired.append(&mut tensors))?;
        scopes.retired.clear();
        Ok(tensors)
    }
}
