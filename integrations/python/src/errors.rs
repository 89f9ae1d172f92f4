//! Turning the crates' errors into Python's exceptions.

use memory_core::ErrorKind;
use pyo3::exceptions::{
    PyMemoryError, PyOSError, PyPermissionError, PyRuntimeError, PyTimeoutError, PyValueError,
};
use pyo3::prelude::*;

pyo3::create_exception!(
    hetmem,
    Error,
    PyRuntimeError,
    "A driver or a device is missing or has failed, or the memory cannot do what was asked."
);

/// The built-in exception that a Python programmer expects, or else [`Error`].
#[cold]
pub(crate) fn exception(error: memory_core::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::InvalidInput | ErrorKind::Stale => PyValueError::new_err(message),
        ErrorKind::PermissionDenied => PyPermissionError::new_err(message),
        ErrorKind::TimedOut => PyTimeoutError::new_err(message),
        // With its number, Python makes it a `FileNotFoundError` or the like.
        ErrorKind::Io if let Some(errno) = error.native_code() => {
            PyOSError::new_err((errno, message))
        }
        ErrorKind::Io | ErrorKind::Corrupt => PyOSError::new_err(message),
        _ => Error::new_err(message),
    }
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for memory_core::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}
