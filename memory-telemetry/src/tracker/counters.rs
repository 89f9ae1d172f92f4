//! Bytes and blocks by label, counted by each thread on its own.

use std::array;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use memory_core_handles::Label;
use memory_core_handles::internal::{ForkStamp, PerThread, Reserved, lock};

use super::gauge::{Gauge, LocalCounter, LocalGauge};
use super::history::History;
use super::label_counts::{LabelCounts, LabelTotals, Sums};
use super::late_labels::LateLabels;
use crate::report::Usage;

/// The process's first labels, which are all that most programs have, are found by their index.
const EARLY_LABELS: usize = 128;

/// In rising order of cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    #[default]
    Sharded,
    /// Every change is published at once.
    Exact,
    /// Exact, and every block goes into the live ranges. No thread gets a shard, so the fast path
    /// declines without having to check the mode.
    PerBlock,
}

pub(super) struct Counters {
    /// A forked child counts nothing and reads nothing, since it may have inherited any lock.
    pub(super) process: ForkStamp,
    shards: PerThread<Shard>,
    shared: Box<Shared>,
}

/// Apart from the read-only data of the fast path, which its writes would evict.
#[repr(align(128))]
struct Shared {
    mode: Mode,
    gauge: Gauge,
    history: Option<History>,
    early: [OnceLock<(Label, LabelTotals)>; EARLY_LABELS],
    /// By the label's index. It is locked after a slot of a shard, never before.
    late: Mutex<BTreeMap<usize, (Label, Arc<LabelTotals>)>>,
    /// For threads that have no shard of their own, one at a time.
    spare: Shard,
    spare_lock: Mutex<()>,
    spare_used: AtomicBool,
}

struct Shard {
    /// The peak of a sum is not the sum of the peaks, so all labels together have a gauge too.
    all: LocalGauge,
    early: [LabelCounts; EARLY_LABELS],
    late: LateLabels,
    /// For the history.
    repeats: LocalCounter,
}

impl Shard {
    fn new() -> Self {
        Self {
            all: LocalGauge::default(),
            early: array::from_fn(|_| LabelCounts::default()),
            late: LateLabels::default(),
            repeats: LocalCounter::default(),
        }
    }

    fn sums(&self) -> Sums {
        let early = self.early.iter().map(LabelCounts::sums);
        early.chain([self.late.sums()]).sum()
    }

    fn sums_of(&self, label: Label) -> Sums {
        let early = self.early.get(label.index());
        early.map_or_else(|| self.late.sums_of(label), LabelCounts::sums)
    }

    /// Counts an allocation, unless that calls for publishing.
    #[inline(always)]
    fn try_allocated(&self, counts: &LabelCounts, bytes: i64) -> Option<()> {
        let (live, all) = (counts.live.try_add(bytes)?, self.all.try_add(bytes)?);
        counts.live.net().set(live);
        self.all.net().set(all);
        counts.total_bytes.add(bytes);
        counts.allocations.add(1);
        Some(())
    }

    #[inline(always)]
    fn try_freed(&self, counts: &LabelCounts, bytes: i64, blocks: i64) -> Option<()> {
        let (live, all) = (counts.live.try_sub(bytes)?, self.all.try_sub(bytes)?);
        counts.live.net().set(live);
        self.all.net().set(all);
        counts.frees.add(blocks);
        Some(())
    }
}

impl Counters {
    /// With the figures of a `pool` beneath, it keeps a timeline too.
    pub(super) fn new(mode: Mode, pool: Option<&Reserved>) -> Self {
        Self {
            process: ForkStamp::now(),
            shards: PerThread::new(),
            shared: Box::new(Shared {
                mode,
                gauge: Gauge::default(),
                history: pool.cloned().map(History::new),
                early: array::from_fn(|_| OnceLock::new()),
                late: Mutex::default(),
                spare: Shard::new(),
                spare_lock: Mutex::new(()),
                spare_used: AtomicBool::new(false),
            }),
        }
    }

    pub(super) fn history(&self) -> Option<&History> {
        self.shared.history.as_ref()
    }

    pub(super) fn mode(&self) -> Mode {
        self.shared.mode
    }

    /// [`allocated`](Self::allocated), if that takes only this thread's own counts. Otherwise it
    /// does nothing, so the fast path has no call in it and needs no stack frame.
    #[inline(always)]
    pub(super) fn try_allocated(&self, label: Label, bytes: usize) -> Option<()> {
        let shard = self.shards.get()?;
        shard.try_allocated(shard.early.get(label.index())?, bytes as i64)
    }

    /// Likewise for [`freed`](Self::freed).
    #[inline(always)]
    pub(super) fn try_freed(&self, label: Label, bytes: usize) -> Option<()> {
        let shard = self.shards.get()?;
        shard.try_freed(shard.early.get(label.index())?, bytes as i64, 1)
    }

    /// This thread's shard and its counts for a late label, if it has both.
    fn late_counts(&self, label: Label) -> Option<(&Shard, &LabelCounts)> {
        let shard = self
            .shards
            .get()
            .filter(|_| label.index() >= EARLY_LABELS)?;
        Some((shard, shard.late.get(label)?))
    }

