//! A pair of memory barriers of which one is nearly free and the other pays for both.
//!
//! A [`light`] on one thread and a [`heavy`] on another order memory as two `SeqCst` fences would.
//! Two [`light`] barriers order nothing between them. Where the kernel refuses `membarrier`, both
//! are `SeqCst` fences.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, Ordering, compiler_fence, fence};
use std::thread;
use std::time::Duration;

const UNDECIDED: u8 = 0;
const MEMBARRIER: u8 = 1;
/// `membarrier` stopped working, and light barriers from before may still be under way.
const WITHDRAWN: u8 = 2;
const FENCES: u8 = 3;

static MODE: AtomicU8 = AtomicU8::new(UNDECIDED);

/// Far longer than a processor keeps a store to itself, and longer than a scheduler tick.
const STORE_DRAIN: Duration = Duration::from_millis(20);

/// The barrier for the frequent side.
#[inline]
pub fn light() {
    // The mode is read between two compiler fences, so that a thread that saw `MEMBARRIER` has
    // already issued the stores that `heavy` waits for when the mode is withdrawn.
    compiler_fence(Ordering::SeqCst);
    if MODE.load(Ordering::Relaxed) != MEMBARRIER {
        full_fence();
    }
    compiler_fence(Ordering::SeqCst);
}

/// The barrier for the rare side. It interrupts every running thread of the process.
pub fn heavy() {
    fence(Ordering::SeqCst);
    let done = match mode() {
        MEMBARRIER => membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED),
        WITHDRAWN => false,
        _ => true,
    };
    if !done {
        // A system-call filter was installed after the first use.
        MODE.fetch_max(WITHDRAWN, Ordering::SeqCst);
        thread::sleep(STORE_DRAIN);
        MODE.store(FENCES, Ordering::SeqCst);
    }
    fence(Ordering::SeqCst);
}

/// Registers with the kernel now, which can take milliseconds, and not at the first barrier.
/// Returns whether [`light`] is free of a processor fence.
pub fn prepare() -> bool {
    mode() == MEMBARRIER
}

#[cold]
fn full_fence() {
    mode();
    fence(Ordering::SeqCst);
}

fn mode() -> u8 {
    let mode = MODE.load(Ordering::Acquire);
    if mode != UNDECIDED {
        return mode;
    }
    let works = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
        && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    let chosen = if works { MEMBARRIER } else { FENCES };
    MODE.compare_exchange(UNDECIDED, chosen, Ordering::SeqCst, Ordering::SeqCst)
        .map_or_else(|earlier| earlier, |_| chosen)
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer and changes no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}
