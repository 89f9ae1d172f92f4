//! Metadata that is sent again, after its agent has freed memory and registered other memory.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use memory_core::{Fence, NixlDescriptor, Progress};
use memory_host::HostBackend;
use memory_nixl::prelude::*;
use memory_nixl::{NixlAgent, NixlRegistered, Peer};

use crate::partner::*;
use crate::transfers::{Behind, Kernel};

const PAGE: usize = 4096;

/// An agent that registers different parts of one block, as an allocator that reuses addresses does.
struct Owner {
    agent: NixlAgent,
    memory: memory_core::SharedBlock,
}

impl Owner {
    fn new() -> Self {
        let memory = filled(&Memory::new(HostBackend::new()), 0, 16 * PAGE).freeze();
        Self {
            agent: agent("owner"),
            memory,
        }
    }

    fn register(&self, page: usize, pages: usize) -> NixlRegistered<memory_core::SharedBlock> {
        let part = self.memory.slice(page * PAGE, pages * PAGE).unwrap();
        NixlRegistered::new(part, self.agent.clone()).unwrap()
    }

    fn introduce(&self, to: &NixlAgent) -> Peer {
        // SAFETY: the other agent only reads, ranges that are registered and that nothing writes.
        unsafe { to.connect(&self.agent.metadata().unwrap()) }.unwrap()
    }

    /// Whether `block` has the bytes of `range`.
    fn has_given(&self, (range, block): &(NixlDescriptor, Block)) -> bool {
        let mut found = vec![0; range.size];
        block.read_at(0, &mut found).unwrap();
        found
            == self.memory.as_bytes().unwrap()[range.addr as usize - self.memory.addr()..]
                [..range.size]
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn metadata_can_be_sent_again_after_addresses_have_been_reused() {
    let (owner, agent) = (Owner::new(), agent("test"));
    let pool = pool(&agent);
    for (page, pages) in [(4, 2), (6, 1), (2, 12), (2, 12), (5, 1), (0, 16), (4, 4)] {
        let registered = owner.register(page, pages);
        let (peer, range) = (
            owner.introduce(&agent),
            registered.nixl_descriptor().unwrap(),
        );
        let last_page = NixlDescriptor {
            addr: range.addr + (range.size - PAGE) as u64,
            size: PAGE,
            ..range
        };
        let read = peer.read(vec![(last_page, filled(&pool, 9, PAGE))], Some(b"taken"));
        assert!(owner.has_given(&read.wait(PATIENCE).unwrap()[0]));
        // It is still on its way when the next round replaces the metadata.
        peer.notify(b"next").unwrap();
    }
    for expected in [&b"taken"[..], b"next"].repeat(7) {
        let notification = owner.agent.wait_for_notification(PATIENCE).unwrap();
        assert_eq!(notification.message, expected);
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn a_running_transfer_delays_metadata_that_replaces_and_not_metadata_that_adds() {
    let (owner, agent) = (Owner::new(), agent("test"));
    let pool = pool(&agent);
    let pair = |registered: &NixlRegistered<_>| {
        let range = registered.nixl_descriptor().unwrap();
        vec![(range, filled(&pool, 9, range.size))]
    };
    let kept = owner.register(0, 1);
    let peer = owner.introduce(&agent);
    let (kernel, slow) = (Arc::new(Kernel(Mutex::new(Progress::Running))), pair(&kept));
    let stream = Stream::new(Behind(Fence::new(kernel.clone())));
    slow[0].1.use_on(&stream).unwrap();
    let slow = peer.read(slow, None);

    let added = owner.register(4, 1);
    let read = owner
        .introduce(&agent)
        .read(pair(&added), None)
        .wait(PATIENCE);
    drop(added);
    let reused = owner.register(2, 8);
    let delayed = owner.introduce(&agent).read(pair(&reused), None);
    let early = delayed.fence().wait(Duration::from_millis(100));
    *kernel.0.lock().unwrap() = Progress::Done;
    assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
    for read in [read, slow.wait(PATIENCE), delayed.wait(PATIENCE)] {
        assert!(owner.has_given(&read.unwrap()[0]));
    }
}

#[test]
#[ignore = "needs the NIXL library"]
fn replacing_metadata_leaves_transfers_in_the_other_direction_running() {
    const SIZE: usize = 32 << 20;
    let (owner, agent) = (Owner::new(), agent("test"));
    let (ours, theirs) = (
        filled(&pool(&agent), 3, SIZE),
        filled(&pool(&owner.agent), 9, SIZE),
    );
    // SAFETY: the owner only reads one block, which nothing writes and which outlives the reads.
    let back = unsafe { owner.agent.connect(&agent.metadata().unwrap()) }.unwrap();
    let mut pairs = vec![(ours.nixl_descriptor().unwrap(), theirs)];
    for pages in 1..8 {
        let reading = back.read(pairs, Some(b"taken"));
        let registered = owner.register(0, pages);
        let range = registered.nixl_descriptor().unwrap();
        let peer = owner.introduce(&agent);
        let read = peer.read(vec![(range, filled(&pool(&agent), 9, range.size))], None);
        assert!(owner.has_given(&read.wait(PATIENCE).unwrap()[0]));
        pairs = reading.wait(PATIENCE).unwrap();
        assert_eq!(
            agent.wait_for_notification(PATIENCE).unwrap().message,
            b"taken"
        );
    }
    assert!(holds(&pairs[0].1, 3));
}
