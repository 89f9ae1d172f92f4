//! How soon blocks of each kind are used again, learnt from the accesses.
//!
//! Time passes in epochs, each of which uses a sixteenth as many different blocks as the cache
//! holds, so every constant here is relative to the capacity. For each kind and age, the reuses
//! that were seen are divided by the time that blocks spent at that age. That rate is not biased by
//! blocks which are still waiting or have been forgotten. A block's *density* is the best ratio of
//! expected hits to expected time in the cache, over all the ages until which it could be kept.

use super::history::{History, Use};

/// One, two, three or more uses, each as the last block of a request or not.
pub(super) const KINDS: usize = 8;
const EPOCHS_PER_CAPACITY: usize = 16;
const SHORTEST_EPOCH: usize = 16;
/// The ages that are told apart, in epochs.
const HORIZON: usize = 256;
const BUCKETS: usize = bucket(HORIZON - 1) + 1;
const RECORDS_PER_BLOCK: usize = 12;
const MOST_RECORDS: usize = 1 << 27;
/// The share of the counts that survives an epoch.
const DECAY: f64 = 1.0 - 2.0 / HORIZON as f64;

/// Single ages up to 8, and then four buckets for each doubling.
const fn bucket(age: usize) -> usize {
    if age < 8 {
        return age;
    }
    let shift = age.ilog2() as usize - 2;
    4 * shift + (age >> shift)
}

type ByAge = [f64; BUCKETS];

pub(super) struct Reuse {
    history: History,
    capacity: usize,
    pub(super) epoch: u32,
    epoch_len: usize,
    used_in_epoch: usize,
    /// For each recent epoch, the blocks that have not been used since.
    waiting: Vec<[u32; KINDS]>,
    reuses: [ByAge; KINDS],
    exposure: [ByAge; KINDS],
    density: [ByAge; KINDS],
    /// LRU would still hold the blocks that are younger than this.
    lru_reach: usize,
    /// Recent hits, less those that LRU would have had.
    lead: f64,
}

impl Reuse {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            history: History::new(capacity.saturating_mul(RECORDS_PER_BLOCK).min(MOST_RECORDS)),
            capacity,
            epoch: 0,
            epoch_len: (capacity / EPOCHS_PER_CAPACITY).max(SHORTEST_EPOCH),
            used_in_epoch: 0,
            waiting: vec![[0; KINDS]; HORIZON],
            reuses: Default::default(),
            exposure: Default::default(),
            density: Default::default(),
            lru_reach: HORIZON,
            lead: 0.0,
        }
    }

    /// Notes a use of `key`, and returns the block's kind from now on.
    pub(super) fn observe(&mut self, key: u128, is_last: bool, was_hit: bool) -> u8 {
        let (mut previous, mut kind) = (None, 0);
        let forgotten = self.history.record(key, self.epoch, |last| {
            let earlier_uses = last.map_or(0, |it| (it.kind / 2 + 1).min(KINDS as u8 / 2 - 1));
            (previous, kind) = (last, 2 * earlier_uses + u8::from(is_last));
            kind
        });
        let is_recent = |it: &Use| (it.age as usize) < HORIZON;
        for ended in [forgotten, previous]
            .iter()
            .flatten()
            .filter(|it| is_recent(it))
        {
            let count = &mut self.waiting_at(ended.age)[usize::from(ended.kind)];
            *count = count.saturating_sub(1);
        }
        if let Some(Use { age, kind }) = previous.filter(is_recent) {
            self.reuses[usize::from(kind)][bucket(age as usize)] += 1.0;
        }
        let lru_would_hit = previous.is_some_and(|it| (it.age as usize) < self.lru_reach);
        self.lead += f64::from(i8::from(was_hit) - i8::from(lru_would_hit));
        self.waiting_at(0)[usize::from(kind)] += 1;
        self.used_in_epoch += usize::from(previous.is_none_or(|it| it.age > 0));
        if self.used_in_epoch == self.epoch_len {
            self.end_epoch();
        }
        kind
    }

    /// The density of a block of `kind` that was last used in `epoch`.
    pub(super) fn density(&self, kind: usize, epoch: u32) -> f64 {
        let age = self.epoch.wrapping_sub(epoch) as usize;
        self.density[kind][bucket(age.min(HORIZON - 1))]
    }

    /// Whether what was learnt has been doing worse than LRU, as it does when the workload changes.
    pub(super) fn is_behind_lru(&self) -> bool {
        self.lead < -(self.epoch_len as f64) / 4.0
    }

    fn waiting_at(&mut self, age: u32) -> &mut [u32; KINDS] {
        &mut self.waiting[self.epoch.wrapping_sub(age) as usize % HORIZON]
    }

    fn end_epoch(&mut self) {
        let (mut widths, mut younger) = ([0.0; BUCKETS], 0);
        for age in 0..HORIZON {
            if younger <= self.capacity {
                self.lru_reach = age + 1;
            }
            let (counts, at) = (*self.waiting_at(age as u32), bucket(age));
            widths[at] += 1.0;
            for (exposure, count) in self.exposure.iter_mut().zip(counts) {
                exposure[at] += f64::from(count);
                younger += count as usize;
            }
        }
        (self.epoch, self.used_in_epoch) = (self.epoch.wrapping_add(1), 0);
        *self.waiting_at(0) = [0; KINDS];

        let total =
            |counts: &[ByAge; KINDS], at: usize| counts.iter().map(|it| it[at]).sum::<f64>();
        let common: ByAge =
            std::array::from_fn(|at| total(&self.reuses, at) / (total(&self.exposure, at) + 1.0));
        for kind in 0..KINDS {
            let (reuses, exposure) = (&mut self.reuses[kind], &mut self.exposure[kind]);
            // A kind that has rarely been seen is taken to behave as all blocks do.
            let rates = std::array::from_fn(|at| {
                let prior = self.epoch_len as f64 * widths[at];
                (reuses[at] + prior * common[at]) / (exposure[at] + prior)
            });
            self.density[kind] = densities(&rates, &widths);
            reuses
                .iter_mut()
                .chain(exposure)
                .for_each(|it| *it *= DECAY);
        }
        self.lead *= 1.0 - 1.0 / EPOCHS_PER_CAPACITY as f64;
    }
}

fn densities(rates: &ByAge, widths: &ByAge) -> ByAge {
    let survival: ByAge = std::array::from_fn(|at| (-rates[at] * widths[at]).exp());
    std::array::from_fn(|age| {
        let (mut unused, mut hits, mut time, mut best) = (1.0, 0.0, 0.0, 0f64);
        for at in age..BUCKETS {
            let stay = unused * widths[at] / (1.0 + rates[at] * widths[at] / 2.0);
            hits += stay * rates[at];
            time += stay;
            unused *= survival[at];
            best = best.max(hits / time);
        }
        best
    })
}
