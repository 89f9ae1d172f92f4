//! `hetmem.Pool`.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use memory_core::internal::ForkStamp;
use memory_core::{Block, Deadline, Error, ErrorKind, Label, Memory, Request, Result};
use memory_cuda::Gpu;
use memory_pool::{BackendName, Growth, Stack, StackConfig, TrackerConfig, TrackerDetail};
use memory_telemetry::Tracker;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

use crate::arguments::{Count, Limit, deadline_if_waiting};
use crate::budget::Budget;
use crate::buffer::Buffer;
use crate::errors::{OrRaise, exception};
use crate::record::record;
use crate::region::{Owner, SharedRegion};
use crate::wait::{self, DropDetached};

/// Serves buffers of any size from one backend, and keeps freed memory for reuse.
///
/// `backend` is "host", "numa:N", "cuda:N", "rocm:N", "pinned:cuda:N", "pinned:rocm:N" or "disk".
/// `limit` is a number of bytes, or text such as "4GiB", "50%", "25% available" or "auto". The pool
/// is also held to `budget`. `dir` is the folder of "disk". With `track` it records every buffer,
/// for `snapshot` and `write_report`.
#[pyclass(module = "hetmem", frozen, weakref)]
pub(crate) struct Pool {
    stack: DropDetached<Stack>,
    pub(crate) backend: BackendName,
    pub(crate) gpu: Option<Gpu>,
    pub(crate) growth: Option<Growth>,
    /// Like `malloc`, a request that does not wait for other holders can only call the kernel.
    never_waits: bool,
    made_in: ForkStamp,
}

record! {
    /// A pool's figures at one moment.
    PoolStats from memory_pool::PoolStats {
        live_bytes: usize,
        idle_bytes: usize,
        reserved_bytes: usize,
        peak_reserved_bytes: usize,
    }
}

impl Pool {
    fn build(py: Python<'_>, config: &StackConfig, budget: Option<&Budget>) -> PyResult<Self> {
        let budget = budget.map(Budget::inner).transpose()?;
        let built = py.detach(|| {
            let stack = budget.map_or_else(|| config.build(), |it| config.build_under(it))?;
            Ok((stack, config.backend.gpu()?))
        });
        let (stack, gpu) = built.or_raise()?;
        let is_host = matches!(config.backend, BackendName::Host | BackendName::Numa(_));
        Ok(Self {
            never_waits: is_host && stack.budget().is_none(),
            stack: DropDetached::new(stack),
            backend: config.backend,
            gpu,
            growth: config.pool.growth,
            made_in: ForkStamp::now(),
        })
    }

    /// Fails in a forked child, where another thread of the parent may have held the pool's locks.
    #[inline]
    pub(crate) fn stack(&self) -> PyResult<&Stack> {
        self.made_in.check("use a pool").or_raise()?;
        Ok(&self.stack)
    }

    /// Fails unless this is a CUDA device's own memory, which `user` needs.
    pub(crate) fn cuda_device(&self, user: &str) -> PyResult<Gpu> {
        let is_cuda = matches!(self.backend, BackendName::Cuda(_));
        self.gpu.filter(|_| is_cuda).ok_or_else(|| {
            let message = format!("{user} needs a pool on cuda:N, not on {}", self.backend);
            PyValueError::new_err(message)
        })
    }

    fn tracker(&self) -> PyResult<&Tracker<Memory<memory_pool::Pool>>> {
        let missing = || PyValueError::new_err("the pool has no tracker; make it with track=True");
        self.stack()?.tracker().ok_or_else(missing)
    }

