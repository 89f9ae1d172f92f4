//! A deadline in a value that can be kept and used for many calls.

use std::any::TypeId;
use std::time::Duration;

use crate::Deadline;

#[derive(Clone, Copy, Debug)]
pub enum TimeLimit {
    Until(Deadline),
    /// Counted from the start of each call.
    For(Duration),
}

impl TimeLimit {
    /// A `Duration` is a fixed time once it has been converted, so only its type tells it apart.
    #[inline]
    pub fn of<T: Into<Deadline>>(limit: T) -> Self {
        let deadline = limit.into();
        if typeid::of::<T>() == TypeId::of::<Duration>()
            && let Some(wait) = deadline.remaining()
        {
            return Self::For(wait);
        }
        Self::Until(deadline)
    }

    /// The deadline of a call that starts now.
    #[inline]
    pub fn start(self) -> Deadline {
        match self {
            Self::Until(deadline) => deadline,
            Self::For(wait) => wait.into(),
        }
    }
}
