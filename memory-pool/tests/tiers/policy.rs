use std::sync::{Arc, Mutex, mpsc};

use memory_core::ErrorKind;
use memory_host::HostBackend;
use memory_pool::Retention::Discardable;
use memory_pool::{EvictionPolicy, Lru, Tiers};

use crate::contents::{assert_intact, units};
use crate::{UNIT, disk, on_demand};

/// Evicts the newest, checks that it is called as promised, and lets a test interfere.
struct Newest<F> {
    slots: Vec<usize>,
    evicting: F,
}

impl<F: FnMut(Option<usize>) -> Option<usize> + Send + 'static> EvictionPolicy for Newest<F> {
    fn admit(&mut self, slot: usize, size: usize) {
        assert!(!self.slots.contains(&slot) && size == UNIT);
        self.slots.push(slot);
    }

    fn touch(&mut self, slot: usize) {
        assert!(self.slots.contains(&slot));
    }

    fn remove(&mut self, slot: usize) {
        let position = self.slots.iter().position(|&known| known == slot);
        self.slots.remove(position.unwrap());
    }

    fn evict(&mut self) -> Option<usize> {
        (self.evicting)(self.slots.pop())
    }
}

fn with_newest(evicting: impl FnMut(Option<usize>) -> Option<usize> + Send + 'static) -> Tiers {
    let slots = Vec::new();
    let builder =
        on_demand().tier_with_policy(HostBackend::new(), 4 * UNIT, Newest { slots, evicting });
    builder.tier(disk(), 64 * UNIT).build().unwrap()
}

#[test]
fn a_policy_chooses_the_victims_with_no_lock_held() {
    let shared = Arc::new(Mutex::new(None::<Tiers>));
    let inside = Arc::clone(&shared);
    let tiers = with_newest(move |slot| {
        let tiers = inside.lock().unwrap().clone();
        assert_eq!(tiers.unwrap().stats().len(), 2);
        slot
    });
    *shared.lock().unwrap() = Some(tiers.clone());
    let buffers = units(&tiers, 12, Discardable);
    for _ in 0..3 {
        assert_intact(&buffers);
        assert!(buffers[..3].iter().all(|buffer| buffer.tier() == Some(0)));
    }
    shared.lock().unwrap().take();
}

#[test]
fn a_policy_that_asks_its_own_tiers_for_room_gets_an_error_and_no_deadlock() {
    let shared = Arc::new(Mutex::new(None::<Tiers>));
    let (inside, (report, outcome)) = (Arc::clone(&shared), mpsc::channel());
    let tiers = with_newest(move |slot| {
        if let Some(tiers) = inside.lock().unwrap().take() {
            report.send(tiers.alloc(UNIT).map(drop)).unwrap();
        }
        slot
    });
    *shared.lock().unwrap() = Some(tiers.clone());
    assert_intact(&units(&tiers, 6, Discardable));
    let error = outcome.recv().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
}

#[test]
fn a_policy_that_panics_lies_or_withholds_is_replaced() {
    let broken: [fn(Option<usize>) -> Option<usize>; 3] =
        [|_| panic!("on purpose"), |_| Some(usize::MAX), |_| None];
    for evicting in broken {
        let tiers = with_newest(evicting);
        assert_intact(&units(&tiers, 12, Discardable));
    }
}

#[test]
fn lru_evicts_in_order_of_last_use() {
    let mut lru = Lru::new();
    [5, 0, 9, 2].into_iter().for_each(|slot| lru.admit(slot, 1));
    lru.touch(5);
    lru.remove(9);
    lru.remove(1000);
    let order: Vec<_> = std::iter::from_fn(|| lru.evict()).collect();
    assert_eq!(order, [0, 2, 5]);
}
