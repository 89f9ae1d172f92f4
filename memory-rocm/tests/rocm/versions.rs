//! The same answers from HIP 5, 6 and 7.

use memory_core::{Access, conformance};
use memory_rocm::RocmMemoryType::*;
use memory_rocm::{
    RocmBackend, RocmStorage, device_properties, devices, open, pointer_attributes, prelude::*,
};
use sim_harness::{Machine, Sim};

fn on_each_version(test: impl Fn(&Sim, u32)) {
    for (major, minor) in [(5, 2), (6, 3), (7, 1)] {
        Machine::new()
            .hip_version(major, minor)
            .run(|sim| test(sim, major));
    }
}

#[test]
fn only_plain_device_memory_is_paged_and_only_from_hip_6() {
    on_each_version(|_, version| {
        for &memory_type in memory_rocm::RocmMemoryType::ALL {
            let backend = RocmBackend::of_type(memory_type, 1).unwrap();
            let paged = memory_type == Device && version >= 6;
            assert_eq!(backend.virtual_memory().is_some(), paged, "{memory_type:?}");
        }
        assert!(
            RocmBackend::shareable(1)
                .unwrap()
                .virtual_memory()
                .is_none()
        );
    });
}

#[test]
fn paged_memory_conforms_on_hip_6() {
    Machine::new().hip_version(6, 3).run(|_| {
        let report = conformance::check(RocmBackend::device(1).unwrap()).unwrap();
        assert!(report.passed().contains(&"virtual memory"));
    });
}

#[test]
fn each_type_is_the_call_and_the_flag_that_the_manual_lists() {
    on_each_version(|sim, _| {
        for (memory_type, call, flags, access) in [
            (Device, "hipMalloc", None, Access::Opaque),
            (
                CoarseGrained,
                "hipExtMallocWithFlags",
                Some(0),
                Access::Opaque,
            ),
            (
                DeviceCoherent,
                "hipExtMallocWithFlags",
                Some(1),
                Access::Opaque,
            ),
            (Host, "hipHostRegister", None, Access::Direct),
            (
                HostVisible,
                "hipHostMalloc",
                Some(0x8000_0003),
                Access::Direct,
            ),
            (
                FineGrained,
                "hipHostMalloc",
                Some(0x4000_0003),
                Access::Direct,
            ),
            (Managed, "hipMallocManaged", None, Access::Direct),
        ] {
            let calls = || sim.calls_by_name().get(call).copied().unwrap_or(0);
            let before = calls();
            let buffer = RocmStorage::new(5000, memory_type, 1).unwrap();
            assert_eq!(
                (calls(), buffer.access()),
                (before + 1, access),
                "{memory_type:?}"
            );

            let found = pointer_attributes((buffer.addr() + 100) as _)
                .unwrap()
                .unwrap();
            assert_eq!((found.memory_type, found.device), (memory_type, Some(1)));
            assert_eq!(
                found.host_address.is_some(),
                access == Access::Direct,
                "{memory_type:?}"
            );
            assert_eq!(
                found.allocation_flags,
                flags.unwrap_or(found.allocation_flags),
                "{memory_type:?}"
            );
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn host_and_device_pointers_are_told_apart_though_their_numbers_changed() {
    on_each_version(|_, _| {
        let gpu = open(0).unwrap();
        let plain = vec![0u8; 4096];
        assert_eq!(pointer_attributes(plain.as_ptr().cast()).unwrap(), None);

        let pinned = gpu.pin(plain).unwrap();
        assert_eq!(
            pointer_attributes(pinned.addr() as _)
                .unwrap()
                .unwrap()
                .memory_type,
            Host
        );
        let device = RocmStorage::new(4096, Device, 0).unwrap();
        // SAFETY: each buffer outlives its wrapper, which is not used.
        let accepted = |address| unsafe { gpu.external(address, 4096, ()) }.is_ok();
        assert_eq!(
            (accepted(device.addr()), accepted(pinned.addr())),
            (true, false)
        );
    });
}

#[test]
fn devices_are_listed_and_described() {
    on_each_version(|_, version| {
        let listed = devices().unwrap();
        assert_eq!(listed.len(), 2);
        assert_eq!(listed[1].uuid.as_deref(), Some("GPU-c25e5e5e5e5e5e5e"));
        assert_eq!(
            (&*listed[1].pci_bus_id, listed[1].total_bytes),
            ("0000:c2:00.0", 1 << 30)
        );
        let _held = RocmStorage::new(64 << 20, Device, 1).unwrap();
        assert_eq!(
            listed[1].free_bytes().unwrap() + (64 << 20),
            listed[0].free_bytes().unwrap()
        );

        let properties = device_properties(1).unwrap();
        assert_eq!(
            (properties.hip_version, properties.wavefront_size),
            (version, 64)
        );
        assert_eq!(properties.info.uuid, listed[1].uuid);
        assert_eq!(
            device_properties(2).unwrap_err().kind(),
            ErrorKind::Unavailable
        );
    });
}

#[test]
fn polling_on_hip_7_leaves_the_applications_last_error_alone() {
    Machine::new().hip_version(7, 1).run(|sim| {
        let gpu = open(0).unwrap();
        let stream = gpu.create_stream().unwrap();
        let mut buffer = RocmStorage::new(64, Device, 0).unwrap();
        gpu.fill_on(&stream, buffer.get_mut().unwrap(), 1).unwrap();
        let (fence, cleared) = (stream.record().unwrap(), sim.calls_to("GetLastError"));
        assert!(!fence.poll().has_stopped());
        assert_eq!(sim.calls_to("GetLastError"), cleared);
    });
}
