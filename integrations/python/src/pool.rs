//! `hetmem.Pool`.

use memory_core::internal::ForkStamp;
use memory_pool::{BackendName, Stack, StackConfig};
use pyo3::prelude::*;

use crate::arguments::Limit;
use crate::errors::OrRaise;

/// Serves buffers of any size from one backend, and keeps freed memory for reuse.
///
/// `backend` is "host", "numa:N", "cuda:N", "rocm:N", "pinned:cuda:N", "pinned:rocm:N" or "disk".
/// `limit` is a number of bytes, or text such as "4GiB", "50%", "25% available" or "auto".
#[pyclass(module = "hetmem", frozen, weakref)]
pub(crate) struct Pool {
    stack: Stack,
    pub(crate) backend: BackendName,
    made_in: ForkStamp,
}

/// A pool's figures at one moment.
#[pyclass(module = "hetmem", frozen, get_all)]
pub(crate) struct PoolStats {
    live_bytes: usize,
    idle_bytes: usize,
    reserved_bytes: usize,
    peak_reserved_bytes: usize,
}

impl Pool {
    /// Fails in a forked child, where another thread of the parent may have held the pool's locks.
    #[inline]
    pub(crate) fn stack(&self) -> PyResult<&Stack> {
        self.made_in.check("use a pool").or_raise()?;
        Ok(&self.stack)
    }
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (backend, limit=None))]
    pub(crate) fn new(py: Python<'_>, backend: &str, limit: Option<Limit>) -> PyResult<Self> {
        let mut config = StackConfig::default();
        config.backend = backend.parse().or_raise()?;
        config.pool.limit = limit.map(|limit| limit.0);
        Ok(Self {
            stack: py.detach(|| config.build()).or_raise()?,
            backend: config.backend,
            made_in: ForkStamp::now(),
        })
    }

    /// The name of the pool's backend.
    #[getter(backend)]
    fn backend_name(&self) -> String {
        self.backend.to_string()
    }

    /// The pool's figures now.
    fn stats(&self, py: Python<'_>) -> PyResult<PoolStats> {
        let pool = self.stack()?.pool();
        let stats = py.detach(|| pool.stats());
        Ok(PoolStats {
            live_bytes: stats.live_bytes,
            idle_bytes: stats.idle_bytes,
            reserved_bytes: stats.reserved_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
        })
    }

    /// Gives idle memory back to the backend, and returns how many bytes that was.
    fn trim(&self, py: Python<'_>) -> PyResult<usize> {
        let pool = self.stack()?.pool();
        Ok(py.detach(|| pool.trim()))
    }
}
