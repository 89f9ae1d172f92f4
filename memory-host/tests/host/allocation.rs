use std::thread;

use memory_core::conformance::{self, Faults, Faulty};
use memory_host::prelude::*;
use memory_host::{HeapBackend, HostBackend};
use memory_os::{HostCapacity, page_size};

use crate::kernel::{has_flag, resident_pages};

const MIB: usize = 1 << 20;

fn both() -> [Memory; 2] {
    [
        Memory::new(HostBackend::new()).erased(),
        Memory::new(HeapBackend::new()).erased(),
    ]
}

#[test]
fn every_configuration_conforms() {
    let report = conformance::check(HostBackend::new()).unwrap();
    assert!(report.passed().contains(&"virtual memory"));
    assert!(report.passed().contains(&"large alignment"));
    conformance::check(HeapBackend::new()).unwrap();
    conformance::check(HostBackend::new().populated().locked(Need::Preferred)).unwrap();
    for page_type in [
        PageType::Small,
        PageType::TransparentHuge,
        PageType::Huge2MB,
    ] {
        conformance::check(HostBackend::new().with_page_type(page_type, Need::Preferred)).unwrap();
    }
}

#[test]
fn p4_impossible_sizes_and_alignments_are_errors_that_take_nothing() {
    for backend in both() {
        let faults = Faults::new();
        let memory = Memory::new(Faulty::new(backend, &faults));
        let refused = |request| memory.alloc_with(request).unwrap_err().kind();
        assert_eq!(
            refused(Request::new(usize::MAX - 3)),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            refused(Request::new(64).with_align(0)),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            refused(Request::new(64).with_align(3)),
            ErrorKind::InvalidInput
        );
        assert!(memory.alloc_array::<u64>(usize::MAX / 4).is_err());
        assert_eq!(faults.calls(), 0);
        assert_eq!(
            refused(Request::new(usize::MAX >> 2)),
            ErrorKind::OutOfMemory
        );
        assert_eq!(
            refused(Request::new(1).with_align(1 << 61)),
            ErrorKind::OutOfMemory
        );
        assert!(faults.is_clean());
    }
}

#[test]
fn an_alignment_beyond_the_machines_memory_costs_nothing() {
    let request = Request::new(5).with_align(1 << 38);
    let mut block = Memory::new(HostBackend::new()).alloc_with(request).unwrap();
    assert_eq!(block.addr() % (1 << 38), 0);
    block.as_bytes_mut().unwrap().copy_from_slice(b"hello");
}

#[test]
fn pages_are_touched_only_on_request() {
    let size = 24 * MIB;
    let lazy = Memory::new(HostBackend::new());
    let resident = |block: Block| resident_pages(block.addr(), size) * page_size();
    assert_eq!(
        resident(lazy.alloc_with(Request::new(size).zeroed()).unwrap()),
        0
    );
    assert_eq!(
        resident(
            Memory::new(HostBackend::new().populated())
                .alloc(size)
                .unwrap()
        ),
        size
    );
    for memory in both() {
        let request = Request::new(size).with_align(page_size()).populated();
        assert_eq!(resident(memory.alloc_with(request).unwrap()), size);
    }
}

#[test]
fn populating_more_than_the_machine_has_names_the_limit() {
    let size = 2 * HostCapacity::live().total.unwrap() as usize;
    let error = Memory::new(HostBackend::new().populated())
        .alloc(size)
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.backend()),
        (ErrorKind::OutOfMemory, Some("host"))
    );
    assert!(error.limit().unwrap().1 < size, "{error}");
}

#[test]
fn a_page_size_that_the_machine_lacks_is_refused_or_reported() {
    // No processor has both of these.
    let outcomes = [PageType::Huge2MB, PageType::Huge16MB].map(|page_type| {
        let alloc =
            |need| Memory::new(HostBackend::new().with_page_type(page_type, need)).alloc(MIB);
        (
            alloc(Need::Required),
            alloc(Need::Preferred).unwrap().granted().page_type(),
        )
    });
    let lacking = outcomes.into_iter().find_map(|(required, got)| {
        Some((
            required
                .err()
                .filter(|error| error.kind() == ErrorKind::Unsupported)?,
            got,
        ))
    });
    let (error, got) = lacking.unwrap();
    assert!(error.to_string().contains("MiB page size"), "{error}");
    assert_eq!(got.huge_size(), None);
}

#[test]
fn the_granted_page_type_is_what_the_kernel_was_told() {
    let alloc = |page_type| {
        let backend = HostBackend::new().with_page_type(page_type, Need::Preferred);
        Memory::new(backend).alloc(4 * MIB).unwrap()
    };
    let huge = alloc(PageType::TransparentHuge);
    assert_eq!(
        huge.granted().page_type() == PageType::TransparentHuge,
        has_flag(huge.addr(), "hg")
    );
    let small = alloc(PageType::Small);
    assert_eq!(small.granted().page_type(), PageType::Small);
    assert!(!has_flag(small.addr(), "hg"));
}

#[test]
fn a_block_outlives_its_backend_and_drops_on_another_thread() {
    for memory in both() {
        let mut block = memory.alloc(MIB).unwrap();
        drop(memory);
        block.fill_bytes(7).unwrap();
        let last = thread::spawn(move || block.as_bytes().unwrap()[MIB - 1]);
        assert_eq!(last.join().unwrap(), 7);
    }
}
