//! Disks that really fill up. `cargo xtask test-numa` provides them.

use std::path::PathBuf;
use std::{env, fs, iter};

use memory_disk::prelude::*;
use memory_disk::{DiskBackend, DiskOptions, DiskStorage, MappedFile};
use nix::sys::statvfs::statvfs;

const MIB: usize = 1 << 20;

fn small_disks() -> [PathBuf; 2] {
    ["MEMORY_TEST_SMALL_EXT4", "MEMORY_TEST_SMALL_TMPFS"]
        .map(|name| env::var_os(name).expect(name).into())
}

/// Takes blocks of falling sizes until not even the smallest fits.
fn fill(disk: &Memory<DiskBackend>) -> Vec<Block> {
    let until_full = |size| iter::from_fn(move || disk.alloc(size).ok());
    [MIB, 64 << 10, 4096]
        .into_iter()
        .flat_map(until_full)
        .collect()
}

#[test]
#[ignore = "needs a small disk of its own"]
fn guest_d3_a_full_disk_refuses_new_space_and_honours_the_old() {
    for folder in small_disks() {
        let free = || statvfs(&folder).map(|all| all.blocks_available() * all.fragment_size());
        let files = || fs::read_dir(&folder).unwrap().count();
        let (free_before, files_before) = (free().unwrap(), files());
        let disk = Memory::new(DiskBackend::new(&folder).unwrap());
        let mut blocks = fill(&disk);
        assert!(blocks.len() >= 4 && free().unwrap() < 64 << 10);

        for error in [
            disk.alloc(MIB).unwrap_err(),
            DiskStorage::scratch(&folder, MIB).unwrap_err(),
            DiskStorage::named(folder.join("new"), MIB).unwrap_err(),
            MappedFile::scratch(&folder, MIB).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        }
        assert_eq!(files(), files_before);

        for (index, block) in blocks.iter_mut().enumerate() {
            block.fill_bytes(index as u8 + 1).unwrap();
        }
        for (index, block) in blocks.iter().enumerate() {
            let mut bytes = vec![0; block.size()];
            block.read_at(0, &mut bytes).unwrap();
            assert!(bytes == vec![index as u8 + 1; block.size()]);
        }
        blocks.clear();
        assert!(free().unwrap() + (64 << 10) > free_before);
        disk.alloc(4 * MIB).unwrap();
    }
}

#[test]
#[ignore = "needs a small disk of its own"]
fn guest_d3_a_mapping_on_a_full_disk_raises_no_signal() {
    for folder in small_disks() {
        let mut mapped = MappedFile::scratch(&folder, 2 * MIB).unwrap();
        let hog = fill(&Memory::new(DiskBackend::new(&folder).unwrap()));
        assert!(!hog.is_empty());
        mapped.as_bytes_mut().unwrap().fill(7);
        mapped.sync().unwrap();
        assert!(mapped.as_bytes().unwrap() == vec![7; 2 * MIB]);
    }
}

#[test]
#[ignore = "needs an ext4 disk and a kernel that allows io_uring"]
fn guest_ext4_grants_direct_io_and_io_uring() {
    let [ext4, _] = small_disks();
    let options = DiskOptions::new()
        .with_direct_io(Need::Required)
        .with_io_uring(Need::Required);
    let disk = Memory::new(DiskBackend::with_options(ext4, options).unwrap());
    let mut block = disk.alloc(3 * MIB).unwrap();
    block.fill_bytes(9).unwrap();
    let mut last = [0u8];
    block.read_at(3 * MIB - 1, &mut last).unwrap();
    assert_eq!(last, [9]);
    assert_eq!(disk.io_mode().to_string(), "direct I/O through io_uring");
}
