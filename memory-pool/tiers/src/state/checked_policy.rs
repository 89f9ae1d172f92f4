//! Calling a user's eviction policy, and replacing it if it panics or breaks its contract.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::growth::grow_to;
use crate::{EvictionPolicy, Lru};

/// What happened to a replica since the policy was last called.
#[derive(Clone, Copy)]
pub(super) enum Event {
    Used { slot: usize, size: usize },
    Gone { slot: usize },
}

impl Event {
    pub(super) fn slot(&self) -> usize {
        let (Self::Used { slot, .. } | Self::Gone { slot }) = *self;
        slot
    }
}

/// A policy, with a separate record of its slots against which its answers are checked.
pub(super) struct CheckedPolicy {
    policy: Box<dyn EvictionPolicy>,
    members: Vec<bool>,
    count: usize,
}

/// A policy that has been taken out of the state, to be called with no lock held.
pub(crate) struct PolicyCall {
    pub(crate) tier: usize,
    pub(super) policy: CheckedPolicy,
    pub(super) events: Vec<Event>,
    pub(super) wanted: usize,
    pub(super) victims: Vec<usize>,
}

impl PolicyCall {
    pub(crate) fn run(&mut self) {
        let mut events = std::mem::take(&mut self.events).into_iter();
        // An event is recorded before the policy sees it, so the replacement can carry on.
        while !catch_unwind(AssertUnwindSafe(|| self.call_policy(&mut events))).unwrap_or(false) {
            let broken = self.policy.fall_back();
            let _ = catch_unwind(AssertUnwindSafe(|| {
                tracing::warn!(tier = self.tier, "the eviction policy failed; using LRU");
                drop(broken);
            }));
        }
    }

    /// Returns whether the policy kept its contract.
    fn call_policy(&mut self, events: &mut impl Iterator<Item = Event>) -> bool {
        let checked = &mut self.policy;
        events.for_each(|event| checked.apply(event));
        while self.victims.len() < self.wanted && checked.count > 0 {
            match checked.policy.evict() {
                Some(slot) if checked.members.get(slot) == Some(&true) => {
                    checked.set_member(slot, false);
                    self.victims.push(slot);
                }
                _ => return false,
            }
        }
        true
    }
}

impl CheckedPolicy {
    pub(super) fn new(policy: Box<dyn EvictionPolicy>) -> Self {
        Self {
            policy,
            members: Vec::new(),
            count: 0,
        }
    }

    /// Returns whether it was a member before.
    fn set_member(&mut self, slot: usize, member: bool) -> bool {
        grow_to(&mut self.members, slot + 1, |_| false);
        let was = std::mem::replace(&mut self.members[slot], member);
        self.count = self.count + usize::from(member) - usize::from(was);
        was
    }

    fn apply(&mut self, event: Event) {
        let slot = event.slot();
        let was_member = self.set_member(slot, matches!(event, Event::Used { .. }));
        match (event, was_member) {
            (Event::Used { .. }, true) => self.policy.touch(slot),
            (Event::Used { size, .. }, false) => self.policy.admit(slot, size),
            (Event::Gone { .. }, true) => self.policy.remove(slot),
            (Event::Gone { .. }, false) => {}
        }
    }

    fn fall_back(&mut self) -> Box<dyn EvictionPolicy> {
        let mut lru = Lru::new();
        (0..self.members.len())
            .filter(|&slot| self.members[slot])
            .for_each(|slot| lru.touch(slot));
        std::mem::replace(&mut self.policy, Box::new(lru))
    }
}
