//! Copying warm host memory.

use std::cell::RefCell;
use std::hint::black_box;

use anyhow::Result;
use memory_core::internal::ByteSize;
use memory_core::prelude::*;
use memory_host::HostBackend;

use crate::Report;
use crate::measure::{Row, Target, alternate, time};

const LARGEST: usize = 256 << 20;

pub fn run(report: &mut Report) -> Result<()> {
    let host = Memory::new(HostBackend::new());
    for size in (12..=LARGEST.ilog2())
        .step_by(2)
        .map(|power| 1usize << power)
    {
        // Both copy between the same two blocks.
        let (mut src, dst) = (host.alloc(size)?, RefCell::new(host.alloc(size)?));
        src.fill_bytes(1)?;
        let repeats = (LARGEST / 2 / size).max(2);
        let ours = || {
            let dst = &mut *dst.borrow_mut();
            Ok(time(repeats, || {
                (0..repeats).for_each(|_| copy(black_box(&src), black_box(&mut *dst)).unwrap())
            }))
        };
        let peer = || {
            let mut dst = dst.borrow_mut();
            let (src, dst) = (src.as_bytes()?, dst.as_bytes_mut()?);
            Ok(time(repeats, || {
                (0..repeats).for_each(|_| black_box(&mut *dst).copy_from_slice(black_box(src)))
            }))
        };
        let (unit, scale) = if size < 1 << 20 {
            ("ns", 1.0)
        } else {
            ("µs", 1e-3)
        };
        let rounds = alternate(21, ours, peer)?
            .into_iter()
            .map(|(ours, peer)| (ours * scale, peer * scale));
        let target = if size == LARGEST {
            Target::Speed(1.3)
        } else {
            Target::Cost(1.1)
        };
        report.add(Row::new(
            &format!("Copy of {}", ByteSize(size)),
            "copy_from_slice",
            unit,
            target,
            rounds.collect(),
        ));
    }
    Ok(())
}
