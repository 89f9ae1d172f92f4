//! A kernel that refuses, interrupts or shortens chosen system calls of one test.
//!
//! The scenario runs on a thread with a seccomp filter, which the threads that it starts inherit.
//! The filter hands each chosen call to the test's own thread for an answer.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::{io, mem, panic, thread};

use libc::{c_int, c_long};

pub(crate) enum Answer {
    Proceed,
    Fail(c_int),
    Return(i64),
}

pub(crate) struct Call {
    pub(crate) number: c_long,
    pub(crate) args: [u64; 6],
}

impl Call {
    /// The buffers of a `preadv` or `pwritev`.
    pub(crate) fn vectors(&self) -> &[libc::iovec] {
        assert!([libc::SYS_preadv, libc::SYS_pwritev].contains(&self.number));
        // SAFETY: the caller is in this process, and is stopped in the call until it is answered.
        unsafe { std::slice::from_raw_parts(self.args[1] as *const _, self.args[2] as usize) }
    }

    /// Does a `preadv` or `pwritev` on the caller's behalf, but moves at most `limit` bytes.
    pub(crate) fn shortened(&self, limit: usize) -> Answer {
        let mut first = self.vectors()[0];
        first.iov_len = first.iov_len.min(limit);
        let [fd, _, _, offset, ..] = self.args;
        // SAFETY: this is the call that was asked for, on a part of its first buffer.
        match unsafe { libc::syscall(self.number, fd, &raw const first, 1, offset, 0) } {
            -1 => Answer::Fail(io::Error::last_os_error().raw_os_error().unwrap()),
            done => Answer::Return(done),
        }
    }

    /// Answers a `statx` that asks only for the alignment of direct I/O.
    pub(crate) fn with_sectors_of(&self, bytes: u32) -> Answer {
        if self.number != libc::SYS_statx || self.args[3] as u32 != libc::STATX_DIOALIGN {
            return Answer::Proceed;
        }
        // SAFETY: the argument is the stopped caller's zeroed `statx`, which is there to be written.
        let status = unsafe { &mut *(self.args[4] as *mut libc::statx) };
        status.stx_mask = libc::STATX_DIOALIGN;
        (status.stx_dio_mem_align, status.stx_dio_offset_align) = (bytes, bytes);
        Answer::Return(0)
    }
}

/// Runs `scenario` with every one of `calls` failing with `errno`.
pub(crate) fn refusing(calls: &[c_long], errno: c_int, scenario: impl FnOnce() + Send) {
    answering(calls, |_| Answer::Fail(errno), scenario);
}

/// Runs `scenario` with `answer` deciding each of its `calls`.
pub(crate) fn answering(
    calls: &[c_long],
    mut answer: impl FnMut(&Call) -> Answer,
    scenario: impl FnOnce() + Send,
) {
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        let filtered = scope.spawn(move || {
            sender.send(install(calls)).unwrap();
            scenario();
        });
        if let Ok(listener) = receiver.recv() {
            while !filtered.is_finished() {
                serve(&listener, &mut answer);
            }
        }
        filtered
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause));
    });
}

fn install(calls: &[c_long]) -> OwnedFd {
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF));
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: both calls only restrict this thread, and `program` outlives the second. A result
    // that is not negative is a new descriptor.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        let listener = libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &raw const program,
        );
        let cause = io::Error::last_os_error();
        assert!(listener >= 0, "this test needs seccomp listeners: {cause}");
        OwnedFd::from_raw_fd(listener as c_int)
    }
}

/// Answers one call, if one comes soon.
fn serve(listener: &OwnedFd, answer: &mut impl FnMut(&Call) -> Answer) {
    let fd = listener.as_raw_fd();
    let mut ready = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the structs hold only integers, and each call gets the one that it is defined for.
    unsafe {
        let mut asked: libc::seccomp_notif = mem::zeroed();
        libc::poll(&raw mut ready, 1, 2);
        if ready.revents & libc::POLLIN == 0
            || libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut asked) != 0
        {
            return;
        }
        let mut reply: libc::seccomp_notif_resp = mem::zeroed();
        reply.id = asked.id;
        match answer(&Call {
            number: asked.data.nr.into(),
            args: asked.data.args,
        }) {
            Answer::Proceed => reply.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Answer::Fail(errno) => reply.error = -errno,
            Answer::Return(value) => reply.val = value,
        }
        libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply);
    }
}
