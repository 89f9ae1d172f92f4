//! Memory chosen by value, as far as one node and no GPU can show it.

use memory_core::prelude::*;
use memory_core::{NodeLen, NodeRatio, StorageKind};
use memory_numa::{Topology, local_node};
use memory_pool::{Allocator, CacheSpillType, DerefMem, DerefMemType, Mem, MemType};

use crate::rig::{Lazy, contents, kind_of, pattern};

const LEN: usize = 9001;
const PAGES: PageType = PageType::Default;

fn ratios(shares: &[&str]) -> MemType {
    let share = |text: &&str| NodeRatio {
        node: local_node().unwrap(),
        ratio: text.parse().unwrap(),
    };
    MemType::DistributedNumaMem {
        nodes: shares.iter().map(share).collect(),
        page_type: PAGES,
    }
}

fn lengths(shares: &[usize]) -> MemType {
    let node = local_node().unwrap();
    MemType::DistributedNumaMemWithLen {
        nodes: shares.iter().map(|&len| NodeLen { node, len }).collect(),
        page_type: PAGES,
    }
}

fn without_gpu(bytes: usize) -> Vec<MemType> {
    let (node, page_type) = (local_node().unwrap(), PAGES);
    vec![
        MemType::SysMem,
        MemType::AlignedSysMem {
            align_bytes: 1 << 20,
        },
        MemType::NumaMem { node, page_type },
        MemType::NumaPinnedMem { node, page_type },
        ratios(&["1/3", "2/3"]),
        lengths(&[bytes / 3, bytes - bytes / 3]),
        MemType::DiskMem {
            folder: env!("CARGO_TARGET_TMPDIR").into(),
        },
    ]
}

fn alloc(mem_type: &MemType) -> Result<Mem<u32>, Error> {
    Allocator::default().alloc(mem_type, LEN)
}

