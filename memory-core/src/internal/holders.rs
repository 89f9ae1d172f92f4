//! The list behind `Backend::subscribe`.

use std::sync::{Arc, Mutex, Weak};

use super::lock;
use crate::Reclaim;

/// The holders that have subscribed to a backend.
#[derive(Debug, Default)]
pub struct Holders(Mutex<Vec<Weak<dyn Reclaim>>>);

impl Holders {
    /// Adds `holder`, unless it is there, and forgets those that are gone.
    pub fn add(&self, holder: Weak<dyn Reclaim>) {
        let mut holders = lock(&self.0);
        holders.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&holder));
        holders.push(holder);
    }

    /// Those that are alive, oldest first, to be called with no lock held.
    pub fn alive(&self) -> Vec<Arc<dyn Reclaim>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}
