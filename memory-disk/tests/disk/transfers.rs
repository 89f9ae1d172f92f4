//! Reads and writes of every shape.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, mem, thread};

use memory_core::{Fence, Move, Progress, Signal, start_batch};
use memory_disk::prelude::*;
use memory_disk::{DiskOptions, DiskStorage};
use memory_host::{HostBackend, SystemStorage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::exercise::*;
use crate::kernel::{Answer, Call, answering};

const PATIENCE: Duration = Duration::from_secs(60);
const READ_AND_WRITE: [libc::c_long; 2] = [libc::SYS_preadv, libc::SYS_pwritev];

/// Numbers at and next to multiples of a sector, and others.
fn awkward(below: usize) -> impl Strategy<Value = usize> {
    let near = (0..below / 512, 0..3usize).prop_map(|(n, off)| (n * 512 + off).saturating_sub(1));
    prop_oneof![near, 0..below]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn d2_any_offset_length_and_address_gives_the_right_bytes(
        mode in 0..4usize,
        size in awkward(3 * MIB),
        writes in prop::collection::vec((awkward(3 * MIB), awkward(2 * MIB), awkward(1024)), 1..5),
    ) {
        let folder = folder();
        let path = folder.path().join("model");
        let mut file = DiskStorage::named_with(&path, size, every_mode()[mode])?;
        let mut model = vec![0; size];
        for (seed, (offset, len, skew)) in writes.into_iter().enumerate() {
            let offset = offset % (size + 1);
            let len = len.min(size - offset);
            let source = aligned(&pattern(seed, skew + len));
            let bytes = &source.as_bytes()?[skew..];
            file.write_at(offset, bytes)?;
            model[offset..][..len].copy_from_slice(bytes);

            let mut back = aligned(&vec![0; skew + len]);
            file.read_at(offset, &mut back.as_bytes_mut()?[skew..])?;
            prop_assert!(&back.as_bytes()?[skew..] == bytes);
        }
        prop_assert!(fs::read(&path)? == model);
    }
}

#[test]
fn d2_neighbours_in_one_sector_are_written_at_once_and_lose_nothing() {
    for options in every_mode() {
        let mut rest = disk(&folder(), options).alloc(8 * 100).unwrap();
        let mut pieces = Vec::new();
        for _ in 0..8 {
            let piece;
            (piece, rest) = rest.split_at(100).unwrap();
            pieces.push(piece);
        }
        thread::scope(|scope| {
            for (owner, piece) in pieces.iter_mut().enumerate() {
                scope.spawn(move || {
                    for round in 0..20 {
                        let bytes = [(owner * 20 + round) as u8; 100];
                        piece.write_at(0, &bytes).unwrap();
                        assert_eq!(contents(piece).unwrap(), bytes);
                    }
                });
            }
        });
        for (owner, piece) in pieces.iter().enumerate() {
            assert_eq!(contents(piece).unwrap(), [(owner * 20 + 19) as u8; 100]);
        }
    }
}

#[test]
fn d5_one_transfer_above_two_gibibytes_completes() {
    const SIZE: usize = (2 << 30) + 4096 + 7;
    let host = HostBackend::new().with_page_type(PageType::TransparentHuge, Need::Preferred);
    let request = Request::new(SIZE).with_align(4096);
    let mut memory = Memory::new(host).alloc_with(request).unwrap();
    let marks = || (0..SIZE - 8).step_by(16 * MIB - 1).chain([SIZE - 8]);
    marks().for_each(|at| memory.write_at(at, &[at as u64 + 1]).unwrap());
    let mut file = DiskStorage::scratch(folder(), SIZE).unwrap();
    copy(&memory, &mut file).unwrap();

    marks().for_each(|at| memory.write_at(at, &[0u64]).unwrap());
    copy(&file, &mut memory).unwrap();
    let bytes = memory.as_bytes().unwrap();
    marks().for_each(|at| assert_eq!(bytes[at..at + 8], (at as u64 + 1).to_ne_bytes()));
}

#[test]
fn d5_short_and_interrupted_calls_are_resumed() {
    for options in every_mode() {
        let mut calls = 0;
        let grudging = |call: &Call| {
            calls += 1;
            match call.number {
                _ if calls % 3 == 0 => Answer::Fail(libc::EINTR),
                libc::SYS_preadv | libc::SYS_pwritev => call.shortened(8192),
                _ => Answer::Proceed,
            }
        };
        let others = [libc::SYS_fallocate, libc::SYS_io_uring_enter];
        answering(&[READ_AND_WRITE, others].concat(), grudging, || {
            let disk = disk(&folder(), options);
            let before = disk.io_mode();
            round_trip(&disk).unwrap();
            assert_eq!(disk.io_mode(), before);
        });
        assert!(calls > 10);
    }
}

#[test]
fn d5_an_early_end_of_file_is_an_error() {
    for (options, cut) in every_mode().into_iter().zip([MIB + 4096, 100, 0, MIB + 1]) {
        let folder = folder();
        let path = folder.path().join("cut");
        let file = DiskStorage::named_with(&path, 2 * MIB, options).unwrap();
        let other = fs::File::options().write(true).open(&path).unwrap();
        other.set_len(cut as u64).unwrap();
        let whole = copy(&file, &mut SystemStorage::new(2 * MIB).unwrap());
        for error in [
            whole.unwrap_err(),
            file.read_at(cut, &mut [0u8]).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Io);
            assert!(error.to_string().contains("ends early"), "{error}");
        }
    }
}

