//! Safe programs that try to break the tiers.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use memory_core::Stream;
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, Tiers};

use crate::contents::{assert_holds, assert_intact, store, units};
use crate::device::{Controls, Device, Panicking};
use crate::{UNIT, assert_empty, host_and_disk, on_demand, with_long_deadline};

#[test]
fn impossible_settings_are_refused() {
    let one = || Tiers::builder().tier(HostBackend::new(), UNIT);
    let nine = (0..8).fold(one(), |builder, _| builder.tier(Device::new(), UNIT));
    for builder in [
        Tiers::builder(),
        nine,
        one().tier(Device::new(), 0),
        one().watermarks(0.9, 0.5),
        one().watermarks(0.5, f64::NAN),
        one().staging(Device::new(), UNIT),
    ] {
        assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn impossible_requests_fail_at_once_and_change_nothing() {
    let (tiers, others) = (host_and_disk(2, 2), host_and_disk(2, 2));
    let foreign = units(&others, 1, Kept);
    let within = |named: &[usize]| {
        tiers.alloc_with(1, Kept, with_long_deadline().with_tiers(named.to_vec()))
    };
    for error in [
        tiers.alloc(usize::MAX - 3).unwrap_err(),
        within(&[]).unwrap_err(),
        within(&[1]).unwrap_err(),
        within(&[0, 2]).unwrap_err(),
        within(&[usize::MAX]).unwrap_err(),
        tiers.read_all(&foreign, PinOptions::new()).unwrap_err(),
        tiers.prefetch(&foreign, PinOptions::new()).unwrap_err(),
        foreign[0].copy_to(&mut [0u8; 3]).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }
    let forever = PinOptions::new().with_deadline(Deadline::NEVER);
    for size in [2 * UNIT + 1, usize::MAX >> 3] {
        let error = tiers.alloc_with(size, Kept, forever).unwrap_err();
        assert!(error.to_string().contains("more than the tier can hold"));
    }
    assert_empty(&tiers);
}

#[test]
fn a_capacity_without_limit_and_a_single_tier_work() {
    let endless = Tiers::builder().tier(HostBackend::new(), usize::MAX);
    let endless = endless.tier(Device::new(), usize::MAX).build().unwrap();
    assert_intact(&units(&endless, 4, Kept));

    let single = Tiers::builder().tier(HostBackend::new(), 3 * UNIT);
    let single = single.build().unwrap();
    let passing = units(&single, 5, Discardable);
    assert_eq!(passing.iter().filter_map(|it| it.tier()).count(), 3);
    let kept = units(&single, 3, Kept);
    assert_eq!(single.alloc(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(single.alloc(0).unwrap().size(), 0);
    assert_intact(&kept);
}

#[test]
fn a_forgotten_pin_only_keeps_its_buffer_pinned() {
    let tiers = host_and_disk(4, 16);
    let [read, written] = [1, 2].map(|seed| store(&tiers, seed, UNIT, Discardable).unwrap());
    let pins = Box::leak(Box::new((read.read().unwrap(), written.write().unwrap())));
    drop(written);
    assert_intact(&units(&tiers, 12, Kept));
    assert_eq!(read.write().unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(tiers.stats()[0].pinned_bytes, 2 * UNIT);
    drop((tiers, read));
    assert_holds(&pins.0, 1);
    assert_holds(&pins.1, 2);
    // Reachable from a static, it is no leak to a sanitizer.
    static FORGOTTEN: std::sync::OnceLock<&(dyn Send + Sync)> = std::sync::OnceLock::new();
    FORGOTTEN.get_or_init(|| pins);
}

#[test]
fn a_backend_that_panics_in_a_spill_gives_an_error_and_loses_nothing() {
    let below = Memory::new(Device::new());
    let builder = on_demand().tier(HostBackend::new(), 2 * UNIT);
    let tiers = builder.tier(below.clone(), 8 * UNIT).build().unwrap();
    let buffers = units(&tiers, 2, Kept);
    below.controls.panics.store(true, SeqCst);
    let error = tiers.alloc(UNIT).unwrap_err();
    assert!(error.to_string().contains("panicked"), "{error}");
    below.controls.panics.store(false, SeqCst);
    drop(tiers.alloc(UNIT).unwrap());
    assert_intact(&buffers);
}

#[test]
fn a_stream_that_panics_in_a_spill_gives_an_error_and_loses_nothing() {
    let (tiers, controls) = (host_and_disk(2, 8), Arc::new(Controls::default()));
    let (buffers, stream) = (units(&tiers, 2, Kept), Panicking(controls.clone()));
    let stream = Stream::new(stream);
    for buffer in &buffers {
        buffer.read().unwrap().use_on(&stream).unwrap();
    }
    controls.panics.store(true, SeqCst);
    let error = tiers.alloc(UNIT).unwrap_err();
    assert!(error.to_string().contains("panicked"), "{error}");
    controls.panics.store(false, SeqCst);
    drop(tiers.alloc(UNIT).unwrap());
    assert_intact(&buffers);
}

#[test]
fn a_set_whose_sizes_add_up_to_no_address_space_is_refused() {
    let endless = Tiers::builder().tier(HostBackend::new(), usize::MAX);
    let endless = endless.build().unwrap();
    let outcome = endless.alloc_all([usize::MAX >> 2; 5], Kept, PinOptions::new());
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_empty(&endless);
}

#[test]
fn a_buffer_fits_a_capacity_that_ends_within_its_last_page() {
    for retention in [Kept, Discardable] {
        let tiers = Tiers::builder().tier(Device::with_granularity(4096), 100_000);
        let tiers = tiers.build().unwrap();
        for _ in 0..2 {
            let pin = tiers.alloc_with(99_000, retention, with_long_deadline());
            let buffer = pin.unwrap().unpin();
            assert_eq!(buffer.tier(), Some(0));
            assert!(tiers.stats()[0].used_bytes <= 100_000);
        }
        assert_empty(&tiers);
    }
}

#[test]
fn a_broken_stream_does_not_spread_to_the_other_buffers_of_its_spill() {
    let (tiers, controls) = (host_and_disk(128, 256), Arc::new(Controls::default()));
    let (buffers, stream) = (units(&tiers, 128, Kept), Panicking(controls.clone()));
    let stream = Stream::new(stream);
    for (seed, buffer) in buffers.iter().enumerate() {
        let pin = buffer.read().unwrap();
        if seed == 0 {
            pin.use_on(&stream).unwrap();
        }
    }
    controls.panics.store(true, SeqCst);
    drop(tiers.alloc(4 * UNIT));
    assert!(tiers.stats()[1].failed_copies > 1);
    for (seed, buffer) in buffers.iter().enumerate().take(4).skip(1) {
        assert_holds(&buffer.read().unwrap(), seed);
    }
    controls.panics.store(false, SeqCst);
}
