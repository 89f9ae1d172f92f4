//! Waiters are served in turn, and callers who will not wait still make progress.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, thread};

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, Pool, Tiers};

use crate::contents::{assert_holds, assert_intact, units};
use crate::device::{Device, Late};
use crate::processes::alone;
use crate::{AMPLE, UNIT, assert_empty, host_and_disk, on_demand, with_long_deadline};

/// Runs `wait` while twelve threads each take something with `take` and hold it for 2 ms.
fn among_holders<T>(take: impl Fn(usize) -> Option<T> + Sync, wait: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for number in 0..12 {
            let (take, is_over) = (&take, &is_over);
            scope.spawn(move || {
                while !is_over.load(SeqCst) {
                    let _held = take(number);
                    thread::sleep(Duration::from_millis(2));
                }
            });
        }
        thread::sleep(Duration::from_millis(20));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(wait));
        is_over.store(true, SeqCst);
        outcome.unwrap();
    });
}

#[test]
fn a_writer_is_served_among_readers() {
    for how in [PinOptions::new(), with_long_deadline()] {
        let tiers = host_and_disk(4, 4);
        let buffer = units(&tiers, 1, Kept).remove(0);
        let write = || (0..5).for_each(|_| drop(buffer.write_with(with_long_deadline()).unwrap()));
        among_holders(|_| buffer.read_with(how).ok(), write);
    }
}

#[test]
fn a_large_buffer_or_set_is_served_among_small_ones() {
    for how in [PinOptions::new(), with_long_deadline()] {
        let tiers = host_and_disk(16, 64);
        let buffers = units(&tiers, 28, Kept);
        let wait = || {
            drop(
                tiers
                    .alloc_with(16 * UNIT, Kept, with_long_deadline())
                    .unwrap(),
            );
            drop(
                tiers
                    .read_all(&buffers[12..], with_long_deadline())
                    .unwrap(),
            );
        };
        among_holders(|number| buffers[number].read_with(how).ok(), wait);
        among_holders(|_| tiers.alloc_with(UNIT, Kept, how).ok(), wait);
    }
}

#[test]
fn a_holder_that_asks_for_more_passes_a_waiter_who_needs_what_it_holds() {
    let tiers = host_and_disk(4, 16);
    let buffers = units(&tiers, 2, Kept);
    let held = buffers[0].read().unwrap();
    let forever = PinOptions::new().with_deadline(Deadline::NEVER);
    thread::scope(|scope| {
        scope.spawn(|| drop(buffers[0].write_with(forever).unwrap()));
        scope.spawn(|| drop(tiers.alloc_with(4 * UNIT, Kept, forever).unwrap()));
        thread::sleep(Duration::from_millis(20));
        for how in [PinOptions::new(), forever] {
            assert_holds(&buffers[0].read_with(how).unwrap(), 0);
            assert_holds(&buffers[1].read_with(how).unwrap(), 1);
            drop(tiers.alloc_with(UNIT, Kept, how).unwrap());
        }
        drop(held);
    });
}

