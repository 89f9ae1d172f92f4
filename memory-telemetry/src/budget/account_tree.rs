//! A tree of accounts, each of which counts the bytes that are charged beneath it.

use std::collections::BTreeSet;
use std::iter;
use std::sync::Weak;

use memory_core_handles::Reclaim;

use crate::rule::AUTO_SHARE;

/// An account's index in its tree. It is reused once the account is closed.
pub(super) type Id = usize;

/// Resources are at the root, budgets in between and holders at the leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Resource,
    Budget(CapacityPolicy),
    Holder {
        /// Whether its bytes leave the resource's available figure as soon as they are charged.
        is_eager: bool,
    },
}

/// Which capacity a budget applies to the resources above it. Only an outermost budget's is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct CapacityPolicy {
    /// A capacity from the program, which replaces the observed ones.
    pub(super) stated: Option<u64>,
    /// Whether to stop at the automatic share, so that two such budgets cannot fill a resource.
    pub(super) leaves_margin: bool,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) role: Role,
    pub(super) limit: u64,
    pub(super) held: u64,
    pub(super) peak: u64,
    /// The part of `held` that belongs to eager holders.
    pub(super) eager: u64,
    /// Oldest first, which in a stack of wrappers is lowest first.
    pub(super) subscribers: Vec<Weak<dyn Reclaim>>,
    /// For a holder whose memory another holder is charged for, the innermost account that counts
    /// that charge. Its own charges stop beneath that account.
    counted_from: Option<Id>,
    parent: Option<Id>,
    children: BTreeSet<Id>,
}

/// The limit that refused a charge.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shortage {
    pub(super) account: Id,
    pub(super) limit: u64,
    pub(super) held: u64,
    pub(super) missing: u64,
    pub(super) is_resource: bool,
    /// The charge would not fit even if everything that could be released were.
    pub(super) can_never_fit: bool,
    /// Earlier requests wait under this limit, whether or not the charge would fit.
    pub(super) is_queued: bool,
}

#[derive(Debug, Default)]
pub(super) struct AccountTree {
    entries: Vec<Entry>,
    closed: Vec<Id>,
    /// The calls to its holders that are in progress.
    pub(super) reclaims: usize,
}

impl AccountTree {
    pub(super) fn open(&mut self, parent: Option<Id>, name: String, role: Role, limit: u64) -> Id {
        let entry = Entry {
            name,
            role,
            limit,
            held: 0,
            peak: 0,
            eager: 0,
            subscribers: Vec::new(),
            counted_from: None,
            parent,
            children: BTreeSet::new(),
        };
        let id = self.closed.pop().unwrap_or(self.entries.len());
        match self.entries.get_mut(id) {
            Some(closed) => *closed = entry,
            None => self.entries.push(entry),
        }
        if let Some(parent) = parent {
            self.entries[parent].children.insert(id);
        }
        id
    }

    /// Gives back what the account holds. Every account beneath it has been closed.
    pub(super) fn close(&mut self, id: Id) {
        self.uncharge(id, u64::MAX);
        if let Some(parent) = self.entries[id].parent.take() {
            self.entries[parent].children.remove(&id);
        }
        self.entries[id].subscribers.clear();
        self.closed.push(id);
    }

    pub(super) fn entry(&self, id: Id) -> &Entry {
        &self.entries[id]
    }

    pub(super) fn entry_mut(&mut self, id: Id) -> &mut Entry {
        &mut self.entries[id]
    }

    /// How a charge of `bytes` to `id` stands with each limit, from the inside out. `kept` is what
    /// `id` holds and cannot release while it waits.
    pub(super) fn shortages(
        &self,
        id: Id,
        bytes: u64,
        kept: u64,
    ) -> impl Iterator<Item = Shortage> {
        self.limits(id).map(move |(account, limit)| {
            let Entry { held, role, .. } = self.entries[account];
            let missing = (u128::from(held) + u128::from(bytes)).saturating_sub(limit.into());
            Shortage {
                account,
                limit,
                held,
                missing: missing.try_into().unwrap_or(u64::MAX),
                is_resource: role == Role::Resource,
                can_never_fit: limit.checked_sub(kept).is_none_or(|room| bytes > room),
                is_queued: false,
            }
        })
    }

    /// Charges `id` and the accounts above it if there is room, and returns whether there was.
    pub(super) fn try_charge(&mut self, id: Id, bytes: u64) -> bool {
        let fits = bytes <= self.room(id);
        if fits {
            self.adjust_held(id, |figure| figure + bytes);
        }
        fits
    }

