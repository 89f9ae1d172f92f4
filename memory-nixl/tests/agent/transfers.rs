//! Transfers that succeed.

use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::Duration;

use memory_core::{Fence, Progress, Queue, Signal, conformance};
use memory_disk::{DiskBackend, DiskStorage};
use memory_host::HostBackend;
use memory_nixl::prelude::*;
use memory_nixl::{NixlAgent, NixlBackend, NixlRegistered};
use pollster::block_on;

use crate::partner::*;

const FOLDER: &str = env!("CARGO_TARGET_TMPDIR");

fn answer(agent: &NixlAgent) -> String {
    String::from_utf8(agent.wait_for_notification(PATIENCE).unwrap().message).unwrap()
}

#[test]
#[ignore = "needs the NIXL library"]
fn pool_blocks_go_both_ways_between_two_processes() {
    const SIZES: [usize; 4] = [1, 4097, 64 << 10, 5 << 20];
    let agent = agent("test");
    let Some(partner) = Partner::start(&agent, &SIZES) else {
        return;
    };
    let (pool, peer) = (pool(&agent), &partner.peer);
    let theirs = || partner.blocks.iter().copied();

    let ours = SIZES.map(|size| filled(&pool, 99, size));
    let read = peer.read(theirs().zip(ours).collect(), None);
    for (seed, (_, block)) in read.wait(PATIENCE).unwrap().iter().enumerate() {
        assert!(holds(block, seed));
    }

    peer.notify(&[3, 50]).unwrap();
    assert_eq!(answer(&agent), "false");
    let ours = SIZES.map(|size| filled(&pool, 50, size).freeze());
    // Nothing polls the operation: its notification must go out all the same, after the bytes.
    let write = peer.write(ours.into_iter().zip(theirs()).collect(), Some(&[3, 50]));
    assert_eq!(answer(&agent), "true");
    write.wait(PATIENCE).unwrap();
    for index in 0..3 {
        peer.notify(&[index, 50]).unwrap();
        assert_eq!(answer(&agent), "true");
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn transfers_and_notifications_can_be_awaited() {
    let agent = agent("test");
    let Some(partner) = Partner::start(&agent, &[1 << 20]) else {
        return;
    };
    let early = agent.wait_for_notification(Duration::from_millis(5));
    assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
    let mut abandoned = Box::pin(agent.notification());
    let mut context = Context::from_waker(Waker::noop());
    assert!(abandoned.as_mut().poll(&mut context).is_pending());

    let pairs = vec![(filled(&pool(&agent), 8, 1 << 20), partner.blocks[0])];
    block_on(partner.peer.write(pairs, Some(&[0, 8]))).unwrap();
    drop(abandoned);
    let reply = block_on(agent.notification()).unwrap();
    assert_eq!((&*reply.peer, &*reply.message), ("partner", &b"true"[..]));

    let nothing = partner.peer.write::<Block>(Vec::new(), Some(b""));
    block_on(nothing).unwrap();
    assert_eq!(block_on(agent.notification()).unwrap().message, b"false");
}

#[test]
#[ignore = "needs the NIXL library"]
fn blocks_go_to_a_file_and_back() {
    const SIZE: usize = 256 << 10;
    let agent = agent("test");
    let pool = pool(&agent);
    let disk = Memory::new(NixlBackend::new(
        DiskBackend::new(FOLDER).unwrap(),
        agent.clone(),
    ));
    let pair = |seed| (filled(&pool, seed, SIZE), disk.alloc(SIZE).unwrap());
    let written = agent.start_batch((0..8).map(pair).collect()).wait(PATIENCE);
    let back = |(_, stored)| (stored, filled(&pool, 99, SIZE));
    let read = agent.start_batch(written.unwrap().into_iter().map(back).collect());
    for (seed, (stored, block)) in read.wait(PATIENCE).unwrap().iter().enumerate() {
        assert!(holds(stored, seed) && holds(block, seed));
    }

    let file = NixlRegistered::new(DiskStorage::scratch(FOLDER, SIZE).unwrap(), agent.clone());
    let whole = agent.start_batch(vec![(filled(&pool, 5, SIZE), file.unwrap())]);
    let (_, file) = whole.wait(PATIENCE).unwrap().remove(0);
    assert!(holds(&file.into_inner().unwrap(), 5));
}

#[test]
#[ignore = "needs the NIXL library"]
fn the_wrapper_conforms_on_an_agent_that_the_application_made() {
    require_loopback();
    let theirs = nixl_sys::Agent::new("application").unwrap();
    let (_, defaults) = theirs.get_plugin_params("UCX").unwrap();
    theirs.create_backend("UCX", &defaults).unwrap();
    // SAFETY: its metadata goes to no peer.
    let agent = unsafe { NixlAgent::adopt(theirs.clone()) };
    conformance::check(NixlBackend::new(HostBackend::new(), agent.clone())).unwrap();

    let bare = theirs.get_local_md().unwrap().len();
    let pool = pool(&agent);
    let pairs = vec![(filled(&pool, 1, 5000), filled(&pool, 2, 5000))];
    assert!(theirs.get_local_md().unwrap().len() > bare);
    assert!(holds(
        &agent.start_batch(pairs).wait(PATIENCE).unwrap()[0].1,
        1
    ));
}

#[test]
#[ignore = "needs the NIXL library"]
fn a_copy_within_memory_is_never_given_to_the_file_plugin() {
    require_loopback();
    // NIXL tries plugins in the order of their addresses, so vary that.
    for plugins in [["UCX", "POSIX"], ["POSIX", "UCX"]].repeat(3) {
        let agent = NixlAgent::with_plugins("test", &plugins).unwrap();
        let pool = pool(&agent);
        let copy = agent.start_batch(vec![(filled(&pool, 1, 5000), filled(&pool, 2, 5000))]);
        assert!(holds(&copy.wait(PATIENCE).unwrap()[0].1, 1));
    }
}

#[derive(Debug)]
pub(crate) struct Kernel(pub(crate) Mutex<Progress>);

// SAFETY: it stands for no work, and the test changes it once.
unsafe impl Signal for Kernel {
    fn poll(&self) -> Progress {
        self.0.lock().unwrap().clone()
    }
}

#[derive(Debug)]
pub(crate) struct Behind(pub(crate) Fence);

// SAFETY: nothing is ever queued but the work behind the one fence.
unsafe impl Queue for Behind {
    fn record(&self) -> Result<Fence, Error> {
        Ok(self.0.clone())
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn a_transfer_waits_for_the_streams_that_use_its_memory() {
    let agent = agent("test");
    let pool = pool(&agent);
    let kernel = Arc::new(Kernel(Mutex::new(Progress::Running)));
    let (src, dst) = (filled(&pool, 1, 5000), filled(&pool, 2, 5000));
    let stream = Stream::new(Behind(Fence::new(kernel.clone())));
    src.use_on(&stream).unwrap();
    let transfer = agent.start_batch(vec![(src, dst)]);
    let early = transfer.fence().wait(Duration::from_millis(100));
    *kernel.0.lock().unwrap() = Progress::Done;
    assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(holds(&transfer.wait(PATIENCE).unwrap()[0].1, 1));
}
