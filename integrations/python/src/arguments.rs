//! Arguments that several functions take.

use memory_telemetry::MemoryBudget;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::errors::OrRaise;

/// A number of bytes, or text such as `"4GiB"`, `"50%"` or `"auto"`.
pub(crate) struct Limit(pub(crate) MemoryBudget);

impl FromPyObject<'_, '_> for Limit {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = value.cast::<PyString>() {
            return text.to_str()?.parse().map(Self).or_raise();
        }
        let bytes = u64::try_from(value.extract::<i128>()?);
        let bytes = bytes.map_err(|_| PyValueError::new_err("a limit must be from 0 to 2**64 - 1"));
        Ok(Self(MemoryBudget::Bytes(bytes?)))
    }
}
