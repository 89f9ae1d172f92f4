//! Checking what a caller passes.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use memory_core::internal::ForkStamp;
use memory_core::{Deadline, Error, ErrorKind, Result};

const OPERATION: &str = "check the arguments";

#[cold]
pub(crate) fn invalid(name: &str, fault: &str) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        OPERATION,
        format!("`{name}` {fault}"),
    )
}

#[inline(always)]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(name, "is null"))
}

/// What C holds a pointer to.
pub(crate) trait Handle {
    const NAME: &str;

    fn made_in(&self) -> ForkStamp;
}

/// A handle that is not null, and that this process has made.
#[inline(always)]
pub(crate) fn handle<T: Handle>(argument: Option<&T>) -> Result<&T> {
    required(optional_handle(argument)?, T::NAME)
}

#[inline(always)]
pub(crate) fn optional_handle<T: Handle>(argument: Option<&T>) -> Result<Option<&T>> {
    match argument {
        Some(handle) if handle.made_in().is_inherited() => Err(inherited(T::NAME)),
        _ => Ok(argument),
    }
}

#[cold]
fn inherited(name: &str) -> Error {
    let detail = format!("the {name} belongs to the process from which this one was forked");
    Error::new(ErrorKind::Unavailable, OPERATION, detail)
}

/// # Safety
///
/// `text` is null, or a C string that lasts as long as the result.
pub(crate) unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for a pointer that is not null.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| invalid(name, "is not UTF-8"))
}

/// # Safety
///
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's duty is the same.
    required(unsafe { optional_text(text, name) }?, name)
}

/// A negative timeout has no end.
pub(crate) fn deadline(timeout_ms: i64) -> Deadline {
    u64::try_from(timeout_ms).map_or(Deadline::NEVER, |ms| Duration::from_millis(ms).into())
}
