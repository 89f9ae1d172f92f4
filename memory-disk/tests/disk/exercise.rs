//! Folders, contents and a workload that the other modules share.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use memory_core::{StorageKind, copy_batch};
use memory_disk::prelude::*;
use memory_disk::{DiskBackend, DiskOptions};
use memory_host::HostBackend;
use tempfile::TempDir;

pub(crate) const MIB: usize = 1 << 20;

/// In the build folder, since the system's temporary one is often in memory.
pub(crate) fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub(crate) fn disk(folder: &TempDir, options: DiskOptions) -> Memory<DiskBackend> {
    Memory::new(DiskBackend::with_options(folder, options).unwrap())
}

pub(crate) fn every_mode() -> [DiskOptions; 4] {
    let both = DiskOptions::new();
    let threads = both.with_io_uring(None);
    let cached = |options: DiskOptions| options.with_direct_io(None);
    [both, threads, cached(both), cached(threads)]
}

pub(crate) fn entries(folder: impl AsRef<Path>) -> usize {
    fs::read_dir(folder).unwrap().count()
}

pub(crate) fn status(kind: StorageKind) -> Metadata {
    let StorageKind::Disk(fd) = kind else {
        panic!("{kind:?} is not a file")
    };
    fs::metadata(format!("/proc/self/fd/{fd}")).unwrap()
}

/// The disk space that the file takes, which may include a block or two of its own index.
pub(crate) fn taken(kind: StorageKind) -> usize {
    status(kind).blocks() as usize * 512
}

/// Bytes with a period that no sector size divides.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..1021)
        .map(|at| (at * 7 + at / 256 + seed) as u8)
        .collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// A copy of `bytes` that direct I/O can use in place.
pub(crate) fn aligned(bytes: &[u8]) -> Block {
    let request = Request::new(bytes.len()).with_align(4096);
    let mut block = Memory::new(HostBackend::new()).alloc_with(request).unwrap();
    block.write_at(0, bytes).unwrap();
    block
}

pub(crate) fn contents(region: &impl Region) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0; region.span().size()];
    region.read_at(0, &mut bytes).map(|()| bytes)
}

/// Writes and reads back an aligned batch and an unaligned patch. Wrong bytes are a panic.
pub(crate) fn round_trip(disk: &Memory<DiskBackend>) -> Result<(), Error> {
    const SIZE: usize = 128 << 10;
    let mut writes = Vec::new();
    for (seed, align) in [1, 1, 4 * SIZE].into_iter().enumerate() {
        let block = disk.alloc_with(Request::new(SIZE).with_align(align))?;
        writes.push((aligned(&pattern(seed, SIZE)), block));
    }
    copy_batch(&mut writes)?;
    let (model, block) = &mut writes[1];
    model.write_at(777, &pattern(9, 70_001))?;
    block.write_at(777, &pattern(9, 70_001))?;
    assert!(contents(&block.part(700, 999)?)? == model.as_bytes()?[700..1699]);

    let blank = |(_, block)| (block, aligned(&[0; SIZE]));
    let mut reads: Vec<_> = writes.iter().map(|(a, b)| blank((a, b))).collect();
    copy_batch(&mut reads)?;
    for ((_, found), (written, _)) in reads.iter().zip(&writes) {
        assert!(found.as_bytes()? == written.as_bytes()?, "wrong bytes");
    }
    Ok(())
}
