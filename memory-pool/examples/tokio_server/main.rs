//! One tokio thread serves 1,000 concurrent requests from tiers, through a slow disk and a busy
//! stream, while a third of the clients hang up.
//!
//! Run it with `cargo run -p memory-pool --example tokio_server`.

mod busy_stream;
mod slow_disk;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use memory_core::prelude::*;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{PinOptions, Retention, TieredBuffer, Tiers};
use tokio::task::JoinSet;
use tokio::time::timeout;

use busy_stream::BusyStream;
use slow_disk::SlowDisk;

const PAGE: usize = 64 << 10;
const PAGES: usize = 250;
const REQUESTS: usize = 1000;
const ANY_TIME: PinOptions = PinOptions::new();

struct Server {
    tiers: Tiers,
    /// Every byte of a page is its number.
    pages: Vec<TieredBuffer>,
    stream: Stream,
}

impl Server {
    async fn start() -> Result<Self, Error> {
        let (disk, latency) = (
            DiskBackend::new(std::env::temp_dir())?,
            Duration::from_millis(5),
        );
        let tiers = Tiers::builder()
            .tier(HostBackend::new(), 4 << 20)
            .tier(SlowDisk { disk, latency }, 256 << 20)
            .build()?;
        let mut pages = Vec::new();
        for number in 0..PAGES {
            let mut page = tiers.alloc_async(PAGE, Retention::Kept, ANY_TIME).await?;
            page.fill_bytes(number as u8)?;
            pages.push(page.unpin());
        }
        let stream = Stream::new(BusyStream(Duration::from_millis(10)));
        Ok(Self {
            tiers,
            pages,
            stream,
        })
    }

    /// Joins two pages in a new buffer, and hands that to a kernel on the stream.
    async fn serve(&self, wanted: [usize; 2]) -> Result<(), Error> {
        let mut joined = Vec::new();
        let pages = wanted.map(|number| &self.pages[number]);
        for (page, number) in self
            .tiers
            .read_all_async(pages, ANY_TIME)
            .await?
            .iter()
            .zip(wanted)
        {
            assert_eq!(page.as_bytes()?[PAGE - 1], number as u8);
            joined.extend_from_slice(page.as_bytes()?);
        }
        let mut input = self
            .tiers
            .alloc_async(2 * PAGE, Retention::Kept, ANY_TIME)
            .await?;
        input.write_at(0, &joined)?;
        // The buffer can be dropped at once. Its memory is reused only after the stream's work.
        input.use_on(&self.stream)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (server, random) = (Arc::new(Server::start().await?), RandomState::new());
    let (mut requests, start) = (JoinSet::new(), Instant::now());
    for request in 0..REQUESTS {
        let [first, second, patience] = [0, 1, 2].map(|it| random.hash_one((request, it)) as usize);
        let (server, wanted) = (Arc::clone(&server), [first % PAGES, second % PAGES]);
        let patience = match patience % 3 {
            0 => Duration::from_millis(patience as u64 % 200),
            _ => Duration::MAX,
        };
        // A timeout drops the future, wherever it is waiting.
        requests.spawn(async move { timeout(patience, server.serve(wanted)).await.ok() });
    }
    let answers = requests.join_all().await.into_iter().flatten();
    let served = answers.collect::<Result<Vec<()>, _>>()?.len();
    let (cancelled, time) = (REQUESTS - served, start.elapsed());
    println!("{served} requests served and {cancelled} cancelled in {time:.1?}");

    let Server { tiers, pages, .. } = Arc::into_inner(server).expect("every request has ended");
    drop(pages);
    tiers.settle_async().await?;
    for tier in tiers.stats() {
        println!(
            "{}: {} hits, {} bytes still used",
            tier.name, tier.hits, tier.used_bytes
        );
        assert_eq!(tier.used_bytes, 0);
    }
    Ok(())
}