#[track_caller]
fn assert_refused(mem_type: &MemType, cause: &str) {
    let message = alloc(mem_type).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn every_type_starts_zeroed_and_copies_to_every_other() {
    for (seed, from) in (0..).zip(without_gpu(LEN * 4)) {
        let mut src = alloc(&from).unwrap();
        assert_eq!(
            (src.len(), contents(&src)),
            (LEN, vec![0; LEN * 4]),
            "{from:?}"
        );
        let bytes = pattern(seed, LEN * 4);
        src.copy_from(&bytes).unwrap();
        for to in without_gpu(LEN * 4) {
            let mut dst = alloc(&to).unwrap();
            dst.copy_from(&src).unwrap();
            assert!(contents(&dst) == bytes, "{from:?} to {to:?}");
            assert_eq!(kind_of(dst.copy_from(&[0u32; 3])), ErrorKind::InvalidInput);
        }
    }
}

#[test]
fn every_type_can_be_empty_and_round_trips_through_json() {
    for mem_type in without_gpu(0) {
        assert!(
            Allocator::default()
                .alloc::<u64>(&mem_type, 0)
                .unwrap()
                .is_empty()
        );
        let text = serde_json::to_string(&mem_type).unwrap();
        assert_eq!(serde_json::from_str::<MemType>(&text).unwrap(), mem_type);
    }
    let short: MemType = serde_json::from_str(r#"{"NumaMem": {"node": 1}}"#).unwrap();
    assert_eq!(short.page_type(), PageType::Default);
    assert!(serde_json::from_str::<MemType>(r#"{"NumaMem": {"node": 1, "pages": 0}}"#).is_err());
}

#[test]
fn only_addressable_types_deref() {
    for mem_type in without_gpu(LEN * 4) {
        let Ok(addressable) = DerefMemType::try_from(mem_type.clone()) else {
            let refused = DerefMem::try_from(alloc(&mem_type).unwrap()).unwrap_err();
            let kind = refused.into_buffers().unwrap().storage_kind();
            assert!(matches!(kind, StorageKind::Disk(_)));
            continue;
        };
        let mut values = Allocator::default()
            .alloc_deref::<u32>(&addressable, LEN)
            .unwrap();
        values[LEN - 1] = u32::MAX;
        assert_eq!(
            contents(&Mem::from(values))[LEN * 4 - 5..],
            [0, 255, 255, 255, 255]
        );
        assert_eq!(MemType::from(addressable), mem_type);
    }
    for device in [MemType::CudaDevMem, MemType::RocmDevMem] {
        assert_eq!(
            kind_of(DerefMemType::try_from(device)),
            ErrorKind::NotAddressable
        );
    }
}

#[test]
fn a_slice_is_never_given_while_a_stream_may_write() {
    let (lazy, stream) = Lazy::with_stream();
    let mem = alloc(&MemType::SysMem).unwrap();
    mem.use_on(&stream).unwrap();
    let values = DerefMem::try_from(mem).unwrap();
    assert_eq!(lazy.passed(), 1);
    assert_eq!(kind_of(values.use_on(&stream)), ErrorKind::Unsupported);
}

#[test]
fn alignment_is_kept_and_checked() {
    let aligned = |align_bytes| MemType::AlignedSysMem { align_bytes };
    assert_eq!(alloc(&aligned(1 << 22)).unwrap().addr() % (1 << 22), 0);
    assert_refused(&aligned(0), "not a power of two");
    assert_refused(&aligned(3), "not a power of two");
}

#[test]
fn p4_a_length_that_overflows_or_has_no_size_is_an_error() {
    let allocator = Allocator::default();
    let too_long = allocator.alloc::<u64>(&MemType::SysMem, usize::MAX / 4);
    assert_eq!(kind_of(too_long), ErrorKind::InvalidInput);
    assert_eq!(
        kind_of(allocator.alloc::<()>(&MemType::SysMem, 1)),
        ErrorKind::InvalidInput
    );
}

#[test]
fn wrong_shares_nodes_and_pages_are_errors_that_say_so() {
    assert_refused(&ratios(&["1/2", "1/3"]), "must sum to one, not to 5/6");
    assert_refused(&ratios(&[]), "must sum to one");
    assert_refused(&lengths(&[4096, 4096]), "must sum to the size");
    assert!(Allocator::default().alloc::<u8>(&lengths(&[1]), 0).is_err());

    let last = Topology::discover().nodes().last().unwrap().id;
    let (node, page_type) = (last + 1, PAGES);
    assert_refused(
        &MemType::NumaMem { node, page_type },
        &format!("node {node}"),
    );
    let (node, page_type) = (local_node().unwrap(), PageType::Huge16GB);
    assert_refused(&MemType::NumaMem { node, page_type }, "16 GiB");
}

#[test]
#[cfg(not(all(feature = "cuda", feature = "rocm")))]
fn a_variant_whose_feature_is_off_names_the_feature() {
    #[cfg(not(feature = "cuda"))]
    for mem_type in [
        MemType::CudaPinnedMem,
        MemType::CudaUniMem,
        MemType::CudaDevMem,
    ] {
        assert_refused(&mem_type, "the feature `cuda`");
    }
    #[cfg(not(feature = "rocm"))]
    for mem_type in [
        MemType::RocmPinnedMem,
        MemType::RocmUniMem,
        MemType::RocmDevMem,
    ] {
        assert_refused(&mem_type, "the feature `rocm`");
    }
}

#[test]
fn the_result_says_where_it_is_and_how_much_is_cached() {
    let node = local_node().unwrap();
    let spill = CacheSpillType::CacheAndSpill {
        cache_node: node,
        spill_node: node,
        page_type: PAGES,
    };
    let allocate = |spill| {
        Allocator::default()
            .alloc_spill::<u32>(&spill, LEN, None)
            .unwrap()
    };
    let mem = allocate(spill);
    assert_eq!(mem.cached_bytes(), Some(LEN * 4));
    assert_eq!(mem.node_shares().unwrap(), [NodeLen { node, len: LEN * 4 }]);
    assert_eq!(allocate(MemType::SysMem.into()).cached_bytes(), None);
}
