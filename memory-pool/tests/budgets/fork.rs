//! A forked child and the budget that it inherits.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use memory_core::prelude::*;
use memory_host::HostBackend;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, alarm, fork};

use crate::{MIB, budget};

#[test]
fn g4_a_child_drops_budgeted_blocks_though_another_thread_held_the_ledger() {
    let budget = budget(8 * MIB);
    let memory = Memory::new(budget.wrap("blocks", HostBackend::new()));
    let mut blocks = vec![memory.alloc(MIB).unwrap(), memory.alloc(MIB).unwrap()];
    let is_done = AtomicBool::new(false);
    let statuses = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                budget.available_bytes();
            }
        });
        let children = [(); 8].map(|()| {
            // SAFETY: the child only drops blocks, which is the behaviour under test, and exits.
            match unsafe { fork() }.unwrap() {
                ForkResult::Parent { child } => child,
                ForkResult::Child => {
                    alarm::set(60);
                    blocks.clear();
                    // SAFETY: it ends the child without running the test harness's code.
                    unsafe { nix::libc::_exit(0) }
                }
            }
        });
        is_done.store(true, SeqCst);
        children.map(|child| waitpid(child, None).unwrap())
    });
    assert!(
        statuses
            .iter()
            .all(|s| matches!(s, WaitStatus::Exited(_, 0))),
        "{statuses:?}"
    );
    assert_eq!(budget.held_bytes(), 2 << 20);
}