    pub(super) fn allocated(&self, label: Label, bytes: usize) {
        let (late, bytes) = (self.late_counts(label), bytes as i64);
        if late.is_none_or(|(shard, counts)| shard.try_allocated(counts, bytes).is_none()) {
            self.update(label, bytes, |counts| {
                counts.total_bytes.add(bytes);
                counts.allocations.add(1);
            });
        }
    }

    /// `blocks` is one for a whole block, and less where pieces of it stay live.
    pub(super) fn freed(&self, label: Label, bytes: usize, blocks: i64) {
        let (late, bytes) = (self.late_counts(label), bytes as i64);
        if late.is_none_or(|(shard, counts)| shard.try_freed(counts, bytes, blocks).is_none()) {
            self.update(label, -bytes, |counts| counts.frees.add(blocks));
        }
    }

    #[cold]
    pub(super) fn failed(&self, label: Label) {
        match self.early_totals(label) {
            Some(totals) => totals.failures.fetch_add(1, Relaxed),
            None => self.late_totals(label).failures.fetch_add(1, Relaxed),
        };
    }

    /// New counts have no slack, so a label's first use comes here, which registers the label.
    fn update(&self, label: Label, change: i64, count: impl FnOnce(&LabelCounts)) {
        let shared = &*self.shared;
        let own = match shared.mode {
            Mode::PerBlock => None,
            _ => self.shards.get_or(Shard::new),
        };
        let _guard;
        let shard = match own {
            Some(shard) => shard,
            None => {
                _guard = lock(&shared.spare_lock);
                shared.spare_used.store(true, Relaxed);
                &shared.spare
            }
        };
        let publish = |local: &LocalGauge, gauge: &Gauge| {
            local.net().add(change);
            let is_exact = shared.mode != Mode::Sharded;
            local.publish(gauge, if is_exact { 0 } else { gauge.slack() })
        };
        let count_in = |counts: &LabelCounts, totals: &LabelTotals| {
            count(counts);
            publish(&counts.live, &totals.gauge);
        };
        match self.early_totals(label) {
            Some(totals) => count_in(&shard.early[label.index()], totals),
            None => (shard.late).update(label, || self.late_totals(label), count_in),
        }
        let live = publish(&shard.all, &shared.gauge);
        if let Some(history) = &shared.history {
            history.note(live, &shard.repeats);
        }
    }

    fn early_totals(&self, label: Label) -> Option<&LabelTotals> {
        let slot = self.shared.early.get(label.index())?;
        Some(&slot.get_or_init(|| (label, LabelTotals::default())).1)
    }

    fn late_totals(&self, label: Label) -> Arc<LabelTotals> {
        let mut late = lock(&self.shared.late);
        let entry = late.entry(label.index());
        entry.or_insert_with(|| (label, Arc::default())).1.clone()
    }

    /// Maps every label that has been asked for.
    fn map_labels<T>(&self, map: impl Fn(Label, &LabelTotals) -> T) -> Vec<T> {
        let late = lock(&self.shared.late);
        let early = self.shared.early.iter().filter_map(OnceLock::get);
        let early = early.map(|(label, totals)| map(*label, totals));
        (early.chain(late.values().map(|(label, totals)| map(*label, totals)))).collect()
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        let spare = self
            .shared
            .spare_used
            .load(Relaxed)
            .then_some(&self.shared.spare);
        self.shards.iter().chain(spare)
    }

    /// Every label that has been asked for.
    pub(super) fn labels(&self) -> Vec<Label> {
        self.map_labels(|label, _| label)
    }

    pub(super) fn usage(&self) -> Usage {
        let totals = self.map_labels(|_, totals| (totals.sums(), totals.failures.load(Relaxed)));
        let kept = self.shards().map(Shard::sums);
        let sums = kept.chain(totals.iter().map(|it| it.0));
        let failures = totals.iter().map(|it| it.1).sum();
        sums.sum::<Sums>().usage(&self.shared.gauge, failures)
    }

    pub(super) fn usage_of(&self, label: Label) -> Usage {
        let usage = |totals: &LabelTotals| {
            let kept = self.shards().map(|shard| shard.sums_of(label));
            (kept.chain([totals.sums()]).sum::<Sums>())
                .usage(&totals.gauge, totals.failures.load(Relaxed))
        };
        match self.shared.early.get(label.index()) {
            Some(slot) => slot.get().map(|it| usage(&it.1)),
            None => {
                let totals = lock(&self.shared.late).get(&label.index()).cloned();
                totals.map(|it| usage(&it.1))
            }
        }
        .unwrap_or_default()
    }

    pub(super) fn peak_error_bytes(&self) -> u64 {
        let threads = self.shards().count() as u64;
        if self.mode() != Mode::Sharded || threads <= 1 {
            return 0;
        }
        let slacks = self.map_labels(|_, totals| totals.gauge.slack());
        let slack = slacks.into_iter().fold(self.shared.gauge.slack(), i64::max);
        threads.saturating_mul(slack.cast_unsigned())
    }
}
