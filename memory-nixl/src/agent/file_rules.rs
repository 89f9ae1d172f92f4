//! The file I/O that NIXL can be trusted with. Whatever fails once it is posted leaks its buffers,
//! so what the kernel would refuse is refused here first.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

use memory_core_handles::{Error, ErrorKind, NixlDescriptor, Result};

use super::error::error;

/// The smallest sector of any disk, for where the kernel does not say.
const SMALLEST_SECTOR: u64 = 512;

#[derive(Clone, Copy, Debug)]
pub(super) struct FileRules {
    is_writable: bool,
    /// What addresses in memory must be a multiple of.
    memory: u64,
    /// What offsets and lengths must be a multiple of.
    sector: u64,
}

impl FileRules {
    /// The rules for the file of `range`. Fails if the NIXL library is too old for any file.
    pub(super) fn of(range: &NixlDescriptor) -> Result<Self> {
        if hides_failed_io() {
            let detail = "files need NIXL 1.5 or later: older versions report a failed read or \
                          write as a success";
            return Err(error(ErrorKind::Unsupported, "register", detail));
        }
        let fd = libc::c_int::try_from(range.device_id).unwrap_or(-1);
        // SAFETY: the call takes no memory and changes nothing.
        let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
        if flags < 0 {
            let (subject, cause) = (format_args!("{range:?}"), io::Error::last_os_error());
            return Err(Error::from_io("register", subject, &cause).with_backend("nixl"));
        }
        let (memory, sector) = match flags & libc::O_DIRECT {
            0 => (1, 1),
            _ => direct_alignment(fd).unwrap_or((SMALLEST_SECTOR, SMALLEST_SECTOR)),
        };
        Ok(Self {
            is_writable: flags & libc::O_ACCMODE != libc::O_RDONLY,
            memory: memory.max(1),
            sector: sector.max(1),
        })
    }

    pub(super) fn check_writable(self, file: &NixlDescriptor) -> Result<()> {
        if !self.is_writable {
            let detail = format!("{file:?} is open for reading only");
            return Err(error(ErrorKind::PermissionDenied, "transfer", detail));
        }
        Ok(())
    }

    pub(super) fn check_aligned(
        self,
        memory: &NixlDescriptor,
        file: &NixlDescriptor,
    ) -> Result<()> {
        let (addr, offset, size) = (memory.addr, file.addr, file.size as u64);
        if addr.is_multiple_of(self.memory) && (offset | size).is_multiple_of(self.sector) {
            return Ok(());
        }
        let detail = format!(
            "the file uses direct I/O, so the offset {offset} and the size {size} must be \
             multiples of {}, and the address {addr:#x} of {}",
            self.sector, self.memory
        );
        Err(error(ErrorKind::InvalidInput, "transfer", detail))
    }
}

/// The alignment of memory and of offsets, which Linux reports from 6.1 on.
fn direct_alignment(fd: libc::c_int) -> Option<(u64, u64)> {
    let mut status = MaybeUninit::<libc::statx>::zeroed();
    let (flags, mask) = (libc::AT_EMPTY_PATH, libc::STATX_DIOALIGN);
    // SAFETY: the path is a terminated string, and the kernel writes one `statx` or nothing. The
    // struct holds only integers, and every byte of it was zeroed.
    let status = unsafe {
        libc::statx(fd, c"".as_ptr(), flags, mask, status.as_mut_ptr());
        status.assume_init()
    };
    let (memory, sector) = (status.stx_dio_mem_align, status.stx_dio_offset_align);
    (status.stx_mask & mask != 0).then_some((memory.into(), sector.into()))
}

/// Whether the loaded library is older than 1.5. It has no call that gives its version, so this
/// looks for `nixlAgentData::commWorker`, which 1.5 removed. A new function would not do: a later
/// version could rename it, and would then be taken for an old one.
fn hides_failed_io() -> bool {
    let function = c"_ZN13nixlAgentData10commWorkerER9nixlAgent";
    // SAFETY: both names are terminated strings. `RTLD_NOLOAD` only finds a library that is loaded,
    // so no code runs, and closing this handle leaves the library with its earlier ones.
    unsafe {
        let library = libc::dlopen(c"libnixl.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return false;
        }
        let found = !libc::dlsym(library, function.as_ptr()).is_null();
        libc::dlclose(library);
        found
    }
}
