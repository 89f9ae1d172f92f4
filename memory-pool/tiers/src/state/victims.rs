//! The order in which buffers leave one tier.

use std::collections::VecDeque;

use super::checked_policy::{CheckedPolicy, Event, PolicyCall};
use crate::growth::grow_to;
use crate::{EvictionPolicy, Lru};

/// Events are handed to the policy at the latest when this many have gathered.
const MAX_EVENTS: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// Not a candidate: new, in use, or kept in the last tier.
    Ineligible,
    /// A clean copy of a buffer that is also in a higher tier. These usually go first.
    Duplicate,
    /// Known to the policy.
    Candidate,
    /// Chosen for eviction. A use makes it a candidate again.
    Victim,
    /// A victim for which no tier below had room.
    Blocked,
}

pub(crate) struct Victims {
    standings: Vec<Standing>,
    /// `None` while it is being called.
    policy: Option<CheckedPolicy>,
    log: Vec<Event>,
    candidates: usize,
    wanted: usize,
    /// The policy's choices. Like `displaced`, it may hold slots that have since been used or freed.
    chosen: VecDeque<usize>,
    /// Victims that were chosen for where they lie.
    displaced: VecDeque<usize>,
    duplicates: Lru,
    /// Duplicates go only when nothing else can.
    pub(crate) spares_duplicates: bool,
    blocked: Lru,
    /// How many of the oldest blocked victims might fit below by now.
    unscanned: usize,
}

impl Victims {
    pub(super) fn new(policy: Box<dyn EvictionPolicy>, spares_duplicates: bool) -> Self {
        Self {
            standings: Vec::new(),
            policy: Some(CheckedPolicy::new(policy)),
            log: Vec::new(),
            candidates: 0,
            wanted: 0,
            chosen: VecDeque::new(),
            displaced: VecDeque::new(),
            duplicates: Lru::new(),
            spares_duplicates,
            blocked: Lru::new(),
            unscanned: 0,
        }
    }

    fn set(&mut self, slot: usize, standing: Standing) -> Standing {
        if slot >= self.standings.len() {
            grow_to(&mut self.standings, slot + 1, |_| Standing::Ineligible);
        }
        let before = std::mem::replace(&mut self.standings[slot], standing);
        self.candidates += usize::from(standing == Standing::Candidate);
        match before {
            Standing::Candidate => self.candidates -= 1,
            Standing::Duplicate => self.duplicates.remove(slot),
            Standing::Blocked => {
                self.blocked.remove(slot);
                self.unscanned = self.unscanned.min(self.blocked.len());
            }
            Standing::Ineligible | Standing::Victim => {}
        }
        before
    }

    fn is(&self, slot: usize, standing: Standing) -> bool {
        *self.standings.get(slot).unwrap_or(&Standing::Ineligible) == standing
    }

    /// Makes the replica a candidate, and the most recently used.
    pub(super) fn add_candidate(&mut self, slot: usize, size: usize) {
        self.set(slot, Standing::Candidate);
        self.log.push(Event::Used { slot, size });
    }

    pub(crate) fn remove(&mut self, slot: usize) {
        if self.set(slot, Standing::Ineligible) == Standing::Candidate {
            self.log.push(Event::Gone { slot });
        }
    }

    pub(super) fn add_duplicate(&mut self, slot: usize) {
        self.remove(slot);
        self.set(slot, Standing::Duplicate);
        self.duplicates.touch(slot);
    }

    /// The newest, since its buffer is the one that will need it last.
    pub(crate) fn next_duplicate(&mut self) -> Option<usize> {
        let is_spared =
            self.spares_duplicates && (self.candidates > 0 || self.next_chosen().is_some());
        self.duplicates.newest().filter(|_| !is_spared)
    }

    pub(crate) fn is_duplicate(&self, slot: usize) -> bool {
        self.is(slot, Standing::Duplicate)
    }

    pub(crate) fn is_victim(&self, slot: usize) -> bool {
        self.is(slot, Standing::Victim) || self.is(slot, Standing::Blocked)
    }

    pub(crate) fn is_ineligible(&self, slot: usize) -> bool {
        self.is(slot, Standing::Ineligible)
    }

    pub(crate) fn can_leave(&self, slot: usize) -> bool {
        !self.is_ineligible(slot) && !self.is(slot, Standing::Blocked)
    }

    /// Makes the replica leave before all others, whatever the policy says.
    pub(crate) fn displace(&mut self, slot: usize) {
        self.remove(slot);
        self.set(slot, Standing::Victim);
        self.displaced.push_back(slot);
    }

    pub(crate) fn next_displaced(&mut self) -> Option<usize> {
        first_victim(&mut self.displaced, &self.standings)
    }

    pub(crate) fn next_chosen(&mut self) -> Option<usize> {
        first_victim(&mut self.chosen, &self.standings)
    }

    /// Whether any replica might be able to leave.
    pub(crate) fn has_any(&mut self) -> bool {
        self.candidates + self.unscanned + self.duplicates.len() > 0
            || self.next_chosen().or(self.next_displaced()).is_some()
    }

    pub(crate) fn has_blocked(&self) -> bool {
        self.blocked.len() > 0
    }

    pub(crate) fn mark_blocked(&mut self, slot: usize) {
        if self.is(slot, Standing::Blocked) {
            self.unscanned = self.unscanned.saturating_sub(1);
        } else {
            self.set(slot, Standing::Blocked);
        }
        self.blocked.touch(slot);
    }

    pub(crate) fn rescan_blocked(&mut self) {
        self.unscanned = self.blocked.len();
    }

    pub(crate) fn next_blocked(&self) -> Option<usize> {
        self.blocked.oldest().filter(|_| self.unscanned > 0)
    }

    /// Asks that the policy choose until there are `count` victims. Returns whether it has any.
    pub(crate) fn want(&mut self, count: usize) -> bool {
        self.next_chosen();
        self.wanted = count.saturating_sub(self.chosen.len()).min(self.candidates);
        self.wanted > 0
    }

    pub(crate) fn is_choosing(&self) -> bool {
        self.wanted > 0 || self.policy.is_none()
    }

    pub(crate) fn start_policy_call(&mut self, tier: usize) -> Option<PolicyCall> {
        let is_due = self.wanted > 0 || self.log.len() >= MAX_EVENTS;
        Some(PolicyCall {
            tier,
            policy: self.policy.take_if(|_| is_due)?,
            events: std::mem::take(&mut self.log),
            wanted: self.wanted,
            victims: Vec::new(),
        })
    }

    pub(crate) fn end_policy_call(&mut self, call: PolicyCall) {
        self.policy = Some(call.policy);
        self.wanted = 0;
        // A slot that was used or freed meanwhile is no longer the one that the policy judged.
        let mut changed: Vec<usize> = self.log.iter().map(Event::slot).collect();
        changed.sort_unstable();
        for slot in call.victims {
            if changed.binary_search(&slot).is_err() {
                self.set(slot, Standing::Victim);
                self.chosen.push_back(slot);
            }
        }
    }
}

fn first_victim(queue: &mut VecDeque<usize>, standings: &[Standing]) -> Option<usize> {
    while queue
        .pop_front_if(|&mut slot| standings[slot] != Standing::Victim)
        .is_some()
    {}
    queue.front().copied()
}
