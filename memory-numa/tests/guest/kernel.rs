//! The kernel's own account, read by other routes than those of the library.
#![allow(unsafe_code)]

use std::fs;

use memory_core::MemoryDescriptor;
use memory_os::{page_size, sysfs};

/// The node of each small page of a range, which must be resident.
pub(crate) fn page_nodes(addr: usize, size: usize) -> Vec<u16> {
    const NODE_OF_ADDRESS: usize = 0b11;
    let node_of = |page: usize| {
        let (mut resident, mut node) = (0_u8, -1_i32);
        // SAFETY: the calls write one byte and one integer.
        unsafe {
            libc::syscall(libc::SYS_mincore, page, 1_usize, &raw mut resident);
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                0_usize,
                0_usize,
                page,
                NODE_OF_ADDRESS,
            );
        }
        assert_eq!(
            resident & 1,
            1,
            "the page at offset {} is not resident",
            page - addr
        );
        u16::try_from(node).unwrap()
    };
    (addr..addr + size)
        .step_by(page_size())
        .map(node_of)
        .collect()
}

/// Each run of pages on one node, as the node and the bytes.
pub(crate) fn runs(memory: &impl MemoryDescriptor) -> Vec<(u16, usize)> {
    let nodes = page_nodes(memory.addr(), memory.size());
    nodes
        .chunk_by(u16::eq)
        .map(|run| (run[0], run.len() * page_size()))
        .collect()
}

/// A figure of `smaps`, in bytes, for the mapping that holds an address.
pub(crate) fn mapping_figure(addr: usize, name: &str) -> usize {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let ends_after = |line: &&str| {
        let end = line.split([' ', '-']).nth(1).filter(|_| line.contains('-'));
        end.is_some_and(|end| usize::from_str_radix(end, 16).unwrap() > addr)
    };
    let entry: Vec<_> = smaps.lines().skip_while(|line| !ends_after(line)).collect();
    sysfs::figure(&entry.join("\n"), name).unwrap() as usize
}

/// Changes a setting of the cgroup that the guest made for this test.
pub(crate) fn set_cgroup(file: &str, value: impl ToString) {
    let folder = std::env::var("MEMORY_TEST_CGROUP").expect("this is the guest");
    fs::write(format!("{folder}/{file}"), value.to_string()).unwrap();
}
