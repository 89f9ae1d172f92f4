//! The io_uring engine: one thread owns the ring, submits and reaps.
//!
//! Callers do not submit themselves, because the kernel finishes a request on the thread that
//! submitted it, and cancels it if that thread exits.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};
use memory_core_handles::internal::lock;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::job::{Job, QueuedJob};
use super::workers::{Caller, Workers, spawn};
use crate::plan::Direction;
use crate::sys::retry_on_eintr;

/// Operations in flight. With the doorbell they fill a ring of 128 entries.
const DEPTH: usize = 127;
const DOORBELL: u64 = u64::MAX;

/// The callers' side of the ring's thread.
#[derive(Debug)]
pub(super) struct Ring {
    inbox: Mutex<Inbox>,
    /// Wakes the thread, which polls it through the ring.
    doorbell: EventFd,
    /// Changed only with the inbox locked.
    broken: AtomicBool,
}

#[derive(Debug, Default)]
struct Inbox {
    jobs: VecDeque<QueuedJob>,
    /// The thread will not look here again until the doorbell rings or an operation ends.
    asleep: bool,
    closed: bool,
}

impl Ring {
    pub(super) fn start(workers: &Arc<Workers>) -> io::Result<Arc<Self>> {
        let entries = DEPTH as u32 + 1;
        // Cooperative task running, from Linux 5.19, saves an interrupt for each completion.
        let uring = IoUring::builder()
            .dontfork()
            .setup_coop_taskrun()
            .build(entries)
            .or_else(|_| IoUring::builder().dontfork().build(entries))?;
        if !uring.params().is_feature_rw_cur_pos() {
            // This flag came in the same release as the plain read and write operations.
            return Err(io::Error::other("io_uring is used from Linux 5.6"));
        }
        // A filter may allow a ring to be made and still forbid its use.
        retry_on_eintr(|| uring.submit())?;
        let ring = Arc::new(Self {
            inbox: Mutex::default(),
            broken: AtomicBool::new(false),
            doorbell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
        });
        let (shared, workers) = (Arc::clone(&ring), Arc::clone(workers));
        spawn("memory-disk", move || {
            RingThread {
                uring,
                ring: shared,
                workers,
                slots: (0..DEPTH).map(|_| Slot::default()).collect(),
                free: (0..DEPTH).collect(),
                queued: Vec::new(),
            }
            .run();
        })?;
        Ok(ring)
    }

    /// Takes all of `jobs`, unless the ring has stopped working.
    pub(super) fn push(&self, jobs: &mut Vec<QueuedJob>) {
        let mut inbox = lock(&self.inbox);
        if self.is_broken() {
            return;
        }
        inbox.jobs.extend(jobs.drain(..));
        let asleep = std::mem::take(&mut inbox.asleep);
        drop(inbox);
        if asleep {
            self.wake();
        }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
    }

    /// Makes the thread exit once it has finished every job.
    pub(super) fn close(&self) {
        lock(&self.inbox).closed = true;
        self.wake();
    }

    fn wake(&self) {
        // This fails only if the counter is full, and then the eventfd is readable already.
        let _ = self.doorbell.write(1);
    }
}

#[derive(Default)]
struct Slot {
    job: Option<Job>,
    /// The kernel may read these until the operation ends.
    vectors: Vec<libc::iovec>,
}

struct RingThread {
    uring: IoUring,
    ring: Arc<Ring>,
    workers: Arc<Workers>,
    slots: Vec<Slot>,
    free: Vec<usize>,
    /// The user data of the entries that the kernel has not taken yet, oldest first.
    queued: Vec<u64>,
}

impl RingThread {
    fn run(mut self) {
        self.watch_doorbell();
        while self.fill() {
            let entered = retry_on_eintr(|| self.uring.submit_and_wait(1));
            let taken = self.queued.len() - self.uring.submission().len();
            self.queued.drain(..taken);
            if let Err(error) = entered {
                return self.fall_back_to_threads(&error);
            }
            if self.reap() {
                let _ = self.ring.doorbell.read();
                self.watch_doorbell();
            }
        }
    }

