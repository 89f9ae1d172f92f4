//! The tiers against a map of the bytes that each buffer should hold.

use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, ReadPin, TieredBuffer, Tiers};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::contents::{assert_copies_out, assert_holds, bytes, store};
use crate::device::Device;
use crate::{AMPLE, KIB, assert_empty, disk};

#[derive(Clone, Debug)]
enum Action {
    Allocate { size: usize, kept: bool },
    Free(Index),
    Write(Index, Vec<usize>),
    Read(Vec<Index>, Vec<usize>),
    Hold(Index),
    LetGo,
    CopyOut(Index),
    Prefetch(Vec<Index>),
    Settle,
}

fn action() -> impl Strategy<Value = Action> {
    let one = any::<Index>;
    let some = || prop::collection::vec(one(), 1..4);
    let tiers = || prop::sample::select(vec![vec![0], vec![1], vec![0, 1]]);
    let size = prop_oneof![0..200usize, 0..40 * KIB];
    prop_oneof![
        6 => (size, any::<bool>()).prop_map(|(size, kept)| Action::Allocate { size, kept }),
        1 => one().prop_map(Action::Free),
        3 => (one(), tiers()).prop_map(|(index, tiers)| Action::Write(index, tiers)),
        3 => (some(), tiers()).prop_map(|(set, tiers)| Action::Read(set, tiers)),
        1 => one().prop_map(Action::Hold),
        1 => Just(Action::LetGo),
        1 => one().prop_map(Action::CopyOut),
        1 => some().prop_map(Action::Prefetch),
        1 => Just(Action::Settle),
    ]
}

struct Expected {
    buffer: TieredBuffer,
    seed: usize,
    kept: bool,
}

struct Model {
    tiers: Tiers,
    live: Vec<Expected>,
    /// With the seed and the address that each must keep.
    held: Vec<(ReadPin, usize, usize)>,
    /// Whether the tiers are so large that only pins can make them refuse.
    roomy: bool,
}

impl Model {
    /// The value, or `None` after an error that the state of `involved` accounts for.
    fn excuse<T>(&self, result: Result<T, Error>, involved: &[&Expected]) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let is_held = |it: &&Expected| self.held.iter().any(|held| held.1 == it.seed);
        let is_gone = |it: &&Expected| !it.kept && it.buffer.tier().is_none();
        let excused = match error.kind() {
            ErrorKind::Discarded => !self.roomy && involved.iter().any(is_gone),
            ErrorKind::TimedOut => involved.iter().any(is_held),
            ErrorKind::OutOfMemory => !self.roomy || !self.held.is_empty() || involved.len() > 1,
            _ => false,
        };
        assert!(excused, "{error}");
        None
    }

    fn apply(&mut self, seed: usize, action: Action) {
        let within = |tiers: Vec<usize>| PinOptions::new().with_tiers(tiers);
        let pick = |set: &[Index]| -> Vec<_> { set.iter().map(|it| it.get(&self.live)).collect() };
        match action {
            Action::Allocate { size, kept } => {
                let retention = if kept { Kept } else { Discardable };
                let buffer = self.excuse(store(&self.tiers, seed, size, retention), &[]);
                self.live
                    .extend(buffer.map(|buffer| Expected { buffer, seed, kept }));
            }
            Action::LetGo => self.held.clear(),
            Action::Settle => self.tiers.settle(AMPLE).unwrap(),
            _ if self.live.is_empty() => {}
            Action::Free(index) => drop(self.live.swap_remove(index.index(self.live.len()))),
            Action::Write(index, tiers) => {
                let it = index.get(&self.live);
                if let Some(mut pin) = self.excuse(it.buffer.write_with(within(tiers)), &[it]) {
                    assert!(self.held.iter().all(|held| held.1 != it.seed));
                    assert_holds(&pin, it.seed);
                    pin.write_at(0, bytes(seed, pin.size())).unwrap();
                    index.get_mut(&mut self.live).seed = seed;
                }
            }
            Action::Read(set, tiers) => {
                let set = pick(&set);
                let buffers = set.iter().map(|it| &it.buffer);
                let pins = self.excuse(self.tiers.read_all(buffers, within(tiers.clone())), &set);
                for (pin, it) in pins.iter().flatten().zip(set) {
                    assert!(tiers.contains(&pin.tier()) || pin.size() == 0);
                    assert_holds(pin, it.seed);
                }
            }
            Action::Hold(index) => {
                let it = index.get(&self.live);
                if let Some(pin) = self.excuse(it.buffer.read(), &[it]) {
                    let addr = pin.addr();
                    self.held.push((pin, it.seed, addr));
                }
            }
            Action::CopyOut(index) => {
                let it = index.get(&self.live);
                let mut found = vec![0u8; it.buffer.size()];
                if self.excuse(it.buffer.copy_to(&mut found), &[it]).is_some() {
                    assert_holds(&found, it.seed);
                }
            }
            Action::Prefetch(set) => {
                let buffers = pick(&set).into_iter().map(|it| &it.buffer);
                self.tiers.prefetch(buffers, PinOptions::new()).unwrap();
            }
        }
    }

    fn check(&self) {
        for tier in self.tiers.stats() {
            assert!(tier.pinned_bytes <= tier.used_bytes && tier.used_bytes <= tier.capacity_bytes);
        }
        for (pin, seed, addr) in &self.held {
            assert_eq!(pin.buffer().read().unwrap().addr(), *addr);
            assert_holds(pin, *seed);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_buffer_holds_what_was_last_written_and_everything_comes_back(
        capacities in [48..160usize, 48..160usize, 16..200usize],
        (roomy, on_demand) in any::<(bool, bool)>(),
        actions in prop::collection::vec(action(), 1..120),
    ) {
        let counts = Faults::new();
        let (low, high) = if on_demand { (1.0, 1.0) } else { (0.4, 0.7) };
        let last = if roomy { 8192 } else { capacities[2] };
        let tiers = Tiers::builder()
            .tier(Faulty::new(Device::new(), &counts), capacities[0] * KIB)
            .tier(Faulty::new(HostBackend::new(), &counts), capacities[1] * KIB)
            .tier(Faulty::new(disk(), &counts), last * KIB)
            .watermarks(low, high)
            .build()
            .unwrap();
        let mut model = Model { tiers, live: Vec::new(), held: Vec::new(), roomy };
        for (seed, action) in actions.into_iter().enumerate() {
            model.apply(seed, action);
            model.check();
        }
        model.held.clear();
        for it in model.live.drain(..).filter(|it| it.kept) {
            assert_copies_out(&it.buffer, it.seed);
        }
        assert_empty(&model.tiers);
        drop(model);
        prop_assert!(counts.is_clean());
    }
}