/// Calls `attempt` with no time to wait until it succeeds.
fn poll<T>(attempt: impl Fn(PinOptions) -> Result<T, Error>) -> T {
    let end = Deadline::from(AMPLE);
    loop {
        match attempt(PinOptions::new().with_deadline(Duration::ZERO)) {
            Ok(value) => return value,
            Err(error) => assert!(
                error.kind() == ErrorKind::TimedOut && !end.has_passed(),
                "{error}"
            ),
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn callers_with_no_time_to_wait_get_their_room_by_polling() {
    let tiers = host_and_disk(8, 64);
    let buffers = units(&tiers, 24, Kept);
    assert_holds(&poll(|how| tiers.read_all(&buffers[..6], how))[5], 5);
    drop(poll(|how| tiers.alloc_all([3 * UNIT; 2], Kept, how)));
    assert_eq!(
        tiers.prefetch(&buffers[8..14], PinOptions::new()).unwrap(),
        6
    );
    tiers.settle(AMPLE).unwrap();
    assert!(buffers[8..14].iter().all(|buffer| buffer.tier() == Some(0)));
    drop(buffers);
    assert_empty(&tiers);
}

#[test]
fn a_prefetch_returns_while_its_victims_wait_for_a_stream() {
    let tiers = host_and_disk(2, 8);
    let buffers = units(&tiers, 4, Kept);
    let (stream, controls) = Late::stalled_stream();
    for buffer in &buffers[2..] {
        buffer.read().unwrap().use_on(&stream).unwrap();
    }
    assert_eq!(tiers.prefetch(&buffers[..2], PinOptions::new()).unwrap(), 2);
    let error = tiers.settle(Duration::from_millis(20)).unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && buffers[0].tier() == Some(1));
    controls.stalled.store(false, SeqCst);
    tiers.settle(AMPLE).unwrap();
    assert_eq!([buffers[0].tier(), buffers[1].tier()], [Some(0); 2]);
    assert_intact(&buffers);
}

#[test]
fn a_dropped_buffer_that_is_to_be_fetched_or_spilled_keeps_no_new_one_out() {
    for dropped in [0, 3] {
        let tiers = host_and_disk(2, 4);
        let mut buffers = units(&tiers, 5, Kept);
        let (stream, controls) = Late::stalled_stream();
        for buffer in &buffers[3..] {
            buffer.read().unwrap().use_on(&stream).unwrap();
        }
        assert_eq!(tiers.prefetch(&buffers[..1], PinOptions::new()).unwrap(), 1);
        let soon = || PinOptions::new().with_deadline(Duration::from_millis(20));
        let kind = || tiers.alloc_with(UNIT, Kept, soon()).unwrap_err().kind();
        assert_eq!(kind(), ErrorKind::OutOfMemory);
        buffers.remove(dropped);
        assert_eq!(kind(), ErrorKind::TimedOut);
        controls.stalled.store(false, SeqCst);
        drop(tiers.alloc_with(UNIT, Kept, with_long_deadline()).unwrap());
        drop(buffers);
        assert_empty(&tiers);
    }
}

#[test]
fn freed_memory_is_reused_only_after_its_streams() {
    let tiers = on_demand().tier(HostBackend::new(), UNIT).build().unwrap();
    let (stream, controls) = Late::stalled_stream();
    tiers.alloc(UNIT).unwrap().use_on(&stream).unwrap();
    let soon = PinOptions::new().with_deadline(Duration::from_millis(20));
    let error = tiers.alloc_with(UNIT, Kept, soon).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    controls.stalled.store(false, SeqCst);
    drop(tiers.alloc_with(UNIT, Kept, with_long_deadline()).unwrap());
}

#[test]
fn sets_that_are_allocated_whole_never_wait_for_each_other() {
    let tiers = on_demand()
        .tier(HostBackend::new(), 256 * UNIT)
        .build()
        .unwrap();
    let allocate = || {
        for _ in 0..20 {
            let pins = tiers.alloc_all([UNIT; 200], Kept, with_long_deadline());
            assert_eq!(pins.unwrap().len(), 200);
        }
    };
    thread::scope(|scope| drop([scope.spawn(allocate), scope.spawn(allocate)]));
    let error = tiers
        .alloc_all([UNIT; 257], Kept, with_long_deadline())
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_empty(&tiers);
}

#[test]
fn an_error_about_a_set_says_which_buffer() {
    let (tiers, others) = (host_and_disk(3, 2), host_and_disk(1, 1));
    let (buffers, foreign) = (units(&tiers, 6, Discardable), units(&others, 1, Kept));
    let _writer = buffers[5].write().unwrap();
    let how = PinOptions::new();
    let errors = [
        tiers
            .read_all([4, 4, 0].map(|it| &buffers[it]), how)
            .unwrap_err(),
        tiers
            .read_all([4, 3, 5].map(|it| &buffers[it]), how)
            .unwrap_err(),
        tiers
            .write_all([3, 4, 3].map(|it| &buffers[it]), how)
            .unwrap_err(),
        tiers
            .read_all([&buffers[3], &buffers[4], &foreign[0]], how)
            .unwrap_err(),
        tiers.alloc_all([1, 2, usize::MAX], Kept, how).unwrap_err(),
    ];
    for error in errors {
        assert!(
            error.index() == Some(2) && error.to_string().contains("index 2"),
            "{error}"
        );
    }
    assert_eq!(buffers[0].read().unwrap_err().index(), None);
}

#[test]
fn a_duration_counts_from_each_call_and_a_fixed_time_does_not() {
    let tiers = host_and_disk(1, 1);
    let pool = Memory::new(
        Pool::builder(HostBackend::new())
            .limit(UNIT)
            .build()
            .unwrap(),
    );
    let (pin, _block) = (tiers.alloc(UNIT).unwrap(), pool.alloc(UNIT).unwrap());
    let wait = Duration::from_millis(30);
    let options = PinOptions::new().with_deadline(wait);
    let request = Request::new(UNIT).with_deadline(wait);
    let fixed = Deadline::from(wait);
    let fixed_request = Request::new(UNIT).with_deadline(fixed);
    for _ in 0..2 {
        let start = Instant::now();
        pin.buffer().read_with(options).unwrap_err();
        pool.alloc_with(request).unwrap_err();
        assert!(start.elapsed() >= wait * 19 / 10);
    }
    assert_eq!(fixed_request.started().deadline(), Some(fixed));
}

#[test]
fn many_tiers_share_a_handful_of_threads() {
    alone(|| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        let query = |_| {
            let builder = Tiers::builder().tier(HostBackend::new(), 4 * UNIT);
            builder.tier(Device::new(), 64 * UNIT).build().unwrap()
        };
        let queries: Vec<_> = (0..20).map(query).collect();
        assert_eq!(threads(), before);
        for tiers in &queries {
            assert_intact(&units(tiers, 32, Kept));
            tiers.settle(AMPLE).unwrap();
        }
        assert!(threads() <= before + 9, "{}", threads());
    });
}

#[test]
fn tiers_whose_devices_hang_do_not_stop_other_tiers() {
    let hung = |_| {
        let below = Memory::new(Device::new());
        below.controls.stalled.store(true, SeqCst);
        let builder = Tiers::builder().tier(HostBackend::new(), 8 * UNIT);
        let tiers = builder.tier(below.clone(), 64 * UNIT).watermarks(0.0, 0.0);
        let tiers = tiers.build().unwrap();
        (
            tiers.alloc_all([UNIT; 4], Kept, PinOptions::new()).unwrap(),
            below,
        )
    };
    let hung: Vec<_> = (0..10).map(hung).collect();
    let spilling = hung.into_iter().map(|(pins, below)| {
        (
            pins.into_iter().map(|pin| pin.unpin()).collect::<Vec<_>>(),
            below,
        )
    });
    let spilling: Vec<_> = spilling.collect();
    assert_intact(&units(&host_and_disk(2, 16), 12, Kept));
    (spilling.iter()).for_each(|(_, below)| below.controls.stalled.store(false, SeqCst));
}
