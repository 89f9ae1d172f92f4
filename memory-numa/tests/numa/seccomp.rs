#![allow(unsafe_code)]

use std::thread;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

/// Runs `work` on a thread of its own, on which these system calls answer `EPERM`.
pub(crate) fn while_refusing(calls: &[c_long], work: impl FnOnce() + Send) {
    let step = |code: u32, jf, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32));
        steps.push(step(
            BPF_RET | BPF_K,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ));
    }
    steps.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    thread::scope(|scope| {
        scope.spawn(move || {
            let program = libc::sock_fprog {
                len: steps.len() as u16,
                filter: steps.as_mut_ptr(),
            };
            let mode = libc::SECCOMP_MODE_FILTER as usize;
            // SAFETY: the kernel copies the program, and both settings apply to this thread only.
            unsafe {
                assert_eq!(
                    libc::prctl(
                        libc::PR_SET_NO_NEW_PRIVS,
                        1_usize,
                        0_usize,
                        0_usize,
                        0_usize
                    ),
                    0
                );
                assert_eq!(
                    libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program),
                    0
                );
            }
            work();
        });
    });
}
