//! How a growth waits at a budget or a pool beneath the tier.

use std::sync::{Arc, Mutex};

use memory_core_handles::internal::wait::Turn;

/// A request's place in the queues beneath, from its first attempt on. It must be dropped with no
/// lock held.
pub(crate) type SharedTurn = Arc<Mutex<Option<Turn>>>;

#[derive(Clone)]
pub(crate) enum Patience {
    /// It has no time for other holders to spill, or is a spill, which they may be waiting for.
    None,
    /// As a call with no deadline, it waits for their spills, and soon passes their requests.
    Passes,
    /// It waits for their spills, and is refused while their requests wait.
    GivesWay,
    /// The tier could make no room of its own, so later requests must queue behind this one.
    Queues { turn: SharedTurn, may_wait: bool },
}

impl Patience {
    /// Whether it waits for other holders to spill.
    pub(crate) fn may_wait(&self) -> bool {
        match self {
            Self::None => false,
            Self::Passes | Self::GivesWay => true,
            Self::Queues { may_wait, .. } => *may_wait,
        }
    }

    pub(super) fn start_queueing(&mut self, turn: SharedTurn) {
        let may_wait = self.may_wait();
        *self = Self::Queues { turn, may_wait };
    }

    pub(super) fn stop_queueing(&mut self) -> Option<SharedTurn> {
        let Self::Queues { turn, may_wait } = self else {
            return None;
        };
        let turn = turn.clone();
        *self = if *may_wait {
            Self::GivesWay
        } else {
            Self::None
        };
        Some(turn)
    }
}
