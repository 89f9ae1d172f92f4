//! What the kernel says about this process's memory.

use std::ops::Range;

use memory_os::{page_size, sysfs};

/// How many pages of a page-aligned range are resident.
pub(crate) fn resident_pages(addr: usize, size: usize) -> usize {
    let mut pages = vec![0_u8; size.div_ceil(page_size())];
    // SAFETY: the vector has one byte for each page.
    let result = unsafe { libc::mincore(addr as _, size, pages.as_mut_ptr()) };
    assert_eq!(result, 0);
    pages.iter().filter(|&page| page & 1 == 1).count()
}

/// The `VmFlags` of each mapping that overlaps a range.
pub(crate) fn mappings_in(range: Range<usize>) -> Vec<Vec<String>> {
    let mut overlaps = false;
    let mut found = Vec::new();
    for line in sysfs::text("/proc/self/smaps").unwrap().lines() {
        let mut words = line.split_whitespace();
        let first = words.next().unwrap();
        if let Some((start, end)) = first.split_once('-') {
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
            overlaps = start < range.end && range.start < end;
        } else if overlaps && first == "VmFlags:" {
            found.push(words.map(str::to_owned).collect());
        }
    }
    found
}

/// Whether the mapping at an address has a flag, such as `lo` for locked.
pub(crate) fn has_flag(addr: usize, flag: &str) -> bool {
    mappings_in(addr..addr + 1)[0]
        .iter()
        .any(|found| found == flag)
}

/// Whether `check` holds in a forked child, where it may change the process's settings.
pub(crate) fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: the child uses only the allocator, which the C library keeps usable, and then exits.
    unsafe {
        match libc::fork() {
            0 => {
                let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
                libc::_exit(i32::from(!held.unwrap_or(false)))
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status == 0
}
