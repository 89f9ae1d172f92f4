//! The extension module `hetmem._native`. Doc comments on its classes are their docstrings.

mod arguments;
mod budget;
mod buffer;
mod cache;
mod cache_lease;
mod closable;
mod cupy;
mod discovery;
mod dlpack;
mod errors;
mod foreign_work;
mod numpy;
mod pool;
mod record;
mod region;
mod torch;
mod wait;

use pyo3::prelude::*;

#[pymodule(name = "_native", gil_used = true)]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<errors::Error>())?;
    module.add_class::<budget::Budget>()?;
    module.add_class::<budget::BudgetHolder>()?;
    module.add_class::<budget::Lease>()?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<cache::CacheEvent>()?;
    module.add_class::<cache::CacheStats>()?;
    module.add_class::<cache::CacheTierStats>()?;
    module.add_class::<cache::KeyHasher>()?;
    module.add_class::<cache::PrefixCache>()?;
    module.add_class::<cache_lease::CacheLease>()?;
    module.add_class::<discovery::Inventory>()?;
    module.add_class::<discovery::ProbeFailure>()?;
    module.add_class::<discovery::Resource>()?;
    module.add_function(wrap_pyfunction!(discovery::discover, module)?)?;
    module.add_function(wrap_pyfunction!(numpy::numpy_handler, module)?)?;
    module.add_function(wrap_pyfunction!(numpy::set_numpy_handler, module)?)?;
    module.add_class::<pool::Pool>()?;
    module.add_class::<pool::PoolStats>()?;
    cupy::add_to(module)?;
    torch::add_to(module)?;
    Ok(())
}
