//! The content of an object that can be given up before the garbage collector gets to it.

use std::sync::Mutex;

use memory_core::internal::lock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::wait::DropDetached;

/// Calls work on a clone, so one thread can close it while another waits. The lock is held only
/// together with the GIL, so `os.fork` never finds it taken.
pub(crate) struct Closable<T: Send>(Mutex<Option<DropDetached<T>>>);

impl<T: Clone + Send> Closable<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(Some(DropDetached::new(value))))
    }

    /// Raises `ValueError(message)` once it is closed, as a file or a `memoryview` does.
    pub(crate) fn get(&self, message: &'static str) -> PyResult<T> {
        let value = lock(&self.0).as_deref().cloned();
        value.ok_or_else(|| PyValueError::new_err(message))
    }

    pub(crate) fn close(&self) {
        let value = lock(&self.0).take();
        drop(value);
    }
}
