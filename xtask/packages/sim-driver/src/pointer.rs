//! Pointer arguments. Only a C caller can make one, and it vouches for it as the header says.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};

use crate::error::{Result, require};

/// Where a result goes.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(crate) fn set(&self, value: T) -> Result {
        require(!self.0.is_null())?;
        // SAFETY: the caller of the entry point passed room for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub(crate) fn set_if_wanted(&self, value: T) {
        let _ = self.set(value);
    }

    /// For an argument that is read before it is written.
    pub(crate) fn input(&self) -> In<T> {
        In(self.0)
    }
}

impl Out<c_void> {
    /// For an argument whose type another argument selects.
    pub(crate) fn typed<T>(&self) -> Out<T> {
        Out(self.0.cast())
    }
}

impl Out<c_char> {
    /// Writes as much of `text` as fits in `room` bytes with its terminator.
    pub(crate) fn set_text(&self, text: &str, room: i64) -> Result {
        require(!self.0.is_null() && room > 0)?;
        let bytes = text.bytes().take(room as usize - 1).chain([0]);
        bytes
            .enumerate()
            .try_for_each(|(at, byte)| Out(self.0.wrapping_add(at)).set(byte as c_char))
    }
}

/// Where an argument, or an array of them, is read from.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct In<T>(*const T);

impl<T> In<T> {
    pub(crate) fn get(&self) -> Result<T> {
        require(!self.0.is_null())?;
        // SAFETY: the caller of the entry point passed an initialised `T`, which is plain C data.
        Ok(unsafe { self.0.read_unaligned() })
    }

    pub(crate) fn array(&self, count: usize) -> Result<Vec<T>> {
        (0..count)
            .map(|at| In(self.0.wrapping_add(at)).get())
            .collect()
    }
}

impl In<c_void> {
    pub(crate) fn typed<T>(&self) -> In<T> {
        In(self.0.cast())
    }
}

impl In<c_char> {
    pub(crate) fn text(&self) -> Result<String> {
        require(!self.0.is_null())?;
        // SAFETY: the caller of the entry point passed a terminated string.
        Ok(unsafe { CStr::from_ptr(self.0) }
            .to_string_lossy()
            .into_owned())
    }
}
