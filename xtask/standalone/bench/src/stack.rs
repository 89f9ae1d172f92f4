//! What a budget beneath the pool and labelled counters above it cost.

use anyhow::Result;
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Pool;
use memory_telemetry::{Budget, MemoryBudget, MemoryResource, Tracker};

use crate::Report;
use crate::allocators::{self, Contestant};
use crate::churn::{ROUNDS, Sizes, churn};
use crate::measure::{Row, Target, alternate};

/// Spreads its requests over four labels.
struct Labelled<B>(Memory<B>, [Label; 4]);

impl<B: Backend> Contestant for Labelled<B> {
    type Handle<'a> = Block;

    #[inline(always)]
    fn take(&self, size: usize) -> Block {
        self.0
            .alloc_with(Request::new(size).with_label(self.1[size % 4]))
            .expect("the budget has room")
    }
}

pub fn run(report: &mut Report) -> Result<()> {
    let labels = ["weights", "activations", "kv", "scratch"].map(Label::new);
    for (threads, how) in [(1, "one thread"), (2, "two threads")] {
        let budget = Budget::new(&MemoryResource::host(), MemoryBudget::Auto)?;
        let pool = Pool::new(budget.wrap("pool", HostBackend::new()))?;
        let stack = Labelled(Memory::new(Tracker::new(pool)), labels);
        let bare = Labelled(allocators::pool()?, labels);
        let rounds = alternate(
            ROUNDS,
            || churn(&stack, Sizes::Uniform, threads),
            || churn(&bare, Sizes::Uniform, threads),
        )?;
        report.add(Row::new(
            &format!("Budget, pool and tracker, {how}"),
            "the bare pool",
            "ns",
            Target::Cost(1.25),
            rounds,
        ));
    }
    Ok(())
}
