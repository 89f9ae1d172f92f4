//! Operations and streams hold memory back until the work has stopped.
#![allow(unsafe_code)]

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_core::{
    Access, Fence, Move, Operation, Progress, Queue, Signal, Span, StorageKind, Transfer,
    copy_batch,
};

use crate::counted;

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(30);

/// Work whose progress the test sets.
#[derive(Debug)]
struct Manual(Mutex<Progress>);

// SAFETY: no work touches memory, and the tests never restart what has stopped.
unsafe impl Signal for Manual {
    fn poll(&self) -> Progress {
        self.0.lock().unwrap().clone()
    }
}

impl Manual {
    fn running() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Progress::Running)))
    }

    fn set(&self, progress: Progress) {
        *self.0.lock().unwrap() = progress;
    }
}

fn fault() -> Error {
    Error::new(ErrorKind::Device, "copy", "the link went down")
}

/// An operation whose buffer is a sender, so that the receiver learns when it is dropped.
fn watched(work: &Arc<Manual>) -> (Operation<mpsc::Sender<()>>, mpsc::Receiver<()>) {
    let (buffer, dropped) = mpsc::channel();
    (
        Operation::start(buffer, |_| Fence::new(work.clone())),
        dropped,
    )
}

#[test]
fn buffers_are_held_until_abandoned_work_stops() {
    type Abandon = fn(Operation<mpsc::Sender<()>>, &Manual);
    let ways: [Abandon; 3] = [
        |operation, _| drop(operation),
        |operation, _| {
            let failed = operation.wait(Deadline::NOW).unwrap_err();
            assert_eq!(failed.error().kind(), ErrorKind::TimedOut);
            assert!(failed.into_buffers().is_none());
        },
        |operation, work| {
            work.set(Progress::Failing(fault()));
            assert!(operation.wait(LONG).unwrap_err().into_buffers().is_none());
        },
    ];
    for abandon in ways {
        let work = Manual::running();
        let (operation, dropped) = watched(&work);
        abandon(operation, &work);
        assert_eq!(
            dropped.recv_timeout(SHORT),
            Err(mpsc::RecvTimeoutError::Timeout)
        );
        work.set(Progress::Failed(fault()));
        assert_eq!(
            dropped.recv_timeout(LONG),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
    }
}

#[test]
fn a_failure_that_has_stopped_gives_the_buffers_back() {
    let failed = start_copy(vec![1u8; 3], vec![2u8; 4])
        .wait(Deadline::NOW)
        .unwrap_err();
    assert_eq!(failed.into_buffers(), Some((vec![1; 3], vec![2; 4])));
}

#[test]
fn a_combined_fence_stops_only_when_every_part_has() {
    let work = Manual::running();
    let fence = Fence::all([
        Fence::failed(fault()),
        Fence::new(work.clone()),
        Fence::done(),
    ]);
    assert!(!fence.poll().has_stopped());
    work.set(Progress::Done);
    assert!(matches!(fence.poll(), Progress::Failed(_)));
}

#[test]
fn a_fence_that_is_extended_in_a_loop_needs_no_deep_stack() {
    let extend_and_poll = || {
        let work = Manual::running();
        let extend = |so_far, _| Fence::all([so_far, Fence::new(work.clone())]);
        let fence = (0..1000).fold(Fence::done(), extend);
        work.set(Progress::Done);
        fence.wait(Deadline::NOW)
    };
    let small = thread::Builder::new().stack_size(128 << 10);
    small
        .spawn(extend_and_poll)
        .unwrap()
        .join()
        .unwrap()
        .unwrap();
}

/// Work that ends when somebody first asks, and remembers that.
#[derive(Debug, Default)]
struct Awaited(AtomicBool);

// SAFETY: no work touches memory.
unsafe impl Signal for Awaited {
    fn poll(&self) -> Progress {
        self.0.store(true, SeqCst);
        Progress::Done
    }
}

/// One byte of a device whose copies end with this work. Without any, starting one panics.
struct Remote(Option<Arc<Awaited>>);

// SAFETY: no work touches memory, and it panics only with none of its own running.
unsafe impl Transfer for Remote {
    fn supports(&self, _: &Move<'_>) -> bool {
        true
    }

    unsafe fn submit(&self, _: &[Move<'_>], _: &[Fence]) -> Result<Fence, Error> {
        Ok(Fence::new(self.0.clone().expect("in a log subscriber")))
    }
}

// SAFETY: the span is opaque, so only its transfer could reach it.
unsafe impl Region for Remote {
    fn span(&self) -> Span<'_> {
        Span::new(0, 1, StorageKind::unique(), Access::Opaque).with_transfer(Some(self))
    }
}

#[test]
fn a_panic_in_a_batch_unwinds_only_when_the_copies_before_it_have_stopped() {
    let work = Arc::new(Awaited::default());
    let mut pairs = [(Remote(Some(work.clone())), [0u8]), (Remote(None), [0])];
    let copier = thread::spawn(move || copy_batch(&mut pairs));
    assert!(copier.join().is_err() && work.0.load(SeqCst));
}

#[test]
fn a_forgotten_operation_and_a_panic_at_the_start_only_leak() {
    let (memory, faults) = counted();
    std::mem::forget(start_copy([1u8; 8], memory.alloc(8).unwrap()));
    let block = memory.alloc(16).unwrap();
    let begin = move || {
        drop(Operation::start(block, |_| {
            panic!("after starting the work")
        }))
    };
    assert!(thread::spawn(begin).join().is_err());
    drop(memory);
    assert_eq!(faults.held_bytes(), 24);
}

#[test]
fn a_panicking_buffer_does_not_strand_other_abandoned_work() {
    struct Bomb(bool);
    impl Drop for Bomb {
        fn drop(&mut self) {
            // The payload's own destructor panics too.
            if self.0 {
                std::panic::panic_any(Bomb(false));
            }
            panic!("in a destructor");
        }
    }
    let work = Manual::running();
    drop(Operation::start(Bomb(true), |_| Fence::new(work.clone())));
    let (_, dropped) = watched(&work);
    work.set(Progress::Done);
    assert_eq!(
        dropped.recv_timeout(LONG),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );
}

struct Bell(mpsc::Sender<u8>, u8);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.send(self.1).unwrap();
    }
}

