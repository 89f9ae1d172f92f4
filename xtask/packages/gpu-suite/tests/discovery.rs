//! Discovery and budgets on simulated machines, whose answers the tests can choose.

use memory_core::prelude::*;
use memory_cuda::CudaBackend;
use memory_pool::Pool;
use memory_telemetry::{
    Budget, CapacitySource, DeviceIdentity, Inventory, MemoryBudget, MemoryResource,
    MemoryResourceKind,
};
use sim_harness::Machine;

const GIB: u64 = 1 << 30;
const SECOND_CARD: &str = "GPU-1b005e5e-5e5e-5e5e-5e5e-5e5e5e5e5e5e";
const SECOND_INSTANCE: &str = "MIG-1a025e5e-5e5e-5e5e-5e5e-5e5e5e5e5e5e";

/// The cards differ in size, so a wrong match shows.
fn machine() -> Machine {
    Machine::new().capacities(&[8 * GIB, 3 * GIB])
}

fn summary(resource: &MemoryResource) -> (Option<u64>, Option<u64>, CapacitySource) {
    let source = resource.capacity_source;
    (resource.total_bytes, resource.available_bytes, source)
}

fn assert_gpu(id: &str, total: u64, available: u64, source: CapacitySource) {
    let expected = (Some(total), Some(available), source);
    assert_eq!(summary(&MemoryResource::discover(id).unwrap()), expected);
    assert_eq!(
        Inventory::discover().resource(id).map(summary),
        Some(expected)
    );
}

fn reason(probe: &str) -> String {
    let inventory = Inventory::discover();
    let failure = inventory.failures().iter().find(|f| f.probe == probe);
    failure.expect("a failed probe").reason.clone()
}

#[test]
fn g7_reordered_devices_keep_their_own_figures() {
    machine().env("CUDA_VISIBLE_DEVICES", "1,0").run(|sim| {
        assert_gpu("cuda:0", 3 * GIB, 3 * GIB, CapacitySource::Nvml);
        assert_gpu("cuda:1", 8 * GIB, 8 * GIB, CapacitySource::Nvml);
        assert_eq!(sim.calls_to("CtxRetain"), 0, "a context costs GPU memory");
    });
}

#[test]
fn g7_a_device_chosen_by_uuid_is_the_only_one() {
    machine().env("CUDA_VISIBLE_DEVICES", SECOND_CARD).run(|_| {
        assert_gpu("cuda:0", 3 * GIB, 3 * GIB, CapacitySource::Nvml);
        let error = MemoryResource::discover("cuda:1").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
    });
}

#[test]
fn g7_a_mig_instance_has_its_own_figures_and_not_its_cards() {
    let visible = machine()
        .mig(4)
        .env("CUDA_VISIBLE_DEVICES", SECOND_INSTANCE);
    visible.run(|_| {
        assert_gpu("cuda:0", 2 * GIB, 2 * GIB, CapacitySource::Nvml);
        let identity = MemoryResource::discover("cuda:0").unwrap().device_identity;
        assert_eq!(identity.unwrap().uuid.unwrap(), SECOND_INSTANCE);
    });
}

#[test]
fn g7_a_driver_without_uuids_is_matched_by_pci_address() {
    let old = machine().hide("cuDeviceGetUuid_v2");
    old.env("CUDA_VISIBLE_DEVICES", "1")
        .run(|_| assert_gpu("cuda:0", 3 * GIB, 3 * GIB, CapacitySource::Nvml));
}

#[test]
fn g7_another_apis_device_is_found_by_uuid_and_otherwise_by_address() {
    machine().run(|_| {
        let total = |identity| MemoryResource::discover_device("vk:0", "", identity, 5).total_bytes;
        let first_card = DeviceIdentity::new("00000000:1A:00.0");
        assert_eq!(total(first_card.clone()), Some(8 * GIB));
        assert_eq!(
            total(first_card.clone().with_uuid(SECOND_CARD)),
            Some(3 * GIB)
        );
        assert_eq!(total(first_card.with_uuid(SECOND_INSTANCE)), Some(5));
    });
}

#[test]
fn g8_a_gpu_with_unified_memory_is_listed_and_shares_the_hosts_ledger() {
    machine().unified_memory().run(|_| {
        let inventory = Inventory::discover();
        let (host, gpu) = (inventory.host(), inventory.resource("cuda:0").unwrap());
        assert_eq!(gpu.kind, MemoryResourceKind::Device);
        assert!(gpu.is_host_memory() && gpu.total_bytes == host.total_bytes);

        // Neither budget is in the way; only their common ledger can refuse.
        let unlimited = |resource| Budget::new(resource, MemoryBudget::Bytes(u64::MAX)).unwrap();
        let (on_gpu, on_host) = (unlimited(gpu), unlimited(host));
        let share = on_host.available_bytes() / 10 * 7;
        let weights = on_gpu.lease("weights", share).unwrap();
        let error = on_host.lease("heap", share).unwrap_err();
        assert!(error.to_string().contains("weights"), "{error}");
        drop(weights);
        assert_eq!(on_host.lease("heap", share).unwrap().bytes(), share);
    });
}

