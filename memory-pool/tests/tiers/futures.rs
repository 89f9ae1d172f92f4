//! Allocations and pins as futures.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{EvictionPolicy, Lru, PinOptions, Tiers};
use tokio::task::JoinSet;

use crate::contents::{Draws, assert_holds, assert_intact, bytes, units};
use crate::device::{Device, Late};
use crate::{AMPLE, KIB, MIB, UNIT, assert_empty, host_and_disk, on_demand};

const HOW: PinOptions = PinOptions::new();

fn on_one_thread<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    let in_time = async { tokio::time::timeout(AMPLE, future).await.unwrap() };
    runtime.unwrap().block_on(in_time)
}

fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// The disk and the stream stay stalled until every request has been polled and the only thread has
/// gone on to cancel some. A poll that waited for either would never return.
#[test]
fn a_thousand_requests_on_one_thread_wait_for_neither_a_disk_nor_a_stream_and_leak_nothing() {
    let slow = Memory::new(Device::new());
    let builder = Tiers::builder().tier(HostBackend::new(), 2 * MIB);
    let tiers = builder.tier(slow.clone(), 64 * MIB).build().unwrap();
    let buffers = Arc::new(units(&tiers, 400, Kept));
    tiers.settle(AMPLE).unwrap();
    let (stream, busy) = Late::stalled_stream();
    for buffer in buffers.iter().filter(|it| it.tier() == Some(0)).step_by(3) {
        buffer.read().unwrap().use_on(&stream).unwrap();
    }
    slow.controls.stalled.store(true, SeqCst);
    let (started, mut draws) = (Arc::new(AtomicUsize::new(0)), Draws(5));
    let served = on_one_thread(async {
        let (mut tasks, mut doomed) = (JoinSet::new(), Vec::new());
        for _ in 0..1000 {
            let (tiers, buffers, stream) = (tiers.clone(), buffers.clone(), stream.clone());
            let (first, size, started) = (
                draws.below(397),
                draws.size(4 * KIB, 128 * KIB),
                started.clone(),
            );
            let task = tasks.spawn(async move {
                started.fetch_add(1, SeqCst);
                let reply = tiers.alloc_async(size, Kept, HOW).await?;
                reply.use_on(&stream)?;
                let _reply = reply.unpin();
                let pins = tiers
                    .read_all_async(&buffers[first..first + 3], HOW)
                    .await?;
                tokio::task::yield_now().await;
                Ok::<_, Error>((
                    first,
                    pins.iter().map(|pin| pin.buffer()).collect::<Vec<_>>(),
                ))
            });
            doomed.extend((draws.below(3) == 0).then_some(task));
        }
        while started.load(SeqCst) < 1000 {
            tokio::task::yield_now().await;
        }
        let mut late = doomed.split_off(doomed.len() / 2);
        doomed.iter().for_each(|task| task.abort());
        tokio::time::sleep(Duration::from_millis(10)).await;
        assert!(tiers.settle(Deadline::NOW).is_err());
        slow.controls.stalled.store(false, SeqCst);
        busy.stalled.store(false, SeqCst);
        let mut served = Vec::new();
        while let Some(outcome) = tasks.join_next().await {
            if let Ok(outcome) = outcome {
                served.push(outcome.unwrap());
                late.pop().into_iter().for_each(|task| task.abort());
            }
        }
        tiers.settle_async().await.unwrap();
        served
    });
    assert!((600..900).contains(&served.len()), "{}", served.len());
    assert_eq!(tiers.stats()[0].pinned_bytes, 0);
    assert_intact(&buffers);
    drop((served, buffers));
    assert_empty(&tiers);
}

#[test]
fn futures_are_served_in_the_order_of_their_first_polls() {
    let tiers = on_demand()
        .tier(HostBackend::new(), 4 * UNIT)
        .build()
        .unwrap();
    let mut held = tiers.alloc_all([UNIT; 4], Kept, HOW).unwrap();
    let allocate = |units| Box::pin(tiers.alloc_async(units * UNIT, Kept, HOW));
    let [mut large, mut cancelled, mut small] = [3, 4, 1].map(allocate);
    for future in [&mut large, &mut cancelled, &mut small] {
        assert!(poll_once(future.as_mut()).is_pending());
    }
    held.truncate(3);
    assert!(poll_once(small.as_mut()).is_pending());
    held.clear();
    let large = on_one_thread(large).unwrap();
    assert!(poll_once(small.as_mut()).is_pending());
    drop(cancelled);
    assert_eq!(
        on_one_thread(small).unwrap().size() + large.size(),
        4 * UNIT
    );
}

#[test]
fn a_future_that_is_dropped_at_any_stage_gives_everything_back() {
    let tiers = host_and_disk(4, 32);
    let buffers = units(&tiers, 16, Kept);
    for round in 0..200 {
        let set = &buffers[round * 3 % 13..][..3];
        let mut pinning = pin!(tiers.write_all_async(set, HOW));
        let mut allocating = pin!(tiers.alloc_all_async([UNIT, 100], Kept, HOW));
        let _ = (poll_once(pinning.as_mut()), poll_once(allocating.as_mut()));
        thread::sleep(Duration::from_micros(round as u64 * 5));
    }
    assert_eq!(tiers.stats()[0].pinned_bytes, 0);
    assert_intact(&buffers);
    drop(buffers);
    assert_empty(&tiers);
}

