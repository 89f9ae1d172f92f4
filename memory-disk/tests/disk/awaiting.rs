//! Copies that are started and awaited, while the disk or the kernel is slow to help.
#![allow(unsafe_code)]

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{fs, thread};

use memory_core::{Fence, Move, Operation, Progress, Signal};
use memory_disk::prelude::*;
use memory_disk::{DiskOptions, DiskStorage};

use crate::child;
use crate::exercise::*;
use crate::kernel::{Answer, Call, answering, refusing};

const PATIENCE: Duration = Duration::from_secs(60);

/// Reports the name of the thread that wakes it.
struct Bell(mpsc::Sender<String>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(thread::current().name().unwrap().to_owned());
    }
}

/// Lets the work of [`behind`] begin. It can only be polled, like a device's fence.
#[derive(Debug, Default)]
struct Gate(AtomicBool);

// SAFETY: it stands for no work, and is never closed again.
unsafe impl Signal for Gate {
    fn poll(&self) -> Progress {
        if self.0.load(SeqCst) {
            Progress::Done
        } else {
            Progress::Running
        }
    }
}

/// Starts a write to the whole of a new file, which does not begin until `gate` is open.
fn behind(gate: &Arc<Gate>, options: DiskOptions) -> Operation<(Block, DiskStorage)> {
    let file = DiskStorage::scratch_with(folder(), 4096, options).unwrap();
    Operation::start((aligned(&[7; 4096]), file), |(source, file)| {
        let step = Move::new(source.span(), file.span_mut());
        let transfer = step.dst.transfer().unwrap();
        // SAFETY: the move is supported, and the operation holds both sides.
        unsafe { transfer.submit(&[step], &[Fence::new(gate.clone())]) }.unwrap()
    })
}

fn poll<F: Future + Unpin>(future: &mut F, waker: &Waker) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(waker))
}

#[test]
fn the_thread_that_finishes_a_copy_wakes_its_task() {
    for options in every_mode() {
        let (gate, (bell, rung)) = (Arc::default(), mpsc::channel());
        let waker = Waker::from(Arc::new(Bell(bell)));
        let mut write = behind(&gate, options);
        assert!(poll(&mut write, Waker::noop()).is_pending());
        assert!(poll(&mut write, &waker).is_pending());
        gate.0.store(true, SeqCst);
        let thread = rung.recv_timeout(PATIENCE).unwrap();
        let Poll::Ready(Ok((_, file))) = poll(&mut write, &waker) else {
            panic!("woken before the end");
        };
        let uses_ring = file.io_mode().is_io_uring();
        assert_eq!(
            thread,
            if uses_ring {
                "memory-disk"
            } else {
                "memory-disk-io"
            }
        );
        assert!(contents(&file).unwrap() == [7; 4096]);
    }
}

#[test]
fn a_waker_that_panics_does_not_stop_the_engine() {
    struct Bomb(mpsc::Sender<()>);
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
            panic!("in a waker");
        }
    }
    for options in every_mode() {
        let (gate, (bomb, woken)) = (Arc::default(), mpsc::channel());
        let mut write = behind(&gate, options);
        assert!(poll(&mut write, &Arc::new(Bomb(bomb)).into()).is_pending());
        gate.0.store(true, SeqCst);
        woken.recv_timeout(PATIENCE).unwrap();
        let (block, file) = write.wait(PATIENCE).unwrap();
        start_copy(file, block).wait(PATIENCE).unwrap();
    }
}

#[test]
fn copies_that_wait_for_a_stream_share_one_thread() {
    child::alone(|| {
        let (gate, before) = (Arc::<Gate>::default(), entries("/proc/self/task"));
        let writes: Vec<_> = (0..100)
            .map(|_| behind(&gate, DiskOptions::new()))
            .collect();
        // The other thread is the ring's.
        assert!(entries("/proc/self/task") <= before + 2);
        gate.0.store(true, SeqCst);
        for write in writes {
            assert!(contents(&write.wait(PATIENCE).unwrap().1).unwrap() == [7; 4096]);
        }
    });
}

#[test]
fn starting_polling_and_cancelling_return_while_the_disk_is_stalled() {
    let calls = [
        libc::SYS_preadv,
        libc::SYS_pwritev,
        libc::SYS_io_uring_enter,
    ];
    for options in every_mode() {
        let (resume, resumed) = mpsc::channel::<()>();
        let (stalled, mut waited_in_vain) = (AtomicBool::new(false), false);
        let answer = |_: &Call| {
            if stalled.load(SeqCst) {
                waited_in_vain |=
                    resumed.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout);
            }
            Answer::Proceed
        };
        answering(&calls, answer, || {
            let disk = disk(&folder(), options);
            let pair = |size| (aligned(&pattern(1, size)), disk.alloc(size).unwrap());
            let pairs = [4096, 777, 3 * MIB].map(pair);
            let (source, cancelled) = pair(8192);
            let source = Arc::new(source);
            stalled.store(true, SeqCst);
            let mut writes = pairs.map(|(source, block)| start_copy(source, block));
            for write in &mut writes {
                assert!(poll(write, Waker::noop()).is_pending());
            }
            drop(start_copy(Arc::clone(&source), cancelled));
            drop(resume);
            for write in writes {
                let (source, block) = write.wait(PATIENCE).unwrap();
                assert!(contents(&block).unwrap() == source.as_bytes().unwrap());
            }
            let deadline = Deadline::from(PATIENCE);
            while Arc::strong_count(&source) > 1 {
                assert_ne!(deadline.remaining(), Some(Duration::ZERO), "never released");
                thread::sleep(Duration::from_millis(1));
            }
        });
        assert!(!waited_in_vain);
    }
}

#[test]
fn with_no_thread_to_be_had_only_a_blocking_copy_does_the_io_itself() {
    let folder = folder();
    let path = folder.path().join("file");
    let file = DiskStorage::named_with(&path, 3, DiskOptions::new().with_io_uring(None));
    refusing(&[libc::SYS_clone3, libc::SYS_clone], libc::EAGAIN, || {
        let failed = start_copy(*b"new", file.unwrap())
            .wait(PATIENCE)
            .unwrap_err();
        assert!(failed.to_string().contains("start a thread"), "{failed}");
        assert_eq!(fs::read(&path).unwrap(), [0; 3]);
        let (_, mut file) = failed.into_buffers().unwrap();
        file.write_at(0, b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
    });
}
