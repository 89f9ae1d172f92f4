//! Arguments that several functions take.

use std::time::Duration;

use memory_core::Deadline;
use memory_telemetry::MemoryBudget;
use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::errors::OrRaise;

/// A size, an offset or a count.
#[derive(Clone, Copy)]
pub(crate) struct Count(pub(crate) usize);

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        value.extract().map(Self).map_err(|error: PyErr| {
            if !error.is_instance_of::<PyOverflowError>(value.py()) {
                return error;
            }
            PyValueError::new_err("a size, an offset or a count must be from 0 to 2**64 - 1")
        })
    }
}

/// A sequence of keys or tokens, where `T` is an unsigned integer.
pub(crate) struct Integers<T>(pub(crate) Vec<T>);

impl<T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>> FromPyObject<'_, '_> for Integers<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // SAFETY: the object is live. Unlike `PySequence`, this check accepts a NumPy array.
        if unsafe { ffi::PySequence_Check(value.as_ptr()) } == 0 {
            return Err(PyTypeError::new_err("expected a sequence of integers"));
        }
        let mut items = Vec::new();
        (items.try_reserve_exact(value.len()?))
            .map_err(|_| PyMemoryError::new_err("the sequence is too long"))?;
        for item in value.try_iter()? {
            let (item, at, bits) = (item?, items.len(), 8 * size_of::<T>());
            items.push(item.extract().map_err(|error: PyErr| {
                if !error.is_instance_of::<PyOverflowError>(value.py()) {
                    return error;
                }
                PyValueError::new_err(format!("item {at} is {item}, not from 0 to 2**{bits} - 1"))
            })?);
        }
        Ok(Self(items))
    }
}

/// A number of bytes, or text such as `"4GiB"`, `"50%"` or `"auto"`.
pub(crate) struct Limit(pub(crate) MemoryBudget);

impl FromPyObject<'_, '_> for Limit {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match value.cast::<PyString>() {
            Ok(text) => text.to_str()?.parse().map(Self).or_raise(),
            Err(_) => Ok(Self(MemoryBudget::Bytes(Count::extract(value)?.0 as u64))),
        }
    }
}

/// `bytes`, or `str` as UTF-8.
pub(crate) struct BytesOrText(pub(crate) Vec<u8>);

impl FromPyObject<'_, '_> for BytesOrText {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match value.cast::<PyString>() {
            Ok(text) => Ok(Self(text.to_str()?.into())),
            Err(_) => Ok(Self(value.cast::<PyBytes>()?.as_bytes().into())),
        }
    }
}

/// The end of a wait of `timeout` seconds, or of one with no end.
pub(crate) fn deadline(timeout: Option<f64>) -> PyResult<Deadline> {
    match timeout {
        None => Ok(Deadline::NEVER),
        Some(seconds) if seconds >= 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).map_or(Deadline::NEVER, Deadline::from))
        }
        Some(_) => Err(PyValueError::new_err(
            "`timeout` must be None, or a number of seconds that is not negative",
        )),
    }
}

/// The same for a wait for other holders, where a timeout of zero asks for none.
#[inline]
pub(crate) fn deadline_if_waiting(timeout: Option<f64>) -> PyResult<Option<Deadline>> {
    (timeout != Some(0.0))
        .then(|| deadline(timeout))
        .transpose()
}
