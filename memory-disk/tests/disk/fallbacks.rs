//! File systems and containers that lack something.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{EINVAL, ENOSYS, EOPNOTSUPP, EPERM};
use memory_core::conformance;
use memory_disk::prelude::*;
use memory_disk::{DiskBackend, DiskOptions, DiskStorage, Fallback};

use crate::exercise::*;
use crate::kernel::{Answer, Call, answering, refusing};

fn conforms_and_reports(fallback: Fallback) -> Memory<DiskBackend> {
    let folder = folder();
    let disk = disk(&folder, DiskOptions::new());
    conformance::check(disk.clone()).unwrap();
    let mode = disk.io_mode();
    assert!(mode.fallbacks().contains(&fallback), "{mode}");
    assert!(mode.to_string().contains(&fallback.to_string()));
    assert_eq!(entries(&folder), 0);
    disk
}

fn refuses_when_required(options: DiskOptions, what: &str) {
    let folder = folder();
    let backend = DiskBackend::with_options(&folder, options).unwrap_err();
    let named = DiskStorage::named_with(folder.path().join("new"), MIB, options).unwrap_err();
    for error in [backend, named] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(what), "{error}");
    }
    assert_eq!(entries(&folder), 0);
}

fn without_tmpfile(call: &Call) -> Answer {
    match call.args[2] as i32 & libc::O_TMPFILE {
        libc::O_TMPFILE => Answer::Fail(EOPNOTSUPP),
        _ => Answer::Proceed,
    }
}

#[test]
fn d1_without_tmpfile_the_file_is_unlinked_at_once() {
    answering(&[libc::SYS_openat], without_tmpfile, || {
        conforms_and_reports(Fallback::NoTmpfile);
    });
}

#[test]
fn d4_without_tmpfile_the_name_of_a_killed_process_is_swept_away() {
    let folder = folder();
    let stale = folder.path().join(".memory-disk-scratch-0123456789abcdef");
    let other = folder.path().join("empty-but-not-ours");
    fs::write(&stale, "").unwrap();
    fs::write(&other, "").unwrap();
    answering(&[libc::SYS_openat], without_tmpfile, || {
        DiskBackend::new(&folder).unwrap();
    });
    assert_eq!((stale.exists(), other.exists()), (false, true));
}

#[test]
fn d1_without_fallocate_space_is_reserved_by_writing() {
    refusing(&[libc::SYS_fallocate], EOPNOTSUPP, || {
        let disk = conforms_and_reports(Fallback::NoFallocate);
        assert!(
            disk.io_mode()
                .fallbacks()
                .contains(&Fallback::NoHolePunching)
        );
        let block = disk.alloc(3 * MIB).unwrap();
        assert_eq!(taken(block.storage_kind()) / MIB, 3);
        drop(block);
        assert_eq!(status(disk.info().kind()).len(), 0);
    });
}

#[test]
fn d1_without_fallocate_a_sparse_named_file_keeps_its_bytes() {
    let folder = folder();
    let path = folder.path().join("sparse");
    let mut expected = vec![0; 3 * MIB + 5];
    expected[MIB..MIB + 4].copy_from_slice(b"kept");
    let sparse = fs::File::create(&path).unwrap();
    sparse.write_all_at(b"kept", MIB as u64).unwrap();
    sparse.set_len(2 * MIB as u64 + 1).unwrap();
    refusing(&[libc::SYS_fallocate], EOPNOTSUPP, || {
        let file = DiskStorage::named(&path, expected.len()).unwrap();
        assert!(file.io_mode().fallbacks().contains(&Fallback::NoFallocate));
        assert!(taken(file.storage_kind()) >= expected.len());
    });
    assert!(fs::read(&path).unwrap() == expected);
}

#[test]
fn d1_without_direct_io_the_page_cache_is_used_unless_it_was_required() {
    let no_flag = |call: &Call| match call.args[1] as i32 {
        libc::F_SETFL => Answer::Fail(EINVAL),
        _ => Answer::Proceed,
    };
    answering(&[libc::SYS_fcntl], no_flag, || {
        let disk = conforms_and_reports(Fallback::NoDirectIo);
        assert!(!disk.alloc(1).unwrap().granted().is_direct_io());
        refuses_when_required(
            DiskOptions::new().with_direct_io(Need::Required),
            "direct I/O",
        );
    });
}

#[test]
fn d1_a_file_system_that_ignores_the_direct_flag_is_not_called_direct() {
    let no_alignment = |call: &Call| call.with_sectors_of(0);
    answering(&[libc::SYS_statx], no_alignment, || {
        let mode = disk(&folder(), DiskOptions::new()).io_mode();
        assert!(!mode.is_direct_io() && mode.fallbacks().contains(&Fallback::NoDirectIo));
    });
}

#[test]
fn d1_with_io_uring_blocked_threads_are_used_unless_it_was_required() {
    for (call, errno) in [
        (libc::SYS_io_uring_setup, EPERM),
        (libc::SYS_io_uring_enter, ENOSYS),
    ] {
        refusing(&[call], errno, || {
            let disk = conforms_and_reports(Fallback::NoIoUring);
            assert!(!disk.io_mode().is_io_uring());
            refuses_when_required(DiskOptions::new().with_io_uring(Need::Required), "io_uring");
        });
    }
}

#[test]
fn d1_a_ring_that_stops_working_hands_over_to_threads() {
    let blocked = AtomicBool::new(false);
    let answer = |_: &Call| match blocked.load(SeqCst) {
        true => Answer::Fail(EPERM),
        false => Answer::Proceed,
    };
    answering(&[libc::SYS_io_uring_enter], answer, || {
        let disk = disk(&folder(), DiskOptions::new());
        round_trip(&disk).unwrap();
        blocked.store(true, SeqCst);
        round_trip(&disk).unwrap();
        assert!(disk.io_mode().fallbacks().contains(&Fallback::NoIoUring));
    });
}

#[test]
fn d2_every_call_is_aligned_as_the_file_system_asks() {
    for sector in [4096, 65_536] {
        let (mut calls, mut unaligned) = (0, 0);
        let strict = |call: &Call| {
            if call.number == libc::SYS_statx {
                return call.with_sectors_of(sector);
            }
            let buffers = call.vectors().iter();
            let bits = buffers.fold(call.args[3] as usize, |bits, buffer| {
                bits | buffer.iov_base.addr() | buffer.iov_len
            });
            calls += 1;
            unaligned += usize::from(bits % sector as usize != 0);
            Answer::Proceed
        };
        let watched = [libc::SYS_statx, libc::SYS_preadv, libc::SYS_pwritev];
        answering(&watched, strict, || {
            let disk = disk(&folder(), DiskOptions::new().with_io_uring(None));
            assert_eq!(disk.io_mode().alignment(), sector as usize);
            conformance::check(disk).unwrap();
        });
        assert!(calls > 100 && unaligned == 0, "{unaligned} of {calls}");
    }
}

#[test]
fn d2_a_kernel_that_cannot_tell_the_alignment_gets_whole_pages() {
    let silent = |call: &Call| match call.args[3] as u32 {
        libc::STATX_DIOALIGN => Answer::Return(0),
        _ => Answer::Proceed,
    };
    answering(&[libc::SYS_statx], silent, || {
        let disk = disk(&folder(), DiskOptions::new());
        let mode = disk.io_mode();
        assert!(mode.alignment() >= 4096 || !mode.is_direct_io());
        round_trip(&disk).unwrap();
    });
}
