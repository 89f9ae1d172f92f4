//! File transfers that are too large, too many or too odd for NIXL to take as they are.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use memory_core::conformance::{Faults, Faulty};
use memory_core::{Access, NixlCompatible, Span, StorageKind};
use memory_disk::{DiskOptions, DiskStorage};
use memory_host::HostBackend;
use memory_nixl::prelude::*;
use memory_nixl::{NixlAgent, NixlBackend, NixlRegistered};

use crate::partner::*;

const FOLDER: &str = env!("CARGO_TARGET_TMPDIR");

fn registered(agent: &NixlAgent, file: DiskStorage) -> NixlRegistered<DiskStorage> {
    NixlRegistered::new(file, agent.clone()).unwrap()
}

#[test]
#[ignore = "needs the NIXL library"]
fn more_ranges_than_the_file_queue_has_slots_are_queued() {
    const RANGE: usize = 8;
    let agent = agent("test");
    let (pool, buffered) = (pool(&agent), DiskOptions::new().with_direct_io(None));
    let disk = memory_disk::DiskBackend::with_options(FOLDER, buffered).unwrap();
    let disk = Memory::new(NixlBackend::new(disk, agent.clone()));
    let start = |seed: usize, ranges: usize| {
        let mut stored = disk.alloc(ranges * RANGE).unwrap();
        stored.write_at(0, &pattern(seed, ranges * RANGE)).unwrap();
        let (stored, mut rest) = (stored.freeze(), filled(&pool, 99, ranges * RANGE));
        let mut pairs = Vec::new();
        for index in 0..ranges {
            let piece;
            (piece, rest) = rest.split_at(RANGE).unwrap();
            pairs.push((stored.slice(index * RANGE, RANGE).unwrap(), piece));
        }
        pairs
    };
    // One batch that is too long alone, several that are too long together, and one after them.
    for lengths in [&[70_000][..], &[15_000; 6], &[1]] {
        let batches: Vec<_> = (lengths.iter().enumerate())
            .map(|(seed, &n)| start(seed, n))
            .collect();
        let reads: Vec<_> = batches
            .into_iter()
            .map(|it| agent.start_batch(it))
            .collect();
        for (seed, read) in reads.into_iter().enumerate() {
            let pieces = pollster::block_on(read)
                .unwrap()
                .into_iter()
                .map(|pair| pair.1);
            assert!(holds(
                &pieces.reduce(|a, b| a.join(b).unwrap()).unwrap(),
                seed
            ));
        }
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn a_range_longer_than_one_system_call_moves_is_split() {
    const SIZE: usize = (2 << 30) + 4096;
    let agent = agent("test");
    let mut file = DiskStorage::scratch(FOLDER, SIZE).unwrap();
    let marks = [0, (1 << 30) - 4, SIZE - 8];
    for offset in marks {
        file.write_at(offset, &[!offset]).unwrap();
    }
    let host = Memory::new(NixlBackend::new(HostBackend::new(), agent.clone()));
    let block = host
        .alloc_with(Request::new(SIZE).with_align(4096))
        .unwrap();
    let read = agent.start_batch(vec![(registered(&agent, file), block)]);
    let (_, block) = read.wait(5 * PATIENCE).unwrap().remove(0);
    for offset in marks {
        let mut found = [0usize];
        block.read_at(offset, &mut found).unwrap();
        assert_eq!(found, [!offset]);
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn an_unaligned_direct_copy_is_refused_and_the_buffers_come_back() {
    let (agent, faults) = (agent("test"), Faults::new());
    let host = Faulty::new(HostBackend::new(), &faults);
    let host = Memory::new(NixlBackend::new(host, agent.clone()));
    let direct = DiskOptions::new().with_direct_io(Need::Required);
    let disk = memory_disk::DiskBackend::with_options(FOLDER, direct).unwrap();
    let disk = Memory::new(NixlBackend::new(disk, agent.clone()));
    let piece = |block: Block, offset, size| {
        let tail = block.split_at(offset).unwrap().1;
        tail.split_at(size).unwrap().0
    };
    for (addr, offset, size) in [(1, 0, 4096), (0, 100, 4096), (0, 0, 1000)] {
        let source = piece(filled(&host, 1, 8192), addr, size);
        let stored = piece(disk.alloc(8192).unwrap(), offset, size);
        let failed = agent
            .start_batch(vec![(source, stored)])
            .wait(PATIENCE)
            .unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::InvalidInput, "{failed}");
        assert!(failed.to_string().contains("direct I/O"), "{failed}");
        assert!(failed.into_buffers().is_some());
    }
    assert!(faults.is_clean());
}

/// The first page of a file that is open for reading only.
#[derive(Debug)]
struct ReadOnly(File);

// SAFETY: the span is opaque, and its descriptor is open for as long as the value lives.
unsafe impl Region for ReadOnly {
    fn span(&self) -> Span<'_> {
        let kind = StorageKind::Disk(self.0.as_raw_fd() as u64);
        Span::new(0, 4096, kind, Access::Opaque)
    }
}

// SAFETY: as above; the value cannot be cloned.
unsafe impl RegionMut for ReadOnly {
    fn span_mut(&mut self) -> Span<'_> {
        Self::span(self)
    }
}

// SAFETY: the default range is the span, which does not move with the value.
unsafe impl NixlCompatible for ReadOnly {}

#[test]
#[ignore = "needs the NIXL library"]
fn a_read_only_file_is_read_and_a_write_to_it_gives_the_buffers_back() {
    let agent = agent("test");
    let path = format!("{FOLDER}/read-only-{}", std::process::id());
    fs::write(&path, pattern(3, 4096)).unwrap();
    let file = NixlRegistered::new(ReadOnly(File::open(&path).unwrap()), agent.clone());
    fs::remove_file(&path).unwrap();
    let write = agent.start_batch(vec![(filled(&pool(&agent), 1, 4096), file.unwrap())]);
    let failed = write.wait(PATIENCE).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::PermissionDenied);
    let (block, file) = failed.into_buffers().unwrap().remove(0);
    let read = agent.start_batch(vec![(file, block)]);
    assert!(holds(&read.wait(PATIENCE).unwrap()[0].1, 3));
}

