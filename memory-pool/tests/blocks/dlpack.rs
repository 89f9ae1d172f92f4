//! DLPack between two users of this library. `cargo xtask test-dlpack` brings in NumPy.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;

use memory_core::prelude::*;
use memory_core::{Access, DType, StorageKind, Tensor};
use memory_disk::DiskStorage;
use memory_pool::DlpackTensor;

use crate::rig::{Lazy, Pretend, counted_host, kind_of};

/// The numbers 0 to 11 in three rows.
fn matrix(memory: &Memory<impl Backend>) -> Tensor<Block> {
    let mut block = memory.alloc_array::<i32>(12).unwrap();
    block.write_at(0, &(0..12).collect::<Vec<i32>>()).unwrap();
    Tensor::new(block, DType::I32, &[3, 4]).unwrap()
}

fn received(raw: NonNull<c_void>) -> DlpackTensor {
    // SAFETY: every caller passes what `into_raw` has just returned.
    unsafe { DlpackTensor::from_raw(raw) }
}

#[test]
fn a_view_crosses_in_either_form_at_the_same_address_and_is_freed_once() {
    for legacy in [false, true] {
        let (host, faults) = counted_host();
        let view = matrix(&Memory::new(host)).narrow(1, 1, 2).unwrap();
        let view = view.transpose(0, 1).unwrap();
        let addr = view.addr();
        let exported = DlpackTensor::export(view, None).unwrap();
        let crossed = if legacy {
            // SAFETY: the pointer is new.
            unsafe { DlpackTensor::from_raw_legacy(exported.into_raw_legacy().unwrap()) }
        } else {
            received(exported.into_raw())
        };
        let mut back = crossed.import_mut(None).unwrap();
        back.set(&[0, 0], -1i32).unwrap();
        assert_eq!((back.addr(), back.stride()), (addr, &[1, 4][..]));
        assert_eq!(back.to_vec::<i32>().unwrap(), [-1, 5, 9, 2, 6, 10]);
        assert!(!faults.is_clean());
        drop(back);
        assert!(faults.is_clean());
    }
}

#[test]
fn a_read_only_tensor_cannot_be_made_writable_by_any_route() {
    let (host, _) = counted_host();
    let shared = matrix(&Memory::new(host)).into_region().freeze();
    let tensor = Tensor::new(shared, DType::I32, &[12]).unwrap();
    let exported = DlpackTensor::export_read_only(tensor, None).unwrap();
    let exported = exported
        .into_raw_legacy()
        .unwrap_err()
        .into_buffers()
        .unwrap();
    let exported = exported
        .import_mut(None)
        .unwrap_err()
        .into_buffers()
        .unwrap();
    assert_eq!(
        exported.import(None).unwrap().get::<i32>(&[11]).unwrap(),
        11
    );
}

#[test]
fn an_import_gives_slices_only_when_it_is_exclusive() {
    let export = || {
        let inline = Tensor::new([1u16, 2, 3], DType::U16, &[3]).unwrap();
        DlpackTensor::export(inline, None).unwrap()
    };
    let shared = export().import(None).unwrap();
    assert_eq!(kind_of(shared.as_slice::<u16>()), ErrorKind::NotAddressable);
    // SAFETY: the export owns its array.
    let exclusive = unsafe { export().assume_exclusive() }.import(None).unwrap();
    assert_eq!(exclusive.as_slice::<u16>().unwrap(), [1, 2, 3]);
}

#[test]
fn device_memory_is_ordered_behind_its_streams_and_needs_its_device() {
    let device = Memory::new(Pretend::device());
    let ((producer, first), (consumer, second)) = (Lazy::with_stream(), Lazy::with_stream());
    let tensor = matrix(&device);
    tensor.region().use_on(&first).unwrap();
    let exported = DlpackTensor::export(tensor, Some(&second)).unwrap();
    assert_eq!((exported.device().unwrap(), producer.passed()), ((2, 3), 1));

    let exported = exported.import(None).unwrap_err().into_buffers().unwrap();
    let back = exported.import(Some(&device.erased())).unwrap();
    assert_eq!(consumer.passed(), 0);
    assert_eq!(back.get::<i32>(&[2, 3]).unwrap(), 11);
    assert_eq!(consumer.passed(), 1);
}

#[test]
fn unified_memory_that_the_cpu_may_not_touch_stays_that_way() {
    let device = Memory::new(Pretend::new(StorageKind::Unified(3), Access::Opaque));
    let exported = DlpackTensor::export(matrix(&device), None).unwrap();
    let exported = exported.import(None).unwrap_err().into_buffers().unwrap();
    let back = exported.import(Some(&device.erased())).unwrap();
    assert_eq!(back.region().access(), Access::Opaque);
    assert_eq!(back.get::<i32>(&[2, 3]).unwrap(), 11);
}

#[test]
fn a_file_is_refused_and_given_back() {
    let file = DiskStorage::scratch(env!("CARGO_TARGET_TMPDIR"), 16).unwrap();
    let failed = DlpackTensor::export(Tensor::new(file, DType::F32, &[4]).unwrap(), None);
    let failed = failed.unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::Unsupported);
    assert_eq!(failed.into_buffers().unwrap().shape(), [4]);
}

#[test]
fn a_description_that_makes_no_sense_is_refused_and_still_deleted() {
    // Each patch is a 32-bit value at a byte offset of `DLManagedTensorVersioned`.
    let patches = [
        (0, 2, "version 2.1"),
        (40, 4, "device_type: 4"),
        (48, -1, "-1 dimensions"),
        (52, 0x0004_2002, "lanes: 4"),
        (72, 1, "no address"),
    ];
    for (offset, value, cause) in patches {
        let (host, faults) = counted_host();
        let raw = DlpackTensor::export(matrix(&Memory::new(host)), None);
        let raw = raw.unwrap().into_raw();
        // SAFETY: the offset is that of a field, and import reads no element.
        unsafe { raw.byte_add(offset).cast::<i32>().write(value) };
        let message = received(raw).import(None).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
        assert!(faults.is_clean());
    }
}
