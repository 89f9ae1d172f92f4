use std::sync::Arc;

use memory_core::StorageKind;
use memory_host::SystemStorage;
use memory_host::prelude::*;

#[test]
fn storage_is_zeroed_page_aligned_and_exact_in_size() {
    for len in [0, 1, 5000] {
        let storage = SystemStorage::new(len).unwrap();
        assert_eq!(storage[..], vec![0; len]);
        assert_eq!(
            (storage.size(), storage.addr() % memory_os::page_size()),
            (len, 0)
        );
    }
}

#[test]
fn storage_gives_typed_slices_fills_and_copies() {
    let size = 20 << 20;
    let [mut first, mut second] = [size; 2].map(|len| SystemStorage::new(len).unwrap());
    first.fill_bytes(1).unwrap();
    first.as_typed_mut::<u32>().unwrap()[9] = 77;
    copy(&first, &mut second).unwrap();
    assert_eq!(second.as_typed::<u32>().unwrap()[8..10], [0x0101_0101, 77]);
    assert!(first[..] == second[..] && second[size - 1] == 1);
}

#[test]
fn storage_works_as_a_descriptor_and_downcasts() {
    let described: Arc<dyn MemoryDescriptor> = Arc::new(SystemStorage::new(100).unwrap());
    assert_eq!(
        (described.storage_kind(), described.nixl_descriptor()),
        (StorageKind::System, None)
    );
    assert_eq!(
        described
            .as_any()
            .downcast_ref::<SystemStorage>()
            .unwrap()
            .len(),
        100
    );
}

#[test]
fn p4_impossible_storage_is_an_error() {
    let refused = |len| SystemStorage::new(len).unwrap_err().kind();
    assert_eq!(refused(usize::MAX - 3), ErrorKind::InvalidInput);
    assert_eq!(refused(1 << 60), ErrorKind::OutOfMemory);
}