    /// Moves jobs from the inbox to the submission queue. False once there will be no more work.
    fn fill(&mut self) -> bool {
        let ring = Arc::clone(&self.ring);
        let mut inbox = lock(&ring.inbox);
        while let Some(&index) = self.free.last()
            && let Some(queued) = inbox.jobs.pop_front()
        {
            let Some(job) = queued.into_job() else {
                continue;
            };
            self.free.pop();
            let entry = self.slots[index].load(job);
            // SAFETY: the slot keeps the job, and so the file and the caller's memory, and the
            // vectors, until `reap` sees this entry end or `fall_back_to_threads` knows that it
            // never began.
            unsafe { self.queue(entry.user_data(index as u64)) };
        }
        // With every slot taken, new jobs have to wait for a completion anyway.
        inbox.asleep = !self.free.is_empty();
        !(inbox.closed && self.free.len() == DEPTH)
    }

    fn watch_doorbell(&mut self) {
        let poll = opcode::PollAdd::new(Fd(self.ring.doorbell.as_raw_fd()), libc::POLLIN as u32);
        // SAFETY: a poll refers to no memory.
        unsafe { self.queue(poll.build().user_data(DOORBELL)) };
    }

    /// # Safety
    ///
    /// Whatever `entry` points to must stay valid until it completes.
    unsafe fn queue(&mut self, entry: squeue::Entry) {
        // SAFETY: the caller's promise.
        let pushed = unsafe { self.uring.submission().push(&entry) };
        debug_assert!(pushed.is_ok(), "the ring has room for every slot");
        self.queued.push(entry.get_user_data());
    }

    /// Finishes the operations that have ended, and says whether the doorbell rang.
    fn reap(&mut self) -> bool {
        let mut rang = false;
        loop {
            let Some(entry) = self.uring.completion().next() else {
                return rang;
            };
            match self.unload(entry.user_data()) {
                None => rang = true,
                Some(job) if usize::try_from(entry.result()) == Ok(job.operation().len) => {
                    job.finish()
                }
                // The workers handle short transfers, interruptions and memory that cannot
                // be pinned. A real error happens to them again, and they report it.
                Some(job) => self.workers.push(QueuedJob::Owned(job), Caller::MayBlock),
            }
        }
    }

    fn unload(&mut self, user_data: u64) -> Option<Job> {
        let index = usize::try_from(user_data).ok()?;
        let job = self.slots.get_mut(index)?.job.take()?;
        self.free.push(index);
        Some(job)
    }

    /// Passes every job to the workers, except those that the kernel has begun, which it waits for.
    fn fall_back_to_threads(mut self, error: &io::Error) {
        let mut inbox = lock(&self.ring.inbox);
        self.ring.broken.store(true, Ordering::Relaxed);
        let mut jobs = std::mem::take(&mut inbox.jobs);
        drop(inbox);
        // The ring is never entered again, so the kernel will never see these.
        for user_data in std::mem::take(&mut self.queued) {
            jobs.extend(self.unload(user_data).map(QueuedJob::Owned));
        }
        for job in jobs {
            self.workers.push(job, Caller::MayBlock);
        }
        while self.free.len() < DEPTH {
            // Completions are posted whenever this thread leaves a system call.
            std::thread::sleep(Duration::from_millis(1));
            self.reap();
        }
        tracing::warn!(%error, "io_uring stopped working; disk I/O goes on with threads");
    }
}

impl Drop for RingThread {
    fn drop(&mut self) {
        // Only a panic gets here with operations in flight. Their memory must never be reused.
        if self.free.len() < DEPTH {
            std::mem::forget(std::mem::take(&mut self.slots));
        }
    }
}

impl Slot {
    fn load(&mut self, job: Job) -> squeue::Entry {
        self.vectors.clear();
        self.vectors.extend(job.operation().io_vectors());
        let fd = Fd(job.file().handle().as_raw_fd());
        let offset = job.operation().offset as u64;
        let entry = match (job.direction, self.vectors.as_slice()) {
            (Direction::Read, [one]) => {
                opcode::Read::new(fd, one.iov_base.cast(), one.iov_len as _)
                    .offset(offset)
                    .build()
            }
            (Direction::Write, [one]) => {
                opcode::Write::new(fd, one.iov_base.cast(), one.iov_len as _)
                    .offset(offset)
                    .build()
            }
            (Direction::Read, many) => opcode::Readv::new(fd, many.as_ptr(), many.len() as _)
                .offset(offset)
                .build(),
            (Direction::Write, many) => opcode::Writev::new(fd, many.as_ptr(), many.len() as _)
                .offset(offset)
                .build(),
        };
        self.job = Some(job);
        entry
    }
}
