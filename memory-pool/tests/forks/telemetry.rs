//! Budgets, trackers and discovery.

use std::fs;

use memory_core::prelude::*;
use memory_core::{Label, Result};
use memory_host::HeapBackend;
use memory_pool::Pool;
use memory_telemetry::{
    Budget, Inventory, MemoryBudget, MemoryResource, PressureWatcher, Tracker, Usage,
};

use crate::busy_parent::{assert_refused, fork_during};
use crate::executor::start;
use crate::{KIB, MIB, assert_own_copy, host, marked};

pub(crate) fn budget() -> Result<()> {
    // With a stated capacity, so that a busy machine cannot be what refuses a request.
    let resource = MemoryResource::host().with_capacity(u64::MAX, None);
    let new_budget = || Budget::new(&resource, MemoryBudget::Bytes(8 << 20));
    let budget = new_budget()?;
    let memory = Memory::new(budget.wrap("blocks", host()));
    let inherited = (
        marked(memory.alloc(MIB)?)?,
        budget.lease("lease", 1 << 20)?,
        // A machine may have nothing to watch.
        PressureWatcher::builder(&budget).start().ok(),
    );
    let work = || {
        let nested = budget.nested("query", MemoryBudget::Auto);
        (0..10).try_for_each(|_| nested.lease("busy", 1).map(drop))?;
        new_budget().map(drop)
    };
    let _kept = fork_during(work, inherited, |(mut block, lease, _watcher)| {
        assert_own_copy(&mut block)?;
        assert_refused(memory.alloc(1));
        assert_refused(Pool::new(memory.clone()).and_then(|it| Memory::new(it).alloc(1)));
        assert_refused(budget.lease("child", 1));
        assert_refused(start(budget.lease_async("child", 1)).finish());
        assert_refused(budget.nested("child", MemoryBudget::Auto).lease("child", 1));
        assert_refused(Memory::new(budget.wrap("child", host())).alloc(1));
        assert_refused(budget.refresh());
        assert_refused(PressureWatcher::builder(&budget).start());
        assert_refused(lease.grow(1));
        assert_refused(start(lease.grow_async(1)).finish());
        lease.overdraw(2);
        lease.shrink(1);
        let figures = [lease.bytes(), budget.held_bytes(), budget.available_bytes()];
        assert_eq!(figures, [0; 3], "{lease:?}");
        assert_eq!(budget.reclaim(1, Deadline::NEVER), 0);
        assert_eq!(budget.holders(), []);
        assert_eq!(budget.resource().id, "host");
        new_budget()?.lease("child", 8 << 20).map(drop)
    });
    assert_eq!(budget.held_bytes(), 2 << 20);
    Ok(())
}

pub(crate) fn tracker() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.csv");
    let labels: Vec<_> = (0..200).map(|n| Label::new(&format!("use {n}"))).collect();
    for tracker in [
        Tracker::new(HeapBackend::new()),
        Tracker::builder(HeapBackend::new())
            .record_to(&trace)
            .build()?,
    ] {
        let memory = Memory::new(tracker);
        let alloc = |label: &Label| memory.alloc_with(Request::new(KIB).with_label(*label));
        let work = || {
            let _blocks = labels.iter().map(alloc).collect::<Result<Vec<_>>>()?;
            assert!(memory.snapshot().usage.total_bytes > 0);
            Ok(())
        };
        let block = marked(alloc(&Label::new("inherited"))?)?;
        let _kept = fork_during(work, block, |mut block| {
            assert_own_copy(&mut block)?;
            assert_refused(block.resize(MIB));
            drop(block);
            assert_refused(memory.alloc(1));
            assert_refused(memory.flush());
            let usages = [memory.usage(), memory.usage_of(labels[199])];
            assert_eq!(usages, [Usage::default(); 2], "{memory:?}");
            assert_eq!(memory.leak_report(), None);
            let own = Memory::new(Tracker::new(host()));
            assert_eq!(
                (own.alloc(KIB)?.size(), own.usage().live_bytes),
                (KIB, 1024)
            );
            Ok(())
        });
        assert_eq!(memory.usage().live_bytes, 1024);
    }
    // Its allocation and its free, in the parent.
    let rows = fs::read_to_string(trace).unwrap();
    assert_eq!(rows.matches("inherited").count(), 2);
    Ok(())
}

pub(crate) fn backtraces() -> Result<()> {
    let work = || {
        let tracker = Tracker::builder(HeapBackend::new()).backtraces().build()?;
        let memory = Memory::new(tracker);
        (0..10).try_for_each(|_| memory.alloc(KIB).map(drop))
    };
    fork_during(work, (), |()| work());
    Ok(())
}

pub(crate) fn discovery() -> Result<()> {
    let work = || MemoryResource::host().refresh();
    let total = MemoryResource::host().total_bytes;
    fork_during(work, MemoryResource::host(), |mut resource| {
        resource.refresh()?;
        let found = Inventory::discover();
        assert_eq!([resource.total_bytes, found.host().total_bytes], [total; 2]);
        Ok(())
    });
    Ok(())
}
