//! Telling a forked child from the process that made an object.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::{Error, ErrorKind, Result};

static GENERATION: AtomicU32 = AtomicU32::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn enter_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// Remembers which process made an object, so that a forked child can leave it alone.
///
/// It sees every fork made through the C library, and none made by a raw `clone` system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkStamp(u32);

impl ForkStamp {
    /// A stamp for the current process.
    pub fn now() -> Self {
        // Not a `Once`: a fork in the middle of one would leave the child waiting for ever. Threads
        // that race here register the handler twice, which only makes the counter rise faster.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only changes an atomic, which is allowed in a forked child.
            let registered = unsafe { libc::pthread_atfork(None, None, Some(enter_child)) } == 0;
            WATCHING.fetch_or(registered, Ordering::Release);
        }
        Self(GENERATION.load(Ordering::Relaxed))
    }

    #[cfg(all(test, not(loom)))]
    pub(super) fn of_a_parent() -> Self {
        Self(Self::now().0.wrapping_sub(1))
    }

    /// Whether this process is a fork of the one that made the stamp. One relaxed load.
    #[inline]
    pub fn is_inherited(self) -> bool {
        GENERATION.load(Ordering::Relaxed) != self.0
    }

    /// Fails if this process is a fork of the one that made the stamp.
    #[inline]
    pub fn check(self, operation: &'static str) -> Result<()> {
        match self.is_inherited() {
            true => Err(inherited_error(operation)),
            false => Ok(()),
        }
    }
}

impl Default for ForkStamp {
    fn default() -> Self {
        Self::now()
    }
}

/// The error of a forked child that uses what it inherited.
#[cold]
pub fn inherited_error(operation: &'static str) -> Error {
    let detail = "it belongs to the process from which this one was forked";
    Error::new(ErrorKind::Unavailable, operation, detail)
}
