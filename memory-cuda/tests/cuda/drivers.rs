//! Listing devices, and drivers of different ages.

use memory_core::copy_batch;
use memory_cuda::{CudaBackend, devices, prelude::*};
use sim_harness::Machine;

#[test]
fn the_listing_follows_the_visible_devices_and_makes_no_context() {
    let machine = Machine::new().capacities(&[1 << 30, 3 << 30]).mig(2);
    machine.env("CUDA_VISIBLE_DEVICES", "1,0").run(|sim| {
        let [card, instance] = &devices().unwrap()[..] else {
            panic!("two devices are visible");
        };
        assert_eq!(sim.calls_to("Ctx"), 0);
        assert_eq!((card.ordinal, card.total_bytes), (0, 3 << 30));
        assert_eq!(card.pci_bus_id, "0000:1b:00.0");
        assert_eq!(
            card.uuid.as_deref(),
            Some("GPU-1b005e5e-5e5e-5e5e-5e5e-5e5e5e5e5e5e")
        );
        assert_eq!(
            instance.uuid.as_deref(),
            Some("MIG-1a015e5e-5e5e-5e5e-5e5e-5e5e5e5e5e5e")
        );
        assert!(!card.shares_host_memory);

        let before = card.free_bytes().unwrap();
        assert_eq!(
            sim.calls_to("PrimaryCtxRetain"),
            sim.calls_to("PrimaryCtxRelease")
        );
        let _block = Memory::new(CudaBackend::device(0).unwrap())
            .alloc(64 << 20)
            .unwrap();
        assert_eq!(card.free_bytes().unwrap(), before - (64 << 20));
    });
}

#[test]
fn an_integrated_device_says_that_it_shares_host_memory() {
    Machine::new()
        .unified_memory()
        .run(|_| assert!(devices().unwrap()[0].shares_host_memory));
}

#[test]
fn a_batch_is_one_call_in_whichever_form_the_driver_has() {
    for ((major, minor), call, count) in [
        ((13, 0), "cuMemcpyBatchAsync_v2", 1),
        ((12, 8), "cuMemcpyBatchAsync", 1),
        ((12, 0), "cuMemcpyAsync", 5),
    ] {
        Machine::new().cuda_version(major, minor).run(|sim| {
            let device = Memory::new(CudaBackend::device(0).unwrap());
            let pinned = Memory::new(CudaBackend::pinned(0).unwrap());
            let pair = |byte| {
                let mut source = pinned.alloc(100).unwrap();
                source.fill_bytes(byte).unwrap();
                (source, device.alloc(100).unwrap())
            };
            let mut pairs = [0, 1, 2, 3, 4].map(pair);
            copy_batch(&mut pairs).unwrap();
            assert_eq!(
                (sim.calls_to("Memcpy"), sim.calls_by_name()[call]),
                (count, count)
            );
            for (source, copied) in &pairs {
                let mut found = [9u8; 100];
                copied.read_at(0, &mut found).unwrap();
                assert_eq!(found, source.as_bytes().unwrap());
            }
        });
    }
}

/// Copies `count` separate bytes to a device in one batch, and checks them.
fn copy_bytes_one_by_one(count: usize) {
    let bytes: Vec<u8> = (0..count).map(|at| (at % 251) as u8).collect();
    let mut source = Memory::new(CudaBackend::pinned(0).unwrap())
        .alloc(count)
        .unwrap();
    source.write_at(0, &bytes).unwrap();
    let mut rest = Memory::new(CudaBackend::device(0).unwrap())
        .alloc(count)
        .unwrap();
    let mut pairs = Vec::new();
    for at in 0..count {
        let byte;
        (byte, rest) = rest.split_at(1).unwrap();
        pairs.push((source.part(at, 1).unwrap(), byte));
    }
    copy_batch(&mut pairs).unwrap();
    let pieces = pairs.into_iter().map(|(_, byte)| byte);
    let whole = pieces.reduce(|front, next| front.join(next).unwrap());
    let mut found = vec![0u8; count];
    whole.unwrap().read_at(0, &mut found).unwrap();
    assert!(found == bytes);
}

#[test]
fn a_batch_that_would_crash_the_driver_is_split() {
    Machine::new().cuda_version(13, 0).run(|sim| {
        copy_bytes_one_by_one(51_828);
        assert_eq!(sim.calls_to("MemcpyBatch"), 51);
    });
}

#[test]
fn the_environment_bounds_batches_or_turns_them_off() {
    for (most, batches) in [(4, 3), (1, 0), (0, 0)] {
        Machine::new()
            .env("MEMORY_CUDA_MAX_BATCH", most)
            .run(|sim| {
                copy_bytes_one_by_one(10);
                assert_eq!(sim.calls_to("MemcpyBatch"), batches);
            });
    }
    Machine::new().env("MEMORY_CUDA_MAX_BATCH", "few").run(|_| {
        let error = CudaBackend::device(0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error.to_string().contains("MEMORY_CUDA_MAX_BATCH"),
            "{error}"
        );
    });
}

#[test]
fn pinned_memory_stays_out_of_a_batch_where_the_device_has_another_address_for_it() {
    Machine::new().without_host_pointers().run(|sim| {
        let device = Memory::new(CudaBackend::device(0).unwrap());
        let pinned = Memory::new(CudaBackend::pinned(0).unwrap());
        let batch_from = |source: &Memory<CudaBackend>| {
            let pair = |_| (source.alloc(100).unwrap(), device.alloc(100).unwrap());
            copy_batch(&mut [(); 3].map(pair)).unwrap();
            (sim.calls_to("MemcpyBatch"), sim.calls_to("cuMemcpyAsync"))
        };
        assert_eq!(batch_from(&pinned), (0, 3));
        assert_eq!(batch_from(&device), (1, 3));
    });
}
