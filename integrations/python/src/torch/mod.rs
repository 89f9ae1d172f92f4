//! The native part of `hetmem.torch`.

mod allocator;
mod device;
mod graphs;
mod library;
mod segments;
mod sleep;

use std::collections::HashMap;
use std::ffi::c_int;

use memory_pool::Growth;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::Limit;
use crate::errors::OrRaise;
use crate::pool::Pool;
use device::{Device, TorchStats};
use segments::SegmentHooks;
use sleep::SleepingPool;

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<SegmentHooks>()?;
    module.add_class::<SleepingPool>()?;
    module.add_class::<TorchStats>()?;
    module.add_function(wrap_pyfunction!(torch_allocator_hooks, module)?)?;
    module.add_function(wrap_pyfunction!(torch_segment_hooks, module)?)?;
    module.add_function(wrap_pyfunction!(torch_sleep, module)?)?;
    module.add_function(wrap_pyfunction!(torch_stats, module)?)?;
    module.add_function(wrap_pyfunction!(torch_reset_peak, module)?)
}

/// `library` is the path of `torch._C`, here and below.
#[pyfunction]
fn torch_allocator_hooks(
    library: &str,
    limit: Option<Limit>,
) -> PyResult<HashMap<&'static str, usize>> {
    library::load(library).or_raise()?;
    Ok(allocator::prepare(limit.map(|limit| limit.0)).into())
}

#[pyfunction]
fn torch_segment_hooks(library: &str, pool: &Pool, peers: Vec<u32>) -> PyResult<SegmentHooks> {
    let gpu = pool.cuda_device("a MemPool")?;
    if pool.growth == Some(Growth::Chunks) {
        // PyTorch takes a segment for a whole allocation of the driver's when it makes an IPC handle.
        let message = "a MemPool needs a pool that grows by pages, not by chunks";
        return Err(PyValueError::new_err(message));
    }
    library::load(library).or_raise()?;
    let memory = pool.stack()?.memory().clone();
    for peer in peers {
        (memory_cuda::open(peer).and_then(|peer| peer.enable_peer_access(gpu))).or_raise()?;
    }
    SegmentHooks::new(memory, gpu).or_raise()
}

#[pyfunction]
fn torch_sleep(py: Python<'_>, pool: &Pool, offload: bool) -> PyResult<SleepingPool> {
    let (gpu, pool) = (pool.cuda_device("sleep")?, pool.stack()?.pool());
    (py.detach(|| SleepingPool::new(pool, gpu, offload))).or_raise()
}

#[pyfunction]
fn torch_stats(py: Python<'_>, ordinal: c_int) -> PyResult<TorchStats> {
    let device = allocator::opened(ordinal).or_raise()?;
    Ok(py.detach(|| device.map(Device::stats).unwrap_or_default()))
}

#[pyfunction]
fn torch_reset_peak(ordinal: c_int) -> PyResult<()> {
    if let Some(device) = allocator::opened(ordinal).or_raise()? {
        device.reset_peak();
    }
    Ok(())
}
