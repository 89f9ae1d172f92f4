//! Each of these gets a process killed, or a signal raised, if it is done the obvious way.
#![allow(unsafe_code)]

use std::io::Write;
use std::{fs, thread};

use memory_numa::prelude::*;
use memory_numa::{NumaBackend, Placement, bind_thread_to_node, locate, migrate};
use memory_os::node_headroom;

use crate::kernel::{mapping_figure, runs, set_cgroup};
use crate::{MIB, assert_refused, cache_then_spill, required};

const OUT_OF_MEMORY: ErrorKind = ErrorKind::OutOfMemory;

fn populated_near(node: u16) -> Memory<NumaBackend> {
    Memory::new(
        NumaBackend::new(Placement::Node(node), Need::Preferred)
            .unwrap()
            .populated(),
    )
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n5_huge_pages_short_on_the_node_are_an_error() {
    let memory = required(Placement::Node(1), PageType::Huge2MB);
    assert_refused(
        memory.alloc(18 * MIB),
        OUT_OF_MEMORY,
        "on node 1: too few 2 MiB huge pages",
    );
    memory.alloc(16 * MIB).unwrap().fill_bytes(1).unwrap();
    assert_refused(
        required(Placement::Node(3), PageType::Huge2MB).alloc(1),
        OUT_OF_MEMORY,
        "huge pages",
    );
    assert_refused(
        required(Placement::Node(0), PageType::Huge1GB).alloc(1),
        OUT_OF_MEMORY,
        "1 GiB huge pages",
    );
    let lacking = required(Placement::Node(0), PageType::Huge16GB).alloc(1);
    assert_refused(lacking, ErrorKind::Unsupported, "no 16 GiB page size");
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n5_huge_pages_short_in_the_cgroup_are_an_error() {
    set_cgroup("hugetlb.2MB.max", 4 * MIB);
    let memory = required(Placement::Node(0), PageType::Huge2MB);
    assert_refused(memory.alloc(6 * MIB), OUT_OF_MEMORY, "hugetlb");
    memory.alloc(4 * MIB).unwrap().fill_bytes(1).unwrap();
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n5_preferred_huge_pages_fall_back_on_the_same_node_and_say_so() {
    let backend = NumaBackend::on_node(1).unwrap();
    let memory = Memory::new(backend.with_page_type(PageType::Huge2MB, Need::Preferred));
    let [first, second] = [12 * MIB; 2].map(|size| memory.alloc(size).unwrap());
    assert_eq!(first.granted().page_type(), PageType::Huge2MB);
    assert_eq!(second.granted().page_type(), PageType::TransparentHuge);
    assert_eq!([runs(&first), runs(&second)], [[(1, 12 * MIB)]; 2]);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_g4_writing_huge_pages_after_a_fork_needs_no_more_of_them() {
    let mut block = required(Placement::Node(0), PageType::Huge2MB)
        .alloc(16 * MIB)
        .unwrap();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut status = -1;
    // SAFETY: the test's only other thread is waiting, so the child can drop a block and exit.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            // The child lives until the parent has written.
            drop(writer);
            std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
            let is_refused = block.as_bytes().is_err() && block.write_at(0, &[1u8]).is_err();
            drop(block);
            libc::_exit((!is_refused).into());
        }
        block.fill_bytes(1).unwrap();
        drop(writer);
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n6_requiring_more_than_a_node_has_is_an_error() {
    let memory = required(Placement::Node(3), PageType::Default);
    assert_refused(memory.alloc(300 * MIB), OUT_OF_MEMORY, "the room on node 3");
    let interleaved = required(Placement::Interleaved([0, 3].into()), PageType::Default);
    assert_refused(
        interleaved.alloc(600 * MIB),
        OUT_OF_MEMORY,
        "the room on node 3",
    );

    // Threads that race past the early check are caught by the page-by-page one.
    let size = node_headroom(3).unwrap() * 2 / 3;
    let racers = [(); 2].map(|()| {
        let memory = memory.clone();
        thread::spawn(move || memory.alloc(size))
    });
    let blocks = racers.map(|racer| racer.join().unwrap());
    assert!(blocks.iter().any(Result::is_err));
    for block in blocks {
        match block {
            Ok(block) => assert_eq!(locate(&block).unwrap().bytes_on(3), size),
            failure => assert_refused(failure, OUT_OF_MEMORY, "node 3"),
        }
    }
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n6_populating_more_than_the_cpuset_has_is_an_error() {
    set_cgroup("cpuset.mems", "3");
    let memory = populated_near(3);
    assert_refused(memory.alloc(300 * MIB), OUT_OF_MEMORY, "the cpuset's nodes");
    let blocks: Vec<_> = std::iter::from_fn(|| memory.alloc(4 * MIB).ok()).collect();
    assert!(blocks.len() > 30, "only {} blocks fitted", blocks.len());
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_n6_migrating_more_than_a_node_has_is_an_error() {
    let block = required(Placement::Node(0), PageType::Default)
        .alloc(280 * MIB)
        .unwrap();
    assert_refused(migrate(&block, 3), OUT_OF_MEMORY, "stayed behind");
    let map = locate(&block).unwrap();
    assert_eq!(map.bytes_on(0) + map.bytes_on(3), 280 * MIB);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_a_required_node_gives_up_its_page_cache() {
    set_cgroup("cpuset.mems", "3");
    let mut file = tempfile::tempfile().unwrap();
    (0..150).for_each(|_| file.write_all(&vec![1; MIB]).unwrap());
    file.sync_all().unwrap();
    set_cgroup("cpuset.mems", "0-1,3");
    let block = required(Placement::Node(3), PageType::Default)
        .alloc(160 * MIB)
        .unwrap();
    assert_eq!(runs(&block), [(3, 160 * MIB)]);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_a_preferred_node_overflows_and_claims_nothing() {
    let block = populated_near(3).alloc(280 * MIB).unwrap();
    assert_eq!(block.granted().node(), None);
    assert!((128 * MIB..256 * MIB).contains(&locate(&block).unwrap().bytes_on(3)));
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_what_the_cache_node_cannot_hold_spills_to_the_named_node() {
    // Left to itself, the kernel would overflow to node 0.
    bind_thread_to_node(0).unwrap();
    let block = required(cache_then_spill(3, 1, None), PageType::Default)
        .alloc(280 * MIB)
        .unwrap();
    let cached = locate(&block).unwrap().bytes_on(3);
    assert!(cached > 128 * MIB, "{cached} bytes are cached");
    assert_eq!(runs(&block), [(3, cached), (1, 280 * MIB - cached)]);

    let huge = required(cache_then_spill(1, 0, None), PageType::Huge2MB)
        .alloc(22 * MIB)
        .unwrap();
    assert_eq!(runs(&huge), [(1, 16 * MIB), (0, 6 * MIB)]);
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_populating_past_the_cgroups_limit_is_an_error() {
    set_cgroup("memory.max", 64 * MIB);
    let memory = populated_near(0);
    assert_refused(
        memory.alloc(70 * MIB),
        OUT_OF_MEMORY,
        "the cgroup /sys/fs/cgroup/test",
    );

    // Each would fit alone.
    let blocks = thread::scope(|scope| {
        [(); 3]
            .map(|()| scope.spawn(|| memory.alloc(40 * MIB)))
            .map(|racer| racer.join().unwrap())
    });
    assert_eq!(blocks.iter().flatten().count(), 1);
    let crumbs: Vec<_> = std::iter::from_fn(|| memory.alloc(MIB / 4).ok()).collect();
    assert!(
        crumbs.len() > 40,
        "only {} small blocks fitted",
        crumbs.len()
    );
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_virtual_memory_works_where_overcommit_is_forbidden() {
    const SETTING: &str = "/proc/sys/vm/overcommit_memory";
    std::env::var("MEMORY_GUEST").expect("this is the guest");
    let memory = required(Placement::Node(1), PageType::Small);
    let paging = memory.virtual_memory().unwrap();
    fs::write(SETTING, "2").unwrap();
    // SAFETY: the commits name whole, uncommitted pages of the reservation, which is leaked.
    let outcome = unsafe {
        paging.reserve(&Request::new(1 << 40)).map(|range| {
            let commit = |offset, size| paging.commit(range.addr() + offset, &Request::new(size));
            (range.addr(), commit(0, MIB), commit(MIB, 1 << 36))
        })
    };
    fs::write(SETTING, "0").unwrap();
    let (addr, small, vast) = outcome.unwrap();
    assert_eq!(
        (small.unwrap().node(), mapping_figure(addr, "Rss")),
        (Some(1), MIB)
    );
    assert_refused(vast, OUT_OF_MEMORY, "commit");
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_reserved_huge_pages_conform() {
    const POOL: &str = "/sys/devices/system/node/node3/hugepages/hugepages-2048kB/nr_hugepages";
    std::env::var("MEMORY_GUEST").expect("this is the guest");
    fs::write(POOL, "48").unwrap();
    let report = memory_core::conformance::check(required(Placement::Node(3), PageType::Huge2MB));
    fs::write(POOL, "0").unwrap();
    assert!(report.unwrap().passed().contains(&"virtual memory"));
}

#[test]
#[ignore = "needs the NUMA guest"]
fn guest_after_mlockall_a_reservation_takes_no_huge_pages() {
    // SAFETY: locking changes no byte, and the test has a process of its own.
    assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
    let memory = required(Placement::Node(0), PageType::Huge2MB);
    let paging = memory.virtual_memory().unwrap();
    // SAFETY: one page of the reservation is committed and decommitted, and never used.
    unsafe {
        let range = paging.reserve(&Request::new(8 * MIB)).unwrap();
        let taken = || mapping_figure(range.addr(), "Private_Hugetlb");
        assert_eq!(taken(), 0);
        let _ = paging.commit(range.addr(), &Request::new(2 * MIB)).unwrap();
        assert_eq!(taken(), 2 * MIB);
        paging.decommit(range.addr(), 2 * MIB);
        paging.unreserve(range);
    }
}
