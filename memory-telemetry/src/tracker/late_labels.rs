//! One thread's counts for the labels that came after the process's first ones.
//!
//! A label's index picks one of a fixed number of slots. A label that finds another in its slot
//! hands that one's counts in to the shared totals, so a thread's memory is bounded however many
//! labels it sees.

use std::array;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use memory_core_handles::Label;
use memory_core_handles::internal::lock;

use super::label_counts::{LabelCounts, LabelTotals, Sums};

const PAGES: usize = 32;
const SLOTS_IN_A_PAGE: usize = 16;

#[derive(Default)]
struct Slot {
    counts: LabelCounts,
    /// The index of its label, or zero, which is no late label's.
    index: AtomicUsize,
    /// The slot changes hands under this lock, for which only a reader ever contends.
    totals: Mutex<Option<Arc<LabelTotals>>>,
}

/// Pages of slots, each made when it is first needed.
#[derive(Default)]
pub(super) struct LateLabels([OnceLock<Box<[Slot; SLOTS_IN_A_PAGE]>>; PAGES]);

fn position(label: Label) -> (usize, usize) {
    let index = label.index();
    (index / SLOTS_IN_A_PAGE % PAGES, index % SLOTS_IN_A_PAGE)
}

impl LateLabels {
    fn slot(&self, label: Label) -> Option<&Slot> {
        let (page, at) = position(label);
        Some(&self.0[page].get()?[at])
    }

    /// The label's counts, if it has a slot.
    pub(super) fn get(&self, label: Label) -> Option<&LabelCounts> {
        let slot = self.slot(label)?;
        (slot.index.load(Relaxed) == label.index()).then_some(&slot.counts)
    }

    /// Gives the label a slot, and runs `count` on it. Only the owning thread calls this.
    pub(super) fn update(
        &self,
        label: Label,
        find_totals: impl FnOnce() -> Arc<LabelTotals>,
        count: impl FnOnce(&LabelCounts, &LabelTotals),
    ) {
        let (page, at) = position(label);
        let slot = &self.0[page].get_or_init(|| Box::new(array::from_fn(|_| Slot::default())))[at];
        let mut totals = lock(&slot.totals);
        if let Some(old) = totals.take_if(|_| slot.index.load(Relaxed) != label.index()) {
            old.take_over(&slot.counts);
        }
        slot.index.store(label.index(), Relaxed);
        count(&slot.counts, totals.get_or_insert_with(find_totals));
    }

    pub(super) fn sums(&self) -> Sums {
        let slots = self.0.iter().filter_map(OnceLock::get).flat_map(|it| &**it);
        slots.map(|slot| slot.counts.sums()).sum()
    }

    pub(super) fn sums_of(&self, label: Label) -> Sums {
        let _unchanging = self.slot(label).map(|slot| lock(&slot.totals));
        self.get(label).map(LabelCounts::sums).unwrap_or_default()
    }
}
