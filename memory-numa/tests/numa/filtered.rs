//! A container's system-call filter, imitated on one thread.

use memory_numa::prelude::*;
use memory_numa::{NumaBackend, Placement, local_node};

use crate::seccomp;

#[test]
fn n4_when_mbind_is_refused_prefer_goes_on_and_require_names_the_permission() {
    let node = local_node().unwrap();
    seccomp::while_refusing(&[libc::SYS_mbind], || {
        let error = NumaBackend::on_node(node).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        assert!(error.to_string().contains("CAP_SYS_NICE"), "{error}");

        let memory = Memory::new(NumaBackend::new(Placement::Node(node), Need::Preferred).unwrap());
        assert_eq!(
            memory.fallback().unwrap().kind(),
            ErrorKind::PermissionDenied
        );
        let mut block = memory.alloc(1 << 20).unwrap();
        block.fill_bytes(1).unwrap();
        assert_eq!(block.granted().node(), None);
    });
}

#[test]
fn n4_when_every_numa_call_is_refused_a_preferred_cache_still_allocates() {
    let node = local_node().unwrap();
    let placement = Placement::CacheThenSpill {
        cache_node: node,
        spill_node: node,
        cache_limit: None,
    };
    let calls = [
        libc::SYS_mbind,
        libc::SYS_move_pages,
        libc::SYS_get_mempolicy,
    ];
    seccomp::while_refusing(&calls, || {
        let backend = NumaBackend::new(placement, Need::Preferred).unwrap();
        let block = Memory::new(backend.populated()).alloc(1 << 20).unwrap();
        assert_eq!(block.granted().node(), None);
        assert_eq!(
            memory_numa::locate(&block).unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );
    });
}

/// No other mapping of the process is this well aligned, so a leak is easy to see.
const TELLTALE_ALIGN: usize = 1 << 41;

fn telltale_mappings() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let starts = maps.lines().map(|line| line.split('-').next().unwrap());
    let starts = starts.map(|hex| usize::from_str_radix(hex, 16).unwrap());
    starts
        .filter(|start| start.is_multiple_of(TELLTALE_ALIGN))
        .count()
}

#[test]
fn whichever_system_call_is_refused_an_allocation_works_or_fails_without_a_leak() {
    let placement = Placement::Node(local_node().unwrap());
    let memory = Memory::new(
        NumaBackend::new(placement, Need::Preferred)
            .unwrap()
            .locked(Need::Preferred),
    );
    let request = Request::new(17 << 20).with_align(TELLTALE_ALIGN);
    let before = telltale_mappings();
    for (calls, is_fatal) in [
        (&[libc::SYS_mprotect][..], true),
        (&[libc::SYS_madvise], true),
        (&[libc::SYS_mbind], false),
        (&[libc::SYS_move_pages], false),
        (&[libc::SYS_mlock], false),
        (&[libc::SYS_openat], false),
        (&[libc::SYS_clone, libc::SYS_clone3], false),
    ] {
        seccomp::while_refusing(calls, || {
            let filled = memory.alloc_with(request).and_then(|mut block| {
                block.fill_bytes(5)?;
                Ok(block.as_bytes()?[request.size() - 1])
            });
            let expected = if is_fatal {
                Err(ErrorKind::PermissionDenied)
            } else {
                Ok(5)
            };
            assert_eq!(filled.map_err(|error| error.kind()), expected, "{calls:?}");
        });
        assert_eq!(telltale_mappings(), before, "{calls:?}");
    }
    let _block = memory.alloc_with(request).unwrap();
    assert_eq!(telltale_mappings(), before + 1);
}

#[test]
fn barriers_become_fences_when_a_late_filter_refuses_membarrier() {
    memory_os::asymmetric::prepare();
    seccomp::while_refusing(&[libc::SYS_membarrier], memory_os::asymmetric::heavy);
    assert!(!memory_os::asymmetric::prepare());
}
