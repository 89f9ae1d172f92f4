//! Allocating and freeing through the C library, beside RMM.

use std::thread;

use anyhow::Result;

use crate::churn::{self, Sizes};
use crate::foreign::ForeignPool;
use crate::measure::{Row, Target};
use crate::{Report, allocators, device_pools, replay};

pub fn run(report: &mut Report) -> Result<()> {
    let Some(ours) = report.hetmem.clone() else {
        return Ok(());
    };
    // As for the other rows beside RMM, whose locks use no atomics until there has been a thread.
    thread::spawn(|| ()).join().expect("it does nothing");
    if let Some(rmm) = report.rmm.clone() {
        replay::add_rows(
            report,
            " through C",
            device_pools::RMM,
            Target::Speed(1.5),
            |trace| {
                let peer = ForeignPool::new(&rmm, trace.peak_live_bytes)?;
                trace.compare(&ForeignPool::new(&ours, 0)?, &peer)
            },
        )?;
    }
    replay::add_rows(
        report,
        " through C",
        "ours from Rust",
        Target::None,
        |trace| trace.compare(&ForeignPool::new(&ours, 0)?, &allocators::pool()?),
    )?;

    let (sizes, shared) = (Sizes::Uniform, ForeignPool::new(&ours, 0)?);
    let apart = [ForeignPool::new(&ours, 0)?, ForeignPool::new(&ours, 0)?];
    let rounds = churn::compare(sizes, &[&shared; 2], &apart)?;
    let work = format!("Churn through C, {sizes}, two threads");
    report.add(Row::new(
        &work,
        "ours with a pool each",
        "ns",
        Target::None,
        rounds,
    ));
    Ok(())
}
