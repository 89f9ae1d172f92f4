use std::thread;

use memory_host::HostBackend;
use memory_host::prelude::*;
use memory_os::page_size;

use crate::kernel::{has_flag, resident_pages};

/// Makes the limit apply to this thread even under root, and returns it.
fn limit_locking() -> usize {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    let (mut header, none) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: each call gets the structures that it expects. Capabilities belong to the thread.
    unsafe {
        assert_eq!(
            libc::syscall(libc::SYS_capset, header.as_mut_ptr(), none.as_ptr()),
            0
        );
        assert_eq!(libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit), 0);
        limit.rlim_cur = limit.rlim_cur.min(8 << 20);
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
    }
    limit.rlim_cur as usize
}

#[test]
fn n7_locking_past_the_limit_names_the_need_and_the_limit() {
    let unprivileged = thread::spawn(|| {
        let limit = limit_locking();
        let size = limit + (1 << 20);
        let alloc = |need| Memory::new(HostBackend::new().locked(need)).alloc(size);

        let error = alloc(Need::Required).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!(
            (error.requested(), error.limit()),
            (Some(size), Some(("RLIMIT_MEMLOCK", limit)))
        );

        let block = alloc(Need::Preferred).unwrap();
        assert!(!block.granted().is_locked() && !has_flag(block.addr(), "lo"));
    });
    unprivileged.join().unwrap();
}

#[test]
fn locked_pages_are_locked_until_they_are_decommitted() {
    let backend = HostBackend::new().locked(Need::Required);
    let (paging, page) = (backend.virtual_memory().unwrap(), page_size());
    // SAFETY: one page of the reservation is committed and decommitted, and never used.
    unsafe {
        let range = paging.reserve(&Request::new(4 * page)).unwrap();
        let addr = range.addr() + page;
        assert!(
            paging
                .commit(addr, &Request::new(page))
                .unwrap()
                .is_locked()
        );
        assert!(has_flag(addr, "lo") && resident_pages(addr, page) == 1);
        paging.decommit(addr, page);
        assert!(!has_flag(addr, "lo") && resident_pages(addr, page) == 0);
        paging.unreserve(range);
    }
}
