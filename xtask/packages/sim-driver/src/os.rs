//! The few calls into libc, and raw access to the caller's memory.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint};
use std::fs::File;
use std::os::fd::FromRawFd;
use std::ptr;

use crate::error::{Error, Result};

const PROT_NONE: c_int = 0;
const PROT_READ_WRITE: c_int = 3;
const MAP_PRIVATE_ANONYMOUS_NORESERVE: c_int = 0x4022;
const MAP_FIXED: c_int = 0x10;
const MFD_CLOEXEC: c_uint = 1;
const MS_ASYNC: c_int = 1;

unsafe extern "C" {
    fn mmap(at: usize, len: usize, prot: c_int, flags: c_int, fd: c_int, offset: c_long) -> usize;
    fn munmap(at: usize, len: usize) -> c_int;
    fn memfd_create(name: *const c_char, flags: c_uint) -> c_int;
    fn dladdr(address: usize, info: *mut [*const c_char; 4]) -> c_int;
    safe fn msync(at: usize, len: usize, flags: c_int) -> c_int;
    safe fn getpagesize() -> c_int;
    pub(crate) safe fn atexit(handler: extern "C" fn()) -> c_int;
}

pub(crate) fn page_size() -> usize {
    getpagesize() as usize
}

/// The path by which this copy of the library was loaded.
pub(crate) fn library_path() -> String {
    let mut info = [ptr::null(); 4];
    // SAFETY: `Dl_info` is four pointers, of which the first is a terminated path on success.
    unsafe {
        if dladdr(library_path as fn() -> String as usize, &raw mut info) == 0 {
            return String::new();
        }
        CStr::from_ptr(info[0]).to_string_lossy().into_owned()
    }
}

/// Whether the process has all of the range mapped.
pub(crate) fn is_mapped(address: usize, len: usize) -> bool {
    let lead = address % page_size();
    msync(address - lead, len.saturating_add(lead), MS_ASYNC) == 0
}

pub(crate) fn anonymous_file(name: &str) -> Result<File> {
    let name = CString::new(name).map_err(|_| Error::InvalidValue)?;
    // SAFETY: `name` is a terminated string.
    match unsafe { memfd_create(name.as_ptr(), MFD_CLOEXEC) } {
        -1 => Err(Error::OutOfMemory),
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

/// A range of this process's addresses that nothing else will be given.
pub(crate) struct Addresses {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Addresses {
    /// Unless `cpu_may_touch`, the range faults. Such ranges merge, so they use up few mappings.
    pub(crate) fn new(len: usize, cpu_may_touch: bool) -> Result<Self> {
        let prot = if cpu_may_touch {
            PROT_READ_WRITE
        } else {
            PROT_NONE
        };
        // SAFETY: a new anonymous mapping at an address of the kernel's choice disturbs nothing.
        match unsafe { mmap(0, len, prot, MAP_PRIVATE_ANONYMOUS_NORESERVE, -1, 0) } {
            usize::MAX => Err(Error::OutOfMemory),
            start => Ok(Self { start, len }),
        }
    }

    /// Drops the pages and makes the range fault from now on.
    pub(crate) fn revoke(&self) {
        let flags = MAP_PRIVATE_ANONYMOUS_NORESERVE | MAP_FIXED;
        // SAFETY: replaces only this value's own range, to which no reference exists.
        unsafe { mmap(self.start, self.len, PROT_NONE, flags, -1, 0) };
    }

    pub(crate) fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: unmaps only this value's own range, to which no reference exists.
        unsafe { munmap(self.start, self.len) };
    }
}

/// Reads host memory as a copy engine would: on the word of whoever asked for the copy.
pub(crate) fn read_host(address: usize, into: &mut [u8]) {
    // SAFETY: the driver's caller vouches for the range until the work is done.
    unsafe {
        ptr::copy(
            ptr::with_exposed_provenance(address),
            into.as_mut_ptr(),
            into.len(),
        )
    }
}

pub(crate) fn write_host(address: usize, from: &[u8]) {
    // SAFETY: as for `read_host`, or the range is one that the driver has just mapped.
    unsafe {
        ptr::copy(
            from.as_ptr(),
            ptr::with_exposed_provenance_mut(address),
            from.len(),
        )
    }
}
