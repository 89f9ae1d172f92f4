//! Taking and returning equal blocks.

use std::hint::black_box;

use anyhow::Result;
use crossbeam_queue::ArrayQueue;
use memory_core::Label;
use memory_host::HostBackend;
use memory_pool::TensorBlockPool;

use crate::Report;
use crate::measure::{Row, Target, alternate, time};

const PAIRS: usize = 1 << 21;

/// An index that goes back on drop.
struct Index<'a>(&'a ArrayQueue<u32>, u32);

impl Drop for Index<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.push(self.1).expect("it came from this queue");
    }
}

/// Keeps half of the pool live, and replaces the oldest block each time.
fn cycle<H>(blocks: usize, take: impl Fn() -> H) -> Result<f64> {
    let mut live: Vec<H> = (0..blocks / 2).map(|_| take()).collect();
    Ok(time(PAIRS, || {
        for _ in 0..PAIRS / live.len() {
            live.iter_mut().for_each(|slot| *slot = take());
            black_box(&mut live);
        }
    }))
}

pub fn run(report: &mut Report) -> Result<()> {
    let owner = Label::new("bench");
    for blocks in [1 << 10, 1 << 15, 1 << 20] {
        let pool = TensorBlockPool::new(HostBackend::new(), 4096, blocks)?;
        let queue = ArrayQueue::new(blocks);
        (0..blocks as u32).for_each(|index| drop(Index(&queue, index)));
        let rounds = alternate(
            11,
            || cycle(blocks, || pool.alloc(owner).expect("half is free")),
            || cycle(blocks, || Index(&queue, queue.pop().expect("half is free"))),
        )?;
        report.add(Row::new(
            &format!("Block pool of {blocks}"),
            "ArrayQueue",
            "ns",
            Target::Cost(2.0),
            rounds,
        ));
    }
    Ok(())
}
