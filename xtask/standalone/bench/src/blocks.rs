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
const ROUNDS: usize = 11;

/// An index that goes back on drop.
struct Index<'a>(&'a ArrayQueue<u32>, u32);

impl Drop for Index<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.push(self.1).expect("it came from this queue");
    }
}

/// Gives blocks. Both sides are inlined into the loops, as in the other benchmarks.
trait Source {
    fn take(&self) -> impl Sized;
}

impl Source for (TensorBlockPool, Label) {
    #[inline(always)]
    fn take(&self) -> impl Sized {
        self.0.alloc(self.1).expect("a block is free")
    }
}

impl Source for ArrayQueue<u32> {
    #[inline(always)]
    fn take(&self) -> impl Sized {
        Index(self, self.pop().expect("an index is free"))
    }
}

/// Keeps half of the pool live, and replaces the oldest block each time.
fn cycle(blocks: usize, source: &impl Source) -> Result<f64> {
    let mut live: Vec<_> = (0..blocks / 2).map(|_| source.take()).collect();
    Ok(time(PAIRS, || {
        for _ in 0..PAIRS / live.len() {
            live.iter_mut().for_each(|slot| *slot = source.take());
            black_box(&mut live);
        }
    }))
}

/// Takes every block, and returns them all in random order. Shuffling is not timed.
fn scatter(blocks: usize, source: &impl Source) -> Result<f64> {
    let (mut live, mut random) = (Vec::with_capacity(blocks), fastrand::Rng::with_seed(0));
    let pass = |_| {
        let taking = time(PAIRS, || live.extend((0..blocks).map(|_| source.take())));
        random.shuffle(&mut live);
        taking + time(PAIRS, || live.clear())
    };
    Ok((0..PAIRS / blocks).map(pass).sum())
}

pub fn run(report: &mut Report) -> Result<()> {
    let owner = Label::new("bench");
    for blocks in [1 << 10, 1 << 15, 1 << 20] {
        let pool = (
            TensorBlockPool::new(HostBackend::new(), 4096, blocks)?,
            owner,
        );
        let queue = ArrayQueue::new(blocks);
        (0..blocks as u32).for_each(|index| drop(Index(&queue, index)));
        let in_turn = alternate(ROUNDS, || cycle(blocks, &pool), || cycle(blocks, &queue))?;
        let at_random = alternate(
            ROUNDS,
            || scatter(blocks, &pool),
            || scatter(blocks, &queue),
        )?;
        for (order, rounds) in [("in turn", in_turn), ("at random", at_random)] {
            report.add(Row::new(
                &format!("Block pool of {blocks}, {order}"),
                "ArrayQueue",
                "ns",
                Target::Cost(2.0),
                rounds,
            ));
        }
    }
    Ok(())
}
