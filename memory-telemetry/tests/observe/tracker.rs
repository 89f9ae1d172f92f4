#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;

use memory_core::conformance::{self, Faults, Faulty};
use memory_core::prelude::*;
use memory_core::{Access, Allocation, BackendInfo, StorageKind};
use memory_host::HostBackend;
use memory_telemetry::{Tracker, Usage};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// The default tracker, the exact one, and the one that keeps every block.
fn each_mode<B: Backend>(upstream: impl Fn() -> B) -> [Memory<Tracker<B>>; 3] {
    let builder = || Tracker::builder(upstream());
    [
        Tracker::new(upstream()),
        builder().exact_peaks().build().unwrap(),
        builder().blocks().build().unwrap(),
    ]
    .map(Memory::new)
}

fn labelled(size: usize, label: impl Into<Label>) -> Request<'static> {
    Request::new(size).with_label(label)
}

#[test]
fn every_mode_conforms_and_ends_with_nothing_live() {
    for memory in each_mode(HostBackend::new) {
        assert!(
            conformance::check(memory.clone())
                .unwrap()
                .passed()
                .contains(&"virtual memory")
        );
        let usage = memory.usage();
        assert!(usage.allocations > 0 && usage.peak_bytes > 0);
        assert_eq!(
            (usage.live_bytes, usage.live_blocks, memory.leak_report()),
            (0, 0, None)
        );
    }
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn on_one_thread_every_mode_matches_a_model(
        steps in prop::collection::vec((any::<bool>(), 0..100_usize, 0..23_u32, 1..4_usize), 1..150),
    ) {
        // Enough labels to outgrow the inline table.
        let labels: Vec<_> = (0..300).map(|i| Label::new(&format!("model {i}"))).collect();
        for memory in each_mode(HostBackend::new) {
            let (mut live, mut all, mut each) = (Vec::<(Block, usize)>::new(), Usage::default(), [Usage::default(); 300]);
            for &(is_free, pick, power, factor) in &steps {
                if is_free && !live.is_empty() {
                    let (block, label) = live.swap_remove(pick % live.len());
                    for usage in [&mut all, &mut each[label]] {
                        usage.live_bytes -= block.size() as u64;
                        usage.live_blocks -= 1;
                    }
                } else {
                    let (label, size) = (pick % 4 * 99, factor << power);
                    live.push((memory.alloc_with(labelled(size, labels[label])).unwrap(), label));
                    for usage in [&mut all, &mut each[label]] {
                        usage.live_bytes += size as u64;
                        usage.total_bytes += size as u64;
                        usage.live_blocks += 1;
                        usage.allocations += 1;
                        usage.peak_bytes = usage.peak_bytes.max(usage.live_bytes);
                    }
                }
            }
            let snapshot = memory.snapshot();
            prop_assert_eq!((snapshot.usage, snapshot.peak_error_bytes), (all, 0));
            for (label, expected) in labels.iter().zip(each) {
                prop_assert_eq!(snapshot.labels.get(label.as_str()).copied().unwrap_or_default(), expected);
            }
        }
    }
}

#[test]
fn with_many_threads_the_peak_is_within_its_stated_error_and_the_rest_is_exact() {
    const THREADS: usize = 4;
    for (memory, is_exact) in each_mode(HostBackend::new)
        .into_iter()
        .zip([false, true, true])
    {
        let together = std::sync::Barrier::new(THREADS);
        let blocks: Vec<_> = thread::scope(|scope| {
            let fill = || {
                let blocks: Vec<_> = (0..200).map(|_| memory.alloc(50_000).unwrap()).collect();
                together.wait();
                blocks
            };
            [(); THREADS]
                .map(|()| scope.spawn(fill))
                .into_iter()
                .flat_map(|thread| thread.join().unwrap())
                .collect()
        });
        let peak = 50_000 * blocks.len() as u64;
        assert_eq!(memory.usage().live_bytes, peak);
        drop(blocks);

        let snapshot = memory.snapshot();
        assert_eq!(
            (snapshot.usage.live_bytes, snapshot.usage.total_bytes),
            (0, peak)
        );
        assert!(snapshot.usage.peak_bytes.abs_diff(peak) <= snapshot.peak_error_bytes);
        assert_eq!(snapshot.peak_error_bytes == 0, is_exact);
        assert!(snapshot.peak_error_bytes <= (THREADS as u64 + 1) << 20);
    }
}

