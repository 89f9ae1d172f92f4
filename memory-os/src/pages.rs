//! The sizes of pages.
#![allow(unsafe_code)]

/// The size of the machine's small pages, in bytes.
pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer, and Linux always knows the answer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
