//! The primitives that a loom model replaces.

#[cfg(all(test, loom))]
pub(super) use loom::sync::{Condvar, Mutex, atomic::AtomicBool};
#[cfg(not(all(test, loom)))]
pub(super) use std::sync::{Condvar, Mutex, atomic::AtomicBool};
