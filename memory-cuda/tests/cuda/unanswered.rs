//! A driver that takes work and then fails every question about it, with no fatal code.

use std::sync::Arc;
use std::time::Duration;

use memory_core::Progress;
use memory_cuda::{CudaBackend, open, prelude::*};
use sim_harness::{Machine, Sim};
use tracing::{Event, Metadata, Subscriber, span};

fn without(symbols: &[&str]) -> Machine {
    let machine = Machine::new().allow_leaks();
    symbols.iter().copied().fold(machine, Machine::hide)
}

fn block(backend: fn(u32) -> Result<CudaBackend, Error>) -> Block {
    Memory::new(backend(0).unwrap()).alloc(4096).unwrap()
}

#[test]
fn an_operation_fails_and_holds_its_buffers_back() {
    // With the first pair its event cannot be read, and with the second it gets none.
    for symbols in [
        ["cuEventQuery", "cuEventSynchronize"],
        ["cuEventRecord", "cuStreamSynchronize"],
    ] {
        without(&symbols).run(|sim| {
            let source = Arc::new(block(CudaBackend::pinned));
            let upload = start_copy(source.clone(), block(CudaBackend::device));
            let fence = upload.fence().clone();
            let failed = upload.wait(Deadline::NEVER).unwrap_err();
            assert!(failed.to_string().contains("cuEvent"), "{failed}");
            assert!(failed.into_buffers().is_none());
            assert!(fence.wait(Duration::from_millis(20)).is_err());
            assert!(matches!(fence.poll(), Progress::Failing(_)));
            assert!(sim.pending() > 0);
            assert_eq!(
                (Arc::strong_count(&source), sim.calls_to("MemFree")),
                (2, 0)
            );
        });
    }
}

#[test]
fn a_drop_returns_and_leaks_what_a_stream_may_be_using() {
    without(&["cuEventQuery", "cuEventSynchronize"]).run(|sim| {
        let gpu = open(0).unwrap();
        let stream = gpu.create_stream().unwrap();
        let (device, mut pinned) = (block(CudaBackend::device), block(CudaBackend::pinned));
        let mut in_place = gpu.pin(vec![0u8; 4096]).unwrap();
        gpu.copy_on(&stream, &device, &mut pinned).unwrap();
        gpu.copy_on(&stream, &device, &mut in_place).unwrap();
        assert!(pinned.as_bytes().is_err());

        let live = sim.live_memory();
        assert!(in_place.unpin().is_err());
        drop((device, pinned));
        assert_eq!(sim.live_memory(), live);
    });
}

#[test]
fn the_drivers_pool_gives_an_error_for_memory_that_it_cannot_confirm() {
    without(&["cuStreamSynchronize"]).run(|sim| {
        let pool = Memory::new(CudaBackend::driver_pool(0).unwrap());
        assert!(pool.alloc(4096).is_err());
        // A free on the same stream is in order, whatever became of the allocation.
        assert_eq!(sim.calls_to("MemFreeAsync"), 1);
    });
}

/// Panics at every message, and lets the driver answer again from then on.
struct Panicking;

impl Subscriber for Panicking {
    fn event(&self, _: &Event<'_>) {
        Sim::attach().unwrap().fail_call(0);
        panic!("the subscriber panics");
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_subscriber_that_panics_does_not_cut_short_the_wait_for_lent_memory() {
    type Work = fn(&mut Block, &Block) -> Result<(), Error>;
    let works: [Work; 2] = [|to, from| copy(from, to), |to, _| to.fill_bytes(1)];
    for work in works {
        Machine::new().run(|sim| {
            let (mut device, pinned) = (block(CudaBackend::device), block(CudaBackend::pinned));
            sim.fail_calls_to("Synchronize");
            let outcome =
                tracing::subscriber::with_default(Panicking, || work(&mut device, &pinned));
            assert_eq!(
                (outcome.unwrap_err().kind(), sim.pending()),
                (ErrorKind::Device, 0)
            );
        });
    }
}

#[test]
fn an_operation_that_got_no_event_frees_its_buffers_once_the_driver_answers_again() {
    without(&["cuStreamSynchronize"]).run(|sim| {
        let source = Arc::new(block(CudaBackend::pinned));
        sim.fail_calls_to("EventRecord");
        let upload = start_copy(source.clone(), block(CudaBackend::device));
        let failed = upload.wait(Deadline::NEVER).unwrap_err();
        assert!(failed.into_buffers().is_none() && sim.pending() > 0);

        sim.fail_call(0);
        let patience = Deadline::from(Duration::from_secs(10));
        while Arc::strong_count(&source) > 1 {
            assert!(!patience.has_passed(), "the buffers are still held");
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(sim.pending(), 0);
    });
}
