//! Putting the pool of a `MemPool` to sleep, while PyTorch keeps its tensors and graphs.

use memory_core::{Deadline, Memory, Result};
use memory_cuda::{CudaBackend, Gpu};
use memory_gpu::all_streams;
use memory_pool::Pool;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::exception;

/// A pool that sleeps, with what it has offloaded.
#[pyclass(module = "hetmem._native")]
pub(super) struct SleepingPool(Option<memory_pool::SleepingPool>);

impl SleepingPool {
    pub(super) fn new(pool: &Pool, gpu: Gpu, offload: bool) -> Result<Self> {
        let pinned = offload.then(|| CudaBackend::pinned(gpu.info().ordinal));
        let pinned = pinned.transpose()?.map(|it| Memory::new(it).erased());
        all_streams(gpu).synchronize(Deadline::NEVER)?;
        // SAFETY: the work on the blocks has ended. They are device memory, of which there is no
        // slice, so a program that breaks the manual's rule and uses one gets the driver's error.
        unsafe { pool.sleep_unchecked(pinned.as_ref()) }.map(|asleep| Self(Some(asleep)))
    }
}

#[pymethods]
impl SleepingPool {
    /// After a failure the pool still sleeps, and this can be called again.
    fn wake(&mut self, py: Python<'_>) -> PyResult<()> {
        let asleep = (self.0.take()).ok_or_else(|| PyValueError::new_err("the pool is awake"))?;
        let woken = py.detach(|| asleep.wake(Deadline::NOW));
        woken.map(drop).map_err(|failed| {
            let error = exception(failed.error().clone());
            self.0 = failed.into_buffers();
            error
        })
    }
}