#[test]
fn blocks_handed_to_another_thread_do_not_inflate_the_peak() {
    let memory = Memory::new(Tracker::new(HostBackend::new()));
    thread::scope(|scope| {
        let (send, receive) = mpsc::sync_channel::<Block>(8);
        scope.spawn(|| receive.into_iter().for_each(drop));
        (0..2000).for_each(|_| send.send(memory.alloc(50_000).unwrap()).unwrap());
    });
    let snapshot = memory.snapshot();
    assert_eq!(
        (snapshot.usage.live_bytes, snapshot.peak_error_bytes),
        (0, 2 << 20)
    );
    assert!(snapshot.usage.peak_bytes <= 10 * 50_000 + snapshot.peak_error_bytes);
}

#[test]
fn p5_many_threads_allocate_zero_bytes() {
    for memory in each_mode(HostBackend::new) {
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let empty: Vec<_> = (0..500).map(|_| memory.alloc(0).unwrap()).collect();
                    assert!(empty.iter().all(|block| block.size() == 0));
                });
            }
        });
        assert_eq!(
            (memory.usage(), memory.leak_report()),
            (Usage::default(), None)
        );
    }
}

/// Has one address. While it takes that back, it lets another thread be handed it.
#[derive(Debug)]
struct OneAddress {
    info: BackendInfo,
    addr: usize,
    releases: AtomicUsize,
    handover: Mutex<(mpsc::Sender<()>, mpsc::Receiver<()>)>,
}

// SAFETY: the address is that of a leaked, initialised word, and the test asks for one byte at a
// time and never before the last holder's release has begun.
unsafe impl Backend for OneAddress {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    unsafe fn allocate(&self, request: &Request<'_>) -> Result<Allocation, Error> {
        Ok(Allocation::new(self.addr, request))
    }

    unsafe fn release(&self, _: Allocation, _: &[Stream]) {
        if self.releases.fetch_add(1, SeqCst) == 0 {
            let (released, taken) = &*self.handover.lock().unwrap();
            released.send(()).unwrap();
            taken.recv().unwrap();
        }
    }
}

#[test]
fn p6_an_address_that_is_handed_out_again_during_its_free_keeps_its_record() {
    static WORD: AtomicUsize = AtomicUsize::new(0);
    let ((released, on_release), (taken, on_taken)) = (mpsc::channel(), mpsc::channel());
    let upstream = OneAddress {
        info: BackendInfo::new("one address", StorageKind::System, Access::Shared),
        addr: WORD.as_ptr().expose_provenance(),
        releases: AtomicUsize::new(0),
        handover: Mutex::new((released, on_taken)),
    };
    let memory = Memory::new(Tracker::builder(upstream).blocks().build().unwrap());
    let first = memory.alloc_with(labelled(1, "first")).unwrap();
    let freeing = thread::spawn(move || drop(first));
    on_release.recv().unwrap();
    let second = memory.alloc_with(labelled(1, "second")).unwrap();
    taken.send(()).unwrap();
    freeing.join().unwrap();

    let snapshot = memory.snapshot();
    assert_eq!(
        snapshot
            .blocks
            .iter()
            .map(|block| &block.label)
            .collect::<Vec<_>>(),
        ["second"]
    );
    assert_eq!(
        (snapshot.usage.live_bytes, snapshot.usage.peak_bytes),
        (1, 1)
    );
    drop(second);
    assert_eq!(memory.leak_report(), None);
}

