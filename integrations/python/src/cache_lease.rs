//! `hetmem.CacheLease`.

use memory_core::Result;
use memory_cuda::Gpu;
use memory_pool::BackendName;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Count, Integers, deadline_if_waiting};
use crate::buffer::Buffer;
use crate::errors::OrRaise;
use crate::foreign_work::{self, Consumer};
use crate::region::{Owner, SharedRegion};
use crate::wait::{self, DropDetached};

/// The blocks of one sequence, held in a cache's top tier: first the published ones, which are
/// read-only, and then new ones to fill. It is for one thread at a time.
#[pyclass(module = "hetmem")]
pub(crate) struct CacheLease {
    inner: Option<DropDetached<memory_pool::CacheLease>>,
    gpu: Option<Gpu>,
    is_on_device: bool,
}

fn released() -> PyErr {
    PyValueError::new_err("the lease has been released")
}

impl CacheLease {
    pub(crate) fn new(lease: memory_pool::CacheLease, top: BackendName) -> Result<Self> {
        Ok(Self {
            inner: Some(DropDetached::new(lease)),
            gpu: top.gpu()?,
            is_on_device: matches!(top, BackendName::Cuda(_) | BackendName::Rocm(_)),
        })
    }

    fn inner(&self) -> PyResult<&memory_pool::CacheLease> {
        self.inner.as_deref().ok_or_else(released)
    }

    fn inner_mut(&mut self) -> PyResult<&mut memory_pool::CacheLease> {
        self.inner.as_deref_mut().ok_or_else(released)
    }
}

#[pymethods]
impl CacheLease {
    fn __len__(&self) -> PyResult<usize> {
        Ok(self.inner()?.len())
    }

    /// How many blocks at its start are published. In a new lease these are the cached prefix.
    #[getter]
    fn published(&self) -> PyResult<usize> {
        Ok(self.inner()?.published())
    }

    /// The block table for a kernel: the id of each block in the top tier.
    #[getter]
    fn block_ids(&self) -> PyResult<Vec<u32>> {
        let lease = self.inner()?;
        if let Some(gpu) = self.gpu {
            let stream = foreign_work::stream_of(Consumer::Unknown, gpu, self.is_on_device);
            lease.use_on(&stream.or_raise()?);
        }
        Ok(lease.block_ids().to_vec())
    }

    /// The block at `position`, or one `layer` of it. A block that is not published can have one
    /// such buffer at a time, and cannot be published until that and its views are gone.
    #[pyo3(signature = (position, layer=None))]
    fn block(&mut self, position: Count, layer: Option<Count>) -> PyResult<Buffer> {
        let (lease, Count(at)) = (self.inner_mut()?, position);
        let owner = match (at < lease.published(), layer) {
            (true, None) => lease.block(at).map(Owner::Published),
            (true, Some(layer)) => lease.layer(at, layer.0).map(Owner::Published),
            (false, None) => lease.block_mut(at).map(Owner::Unpublished),
            (false, Some(layer)) => lease.layer_mut(at, layer.0).map(Owner::Unpublished),
        };
        Ok(Buffer::new(SharedRegion::new(owner.or_raise()?, self.gpu)))
    }

    /// Adds `count` new blocks, all or none. `timeout` is as for `PrefixCache.fetch`.
    #[pyo3(signature = (count, *, timeout=0.0))]
    fn alloc(&mut self, py: Python<'_>, count: Count, timeout: Option<f64>) -> PyResult<()> {
        let lease = self.inner_mut()?;
        match deadline_if_waiting(timeout)? {
            Some(deadline) => wait::block_on(py, lease.alloc_async(count.0, deadline))?.or_raise(),
            None => py.detach(|| lease.alloc(count.0)).or_raise(),
        }
    }

    /// Puts its first `len(keys)` blocks in the cache, where `keys` is the whole chain so far.
    fn publish(&mut self, py: Python<'_>, keys: Integers<u128>) -> PyResult<()> {
        let lease = self.inner_mut()?;
        py.detach(|| lease.publish(&keys.0)).or_raise()
    }

    /// Ends the lease, which frees the blocks that it has not published. A buffer of one of its
    /// blocks keeps them all in place for as long as it lives.
    fn release(&mut self) {
        self.inner = None;
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, _exception: &Bound<'_, PyTuple>) {
        self.release();
    }
}
