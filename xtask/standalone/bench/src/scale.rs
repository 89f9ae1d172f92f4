//! Ten times the live blocks: the time for an operation, and the bookkeeping.

use std::ops::Range;

use anyhow::Result;
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{Pool, TieredBuffer, Tiers};

use crate::allocators::{self, Contestant};
use crate::measure::{Row, Target, alternate, time};
use crate::{Report, device, heap};

const ROUNDS: usize = 11;

struct Crowd {
    pool: Memory<Pool>,
    live: Vec<Block>,
    sizes: Range<usize>,
    random: fastrand::Rng,
}

impl Crowd {
    /// `count` live blocks that have been churned for a while, and the heap bytes that the pool
    /// keeps for each.
    fn new(count: usize, sizes: Range<usize>) -> Result<(Self, f64)> {
        let live = Vec::with_capacity(count);
        let before = heap::live_bytes();
        let mut crowd = Self {
            pool: allocators::pool()?,
            live,
            sizes,
            random: fastrand::Rng::with_seed(0),
        };
        for _ in 0..count {
            crowd
                .live
                .push(crowd.pool.take(crowd.random.usize(crowd.sizes.clone())));
        }
        crowd.replace(3 * count)?;
        Ok((crowd, (heap::live_bytes() - before) as f64 / count as f64))
    }

    fn replace(&mut self, pairs: usize) -> Result<f64> {
        Ok(time(pairs, || {
            for _ in 0..pairs {
                let slot = self.random.usize(..self.live.len());
                self.live[slot] = self.pool.take(self.random.usize(self.sizes.clone()));
            }
        }))
    }
}

/// A pool of 2 MiB pages with `count` gaps that are all too small for a [miss](Gaps::miss).
struct Gaps {
    pool: Memory<Pool>,
    stream: Stream,
    _live: Vec<Block>,
}

impl Gaps {
    fn new(count: usize) -> Result<Self> {
        let builder = Pool::builder(device::StubDevice::new()).idle_threshold(0);
        let (pool, stream) = (Memory::new(builder.build()?), device::stream());
        let request = Request::new(3 << 20).on_stream(&stream);
        let blocks: Result<Vec<_>, _> = (0..2 * count).map(|_| pool.alloc_with(request)).collect();
        let _live = blocks?.into_iter().step_by(2).collect();
        pool.trim();
        Ok(Self {
            pool,
            stream,
            _live,
        })
    }

    /// Nanoseconds to get new pages for a block, and to give them back when it is freed.
    fn miss(&self) -> Result<f64> {
        let request = Request::new(8 << 20).on_stream(&self.stream);
        let pair = |_| drop(self.pool.alloc_with(request).expect("there is no limit"));
        Ok(time(500, || (0..500).for_each(pair)))
    }
}

/// `count` buffers of 4 KiB, a quarter of which fit the upper of two host tiers, and the heap
/// bytes for each, its handle included.
fn tiered(count: usize) -> Result<(Vec<TieredBuffer>, f64)> {
    let before = heap::live_bytes();
    let tiers = Tiers::builder()
        .tier(HostBackend::new(), count * 1024)
        .tier(HostBackend::new(), count * 8192)
        .build()?;
    let mut buffers = Vec::with_capacity(count);
    for _ in 0..count {
        let mut pin = tiers.alloc(4096)?;
        pin.fill_bytes(1)?;
        buffers.push(pin.unpin());
    }
    pin_at_random(&buffers, count)?;
    tiers.settle(Deadline::NEVER)?;
    Ok((buffers, (heap::live_bytes() - before) as f64 / count as f64))
}

fn pin_at_random(buffers: &[TieredBuffer], pins: usize) -> Result<f64> {
    let pin = |_| {
        drop(
            buffers[fastrand::usize(..buffers.len())]
                .read()
                .expect("there is room"),
        )
    };
    Ok(time(pins, || (0..pins).for_each(pin)))
}

pub fn run(report: &mut Report) -> Result<()> {
    let (few, many) = (Gaps::new(2_000)?, Gaps::new(20_000)?);
    let rounds = alternate(ROUNDS, || many.miss(), || few.miss())?;
    let work = "Growing and shrinking among 20,000 gaps";
    report.add(Row::new(work, "2,000", "ns", Target::Cost(2.0), rounds));
    drop((few, many));

    for (sizes, name) in [(256..64 << 10, "small"), (65 << 10..256 << 10, "large")] {
        let ((mut few, _), (mut many, bytes)) = (
            Crowd::new(100_000, sizes.clone())?,
            Crowd::new(1_000_000, sizes)?,
        );
        let rounds = alternate(ROUNDS, || many.replace(500_000), || few.replace(500_000))?;
        report.add(Row::new(
            &format!("1,000,000 live {name} blocks"),
            "100,000",
            "ns",
            Target::Cost(2.0),
            rounds,
        ));
        report.note(format!(
            "Bookkeeping is {bytes:.0} B for each {name} pool block (target: at most 64)."
        ));
    }
    let ((few, _), (many, bytes)) = (tiered(20_000)?, tiered(200_000)?);
    let rounds = alternate(
        ROUNDS,
        || pin_at_random(&many, 50_000),
        || pin_at_random(&few, 50_000),
    )?;
    report.add(Row::new(
        "200,000 tiered buffers",
        "20,000",
        "ns",
        Target::Cost(2.0),
        rounds,
    ));
    report.note(format!(
        "Bookkeeping is {bytes:.0} B for each tiered buffer (target: at most 320)."
    ));
    Ok(())
}
