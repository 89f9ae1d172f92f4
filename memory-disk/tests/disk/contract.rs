//! What every backend promises.
#![allow(unsafe_code)]

use memory_core::conformance;
use memory_disk::prelude::*;
use memory_disk::{DiskBackend, DiskOptions, Fallback};

use crate::exercise::*;

#[test]
fn the_backend_conforms_in_every_mode() {
    for options in every_mode() {
        let report = conformance::check(disk(&folder(), options)).unwrap();
        assert_eq!(report.skipped(), ["ordering", "registration"]);
    }
}

#[test]
fn blocks_say_whether_their_io_is_direct_and_give_no_slice() {
    for options in every_mode() {
        let disk = disk(&folder(), options);
        let block = disk.alloc(100).unwrap();
        assert_eq!(
            block.granted().is_direct_io(),
            disk.io_mode().is_direct_io()
        );
        let refusal = block.as_bytes().unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::NotAddressable);
    }
}

#[test]
fn what_was_turned_off_is_not_a_fallback() {
    let options = DiskOptions::new().with_direct_io(None).with_io_uring(None);
    let mode = disk(&folder(), options).io_mode();
    assert!(mode.to_string().starts_with("buffered I/O through threads"));
    assert!(!mode.fallbacks().contains(&Fallback::NoDirectIo));
    assert!(!mode.fallbacks().contains(&Fallback::NoIoUring));
}

#[test]
fn only_committed_pages_take_disk_space() {
    let disk = disk(&folder(), DiskOptions::new());
    let (kind, pages) = (disk.info().kind(), disk.virtual_memory().unwrap());
    // SAFETY: whole pages of one reservation, each committed once and decommitted once.
    unsafe {
        let range = pages.reserve(&Request::new(1 << 36)).unwrap();
        assert_eq!(taken(kind), 0);
        let far = range.addr() + (1 << 35);
        let _ = pages.commit(far, &Request::new(8 * MIB)).unwrap();
        assert_eq!(taken(kind) / MIB, 8);
        pages.decommit(far + MIB, 7 * MIB);
        assert_eq!(taken(kind) / MIB, 1);
        pages.decommit(far, MIB);
        pages.unreserve(range);
    }
}

#[test]
fn the_last_page_of_the_largest_reservation_can_be_committed() {
    let disk = disk(&folder(), DiskOptions::new());
    let pages = disk.virtual_memory().unwrap();
    let page = pages.page_size();
    // SAFETY: whole pages of one reservation, committed once and decommitted once.
    unsafe {
        let mut requests = (30..62).rev().map(|bits| Request::new(1 << bits));
        let range = requests.find_map(|it| pages.reserve(&it).ok()).unwrap();
        let last = range.addr() + range.size() - page;
        let _ = pages.commit(last, &Request::new(page)).unwrap();
        pages.decommit(last, page);
        pages.unreserve(range);
    }
}

#[test]
fn a_missing_folder_is_named_in_the_error() {
    let missing = folder().path().join("absent");
    let error = DiskBackend::new(&missing).unwrap_err();
    assert!(error.to_string().contains("absent"), "{error}");
    assert_eq!(error.native_code(), Some(libc::ENOENT.into()));
}
