//! A forked child and the cache that it inherits.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::*;

#[test]
fn a_child_can_only_drop_what_it_inherits_and_the_parent_keeps_its_store() {
    let (folder, keys) = (folder(), chain(1, 3));
    let cache = stored(8, folder.path(), 8).build().unwrap();
    serve(&cache, &keys[..2]);
    let mut lease = cache.fetch_with(&keys, whole(&keys)).unwrap();
    let view = lease.block_mut(2).unwrap();
    // SAFETY: the child only uses the cache, which is the behaviour under test, and exits.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let errors = [
                cache.lookup(&keys).err(),
                cache.fetch(&keys).err(),
                block_on(cache.fetch_async(&keys, FetchOptions::new())).err(),
                cache.flush().err(),
                lease.alloc(1).err(),
                lease.block(0).err(),
                lease.publish(&keys).err(),
            ];
            errors
                .into_iter()
                .for_each(|it| refusal(it.map_or(Ok(()), Err), ErrorKind::Unavailable, "forked"));
            drop((view, lease, cache));
            let own = in_memory(&[3, 8]).build().unwrap();
            assert_eq!(
                [1, 2, 1].map(|name| serve(&own, &chain(name, 3))),
                [0, 0, 3]
            );
        }));
        // SAFETY: it ends the child without running the test harness's code.
        unsafe { nix::libc::_exit(outcome.is_err().into()) }
    };
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
    refusal(
        stored(8, folder.path(), 8).build(),
        ErrorKind::Unavailable,
        "in use",
    );
    check(&lease, &keys);
    cache.flush().unwrap();
}
