//! When each recent key was last used, whether or not its block is still cached.

/// Records to a set, which fill one cache line.
const WAYS: usize = 8;
const EPOCH_BITS: u32 = 24;
const EPOCH_MASK: u32 = (1 << EPOCH_BITS) - 1;

/// What is known of a key's last use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Use {
    /// In epochs.
    pub(super) age: u32,
    pub(super) kind: u8,
}

/// A set-associative table of ghost entries. A record is a 32-bit tag, an epoch and a kind, and
/// zero is no record. Two keys with one tag only mislead the ranking.
pub(super) struct History(Vec<u64>);

impl History {
    pub(super) fn new(records: usize) -> Self {
        Self(vec![0; records.max(1).next_multiple_of(WAYS)])
    }

    /// Replaces the record of `key` with one of the kind that `classify` gives for its last use.
    /// Returns the use of another key, if that had to be forgotten.
    pub(super) fn record(
        &mut self,
        key: u128,
        epoch: u32,
        classify: impl FnOnce(Option<Use>) -> u8,
    ) -> Option<Use> {
        let hash = mix(mix(key as u64) ^ (key >> 64) as u64);
        let (sets, _) = self.0.as_chunks_mut::<WAYS>();
        let index = (u128::from(hash) * sets.len() as u128) >> 64;
        let set = &mut sets[index as usize];
        let tag = u64::from((hash as u32).max(1));
        let read = |record: u64| {
            let age = epoch.wrapping_sub(record as u32 >> 8) & EPOCH_MASK;
            let kind = record as u8;
            (record != 0).then_some(Use { age, kind })
        };
        let own = set.iter().position(|record| record >> 32 == tag);
        let way = own.unwrap_or_else(|| {
            let age = |&way: &usize| read(set[way]).map_or(u32::MAX, |it| it.age);
            (0..WAYS).max_by_key(age).unwrap_or(0)
        });
        let replaced = read(set[way]);
        let kind = classify(own.and(replaced));
        set[way] = tag << 32 | u64::from(epoch << 8) | u64::from(kind);
        replaced.filter(|_| own.is_none())
    }
}

/// Not seeded, so that a replay gives the same hits each time.
fn mix(value: u64) -> u64 {
    let round = |x: u64| (x ^ x >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let mixed = round(round(value.wrapping_add(0x9e37_79b9_7f4a_7c15)));
    mixed ^ mixed >> 32
}