#[test]
fn pages_are_counted_under_the_label_of_their_commit_however_they_are_decommitted() {
    for memory in each_mode(HostBackend::new) {
        let paging = memory.virtual_memory().unwrap();
        let page = paging.page_size();
        let held = |label| {
            let usage = memory.usage_of(label);
            (usage.live_bytes as usize / page, usage.live_blocks)
        };
        // SAFETY: every range is whole pages of the reservation, committed once before its one
        // decommit, and never touched.
        unsafe {
            let range = paging
                .reserve(&Request::new(8 * page).with_align(page))
                .unwrap();
            let at = |pages: usize| range.addr() + pages * page;
            assert_eq!(memory.usage(), Usage::default());
            let _ = paging.commit(at(0), &labelled(5 * page, "left")).unwrap();
            let _ = paging.commit(at(5), &labelled(3 * page, "right")).unwrap();
            paging.decommit(at(1), page);
            assert_eq!((held("left"), held("right")), ((4, 2), (3, 1)));
            paging.decommit(at(4), 2 * page);
            assert_eq!((held("left"), held("right")), ((3, 2), (2, 1)));
            [(0, 1), (2, 2), (6, 2)]
                .into_iter()
                .for_each(|(first, pages)| paging.decommit(at(first), pages * page));
            paging.unreserve(range);
        }
        let usage = memory.usage();
        assert_eq!((usage.live_blocks, usage.allocations), (0, 2));
        assert_eq!(
            [usage.live_bytes, usage.peak_bytes, usage.total_bytes],
            [0, 8, 8].map(|pages| pages * page as u64)
        );
    }
}

#[test]
fn whichever_upstream_call_fails_the_counts_stay_right() {
    let faults = Faults::new();
    for failing in 1..=4 {
        for memory in each_mode(|| Faulty::new(HostBackend::new(), &faults)) {
            faults.fail_nth(failing);
            let blocks: Vec<_> = (1..=4)
                .filter_map(|size| memory.alloc_with(labelled(size, "sweep")).ok())
                .collect();
            let usage = memory.usage_of("sweep");
            assert_eq!(
                (
                    usage.live_bytes,
                    usage.allocations,
                    usage.failed_allocations
                ),
                (10 - failing, 3, 1)
            );
            assert_eq!(usage, memory.usage());
            drop(blocks);
            assert!(faults.is_clean() && memory.leak_report().is_none());
        }
    }
}

#[test]
fn a_block_dropped_while_its_thread_exits_is_counted() {
    thread_local!(static KEPT: RefCell<Option<Block>> = const { RefCell::new(None) });
    for memory in each_mode(HostBackend::new) {
        let shared = memory.clone();
        // The slot is made first, so it is destroyed after the thread has lost its counters.
        thread::spawn(move || KEPT.with(|kept| *kept.borrow_mut() = shared.alloc(100).ok()))
            .join()
            .unwrap();
        let usage = memory.usage();
        assert_eq!(
            (usage.live_bytes, usage.peak_bytes, usage.allocations),
            (0, 100, 1)
        );
    }
}

#[test]
fn the_leak_report_names_the_largest_holder_first_and_the_calls_that_allocated() {
    #[inline(never)]
    fn forgetful_loader(memory: &Memory<Tracker<HostBackend>>) -> Vec<Block> {
        (0..2)
            .map(|_| memory.alloc_with(labelled(4096, "weights")).unwrap())
            .collect()
    }
    let traced = Tracker::builder(HostBackend::new())
        .backtraces()
        .build()
        .unwrap();
    for (tracker, has_calls) in [(Tracker::new(HostBackend::new()), false), (traced, true)] {
        let memory = Memory::new(tracker);
        let _live = (memory.alloc(1024).unwrap(), forgetful_loader(&memory));
        drop(memory.alloc_with(labelled(1 << 20, "freed")));
        let report = memory.leak_report().unwrap();
        assert!(
            report.starts_with(
                "host: still live: 9 KiB in 3 blocks\n  \"weights\": 8 KiB in 2 blocks"
            ),
            "{report}"
        );
        assert!(report.contains("no label: 1 KiB in 1 block") && !report.contains("\"freed\""));
        assert_eq!(report.contains("forgetful_loader"), has_calls);
    }
}