#[test]
#[ignore = "needs a NIXL library older than 1.5"]
fn an_old_library_is_refused_for_files_only() {
    let agent = agent("test");
    let file = DiskStorage::scratch(FOLDER, 4096).unwrap();
    let failed = NixlRegistered::new(file, agent.clone()).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::Unsupported);
    assert!(failed.to_string().contains("NIXL 1.5 or later"), "{failed}");
    assert!(failed.into_buffers().is_some());
    let pool = pool(&agent);
    let copy = agent.start_batch(vec![(filled(&pool, 1, 5000), filled(&pool, 2, 5000))]);
    assert!(holds(&copy.wait(PATIENCE).unwrap()[0].1, 1));
}

#[test]
#[ignore = "needs the NIXL library"]
fn failed_batches_do_not_use_up_the_file_queue() {
    const RANGES: usize = 8000;
    let agent = agent("test");
    let (pool, buffered) = (pool(&agent), DiskOptions::new().with_direct_io(None));
    let path = format!("{FOLDER}/emptied-{}", std::process::id());
    let file = DiskStorage::named_with(&path, 8, buffered).unwrap();
    let file = std::sync::Arc::new(registered(&agent, file));
    let read = || {
        let pair = |_| (file.clone(), pool.alloc(8).unwrap());
        (agent.start_batch((0..RANGES).map(pair).collect())).wait(PATIENCE)
    };
    fs::write(&path, "").unwrap();
    for _ in 0..10 {
        assert_eq!(read().unwrap_err().error().kind(), ErrorKind::Device);
    }
    fs::write(&path, pattern(4, 8)).unwrap();
    fs::remove_file(&path).unwrap();
    assert!(read().unwrap().iter().all(|(_, block)| holds(block, 4)));
}