#[test]
fn a_task_is_woken_while_an_abandoned_buffers_destructor_waits() {
    /// Says that its destructor has begun, and waits there until it is let go.
    struct Slow(mpsc::Sender<()>, mpsc::Receiver<()>);
    impl Drop for Slow {
        fn drop(&mut self) {
            self.0.send(()).unwrap();
            self.1.recv().unwrap_err();
        }
    }
    let (abandoned, awaited) = (Manual::running(), Manual::running());
    let ((begin, begun), (_let_go, held)) = (mpsc::channel(), mpsc::channel());
    drop(Operation::start(Slow(begin, held), |_| {
        Fence::new(abandoned.clone())
    }));
    abandoned.set(Progress::Done);
    begun.recv_timeout(LONG).unwrap();

    let (bell, rung) = mpsc::channel();
    let waker = Waker::from(Arc::new(Bell(bell, 1)));
    let mut operation = pin!(Operation::start((), |_| Fence::new(awaited.clone())));
    assert!(
        operation
            .as_mut()
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
    awaited.set(Progress::Done);
    assert_eq!(rung.recv_timeout(LONG), Ok(1));
}

#[test]
fn awaiting_wakes_the_latest_waker_with_no_runtime() {
    let (work, (bell, rung)) = (Manual::running(), mpsc::channel());
    let mut operation = pin!(Operation::start(7, |_| Fence::new(work.clone())));
    let mut poll = |name: u8| {
        let waker = Waker::from(Arc::new(Bell(bell.clone(), name)));
        operation.as_mut().poll(&mut Context::from_waker(&waker))
    };
    assert!(poll(1).is_pending() && poll(2).is_pending());
    work.set(Progress::Done);
    assert_eq!(rung.recv_timeout(LONG), Ok(2));
    assert!(matches!(poll(3), Poll::Ready(Ok(7))));
    assert!(matches!(poll(3), Poll::Ready(Err(_))));
}

/// Work that wakes its waiters, and that only the test's own thread may poll while it runs.
#[derive(Debug)]
struct Waking {
    work: Arc<Manual>,
    wakers: Mutex<Vec<Waker>>,
    owner: thread::ThreadId,
    polled_in_background: AtomicBool,
}

// SAFETY: no work touches memory, and it ends once.
unsafe impl Signal for Waking {
    fn poll(&self) -> Progress {
        let progress = self.work.poll();
        if !progress.has_stopped() && thread::current().id() != self.owner {
            self.polled_in_background.store(true, SeqCst);
        }
        progress
    }

    fn wake_when_ended(&self, waker: &Waker) -> bool {
        self.wakers.lock().unwrap().push(waker.clone());
        true
    }
}

impl Waking {
    fn running() -> Arc<Self> {
        Arc::new(Self {
            work: Manual::running(),
            wakers: Mutex::default(),
            owner: thread::current().id(),
            polled_in_background: AtomicBool::new(false),
        })
    }

    fn end(&self) {
        self.work.set(Progress::Done);
        let wakers = std::mem::take(&mut *self.wakers.lock().unwrap());
        wakers.into_iter().for_each(Waker::wake);
    }
}

#[test]
fn signals_that_take_a_waker_get_one_each_and_are_not_polled() {
    let (parts, (bell, rung)) = ([Waking::running(), Waking::running()], mpsc::channel());
    // A part that can only be polled is no obstacle once it has stopped.
    let ended = Fence::new(Arc::new(Awaited::default()));
    let fences = parts.iter().map(|part| Fence::new(part.clone()));
    let mut operation = pin!(Operation::start(7, |_| Fence::all(fences.chain([ended]))));
    let mut poll = |name: u8| {
        let waker = Waker::from(Arc::new(Bell(bell.clone(), name)));
        operation.as_mut().poll(&mut Context::from_waker(&waker))
    };
    for part in &parts {
        assert!(poll(1).is_pending() && poll(2).is_pending());
        assert_eq!(part.wakers.lock().unwrap().len(), 1);
        assert!(rung.recv_timeout(SHORT).is_err());
        part.end();
        assert_eq!(rung.try_recv(), Ok(2));
        assert!(!part.polled_in_background.load(SeqCst));
    }
    assert!(matches!(poll(3), Poll::Ready(Ok(7))));
}

#[test]
fn a_fence_with_one_part_that_must_be_polled_still_wakes_its_task() {
    let (waking, polled, (bell, rung)) = (Waking::running(), Manual::running(), mpsc::channel());
    let fence = Fence::all([Fence::new(waking.clone()), Fence::new(polled.clone())]);
    let mut operation = pin!(Operation::start((), |_| fence));
    let waker = Waker::from(Arc::new(Bell(bell, 1)));
    let mut poll = || operation.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending());
    waking.end();
    assert!(poll().is_pending());
    rung.try_iter().for_each(drop);
    polled.set(Progress::Done);
    assert_eq!(rung.recv_timeout(LONG), Ok(1));
    assert!(poll().is_ready());
}

