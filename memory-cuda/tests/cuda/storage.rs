//! The single buffers.

use std::sync::Arc;

use memory_core::StorageKind;
use memory_cuda::{DeviceStorage, ExternalDeviceMemory, PinnedStorage, open, prelude::*};
use sim_harness::Machine;

#[test]
fn bytes_pass_from_pinned_storage_through_a_device_and_back() {
    Machine::new().run(|_| {
        let mut up = PinnedStorage::write_combined(5000, 1).unwrap();
        let mut down = PinnedStorage::new(5000).unwrap();
        assert_eq!(
            (up.as_bytes().unwrap(), down.as_bytes().unwrap()),
            (&[0; 5000][..], &[0; 5000][..])
        );
        assert!(up.granted().is_locked() && down.granted().is_locked());

        let mut device = DeviceStorage::new(5000, 1).unwrap();
        assert_eq!(
            device.as_bytes().unwrap_err().kind(),
            ErrorKind::NotAddressable
        );
        up.fill_bytes(3).unwrap();
        copy(&up, &mut device).unwrap();
        copy(&device, &mut down).unwrap();
        assert_eq!(down.as_bytes().unwrap(), [3; 5000]);
    });
}

#[test]
#[allow(unsafe_code)]
fn each_storage_is_a_descriptor_that_downcasts() {
    fn check<T: MemoryDescriptor + 'static>(storage: T, kind: StorageKind) {
        let erased: Arc<dyn MemoryDescriptor> = Arc::new(storage);
        assert_eq!((erased.size(), erased.storage_kind()), (100, kind));
        assert!(erased.as_any().is::<T>() && erased.nixl_descriptor().is_none());
    }
    Machine::new().run(|_| {
        check(DeviceStorage::new(100, 1).unwrap(), StorageKind::Device(1));
        check(
            PinnedStorage::for_device(100, 1).unwrap(),
            StorageKind::Pinned,
        );
        let owner = DeviceStorage::new(100, 0).unwrap();
        // SAFETY: the owner keeps the range, and nothing else can reach it.
        let lent = unsafe { open(0).unwrap().external(owner.addr(), 100, owner) };
        check::<ExternalDeviceMemory>(lent.unwrap(), StorageKind::Device(0));
    });
}

#[test]
fn empty_storage_takes_nothing_from_the_driver() {
    Machine::new().run(|sim| {
        let (device, pinned) = (
            DeviceStorage::new(0, 0).unwrap(),
            PinnedStorage::new(0).unwrap(),
        );
        assert_eq!(
            (device.size(), pinned.size(), sim.live_memory().len()),
            (0, 0, 0)
        );
    });
}

#[test]
fn a_full_device_says_what_was_asked_and_what_is_held() {
    Machine::new().run(|_| {
        let _most = DeviceStorage::new(900 << 20, 0).unwrap();
        let error = DeviceStorage::new(200 << 20, 0).unwrap_err();
        assert_eq!(
            (error.kind(), error.backend()),
            (ErrorKind::OutOfMemory, Some("cuda:0"))
        );
        assert_eq!(
            (error.requested(), error.held()),
            (Some(200 << 20), Some(900 << 20))
        );
        assert_eq!(
            (error.limit().unwrap().1, error.native_code()),
            (1 << 30, Some(2))
        );
    });
}

#[test]
fn pinned_storage_comes_from_the_driver_where_memory_cannot_be_registered() {
    Machine::new().hide("cuMemHostRegister_v2").run(|sim| {
        let pinned = PinnedStorage::new(5000).unwrap();
        assert_eq!(pinned.as_bytes().unwrap(), [0; 5000]);
        assert_eq!(
            (sim.calls_to("cuMemHostAlloc"), pinned.granted().node()),
            (1, None)
        );
    });
}

#[test]
fn g4_pinned_memory_is_kept_out_of_a_fork() {
    Machine::new().run(|_| {
        let pinned = PinnedStorage::new(1 << 20).unwrap();
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, from_there) = maps.split_once(&format!("\n{:x}-", pinned.addr())).unwrap();
        let flags = from_there.lines().find(|line| line.starts_with("VmFlags"));
        assert!(flags.unwrap().split(' ').any(|flag| flag == "dc"));
    });
}

#[test]
fn a_stream_and_memory_of_another_device_are_refused() {
    Machine::new().run(|sim| {
        let (near, far) = (memory_cuda::open(0).unwrap(), memory_cuda::open(1).unwrap());
        let (here, there) = (near.create_stream().unwrap(), far.create_stream().unwrap());
        let [mut ours, source, mut theirs] =
            [0, 1, 1].map(|on| DeviceStorage::new(64, on).unwrap());
        assert!(near.fill_on(&there, &mut ours, 1).is_err());
        assert!(near.fill_on(&here, &mut theirs, 1).is_err());
        assert!(near.copy_on(&there, &source, &mut ours).is_err());
        assert!(near.copy_on(&here, &source, &mut theirs).is_err());
        assert!(near.raw_stream(&there).is_err());
        assert_eq!(sim.calls_to("Memcpy") + sim.calls_to("Memset"), 0);
    });
}
