//! Forking while other threads are inside the library. The GPU suite uses this file too.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_core::{Access, Result};

const FORKS: usize = 24;
const THREADS: usize = 3;
/// Only a child that hangs reaches it.
const TIME_LIMIT_SECONDS: u32 = 30;

/// Forks many times while other threads repeat `work`. Each child gets its copy of `inherited`, and
/// must pass `check` in time. The parent's copy is returned.
pub(crate) fn fork_during<T>(
    work: impl Fn() -> Result<()> + Sync,
    inherited: T,
    check: impl Fn(T) -> Result<()>,
) -> T {
    let (is_over, started) = (AtomicBool::new(false), AtomicUsize::new(0));
    let mut inherited = Some(inherited);
    let failure = thread::scope(|scope| {
        let repeat = || {
            started.fetch_add(1, SeqCst);
            while !is_over.load(SeqCst) {
                work().expect("the parent is not disturbed");
            }
        };
        (0..THREADS).for_each(|_| drop(scope.spawn(repeat)));
        // The standard library holds a lock of its own while a thread starts.
        while started.load(SeqCst) < THREADS {
            thread::yield_now();
        }
        let failure = (0..FORKS).find_map(|_| {
            thread::sleep(Duration::from_millis(1));
            in_child(|| check(inherited.take().expect("a child takes it once"))).err()
        });
        is_over.store(true, SeqCst);
        failure
    });
    assert_eq!(failure, None);
    inherited.expect("only children take it")
}

/// Runs `check` in a forked child, and says how that failed.
pub(crate) fn in_child(check: impl FnOnce() -> Result<()>) -> Result<(), String> {
    let mut status = -1;
    // SAFETY: the child uses only the heap and this library, whose fitness for that is the subject,
    // and exits without running the parent's handlers. `status` outlives `waitpid`.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "{}", io::Error::last_os_error());
        if child == 0 {
            libc::alarm(TIME_LIMIT_SECONDS);
            // What the test harness captures would end with the child.
            panic::set_hook(Box::new(|panic| drop(writeln!(io::stderr(), "{panic}"))));
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| check().unwrap()));
            libc::_exit(outcome.is_err().into());
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    match libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)) {
        None if status == 0 => Ok(()),
        None => Err("a child failed its check".into()),
        Some(libc::SIGALRM) => Err("a child hung".into()),
        Some(signal) => Err(format!("a child died of signal {signal}")),
    }
}

#[track_caller]
pub(crate) fn assert_refused<T>(outcome: Result<T, impl Into<Error>>) {
    let error: Error = outcome.err().expect("it is refused").into();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert!(error.to_string().contains("fork"), "{error}");
}

/// Every way to the bytes of `region` is an error.
#[track_caller]
pub(crate) fn assert_out_of_reach(region: &mut (impl RegionMut + Debug)) {
    let mut whole = vec![0u8; region.span().size()];
    assert_eq!(region.access(), Access::Opaque, "{region:?}");
    assert_refused(region.as_bytes());
    assert_refused(region.as_bytes_mut());
    assert_refused(region.read_at(0, &mut [0u8]));
    assert_refused(region.write_at(0, &[0u8]));
    assert_refused(copy(region, &mut whole));
    assert_refused(copy(&whole, region));
    assert_refused(region.fill_bytes(0));
}
