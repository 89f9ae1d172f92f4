//! What a `tracing` subscriber is told, and one that panics.
#![allow(unsafe_code)]

use std::fmt::{Debug, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_core::{Access, Allocation, BackendInfo, StorageKind};
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::{Growth, Pool, TensorBlockPool};
use memory_telemetry::{Budget, MemoryBudget, MemoryResource};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::{MIB, budget};

struct OnEvent<F>(F);

impl<F: Fn(&Event<'_>) + 'static> Subscriber for OnEvent<F> {
    fn event(&self, event: &Event<'_>) {
        (self.0)(event);
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn with_subscriber(on_event: impl Fn(&Event<'_>) + Send + Sync + 'static, work: impl FnOnce()) {
    // With only one subscriber, `tracing` lets the first thread at a call site decide for all.
    let _second = tracing::Dispatch::new(OnEvent(|_: &Event<'_>| {}));
    tracing::subscriber::with_default(OnEvent(on_event), work);
}

#[test]
fn a_subscriber_that_panics_loses_no_memory() {
    for growth in [Growth::Pages, Growth::Chunks] {
        let (budget, faults) = (budget(4 * MIB), Faults::new());
        let upstream = || budget.wrap("holder", Faulty::new(HostBackend::new(), &faults));
        let pool = Pool::builder(upstream())
            .growth(growth)
            .idle_threshold(3 * MIB);
        let pool = Memory::new(pool.build().unwrap());
        let blocks = TensorBlockPool::builder(upstream(), MIB).build().unwrap();
        let panics = Arc::new(Mutex::new(0));
        let counted = panics.clone();
        let panic = move |_: &Event<'_>| {
            *counted.lock().unwrap() += 1;
            panic!("a subscriber's bug");
        };
        with_subscriber(panic, || {
            for size in [2, 4, 5] {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(pool.alloc(size * MIB))));
                let _ = catch_unwind(AssertUnwindSafe(|| drop(blocks.alloc_many("many", size))));
            }
        });
        assert!(*panics.lock().unwrap() >= 6);
        assert_eq!(
            (pool.stats().live_bytes, blocks.stats().allocated_blocks),
            (0, 0)
        );
        drop((pool, blocks));
        assert!(faults.is_clean() && budget.held_bytes() == 0);
    }
}

#[derive(Debug)]
struct EmptyGpu(BackendInfo);

// SAFETY: it never gives any memory.
unsafe impl Backend for EmptyGpu {
    fn info(&self) -> &BackendInfo {
        &self.0
    }

    unsafe fn allocate(&self, _: &Request<'_>) -> Result<Allocation, Error> {
        Err(Error::new(ErrorKind::OutOfMemory, "allocate", ""))
    }

    unsafe fn release(&self, _: Allocation, _: &[Stream]) {}
}

fn warnings_of_wrapping(resource: &MemoryResource, backend: impl Backend) -> String {
    let budget = Budget::named("limit", resource, MemoryBudget::Bytes(1)).unwrap();
    let text = Arc::new(Mutex::new(String::new()));
    let noted = text.clone();
    let note = move |event: &Event<'_>| {
        if *event.metadata().level() == Level::WARN {
            event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
                write!(noted.lock().unwrap(), "{field}={value:?} ").unwrap();
            });
        }
    };
    with_subscriber(note, || drop(budget.wrap("holder", backend)));
    text.lock().unwrap().clone()
}

#[test]
fn a_budget_around_another_resources_backend_warns_and_names_both() {
    let folder = std::env::temp_dir();
    let (host, disk) = (
        MemoryResource::host(),
        MemoryResource::disk(&folder).unwrap(),
    );
    let gpu = MemoryResource::adaptive_device("cuda:7", "");
    let on_gpu = |ordinal| {
        let kind = StorageKind::Device(ordinal);
        EmptyGpu(BackendInfo::new(
            format!("cuda:{ordinal}"),
            kind,
            Access::Opaque,
        ))
    };
    let warnings = [
        (warnings_of_wrapping(&host, on_gpu(7)), "host", "cuda:7"),
        (warnings_of_wrapping(&gpu, on_gpu(6)), "cuda:7", "cuda:6"),
        (
            warnings_of_wrapping(&gpu, HostBackend::new()),
            "cuda:7",
            "host",
        ),
        (
            warnings_of_wrapping(&disk, HostBackend::new()),
            "disk",
            "host",
        ),
    ];
    for (warning, resource, backend) in warnings {
        let names = format!("budget=\"limit\" resource={resource:?} backend={backend:?}");
        assert!(warning.contains(&names), "{warning}");
    }
    let quiet = [
        warnings_of_wrapping(&host, HostBackend::new()),
        warnings_of_wrapping(&gpu, on_gpu(7)),
        warnings_of_wrapping(&disk, DiskBackend::new(folder).unwrap()),
    ];
    assert_eq!(quiet, ["", "", ""]);
}