#[test]
fn without_nvml_or_drm_the_drivers_answer_and_the_reason_is_kept() {
    machine().hide("nvmlInit_v2").run(|_| {
        assert_gpu("cuda:1", 3 * GIB, 3 * GIB, CapacitySource::Driver);
        assert_gpu("rocm:0", 8 * GIB, 8 * GIB, CapacitySource::Driver);
        assert!(reason("nvml").contains("nvmlInit"));
        assert!(reason("drm").contains("0000:c1:00.0"));

        let mut gpu = MemoryResource::discover("cuda:1").unwrap();
        let _block = Memory::new(CudaBackend::device(1).unwrap())
            .alloc(1 << 30)
            .unwrap();
        gpu.refresh().unwrap();
        assert_eq!(gpu.available_bytes, Some(2 * GIB));
    });
}

#[test]
fn cards_that_cuda_does_not_number_are_listed_by_address() {
    machine().env("CUDA_VISIBLE_DEVICES", "").run(|_| {
        let inventory = Inventory::discover();
        assert!(inventory.resource("cuda:0").is_none() && !reason("cuda").is_empty());
        let card = inventory.resource("nvidia:0000:1b:00.0").unwrap();
        assert_eq!(card.total_bytes, Some(3 * GIB));
    });
    Machine::new()
        .stub()
        .run(|_| assert!(reason("cuda").contains("stub")));
}

#[test]
fn a_failure_at_any_driver_call_gives_no_device_anothers_figures() {
    machine().run(|sim| {
        let whole = Inventory::discover();
        for nth in 1.. {
            sim.fail_call(nth);
            let inventory = Inventory::discover();
            for gpu in inventory
                .resources()
                .iter()
                .filter(|r| r.device_identity.is_some())
            {
                if let Some(expected) = whole.resource(&gpu.id) {
                    assert_eq!(gpu.total_bytes, expected.total_bytes, "call {nth}");
                }
            }
            if inventory.resources().len() < whole.resources().len() {
                assert_ne!(inventory.failures(), whole.failures(), "call {nth}");
            }
            if sim.failed_call().is_none() {
                sim.fail_call(0);
                assert!(nth > 20);
                break;
            }
        }
    });
}

#[test]
fn a_refresh_counts_device_memory_once_and_sees_what_others_took() {
    machine().run(|_| {
        let gpu = MemoryResource::discover("cuda:0").unwrap();
        let budget = Budget::new(&gpu, "100% available".parse().unwrap()).unwrap();
        let bare = Memory::new(CudaBackend::device(0).unwrap());
        let figures = || {
            budget.refresh().unwrap();
            let free = budget.resource().available_bytes.unwrap();
            [free, budget.limit_bytes(), budget.available_bytes()].map(|bytes| bytes / GIB)
        };
        let wrapped = Memory::new(budget.wrap("weights", bare.clone()));
        let _weights = wrapped.alloc(3 << 30).unwrap();
        assert_eq!(figures(), [5, 8, 5]);
        let _lease = budget.lease("library", GIB).unwrap();
        assert_eq!(figures(), [5, 8, 4]);
        let _leased = bare.alloc(1 << 30).unwrap();
        assert_eq!(figures(), [4, 8, 4]);
        let stranger = bare.alloc(2 << 30).unwrap();
        assert_eq!(figures(), [2, 6, 2]);
        drop(stranger);
        assert_eq!(figures(), [4, 8, 4]);
    });
}

#[test]
fn a_budget_keeps_a_gpus_capabilities_and_takes_idle_pages_from_its_pools() {
    machine().run(|sim| {
        let gpu = MemoryResource::discover("cuda:1").unwrap();
        let budget = Budget::new(&gpu, MemoryBudget::Auto).unwrap();
        let wrap = |name| budget.wrap(name, CudaBackend::device(1).unwrap());
        let report = memory_core::conformance::check(wrap("suite")).unwrap();
        assert_eq!(report.skipped(), ["registration"]);

        let [first, second] = ["first", "second"].map(|n| Memory::new(Pool::new(wrap(n)).unwrap()));
        let stream = first.create_stream().unwrap();
        drop(
            first
                .alloc_with(Request::new(2 << 30).on_stream(&stream))
                .unwrap(),
        );
        let _block = second.alloc(2 << 30).unwrap();
        assert_eq!(sim.used_bytes("cuda", 1), budget.held_bytes());
        assert!(budget.peak_bytes() <= 3 * GIB * 4 / 5);
    });
}