#[test]
fn a_future_is_woken_once_by_the_release_that_serves_it_and_by_its_deadline() {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }
    let tiers = host_and_disk(2, 2);
    let mut writer = tiers.alloc(UNIT).unwrap();
    let (buffer, wakes) = (writer.buffer(), Arc::new(Count(AtomicUsize::new(0))));
    let soon = HOW.with_deadline(Duration::from_millis(10));
    let error = on_one_thread(buffer.write_async(soon)).unwrap_err();
    assert!(error.to_string().contains("pinned for writing"), "{error}");

    let mut reading = pin!(buffer.read_async(HOW));
    let waker = Waker::from(wakes.clone());
    assert!(
        reading
            .as_mut()
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
    drop(tiers.alloc(UNIT).unwrap());
    writer.write_at(0, bytes(4, UNIT)).unwrap();
    assert_eq!(wakes.0.load(SeqCst), 0);
    drop(writer);
    assert_eq!(wakes.0.load(SeqCst), 1);
    let Poll::Ready(pin) = poll_once(reading) else {
        panic!("it has been served");
    };
    assert_holds(&pin.unwrap(), 4);
}

#[cfg(feature = "telemetry")]
#[test]
fn a_poll_leaves_asking_a_budgets_other_holders_to_a_worker() -> Result<(), Error> {
    use std::sync::Mutex;
    use std::thread::ThreadId;

    use memory_core::Reclaim;
    use memory_telemetry::{Budget, Lease, MemoryBudget, MemoryResource};

    struct Holder(Lease, Mutex<Vec<ThreadId>>);
    impl Reclaim for Holder {
        fn reclaim(&self, bytes: usize, _: Deadline) -> usize {
            self.1.lock().unwrap().push(thread::current().id());
            self.0.shrink(bytes as u64);
            bytes
        }
        fn idle_bytes(&self) -> usize {
            0
        }
    }
    let resource = MemoryResource::adaptive_device("polled", "polled").with_capacity(1 << 30, None);
    let budget = Budget::new(&resource, MemoryBudget::Bytes(MIB as u64))?;
    let holder = Arc::new(Holder(budget.lease("sort", MIB as u64)?, Mutex::default()));
    holder.0.subscribe(Arc::downgrade(&holder) as _);
    let tiers = Tiers::builder()
        .tier(budget.wrap("tiers", HostBackend::new()), MIB)
        .build()?;
    drop(on_one_thread(tiers.alloc_async(UNIT, Kept, HOW))?);
    let askers = holder.1.lock().unwrap();
    assert!(!askers.is_empty() && !askers.contains(&thread::current().id()));
    Ok(())
}

/// Counts the uses of buffers. Each attempt to pin one is a use.
struct CountedUses(Lru, Arc<AtomicUsize>);

impl EvictionPolicy for CountedUses {
    fn admit(&mut self, slot: usize, size: usize) {
        self.0.admit(slot, size);
    }

    fn touch(&mut self, slot: usize) {
        self.1.fetch_add(1, SeqCst);
        self.0.touch(slot);
    }

    fn remove(&mut self, slot: usize) {
        self.0.remove(slot);
    }

    fn evict(&mut self) -> Option<usize> {
        self.0.evict()
    }
}

#[test]
fn requests_that_are_kept_out_are_not_tried_again_until_something_is_released() {
    for (is_future, is_pinned) in [(false, true), (true, true), (true, false)] {
        let uses = Arc::new(AtomicUsize::new(0));
        let policy = CountedUses(Lru::new(), uses.clone());
        let tiers = on_demand().tier(HostBackend::new(), 4 * UNIT);
        let tiers = tiers.tier_with_policy(HostBackend::new(), 3 * UNIT, policy);
        let tiers = tiers.build().unwrap();
        let buffers = units(&tiers, 2, Discardable);
        // With no pin it stays too, since it is too large for the tier below.
        let pin = tiers.alloc(4 * UNIT).unwrap();
        let held = (pin.buffer(), is_pinned.then_some(pin));

        let mut first = pin!(buffers[0].read_async(HOW));
        assert!(poll_once(first.as_mut()).is_pending());
        // The first holds the second back for a time, and then lets it try too.
        let error = match is_future {
            true => {
                let how = HOW.with_deadline(Duration::from_millis(1300));
                on_one_thread(buffers[1].read_async(how))
            }
            false => buffers[1].read(),
        };
        assert!(error.is_err());
        drop(held);
        assert_holds(&on_one_thread(first).unwrap(), 0);
        assert!(uses.load(SeqCst) < 100, "{uses:?} {is_future} {is_pinned}");
    }
}

#[test]
fn a_waker_that_panics_at_its_deadline_stops_no_background_work() {
    struct Panics(AtomicUsize);
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
            panic!("the waker is set to panic");
        }
    }
    let tiers = host_and_disk(2, 8);
    let writer = tiers.alloc(UNIT).unwrap();
    let (buffer, panics) = (writer.buffer(), Arc::new(Panics(AtomicUsize::new(0))));
    let mut reading = Box::pin(buffer.read_async(HOW.with_deadline(Duration::from_millis(100))));
    let waker = Waker::from(panics.clone());
    let polled = reading.as_mut().poll(&mut Context::from_waker(&waker));
    while polled.is_pending() && panics.0.load(SeqCst) == 0 {
        thread::sleep(Duration::from_millis(1));
    }
    drop((reading, polled, writer));
    let pin = on_one_thread(tiers.alloc_async(2 * UNIT, Kept, HOW));
    assert_eq!(pin.unwrap().tier(), 0);
}