    /// Allocates without the GIL.
    #[inline(never)]
    fn alloc_detached(
        &self,
        py: Python<'_>,
        request: Request<'static>,
        deadline: Option<Deadline>,
    ) -> PyResult<Result<Block>> {
        let memory = self.stack.memory();
        if let Some(deadline) = deadline {
            return wait::block_on(py, memory.alloc_with_async(request.with_deadline(deadline)));
        } else if self.gpu.is_none() {
            return Ok(py.detach(|| memory.alloc_with(request)));
        }
        match py.detach(|| memory.alloc_with(request.with_deadline(Deadline::NOW))) {
            // With no deadline a request also waits for freed memory that a stream still uses.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                let memory = memory.clone();
                wait::on_thread(py, move || memory.alloc_with(request))
            }
            outcome => Ok(outcome),
        }
    }
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (backend, limit=None, *, budget=None, dir=None, track=false))]
    fn new(
        py: Python<'_>,
        backend: &str,
        limit: Option<Limit>,
        budget: Option<&Budget>,
        dir: Option<PathBuf>,
        track: bool,
    ) -> PyResult<Self> {
        let mut tracker = TrackerConfig::default();
        tracker.detail = TrackerDetail::Blocks;
        let mut config = StackConfig::default();
        config.backend = backend.parse().or_raise()?;
        config.pool.limit = limit.map(|limit| limit.0);
        config.dir = dir;
        config.tracker = track.then_some(tracker);
        Self::build(py, &config, budget)
    }

    /// Makes a pool from a mapping such as `{"backend": "host", "pool": {"initial": "1GiB"}}`. The
    /// manual lists the fields, and an error names the one that is wrong.
    #[staticmethod]
    #[pyo3(signature = (config, *, budget=None))]
    fn from_config(config: &Bound<'_, PyAny>, budget: Option<&Budget>) -> PyResult<Self> {
        let read: StackConfig = pythonize::depythonize(config)
            .map_err(|cause| PyValueError::new_err(cause.to_string()))?;
        if !read.tiers.is_empty() {
            return Err(PyValueError::new_err("`tiers` cannot be used from Python"));
        }
        Self::build(config.py(), &read, budget)
    }

    /// The name of the pool's backend.
    #[getter(backend)]
    fn backend_name(&self) -> String {
        self.backend.to_string()
    }

    /// Allocates `nbytes`, whose values are unspecified unless they are `zeroed`. A tracker counts
    /// them under `label`.
    ///
    /// With no room it waits `timeout` seconds for others to free memory, or for ever if that is
    /// None, and then raises MemoryError.
    #[pyo3(signature = (nbytes, *, zeroed=false, label=None, timeout=0.0))]
    fn alloc(
        &self,
        py: Python<'_>,
        nbytes: Count,
        zeroed: bool,
        label: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Buffer> {
        let memory = self.stack()?.memory();
        if let Err(too_large) = Request::new(nbytes.0).check() {
            return Err(PyMemoryError::new_err(too_large.to_string()));
        }
        // Taking the GIL back can cost another thread's whole time slice. This path shares no
        // value with the other, so that its request is a constant and its block is moved once.
        if self.never_waits && !zeroed && label.is_none() && timeout == Some(0.0) {
            return match memory.alloc(nbytes.0) {
                Ok(block) => Ok(Buffer::new(SharedRegion::new(Owner::Block(block), None))),
                Err(error) => Err(exception(error)),
            };
        }
        let request = Request::new(nbytes.0).with_label(label.map_or(Label::NONE, Label::new));
        let request = if zeroed { request.zeroed() } else { request };
        let block = self.alloc_detached(py, request, deadline_if_waiting(timeout)?)?;
        let owner = Owner::Block(block.or_raise()?);
        Ok(Buffer::new(SharedRegion::new(owner, self.gpu)))
    }

    /// The pool's figures now.
    fn stats(&self, py: Python<'_>) -> PyResult<PoolStats> {
        let pool = self.stack()?.pool();
        Ok(py.detach(|| pool.stats()).into())
    }

    /// Gives idle memory back to the backend, after waiting for the streams that may still use it.
    /// Returns how many bytes that was.
    fn trim(&self, py: Python<'_>) -> PyResult<usize> {
        let pool = self.stack()?.pool().clone();
        match self.gpu {
            Some(_) => wait::on_thread(py, move || pool.trim()),
            None => Ok(py.detach(|| pool.trim())),
        }
    }

    /// Who holds the pool's memory, by label, in the JSON form that `memory-probe report` reads.
    fn snapshot<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (tracker, mut json) = (self.tracker()?, Vec::new());
        py.detach(|| tracker.snapshot().write_json(&mut json))?;
        py.import("json")?.call_method1("loads", (json,))
    }

    /// Writes the snapshot as one HTML page.
    fn write_report(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let tracker = self.tracker()?;
        let written = py.detach(|| {
            let mut writer = BufWriter::new(File::create(&path)?);
            tracker.snapshot().write_html(&mut writer)?;
            writer.flush()
        });
        (written.map_err(|cause| Error::from_io("write a report", path.display(), &cause)))
            .or_raise()
    }

    /// Writes out what the tracker has recorded for its `record_to` file.
    fn flush_trace(&self, py: Python<'_>) -> PyResult<()> {
        let tracker = self.tracker()?;
        py.detach(|| tracker.flush()).or_raise()
    }

    fn __repr__(&self) -> String {
        format!("<hetmem.Pool on {}>", self.backend)
    }
}
