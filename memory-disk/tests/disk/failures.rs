//! Full disks and failing calls.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use memory_disk::prelude::*;
use memory_disk::{DiskBackend, DiskOptions, DiskStorage, MappedFile};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::child;
use crate::exercise::*;
use crate::kernel::{Answer, Call, answering};

fn assert_no_room<T: std::fmt::Debug>(outcome: Result<T, Error>, cause: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

/// Every way of asking for `size` bytes fails, and leaves the folder as it was.
fn nothing_of_size(size: usize, cause: &str) {
    let folder = folder();
    let old = folder.path().join("old");
    fs::write(&old, "precious").unwrap();
    let disk = disk(&folder, DiskOptions::new());
    assert_no_room(disk.alloc(size), cause);
    assert_no_room(DiskStorage::scratch(&folder, size), cause);
    assert_no_room(MappedFile::scratch(&folder, size), cause);
    assert_no_room(DiskStorage::named(folder.path().join("new"), size), cause);
    assert_no_room(DiskStorage::named(&old, size), cause);
    assert_eq!(taken(disk.info().kind()) / MIB, 0);
    assert_eq!(entries(&folder), 1);
    assert_eq!(fs::read(&old).unwrap(), b"precious");
    round_trip(&disk).unwrap();
}

#[test]
fn d3_more_than_the_disk_holds_is_refused() {
    nothing_of_size(1 << 60, "the free disk space");
}

#[test]
fn d3_a_disk_that_fills_half_way_keeps_no_partial_reservation() {
    let half_way = |call: &Call| {
        let [fd, mode, offset, len, ..] = call.args;
        if mode != 0 || len < 4 * MIB as u64 {
            return Answer::Proceed;
        }
        let path = format!("/proc/self/fd/{fd}");
        let file = fs::File::options().write(true).open(path).unwrap();
        nix::fcntl::posix_fallocate(&file, offset as _, len as i64 / 2).unwrap();
        Answer::Fail(libc::ENOSPC)
    };
    answering(&[libc::SYS_fallocate], half_way, || {
        nothing_of_size(8 * MIB, "No space left");
    });
}

#[test]
fn d3_the_file_size_limit_is_an_error_and_not_a_signal() {
    child::alone(|| {
        let mut earlier = DiskStorage::scratch(folder(), 4 * MIB).unwrap();
        let (_, hard) = getrlimit(Resource::RLIMIT_FSIZE).unwrap();
        setrlimit(Resource::RLIMIT_FSIZE, 2 * MIB as u64, hard).unwrap();
        nothing_of_size(2 * MIB + 1, "the file size limit is 2 MiB");
        assert_no_room(earlier.write_at(3 * MIB, b"x"), "the file size limit");
        earlier.write_at(2 * MIB - 1, b"x").unwrap();
    });
}

/// Runs `scenario` with its first I/O call of one kind failing, then its second, and so on for each
/// kind. It is handed a function that ends the failures. In one count of all kinds, the calls of a
/// background thread would shift the others from run to run, and some would never fail.
fn sweep(scenario: impl Fn(&dyn Fn()) + Sync) -> usize {
    let calls = [
        libc::SYS_openat,
        libc::SYS_statx,
        libc::SYS_fstatfs,
        libc::SYS_fallocate,
        libc::SYS_ftruncate,
        libc::SYS_fsync,
        libc::SYS_preadv,
        libc::SYS_pwritev,
        libc::SYS_eventfd2,
        libc::SYS_io_uring_setup,
        libc::SYS_io_uring_enter,
        libc::SYS_clone3,
    ];
    let failed_one = |call: libc::c_long, nth: usize| {
        let (left, mut failed) = (AtomicUsize::new(nth), false);
        let answer = |_: &Call| {
            if left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) != Ok(1) {
                return Answer::Proceed;
            }
            failed = true;
            Answer::Fail(libc::EIO)
        };
        answering(&[call], answer, || scenario(&|| left.store(0, SeqCst)));
        failed
    };
    let runs = |call| (1..).take_while(|&nth| failed_one(call, nth)).count();
    calls.into_iter().map(runs).sum()
}

#[test]
fn after_any_one_failed_call_the_backend_works_and_holds_nothing() {
    for options in every_mode() {
        let (folder, errors) = (folder(), AtomicUsize::new(0));
        let runs = sweep(|heal| {
            let Ok(disk) = DiskBackend::with_options(&folder, options).map(Memory::new) else {
                return;
            };
            errors.fetch_add(round_trip(&disk).is_err().into(), SeqCst);
            heal();
            round_trip(&disk).unwrap();
            assert!(taken(disk.info().kind()) < 64 << 10);
            assert_eq!(disk.alloc(MIB).unwrap().addr(), 0);
        });
        assert!(runs > 15 && errors.into_inner() >= 3, "{runs} runs");
        assert_eq!(entries(&folder), 0);
    }
}

#[test]
fn after_any_one_failed_call_a_named_file_has_its_old_bytes() {
    let folder = folder();
    let (path, old) = (folder.path().join("old"), pattern(4, 10_000));
    let reset = || fs::write(&path, &old).unwrap();
    reset();
    let runs = sweep(|heal| {
        let opened = DiskStorage::named(&path, 50_001).map(|mut file| {
            file.write_at(10_000, &[1u8; 40_001])?;
            file.sync()
        });
        heal();
        let now = fs::read(&path).unwrap();
        assert!(now[..10_000] == old);
        match opened {
            Err(_) => assert_eq!(now.len(), 10_000),
            Ok(Err(_)) => assert_eq!(now.len(), 50_001),
            Ok(Ok(())) => assert!(now[10_000..] == [1; 40_001]),
        }
        reset();
    });
    assert!(runs > 10, "{runs} runs");
}

/// Fails only the first call, as Linux does after a failed write-back.
fn failing_once() -> impl FnMut(&Call) -> Answer {
    let mut first = Some(Answer::Fail(libc::EIO));
    move |_| first.take().unwrap_or(Answer::Proceed)
}

#[test]
fn after_a_failed_sync_every_later_one_fails() {
    let folder = folder();
    let file = DiskStorage::named(folder.path().join("file"), 100).unwrap();
    let mapped = MappedFile::named(folder.path().join("mapped"), 100).unwrap();
    let syncs: [&(dyn Fn() -> Result<(), Error> + Sync); 2] = [&|| file.sync(), &|| mapped.sync()];
    for sync in syncs {
        answering(&[libc::SYS_fsync], failing_once(), || {
            std::thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| assert_eq!(sync().unwrap_err().kind(), ErrorKind::Io));
                }
            });
        });
        assert_eq!(sync().unwrap_err().kind(), ErrorKind::Io);
    }
}
