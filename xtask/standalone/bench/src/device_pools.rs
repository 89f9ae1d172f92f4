//! Our pool on a stream, beside RMM's and UMF's.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};
use memory_core::Stream;

use crate::allocators::{Contestant, on_stream};
use crate::churn::{self, Sizes};
use crate::foreign::ForeignPool;
use crate::measure::{Round, Row, Target};
use crate::replay::{self, Trace};
use crate::{Report, device};

pub const RMM: &str = "RMM's pool, sized in advance";
const UMF: &str = "UMF's disjoint pool";

pub fn run(report: &mut Report) -> Result<()> {
    // A GPU driver starts threads, and until there has been one glibc's locks use no atomics.
    thread::spawn(|| ()).join().expect("it does nothing");
    let streams = [device::stream(), device::stream()];
    let peers = [
        (RMM, report.rmm.clone(), Target::Speed(2.0)),
        (UMF, report.umf.clone(), Target::None),
    ];
    for (name, library, target) in peers {
        if let Some(library) = library {
            replay::add_rows(report, " on a stream", name, target, |trace| {
                compare(trace, &streams[0], &library)
            })?;
        }
    }
    // Small blocks are what UMF's pool is made for, whereas RMM's users put bins in front of theirs.
    if let Some(library) = report.umf.clone() {
        let (sizes, peer) = (Sizes::Uniform, ForeignPool::new(&library, 0)?);
        let rounds = churn::compare(sizes, &[on_stream(&device::pool()?, &streams[0])], &[&peer])?;
        let work = format!("Churn on a stream, {sizes}, one thread");
        report.add(Row::new(&work, UMF, "ns", Target::None, rounds));
    }
    Ok(())
}

fn compare(trace: &Trace, stream: &Stream, library: &Path) -> Result<Vec<Round>> {
    let peer = ForeignPool::new(library, trace.peak_live_bytes)?;
    require_no_overlap(trace, &peer)?;
    trace.compare(&on_stream(&device::pool()?, stream), &peer)
}

/// No byte is touched, so nothing else would show that a peer is set up wrongly.
fn require_no_overlap(trace: &Trace, peer: &ForeignPool) -> Result<()> {
    let mut slots: Vec<_> = (0..trace.slots).map(|_| None).collect();
    let mut ends = BTreeMap::new();
    for &(slot, size) in &trace.steps {
        if let Some(size) = size {
            let new = slots[slot].insert(peer.take(size)).addresses();
            let below = ends.range(..new.end).next_back();
            ensure!(
                below.is_none_or(|(_, &end)| end <= new.start),
                "a peer's blocks overlap on {}",
                trace.name
            );
            ends.insert(new.start, new.end);
        } else if let Some(block) = slots[slot].take() {
            ends.remove(&block.addresses().start);
        }
    }
    Ok(())
}
