//! The sizes of pages, and which kinds this machine has.
#![allow(unsafe_code)]

use std::path::Path;

use memory_core_handles::internal::{ByteSize, PerProcess};
use memory_core_handles::{Error, ErrorKind, PageType, Result};

use crate::sysfs;

const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage";
const RESERVED: &str = "/sys/kernel/mm/hugepages";

/// The size of the machine's small pages, in bytes.
pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer, and Linux always knows the answer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The size of one page of this type, in bytes.
pub fn page_size_of(page_type: PageType) -> usize {
    static TRANSPARENT_SIZE: PerProcess<Option<usize>> = PerProcess::new();
    let huge = match page_type {
        PageType::TransparentHuge => {
            *TRANSPARENT_SIZE.get_or_init(|| sysfs::value(format!("{TRANSPARENT}/hpage_pmd_size")))
        }
        _ => page_type.huge_size(),
    };
    huge.unwrap_or_else(page_size)
}

/// Fails, saying why, if the machine has no pages of this type at all.
pub(crate) fn check_supported(page_type: PageType) -> Result<()> {
    let detail = match page_type.huge_size() {
        // Where sysfs is not mounted, it is left to `mmap` to fail.
        Some(size) if Path::new("/sys/kernel/mm").exists() => {
            let sizes = sysfs::numbered::<usize>(RESERVED, "hugepages-", "kB");
            if sizes.contains(&(size >> 10)) {
                return Ok(());
            }
            let sizes = sizes.iter().map(|kib| ByteSize(kib << 10).to_string());
            let sizes = sizes.collect::<Vec<_>>().join(", ");
            format!(
                "this machine has no {} page size (its huge page sizes: [{sizes}])",
                ByteSize(size)
            )
        }
        None if page_type == PageType::TransparentHuge && !transparent_pages_are_on() => {
            format!("transparent huge pages are turned off; see {TRANSPARENT}/enabled")
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Unsupported, "map", detail))
}

fn transparent_pages_are_on() -> bool {
    // SAFETY: this `prctl` only returns a setting of the process.
    let off_here =
        unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0_usize, 0_usize, 0_usize, 0_usize) } == 1;
    let setting = sysfs::text(format!("{TRANSPARENT}/enabled"));
    !off_here && setting.is_some_and(|setting| !setting.contains("[never]"))
}
