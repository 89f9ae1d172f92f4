//! What the cache tells a router.

use std::mem;

use serde::{Deserialize, Serialize};

/// A change in what a cache holds. A `tier` is the fastest one that has the block, from zero.
///
/// A key is serialised as 32 hexadecimal digits, since most JSON parsers round so large a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CacheEvent {
    /// A block was published, or found in the store.
    Stored {
        /// The block's key.
        #[serde(with = "hex")]
        key: u128,
        /// The key of the block before it.
        #[serde(with = "optional_hex")]
        parent: Option<u128>,
        /// Where it is.
        tier: usize,
    },
    /// The fastest tier that has a block is now another one.
    Moved {
        /// The block's key.
        #[serde(with = "hex")]
        key: u128,
        /// Where it is now.
        tier: usize,
    },
    /// A block has left every tier.
    Removed {
        /// The block's key.
        #[serde(with = "hex")]
        key: u128,
    },
    /// The queue was full. Start again from [`resync_events`](crate::PrefixCache::resync_events).
    Gap {
        /// How many events are missing here.
        lost: u64,
    },
}

mod hex {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(key: &u128, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{key:032x}"))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u128, D::Error> {
        let text = String::deserialize(from)?;
        u128::from_str_radix(&text, 16)
            .map_err(|_| de::Error::invalid_value(de::Unexpected::Str(&text), &"a hexadecimal key"))
    }
}

mod optional_hex {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    #[serde(transparent)]
    struct Key(#[serde(with = "super::hex")] u128);

    pub(super) fn serialize<S: Serializer>(key: &Option<u128>, to: S) -> Result<S::Ok, S::Error> {
        key.map(Key).serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<u128>, D::Error> {
        Ok(Option::deserialize(from)?.map(|Key(key)| key))
    }
}

/// A bounded queue. It is only ever emptied whole, so what it drops always follows what it has.
pub(crate) struct EventQueue {
    events: Vec<CacheEvent>,
    capacity: usize,
    lost: u64,
}

impl EventQueue {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            events: Vec::new(),
            capacity,
            lost: 0,
        }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.capacity > 0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(crate) fn push(&mut self, event: CacheEvent) {
        if self.events.len() < self.capacity {
            self.events.push(event);
        } else if self.is_enabled() {
            self.lost += 1;
        }
    }

    pub(crate) fn take(&mut self) -> Vec<CacheEvent> {
        let (mut events, lost) = (mem::take(&mut self.events), mem::take(&mut self.lost));
        events.extend((lost > 0).then_some(CacheEvent::Gap { lost }));
        events
    }
}