    /// Like [`try_charge`](Self::try_charge), and says which limit is in the way.
    ///
    /// Of several shortages it gives the innermost, because room made there is room in all.
    pub(super) fn charge(&mut self, id: Id, bytes: u64, kept: u64) -> Result<(), Shortage> {
        let shortages = self.shortages(id, bytes, kept).filter(|it| it.missing > 0);
        if let Some(shortage) = shortages.min_by_key(|shortage| !shortage.can_never_fit) {
            return Err(shortage);
        }
        self.adjust_held(id, |figure| figure + bytes);
        Ok(())
    }

    /// Charges `id` whatever the limits, with as much of `bytes` as the totals can count.
    pub(super) fn overdraw(&mut self, id: Id, bytes: u64) {
        let countable = |account: Id| u64::MAX - self.entries[account].held;
        let bytes = self.charged_path(id).map(countable).fold(bytes, u64::min);
        self.adjust_held(id, |figure| figure + bytes);
    }

    /// Releases up to `bytes` of what `id` holds.
    pub(super) fn uncharge(&mut self, id: Id, bytes: u64) {
        let bytes = bytes.min(self.entries[id].held);
        self.adjust_held(id, |figure| figure - bytes);
    }

    /// The most that could be charged to `id` now.
    pub(super) fn room(&self, id: Id) -> u64 {
        let room = |(account, limit): (Id, u64)| limit.saturating_sub(self.entries[account].held);
        self.limits(id).map(room).fold(u64::MAX, u64::min)
    }

    /// The holders whose charges `top` counts, found without a look at any other part of the tree.
    pub(super) fn holders(&self, top: Id) -> Vec<(Id, &Entry)> {
        let (mut holders, mut unvisited) = (Vec::new(), vec![top]);
        while let Some(id) = unvisited.pop() {
            let entry = &self.entries[id];
            let is_counted = || self.charged_path(id).any(|above| above == top);
            match entry.role {
                _ if entry.held == 0 => {}
                Role::Holder { .. } => holders.extend(is_counted().then_some((id, entry))),
                _ => unvisited.extend(entry.children.iter().rev()),
            }
        }
        holders
    }

    /// The names of the budgets from the outermost down to `id`, with `/` between them.
    pub(super) fn budget_path(&self, id: Id) -> String {
        let entries = self.path_to_root(id).map(|id| &self.entries[id]);
        let budgets = entries.filter(|entry| matches!(entry.role, Role::Budget(_)));
        let mut names: Vec<&str> = budgets.map(|entry| &*entry.name).collect();
        names.reverse();
        names.join("/")
    }

    /// Notes that the memory of the holder `id`, which holds nothing yet, is already charged to each
    /// of `others`.
    pub(super) fn exempt(&mut self, id: Id, others: &[Id]) {
        let counts_it = |&account: &Id| {
            let mut paths = others.iter().flat_map(|&other| self.path_to_root(other));
            paths.any(|above| above == account)
        };
        let innermost = self.path_to_root(id).find(counts_it);
        self.entries[id].counted_from = innermost;
    }

    /// `id` and the accounts above it that count its charges.
    pub(super) fn charged_path(&self, id: Id) -> impl Iterator<Item = Id> {
        let end = self.entries[id].counted_from;
        self.path_to_root(id).take_while(move |&id| Some(id) != end)
    }

    fn path_to_root(&self, id: Id) -> impl Iterator<Item = Id> {
        iter::successors(Some(id), |&id| self.entries[id].parent)
    }

    /// The limits that apply to `id`, from the inside out.
    fn limits(&self, id: Id) -> impl Iterator<Item = (Id, u64)> {
        let mut policy = CapacityPolicy::default();
        let mut is_own_resource = true;
        self.charged_path(id).filter_map(move |id| {
            let entry = &self.entries[id];
            match entry.role {
                Role::Holder { .. } => None,
                Role::Budget(outer) => {
                    policy = outer;
                    Some((id, entry.limit))
                }
                Role::Resource => {
                    let capacity = match (policy.stated, is_own_resource) {
                        (Some(stated), true) => stated,
                        (Some(_), false) => u64::MAX,
                        (None, _) => entry.limit,
                    };
                    is_own_resource = false;
                    let share = policy.leaves_margin.then(|| AUTO_SHARE.of(capacity));
                    Some((id, share.unwrap_or(capacity)))
                }
            }
        })
    }

    fn adjust_held(&mut self, id: Id, change: impl Fn(u64) -> u64) {
        let is_eager = self.entries[id].role == Role::Holder { is_eager: true };
        let (mut next, end) = (Some(id), self.entries[id].counted_from);
        while let Some(id) = next.filter(|_| next != end) {
            let entry = &mut self.entries[id];
            entry.held = change(entry.held);
            entry.peak = entry.peak.max(entry.held);
            if is_eager {
                entry.eager = change(entry.eager);
            }
            next = entry.parent;
        }
    }
}