#[test]
fn memory_that_the_kernel_cannot_pin_is_bounced() {
    let mut memory = aligned(&pattern(1, MIB));
    let range = memory.addr()..memory.addr() + MIB;
    let mut refused = 0;
    let unpinnable = |call: &Call| {
        if !range.contains(&call.vectors()[0].iov_base.addr()) {
            return Answer::Proceed;
        }
        refused += 1;
        Answer::Fail(libc::EFAULT)
    };
    answering(&READ_AND_WRITE, unpinnable, || {
        let threads = DiskOptions::new().with_io_uring(None);
        let mut file = DiskStorage::scratch_with(folder(), MIB, threads).unwrap();
        copy(&memory, &mut file).unwrap();
        memory.fill_bytes(0).unwrap();
        copy(&file, &mut memory).unwrap();
    });
    assert!(refused >= 2 && memory.as_bytes().unwrap() == pattern(1, MIB));
}

#[test]
fn a_batch_deeper_than_the_ring_may_mix_reads_and_writes() {
    let disk = disk(&folder(), DiskOptions::new());
    // The alignment leaves gaps, so that nothing merges.
    let spaced = |seed| {
        let block = disk.alloc_with(Request::new(4096).with_align(1 << 17));
        (aligned(&pattern(seed, 4096)), block.unwrap())
    };
    let written = start_batch((0..300).map(spaced).collect()).wait(PATIENCE);
    let swap = |(_, block)| (block, aligned(&[0; 4096]));
    let mut mixed: Vec<_> = written.unwrap().into_iter().map(swap).collect();
    mixed.extend((300..400).map(spaced));
    for (seed, (_, to)) in start_batch(mixed)
        .wait(PATIENCE)
        .unwrap()
        .iter()
        .enumerate()
    {
        assert!(contents(to).unwrap() == pattern(seed, 4096));
    }
}

#[test]
fn a_forgotten_copy_finishes_after_its_thread_and_every_handle_are_gone() {
    let folder = folder();
    let path = folder.path().join("forgotten");
    let file = DiskStorage::named(&path, 8 * MIB).unwrap();
    let starter = thread::spawn(|| {
        let operation = start_copy(aligned(&pattern(3, 8 * MIB)), file);
        let fence = operation.fence().clone();
        // Kept reachable, so that a leak checker has nothing to say.
        static FORGOTTEN: Mutex<Option<Box<dyn Send>>> = Mutex::new(None);
        *FORGOTTEN.lock().unwrap() = Some(Box::new(mem::ManuallyDrop::new(operation)));
        fence
    });
    starter.join().unwrap().wait(PATIENCE).unwrap();
    assert!(fs::read(&path).unwrap() == pattern(3, 8 * MIB));
}

#[derive(Debug)]
struct Gate(Mutex<Progress>);

// SAFETY: it stands for no work, and each test changes it once.
unsafe impl Signal for Gate {
    fn poll(&self) -> Progress {
        self.0.lock().unwrap().clone()
    }
}

#[test]
fn a_copy_waits_for_earlier_work_and_fails_with_it() {
    let failure = Progress::Failed(Error::new(ErrorKind::Device, "launch", ""));
    for (end, outcome, byte) in [
        (Progress::Done, None, 7),
        (failure, Some(ErrorKind::Device), 0),
    ] {
        let mut file = DiskStorage::scratch(folder(), 4096).unwrap();
        let source = aligned(&[7; 4096]);
        let gate = Arc::new(Gate(Mutex::new(Progress::Running)));
        let step = Move::new(source.span(), file.span_mut());
        let transfer = step.dst.transfer().unwrap();
        // SAFETY: the move is supported, and neither side is touched until the fence has stopped.
        let fence = unsafe { transfer.submit(&[step], &[Fence::new(gate.clone())]) }.unwrap();
        let early = fence.wait(Duration::from_millis(20));
        *gate.0.lock().unwrap() = end;
        assert_eq!(fence.wait_until_stopped().err().map(|e| e.kind()), outcome);
        assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(contents(&file).unwrap() == [byte; 4096]);
    }
}
