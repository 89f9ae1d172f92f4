use std::ptr;

use memory_host::HostBackend;
use memory_host::prelude::*;
use memory_os::page_size;

use crate::kernel::{mappings_in, resident_pages};

const TIB: usize = 1 << 40;

#[test]
fn a_terabyte_can_be_committed_and_riddled_with_holes_in_one_mapping() {
    let backend = HostBackend::new();
    let paging = backend.virtual_memory().unwrap();
    let page = paging.page_size();
    // More than the default `vm.max_map_count`.
    let holes = (0..70_000).map(|hole| hole * (TIB >> 17));
    // SAFETY: every call names whole pages of the reservation in the state that it needs.
    unsafe {
        let range = paging.reserve(&Request::new(TIB)).unwrap();
        let base = range.addr();
        let _ = paging.commit(base, &Request::new(TIB)).unwrap();
        holes
            .clone()
            .for_each(|offset| paging.decommit(base + offset, page));
        assert_eq!(mappings_in(base..base + TIB).len(), 1);
        assert_eq!(resident_pages(base, 1 << 30), 0);
        for offset in holes {
            let _ = paging.commit(base + offset, &Request::new(page)).unwrap();
        }
        paging.decommit(base, TIB);
        paging.unreserve(range);
    }
}

#[test]
fn decommitting_frees_exactly_those_pages() {
    let backend = HostBackend::new().with_page_type(PageType::Small, Need::Required);
    let (paging, page) = (backend.virtual_memory().unwrap(), page_size());
    // SAFETY: every call names whole pages of the reservation in the state that it needs, and the
    // byte is in a committed page.
    unsafe {
        let range = paging.reserve(&Request::new(16 * page)).unwrap();
        let base = range.addr();
        let _ = paging
            .commit(base, &Request::new(8 * page).populated())
            .unwrap();
        let neighbour = ptr::with_exposed_provenance_mut::<u8>(base + 5 * page);
        neighbour.write(42);
        assert_eq!(resident_pages(base, 16 * page), 8);
        paging.decommit(base, 5 * page);
        assert_eq!((resident_pages(base, 16 * page), neighbour.read()), (3, 42));
        paging.decommit(base + 5 * page, 3 * page);
        paging.unreserve(range);
    }
}

#[test]
fn a_populated_commit_that_cannot_fit_takes_nothing() {
    let backend = HostBackend::new().populated();
    let paging = backend.virtual_memory().unwrap();
    // SAFETY: the commit covers the reservation, and fails.
    unsafe {
        let range = paging.reserve(&Request::new(16 * TIB)).unwrap();
        let error = paging
            .commit(range.addr(), &Request::new(16 * TIB))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!(resident_pages(range.addr(), 1 << 30), 0);
        paging.unreserve(range);
    }
}
