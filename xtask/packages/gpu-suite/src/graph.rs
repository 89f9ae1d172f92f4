//! Graph capture by direct driver calls, as an application does it.
#![allow(unsafe_code)]

use std::ffi::c_int;

use memory_core::Stream;
use sim_harness::Sim;

use crate::{CU_EVENT_DISABLE_TIMING, CU_STREAM_CAPTURE_MODE_GLOBAL, Vendor, made, ok};

/// A capture in the strictest mode, on the first device. Its methods panic if the driver refuses.
#[derive(Debug)]
#[must_use]
pub struct Capture {
    vendor: Vendor,
    origin: Stream,
}

/// A captured graph, ready to be launched.
#[derive(Debug)]
pub struct Graph {
    vendor: Vendor,
    executable: usize,
}

fn raw(vendor: Vendor, stream: &Stream) -> usize {
    let raw = vendor.open(0).and_then(|gpu| gpu.raw_stream(stream));
    raw.expect("the stream is the first device's").addr()
}

impl Capture {
    /// Starts capturing `origin`, and makes the first device the thread's own.
    pub fn begin(vendor: Vendor, origin: &Stream) -> Self {
        vendor.make_current(0);
        let stream = raw(vendor, origin);
        // SAFETY: the stream is alive.
        ok(unsafe { vendor.cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) });
        let origin = origin.clone();
        Self { vendor, origin }
    }

    /// A capture that the simulated driver starts just before the next call whose name contains
    /// `pattern`, as another thread might.
    pub fn begin_before(vendor: Vendor, origin: &Stream, sim: &Sim, pattern: &str) -> Self {
        vendor.make_current(0);
        sim.begin_capture_before(&vendor.to_string(), pattern, raw(vendor, origin));
        let origin = origin.clone();
        Self { vendor, origin }
    }

    /// Brings `side` into the capture, behind what the origin has captured so far.
    pub fn fork(&self, side: &Stream) {
        self.order(&self.origin, side);
    }

    /// Puts the origin behind what `side` has captured so far.
    pub fn join(&self, side: &Stream) {
        self.order(side, &self.origin);
    }

    /// Makes `second` wait for an event that is recorded on `first` now.
    pub fn order(&self, first: &Stream, second: &Stream) {
        let vendor = self.vendor;
        // SAFETY: both streams are alive, and the event is destroyed after its last use.
        unsafe {
            let event = made(|event| vendor.cuEventCreate(event, CU_EVENT_DISABLE_TIMING));
            ok(vendor.cuEventRecord(event, raw(vendor, first)));
            ok(vendor.cuStreamWaitEvent(raw(vendor, second), event, 0));
            ok(vendor.cuEventDestroy_v2(event));
        }
    }

    /// Ends the capture. The error is the driver's code, for an invalidated or unjoined capture.
    pub fn end(self) -> Result<Graph, c_int> {
        let (vendor, mut graph) = (self.vendor, 0);
        // SAFETY: the stream is alive, and the graph is destroyed once.
        unsafe {
            let code = vendor.cuStreamEndCapture(raw(vendor, &self.origin), &raw mut graph);
            if code != 0 {
                return Err(code);
            }
            let executable = made(|out| vendor.cuGraphInstantiateWithFlags(out, graph, 0));
            ok(vendor.cuGraphDestroy(graph));
            Ok(Graph { vendor, executable })
        }
    }
}

impl Graph {
    /// Queues the graph's work on a stream of the first device.
    ///
    /// # Safety
    ///
    /// The memory that the graph uses stays alive until that work has run.
    pub unsafe fn launch(&self, stream: &Stream) {
        let vendor = self.vendor;
        // SAFETY: the graph and the stream are alive, and the caller vouches for the memory.
        ok(unsafe { vendor.cuGraphLaunch(self.executable, raw(vendor, stream)) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and a launch that is still queued keeps what it needs.
        ok(unsafe { self.vendor.cuGraphExecDestroy(self.executable) });
    }
}
