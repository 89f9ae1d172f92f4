use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Copier;

use crate::contents::{assert_holds, bytes};
use crate::device::{Controls, Device};
use crate::{KIB, disk};

fn small_copier() -> Copier {
    Copier::with_capacity(HostBackend::new(), 32 * KIB).unwrap()
}

fn seeded(memory: &Memory<impl Backend + ?Sized>, seed: usize, size: usize) -> Block {
    let mut block = memory.alloc(size).unwrap();
    block.write_at(0, bytes(seed, size)).unwrap();
    block
}

#[test]
fn every_pair_of_memories_copies_at_any_size() {
    let memories = [
        Memory::new(HostBackend::new()).erased(),
        Memory::new(Device::new()).erased(),
        Memory::new(Device::new()).erased(),
        Memory::new(disk()).erased(),
        Memory::new(disk()).erased(),
    ];
    let copier = small_copier();
    for (seed, size) in [0, 1, 16 * KIB, 16 * KIB + 1, 100_003]
        .into_iter()
        .enumerate()
    {
        for from in &memories {
            let src = seeded(from, seed, size);
            for to in &memories {
                let mut dst = to.alloc(size).unwrap();
                copier.copy(&src, &mut dst).unwrap();
                assert_holds(&dst, seed);
            }
        }
    }
}

#[test]
fn g2_a_staging_slot_is_not_refilled_while_a_copy_still_reads_it() {
    let controls = Arc::<Controls>::default();
    let [from, to] = [(); 2].map(|()| Memory::new(Device::with_controls(&controls)));
    let (src, mut dst) = (seeded(&from, 1, 200 * KIB), to.alloc(200 * KIB).unwrap());
    assert_eq!(
        copy(&src, &mut dst).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    small_copier().copy(&src, &mut dst).unwrap();
    assert_holds(&dst, 1);
    assert_eq!(
        controls.most_in_flight.load(SeqCst),
        2,
        "one fills as one drains"
    );
}

#[test]
fn parts_of_files_copy_at_any_offset_through_staging_of_any_size() {
    let (files, device) = ([(); 2].map(|()| Memory::new(disk())), Device::new());
    let device = Memory::new(device);
    let cases = [(0, 1), (1, 4095), (4095, 2), (8, 300_001), (513, 3_200_000)];
    for capacity in [8 * KIB, 300 * KIB, 5000 * KIB] {
        let copier = Copier::with_capacity(HostBackend::new(), capacity).unwrap();
        let few_rounds = cases.into_iter().filter(|(_, size)| size / capacity < 50);
        for (seed, (offset, size)) in few_rounds.enumerate() {
            let [mut first, mut second] = [0, 1].map(|at| seeded(&files[at], 9, size + 9000));
            let mut first = first.part_mut(offset, size).unwrap();
            copier
                .copy(&seeded(&device, seed, size), &mut first)
                .unwrap();
            let mut middle = second.part_mut(offset + 77, size).unwrap();
            copier.copy(&first, &mut middle).unwrap();
            let mut back = device.alloc(size).unwrap();
            copier.copy(&middle, &mut back).unwrap();
            assert_holds(&back, seed);

            let around = bytes(9, size + 9000);
            middle.write_at(0, &around[offset + 77..][..size]).unwrap();
            assert_holds(&second, 9);
        }
    }
}

#[test]
fn small_pairs_share_a_slot_and_direct_ones_need_none() {
    let (from, to) = (Memory::new(disk()), Memory::new(Device::new()));
    let host = Memory::new(HostBackend::new());
    let pair = |seed| {
        let src = if seed < 8 {
            from.erased()
        } else {
            host.erased()
        };
        (seeded(&src, seed, 1000), to.alloc(1000).unwrap())
    };
    let mut pairs: Vec<_> = (0..20).map(pair).collect();
    small_copier().copy_batch(&mut pairs).unwrap();
    assert_eq!(to.controls.batches.load(SeqCst), 2 + 1);
    for (seed, (_, dst)) in pairs.iter().enumerate() {
        assert_holds(dst, seed);
    }
}

#[test]
fn threads_share_one_copier_within_its_staging_memory() {
    let staging = Faults::new();
    let backend = Faulty::new(HostBackend::new(), &staging);
    let copier = Copier::with_capacity(backend, 40_000).unwrap();
    let (from, to) = (Memory::new(Device::new()), Memory::new(disk()));
    thread::scope(|scope| {
        for seed in 0..4 {
            let (copier, src) = (&copier, seeded(&from, seed, 150_000));
            let mut dst = to.alloc(150_000).unwrap();
            scope.spawn(move || {
                copier.copy(&src, &mut dst).unwrap();
                assert_holds(&dst, seed);
            });
        }
    });
    assert_eq!((staging.calls(), staging.held_bytes()), (1, 32 * KIB));
    drop(copier);
    assert!(staging.is_clean());
}

#[test]
fn each_failing_call_gives_an_error_with_nothing_running_and_the_copier_still_works() {
    let (faults, controls) = (Faults::new(), Arc::<Controls>::default());
    let device = || Memory::new(Faulty::new(Device::with_controls(&controls), &faults));
    let (src, copier) = (seeded(&device(), 3, 70 * KIB), small_copier());
    let mut dst = device().alloc(70 * KIB).unwrap();
    for n in 1..=10 {
        faults.fail_nth(n);
        assert_eq!(
            copier.copy(&src, &mut dst).unwrap_err().kind(),
            ErrorKind::Io
        );
        assert_eq!(controls.in_flight.load(SeqCst), 0);
    }
    copier.copy(&src, &mut dst).unwrap();
    assert_holds(&dst, 3);
}

#[test]
fn unequal_sizes_and_unfit_staging_are_refused() {
    let (from, to) = (Memory::new(Device::new()), Memory::new(Device::new()));
    let mut pairs = [10, 11].map(|size| (seeded(&from, 1, 10), seeded(&to, 2, size)));
    let errors = [
        small_copier().copy_batch(&mut pairs).unwrap_err(),
        Copier::new(Device::new()).unwrap_err(),
        Copier::with_capacity(HostBackend::new(), 100).unwrap_err(),
        Copier::with_capacity(HostBackend::new(), usize::MAX).unwrap_err(),
    ];
    assert_eq!(errors.map(|it| it.kind()), [ErrorKind::InvalidInput; 4]);
    assert_holds(&pairs[0].1, 2);
}
