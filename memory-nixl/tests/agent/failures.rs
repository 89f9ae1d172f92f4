//! Missing libraries, wrong ranges and peers that go away.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use memory_core::conformance::{Faults, Faulty};
use memory_core::{NixlDescriptor, Progress};
use memory_disk::DiskStorage;
use memory_host::HostBackend;
use memory_nixl::prelude::*;
use memory_nixl::{NixlAgent, NixlBackend, NixlRegistered};

use crate::partner::*;

/// More than the sockets can buffer.
const LARGE: usize = 32 << 20;

fn counted(agent: &NixlAgent) -> (Memory<impl Backend>, Faults) {
    let faults = Faults::new();
    let host = Faulty::new(HostBackend::new(), &faults);
    (Memory::new(NixlBackend::new(host, agent.clone())), faults)
}

#[test]
#[ignore = "needs the NIXL library on LD_LIBRARY_PATH only"]
fn a_missing_library_is_an_error_and_not_an_abort() {
    require_loopback();
    if is_child() {
        let error = NixlAgent::new("test").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        return println!("{error}");
    }
    let mut command = this_test_again();
    let output = command.env_remove("LD_LIBRARY_PATH").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("libnixl_capi.so"));
}

#[test]
#[ignore = "needs the NIXL library"]
fn bad_names_plugins_and_metadata_are_errors() {
    let agent = agent("test");
    let plugin = NixlAgent::with_plugins("other", &["ABSENT"]).unwrap_err();
    assert!(plugin.to_string().contains("ABSENT"), "{plugin}");
    for name in ["", "nul\0"] {
        assert_eq!(
            NixlAgent::new(name).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    for metadata in [&b""[..], b"not metadata"] {
        // SAFETY: these fail NIXL's check of the header, so no transport sees them.
        assert!(unsafe { agent.connect(metadata) }.is_err());
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn a_range_that_is_not_registered_is_refused_and_the_buffers_come_back() {
    let agent = agent("test");
    let Some(partner) = Partner::start(&agent, &[4096]) else {
        return;
    };
    let (pool, host) = (pool(&agent), Memory::new(HostBackend::new()));
    let good = partner.blocks[0];
    let at = |addr| NixlDescriptor { addr, ..good };
    for (ours, theirs, cause) in [
        (filled(&host, 7, 4096), good, "not registered with"),
        (filled(&pool, 7, 4096), at(4096), "not registered in"),
        (filled(&pool, 7, 4096), at(u64::MAX), "do not match"),
        (filled(&pool, 7, 4095), good, "do not match"),
    ] {
        let read = partner.peer.read(vec![(theirs, ours)], None);
        let failed = read.wait(PATIENCE).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::InvalidInput);
        assert!(failed.to_string().contains(cause), "{failed}");
        assert!(holds(&failed.into_buffers().unwrap()[0].1, 7));
    }
    let read = || {
        partner
            .peer
            .read(vec![(good, filled(&pool, 7, 4096))], None)
    };
    assert!(holds(&read().wait(PATIENCE).unwrap()[0].1, 0));
    partner.peer.disconnect().unwrap();
    assert!(read().wait(PATIENCE).unwrap_err().into_buffers().is_some());
}

#[test]
#[ignore = "needs the NIXL library"]
fn memory_cannot_be_registered_twice() {
    let agent = agent("test");
    let bytes = Arc::new(vec![0u8; 100]);
    let first = NixlRegistered::new(bytes.clone(), agent.clone()).unwrap();
    let failed = NixlRegistered::new(bytes.clone(), agent.clone()).unwrap_err();
    assert!(
        failed.to_string().contains("already registered"),
        "{failed}"
    );
    drop(first);
    NixlRegistered::new(bytes, agent).unwrap();
}

#[test]
#[ignore = "needs the NIXL library"]
fn a_peer_that_dies_in_mid_transfer_is_an_error_and_the_buffers_are_never_reused() {
    let agent = agent("test");
    let Some(mut partner) = Partner::start(&agent, &[LARGE, LARGE]) else {
        return;
    };
    let (memory, faults) = counted(&agent);
    let (peer, [first, second]) = (partner.peer.clone(), [0, 1].map(|at| partner.blocks[at]));
    let warm = peer.read(vec![(first, memory.alloc(LARGE).unwrap())], None);
    let pairs = warm.wait(PATIENCE).unwrap();

    partner.freeze();
    let read = peer.read(pairs, None);
    let write = peer.write(vec![(filled(&memory, 9, LARGE), second)], Some(b"done"));
    assert!(matches!(read.fence().poll(), Progress::Running));
    assert!(matches!(write.fence().poll(), Progress::Running));
    partner.kill();

    let (read, write) = (
        read.wait(PATIENCE).unwrap_err(),
        write.wait(PATIENCE).unwrap_err(),
    );
    for error in [read.error(), write.error()] {
        assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
    }
    assert!(read.into_buffers().is_none() && write.into_buffers().is_none());
    let later = peer.read(vec![(first, memory.alloc(LARGE).unwrap())], None);
    assert!(later.wait(PATIENCE).unwrap_err().into_buffers().is_some());
    assert_eq!(faults.held_bytes(), 2 * LARGE);

    // A new process may take the dead one's name.
    let successor = Partner::start(&agent, &[]).unwrap();
    let pairs = vec![(successor.blocks[1], memory.alloc(LARGE).unwrap())];
    assert!(holds(
        &successor.peer.read(pairs, None).wait(PATIENCE).unwrap()[0].1,
        1
    ));
    assert_eq!(faults.held_bytes(), 2 * LARGE);
}

#[test]
#[ignore = "needs the NIXL library"]
fn after_a_timeout_the_buffers_are_held_until_the_transfer_ends() {
    let agent = agent("test");
    let Some(partner) = Partner::start(&agent, &[LARGE]) else {
        return;
    };
    let (memory, faults) = counted(&agent);
    // Frozen before first contact, so that making the connection must not block either.
    partner.freeze();
    let pairs = vec![(partner.blocks[0], memory.alloc(LARGE).unwrap())];
    let read = partner.peer.read(pairs, None);
    let failed = read.wait(Duration::from_millis(200)).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::TimedOut);
    assert!(failed.into_buffers().is_none() && partner.peer.disconnect().is_err());
    assert_eq!(faults.held_bytes(), LARGE);

    partner.thaw();
    let began = Instant::now();
    while !faults.is_clean() {
        assert!(began.elapsed() < PATIENCE, "the buffer never came back");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn a_file_that_ends_early_is_an_error() {
    let agent = agent("test");
    let path = format!("{}/cut-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let file = NixlRegistered::new(DiskStorage::named(&path, 8192).unwrap(), agent.clone());
    fs::write(&path, [1; 4096]).unwrap();
    fs::remove_file(&path).unwrap();
    let read = agent.start_batch(vec![(file.unwrap(), filled(&pool(&agent), 1, 8192))]);
    assert_eq!(
        read.wait(PATIENCE).unwrap_err().error().kind(),
        ErrorKind::Device
    );
}

#[test]
#[ignore = "needs the NIXL library"]
fn g4_a_forked_child_drops_registered_memory_without_calling_nixl() {
    let agent = agent("test");
    let registered = |seed| NixlRegistered::new(pattern(seed, 5000), agent.clone()).unwrap();
    let pairs = vec![(registered(1), registered(2))];
    // SAFETY: the child only uses the allocator, which the C library makes safe, and the agent.
    let pid = unsafe { nix::libc::fork() };
    if pid == 0 {
        let refused = agent.start_batch(pairs).wait(PATIENCE).is_err();
        drop(agent);
        // SAFETY: it ends the process at once, without the harness.
        unsafe { nix::libc::_exit(i32::from(!refused)) };
    }
    let mut status = -1;
    // SAFETY: `status` is there to be written.
    unsafe { nix::libc::waitpid(pid, &raw mut status, 0) };
    assert_eq!(status, 0);
    assert!(holds(
        &agent.start_batch(pairs).wait(PATIENCE).unwrap()[0].1,
        1
    ));
}
