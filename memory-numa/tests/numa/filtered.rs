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
