//! The native part of `hetmem.cupy`.

use std::ptr;

use memory_core::internal::queue_of;
use memory_core::{Block, Error, ErrorKind, Memory, MemoryDescriptor, RegionExt, Request, Stream};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::pool::Pool;
use crate::wait::DropDetached;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CupyStream>()?;
    module.add_class::<CupyBlock>()?;
    module.add_function(wrap_pyfunction!(cupy_enable_peer_access, module)?)
}

/// A pool, and one of CuPy's streams on its device.
#[pyclass(module = "hetmem._native", frozen)]
struct CupyStream {
    memory: Memory,
    stream: Stream,
}

/// The memory of one array.
#[pyclass(module = "hetmem._native", frozen)]
struct CupyBlock(DropDetached<Block>);

#[pymethods]
impl CupyStream {
    /// `stream` is a `cupy.cuda.Stream`. It is kept for as long as the pool needs it.
    #[new]
    fn new(pool: &Pool, stream: Bound<'_, PyAny>) -> PyResult<Self> {
        let (memory, gpu) = (pool.stack()?.memory().clone(), pool.cuda_device("CuPy")?);
        let raw = ptr::with_exposed_provenance_mut(stream.getattr("ptr")?.extract()?);
        // SAFETY: CuPy destroys a stream only with its object, which is the owner here.
        let stream = unsafe { gpu.wrap_stream(raw, stream.unbind()) }.or_raise()?;
        Ok(Self { memory, stream })
    }

    fn alloc(&self, py: Python<'_>, nbytes: usize) -> PyResult<CupyBlock> {
        let block = py.detach(|| {
            if queue_of(&self.stream).capture_id()?.is_some() {
                let detail = "CuPy does not say how long a graph lives, so its memory cannot be \
                              kept; make the arrays before the capture";
                return Err(Error::new(ErrorKind::Unsupported, "allocate", detail));
            }
            (self.memory).alloc_with(Request::new(nbytes).on_stream(&self.stream))
        });
        Ok(CupyBlock(DropDetached::new(block.or_raise()?)))
    }
}

#[pymethods]
impl CupyBlock {
    #[getter]
    fn address(&self) -> usize {
        self.0.addr()
    }

    /// Makes the reuse of the memory wait for `stream` too.
    fn use_on(&self, stream: &CupyStream) -> PyResult<()> {
        self.0.use_on(&stream.stream).or_raise()
    }
}

/// Lets the pools' devices reach each other's pages, and returns their ordinals.
#[pyfunction]
fn cupy_enable_peer_access(pools: Vec<PyRef<'_, Pool>>) -> PyResult<Vec<u32>> {
    let gpus = pools.iter().map(|pool| pool.cuda_device("CuPy"));
    let gpus = gpus.collect::<PyResult<Vec<_>>>()?;
    for gpu in &gpus {
        // Where there is no direct path, CuPy refuses a kernel that would need one.
        (gpus.iter()).for_each(|&peer| _ = gpu.enable_peer_access(peer));
    }
    Ok(gpus.iter().map(|gpu| gpu.info().ordinal).collect())
}
