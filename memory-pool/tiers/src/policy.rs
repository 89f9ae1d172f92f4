//! Which buffer leaves a tier next.

use std::fmt;

use super::growth::grow_to;

/// Chooses which buffer leaves one tier next. [`Lru`] is the default.
///
/// A buffer is known by its slot: a small number, fit to index a vector, that is reused once the
/// buffer has left. A slot is admitted, touched any number of times, and then either removed or
/// evicted. If an evicted buffer turns out to be in use, it stays and is admitted again.
///
/// The calls come in order but in batches, on any thread, with no lock held. Evictions wait for
/// them, so a policy that itself asks its tiers for room times out. One that panics, evicts a slot
/// that it does not have or withholds one that it has is replaced by [`Lru`].
pub trait EvictionPolicy: Send + 'static {
    /// A buffer of `size` bytes has become a candidate.
    fn admit(&mut self, slot: usize, size: usize);

    /// A candidate was used.
    fn touch(&mut self, slot: usize);

    /// A candidate was freed, or has moved for another reason.
    fn remove(&mut self, slot: usize);

    /// Chooses a candidate and forgets it. `None` means that there are none.
    fn evict(&mut self) -> Option<usize>;
}

/// Evicts the buffer that has gone unused for longest, in constant time.
#[derive(Default)]
pub struct Lru {
    /// A ring through node 0. Slot `s` is node `s + 1`, which links to itself while it is absent.
    links: Vec<Link>,
    len: usize,
}

#[derive(Clone, Copy)]
struct Link {
    older: u32,
    newer: u32,
}

impl Link {
    fn alone(node: usize) -> Self {
        let node = node as u32;
        Self {
            older: node,
            newer: node,
        }
    }
}

impl Lru {
    /// A policy with no candidates.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn newest(&self) -> Option<usize> {
        (self.links.first()?.older as usize).checked_sub(1)
    }

    pub(super) fn oldest(&self) -> Option<usize> {
        (self.links.first()?.newer as usize).checked_sub(1)
    }
}

impl EvictionPolicy for Lru {
    fn admit(&mut self, slot: usize, _size: usize) {
        self.touch(slot);
    }

    fn touch(&mut self, slot: usize) {
        // The tiers use no slot this large.
        let Ok(node) = u32::try_from(slot.saturating_add(1)) else {
            return;
        };
        grow_to(&mut self.links, slot + 2, Link::alone);
        self.remove(slot);
        let older = std::mem::replace(&mut self.links[0].older, node);
        self.links[older as usize].newer = node;
        self.links[node as usize] = Link { older, newer: 0 };
        self.len += 1;
    }

    fn remove(&mut self, slot: usize) {
        let node = slot.saturating_add(1);
        if let Some(&Link { older, newer }) = self.links.get(node)
            && older as usize != node
        {
            self.links[older as usize].newer = newer;
            self.links[newer as usize].older = older;
            self.links[node] = Link::alone(node);
            self.len -= 1;
        }
    }

    fn evict(&mut self) -> Option<usize> {
        self.oldest().inspect(|&slot| self.remove(slot))
    }
}

impl fmt::Debug for Lru {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lru").field("len", &self.len).finish()
    }
}
