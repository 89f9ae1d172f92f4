//! Descriptors describe, and nothing trusts them.

use std::any::Any;
use std::sync::Arc;

use memory_core::{
    Block, Buffer, MemoryDescriptor, NixlDescriptor, NixlMemType, NixlMemory, OffsetBuffer,
    StorageKind,
};

use crate::counted;

/// Claims any range at all.
#[derive(Debug)]
struct Liar(usize, usize);

impl MemoryDescriptor for Liar {
    fn addr(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        self.1
    }

    fn storage_kind(&self) -> StorageKind {
        StorageKind::Device(1)
    }

    fn as_any(&self) -> &dyn Any {
        self
    }

    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        NixlDescriptor::of(self.storage_kind(), self.0, self.1).ok()
    }
}

#[test]
fn an_offset_buffer_narrows_its_base_and_its_descriptor() {
    let outer = OffsetBuffer::new(Buffer::new(Liar(1000, 100)), 10, 50).unwrap();
    let inner = OffsetBuffer::new(outer, 5, 45).unwrap();
    assert_eq!((inner.addr(), inner.size()), (1015, 45));
    let expected = NixlDescriptor {
        addr: 1015,
        size: 45,
        mem_type: NixlMemType::Vram,
        device_id: 1,
    };
    assert_eq!(inner.nixl_descriptor(), Some(expected));
}

#[test]
fn a_range_outside_its_base_or_the_address_space_is_refused() {
    for (base, offset, size) in [
        (0, 100, 1),
        (0, usize::MAX, 2),
        (0, 1, usize::MAX),
        (usize::MAX, 1, 1),
    ] {
        assert!(OffsetBuffer::new(Liar(base, 100), offset, size).is_err());
    }
}

#[test]
fn erased_owners_keep_the_block_alive_and_downcast_to_it() {
    let (memory, faults) = counted();
    let erased: Arc<dyn NixlMemory + Send + Sync> = Arc::new(memory.alloc(64).unwrap());
    let part = OffsetBuffer::new(Buffer::new(erased), 8, 8).unwrap();
    assert_eq!(
        part.base().as_any().downcast_ref::<Block>().unwrap().addr() + 8,
        part.addr()
    );
    assert_eq!((faults.held_bytes(), part.nixl_descriptor()), (64, None));
    drop(part);
    assert!(faults.is_clean());
}
