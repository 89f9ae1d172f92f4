//! The content of an object that can be given up before the garbage collector gets to it.

use std::sync::{Mutex, PoisonError};

use memory_core::internal::lock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::wait::DropDetached;

/// Calls work on a clone, so one thread can close it while another waits. The lock is held only
/// together with the GIL, so `os.fork` never finds it taken.
pub(crate) struct Closable<T: Send>(Mutex<Option<DropDetached<T>>>);

impl<T: Clone + Send> Closable<T> {
    #[inline]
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

    /// Drops the value without giving up the GIL, if `is_quick` says that this cannot wait.
    #[inline]
    pub(crate) fn close_if(&mut self, is_quick: impl FnOnce(&T) -> bool) {
        let slot = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        drop(
            slot.take_if(|it| is_quick(it))
                .map(DropDetached::into_inner),
        );
    }
}
