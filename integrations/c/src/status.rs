//! Turning errors and panics into a status and a message.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use memory_core::{Error, ErrorKind, Result};

/// The outcome of a call. Later versions may add errors.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "C has no namespaces")]
pub enum Status {
    /// It succeeded.
    HetmemOk = 0,
    /// A limit, a budget, a device or a disk has no room.
    HetmemErrorOutOfMemory = 1,
    /// An argument is wrong, as a null, freed or foreign pointer is.
    HetmemErrorInvalidInput = 2,
    /// This backend or machine cannot do what was asked.
    HetmemErrorUnsupported = 3,
    /// A driver or a device is missing, or the handle is from before a fork.
    HetmemErrorUnavailable = 4,
    /// The operating system refused for want of a permission.
    HetmemErrorPermissionDenied = 5,
    /// The time ran out while a stream's work was still running.
    HetmemErrorTimedOut = 6,
    /// A read, a write or another system call failed.
    HetmemErrorIo = 7,
    /// A GPU's driver reported a failure.
    HetmemErrorDevice = 8,
    /// The library has a bug.
    HetmemErrorInternal = 9,
}

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

/// The message of this thread's last failed call, or "" if there has been none. It is valid until
/// the thread's next failure. While a thread is exiting, as in `atexit`, messages can be lost.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_last_error() -> *const c_char {
    let message = MESSAGE.try_with(|message| message.borrow().as_ptr());
    message.unwrap_or(c"the message is lost, since the thread is exiting".as_ptr())
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::HetmemOk,
        Ok(Err(error)) => failed(error),
        Err(payload) => panicked(payload),
    }
}

#[cold]
fn failed(error: Error) -> Status {
    set_message(&error.to_string());
    match error.kind() {
        ErrorKind::OutOfMemory => Status::HetmemErrorOutOfMemory,
        ErrorKind::InvalidInput | ErrorKind::Stale => Status::HetmemErrorInvalidInput,
        ErrorKind::Unsupported | ErrorKind::NotAddressable => Status::HetmemErrorUnsupported,
        ErrorKind::Unavailable => Status::HetmemErrorUnavailable,
        ErrorKind::PermissionDenied => Status::HetmemErrorPermissionDenied,
        ErrorKind::TimedOut => Status::HetmemErrorTimedOut,
        ErrorKind::Io | ErrorKind::Corrupt => Status::HetmemErrorIo,
        ErrorKind::Device => Status::HetmemErrorDevice,
        _ => Status::HetmemErrorInternal,
    }
}

#[cold]
fn panicked(payload: Box<dyn Any + Send>) -> Status {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied());
    set_message(&format!("internal error: {}", text.unwrap_or("a panic")));
    // Its destructor could panic too.
    catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(mem::forget);
    Status::HetmemErrorInternal
}

fn set_message(text: &str) {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    // An exiting thread has nowhere to keep it.
    let _ = MESSAGE.try_with(|message| message.replace(text));
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        let status = guarded(|| panic!("a {}\0 bug", 1));
        // SAFETY: the message lasts until this thread's next failure.
        let message = unsafe { CStr::from_ptr(hetmem_last_error()) };
        assert_eq!(status, Status::HetmemErrorInternal);
        assert_eq!(message, c"internal error: a 1\\0 bug");
    }
}
