//! The extension module `hetmem._native`. Doc comments on its classes are their docstrings.

mod arguments;
mod errors;
mod pool;

use pyo3::prelude::*;

#[pymodule(name = "_native", gil_used = true)]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<errors::Error>())?;
    module.add_class::<pool::Pool>()?;
    module.add_class::<pool::PoolStats>()?;
    Ok(())
}