#[test]
fn a_cancelled_task_is_let_go_at_once_and_its_buffers_when_the_signal_wakes() {
    let (work, (buffer, dropped)) = (Waking::running(), mpsc::channel::<()>());
    let bell = Arc::new(Bell(mpsc::channel().0, 1));
    let mut operation = Box::pin(Operation::start(buffer, |_| Fence::new(work.clone())));
    let waker = Waker::from(bell.clone());
    assert!(
        operation
            .as_mut()
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
    drop((operation, waker));
    assert_eq!(Arc::strong_count(&bell), 1);
    assert_eq!(
        dropped.recv_timeout(SHORT),
        Err(mpsc::RecvTimeoutError::Timeout)
    );
    work.end();
    assert_eq!(
        dropped.recv_timeout(LONG),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );
    assert!(!work.polled_in_background.load(SeqCst));
}

#[derive(Debug)]
struct Busy(Option<Arc<Manual>>);

// SAFETY: its one fence stands for all its work.
unsafe impl Queue for Busy {
    fn record(&self) -> Result<Fence, Error> {
        self.0
            .clone()
            .map(|work| Fence::new(work))
            .ok_or_else(fault)
    }
}

#[test]
fn slices_copies_fills_and_release_wait_for_the_streams() {
    let touches: [fn(Block); 5] = [
        |block| assert_eq!(Box::leak(Box::new(block)).as_bytes().unwrap().len(), 8),
        |block| {
            block
                .read_at(0, &mut [0u8; 4])
                .map(|()| std::mem::forget(block))
                .unwrap()
        },
        |mut block| {
            block
                .fill_bytes(1)
                .map(|()| std::mem::forget(block))
                .unwrap()
        },
        |block| drop(block.split_at(4).unwrap()),
        drop,
    ];
    for touch in touches {
        let (work, (finished, finish)) = (Manual::running(), mpsc::channel());
        let block = counted().0.alloc(8).unwrap();
        block
            .use_on(&Stream::new(Busy(Some(work.clone()))))
            .unwrap();
        thread::spawn(move || {
            touch(block);
            finished.send(()).unwrap();
        });
        assert!(finish.recv_timeout(SHORT).is_err());
        work.set(Progress::Done);
        finish.recv_timeout(LONG).unwrap();
    }
}

#[test]
fn a_piece_on_a_broken_stream_gives_no_slice_and_leaks_its_block() {
    let (memory, faults) = counted();
    let (front, back) = memory.alloc(8).unwrap().split_at(4).unwrap();
    back.use_on(&Stream::new(Busy(None))).unwrap();
    assert!(front.as_bytes().is_ok() && back.as_bytes().is_err());
    drop((back, front, memory));
    assert_eq!(faults.held_bytes(), 8);
    assert!(vec![0u8].use_on(&Stream::new(Busy(None))).is_err());
}
