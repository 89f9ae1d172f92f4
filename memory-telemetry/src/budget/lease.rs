//! Bytes reserved against a budget.

use std::fmt;
use std::sync::Weak;

use memory_core_handles::{Deadline, Reclaim, Result};

use super::account::Account;
use super::account_tree::Role;
use super::charge::Charge;
use super::handle::Budget;
use super::wait;

/// Bytes reserved against a [`Budget`] for memory that comes from elsewhere, such as a `Vec` or
/// another library. They are released on drop.
///
/// Every method takes `&self`, so its owner needs no lock on which a reclaim could deadlock.
///
/// ```
/// use memory_telemetry::{Budget, MemoryResource};
///
/// let budget = Budget::new(&MemoryResource::host(), "1MiB".parse()?)?;
/// let lease = budget.lease("sort", 4096)?;
/// lease.grow(4096)?;
/// assert_eq!(budget.held_bytes(), 8192);
/// drop(lease);
/// assert_eq!(budget.held_bytes(), 0);
/// # Ok::<(), memory_core::Error>(())
/// ```
#[must_use = "the bytes are released when the lease is dropped"]
pub struct Lease {
    /// Before the budget, so that it closes first.
    account: Account,
    budget: Budget,
}

impl Budget {
    /// Reserves `bytes` for memory that `holder` gets elsewhere. It asks others to reclaim, but
    /// does not wait for them to finish with what they use.
    pub fn lease(&self, holder: impl Into<String>, bytes: u64) -> Result<Lease> {
        let lease = Lease::empty(self, holder.into(), false);
        lease.grow(bytes).map(|()| lease)
    }

    /// Like [`lease`](Self::lease), but waits in turn for room until `deadline`.
    pub fn lease_until(
        &self,
        holder: impl Into<String>,
        bytes: u64,
        deadline: impl Into<Deadline>,
    ) -> Result<Lease> {
        let lease = Lease::empty(self, holder.into(), false);
        lease.grow_until(bytes, deadline).map(|()| lease)
    }

    /// Like [`lease`](Self::lease), on any executor. It takes its place among the waiting requests
    /// when it is first polled, and waits until there is room or it is dropped. Holders are asked
    /// to reclaim on a shared background thread, so no poll blocks.
    pub fn lease_async(
        &self,
        holder: impl Into<String>,
        bytes: u64,
    ) -> impl Future<Output = Result<Lease>> + Send {
        self.lease_beside(holder.into(), bytes, 0)
    }

    /// A new lease for a holder that has `kept` already.
    fn lease_beside(
        &self,
        holder: String,
        bytes: u64,
        kept: u64,
    ) -> impl Future<Output = Result<Lease>> + Send + use<> {
        let mut lease = Some(Lease::empty(self, holder, false));
        wait::in_turn_async(Deadline::NEVER, true, move || {
            let empty = lease.as_ref().expect("no attempt follows a success");
            empty.charge(bytes, || kept, Some(Deadline::NEVER), "lease")?;
            Ok(lease.take().expect("it was there a moment ago"))
        })
    }
}

impl Lease {
    pub(super) fn empty(budget: &Budget, holder: String, is_eager: bool) -> Self {
        let role = Role::Holder { is_eager };
        Self {
            account: Account::open(Some(budget.account()), holder, role, u64::MAX),
            budget: budget.clone(),
        }
    }

    /// The bytes that it reserves.
    pub fn bytes(&self) -> u64 {
        self.account.read(|entry| entry.held)
    }

    /// The budget that it is charged to.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Reserves `bytes` more, as [`Budget::lease`] does. On failure it is unchanged.
    pub fn grow(&self, bytes: u64) -> Result<()> {
        self.extend(bytes, None)
    }

    /// Like [`grow`](Self::grow), but waits for room until `deadline`.
    pub fn grow_until(&self, bytes: u64, deadline: impl Into<Deadline>) -> Result<()> {
        self.extend(bytes, Some(deadline.into()))
    }

    /// Like [`grow`](Self::grow), and waits as [`Budget::lease_async`] does. If the future is
    /// dropped, the lease is unchanged.
    pub async fn grow_async(&self, bytes: u64) -> Result<()> {
        let holder = self.account.read(|entry| entry.name.clone());
        let more = self.budget.lease_beside(holder, bytes, self.kept()).await?;
        let mut tree = self.account.tree();
        tree.uncharge(more.account.id, bytes);
        tree.overdraw(self.account.id, bytes);
        drop(tree);
        Ok(())
    }

    /// Reserves `bytes` more even if that passes a limit, for memory that is already in use. It
    /// never waits and asks no holder. Other requests under such a limit must then make room for
    /// the excess as well as for themselves.
    pub fn overdraw(&self, bytes: u64) {
        if let Some(mut tree) = self.account.own_tree() {
            tree.overdraw(self.account.id, bytes);
        }
    }

    /// Releases `bytes`, or everything if it has less.
    pub fn shrink(&self, bytes: u64) {
        self.account.uncharge(bytes);
    }

    /// Lets the budget ask `holder` to give memory back. It answers by shrinking this lease.
    pub fn subscribe(&self, holder: Weak<dyn Reclaim>) {
        self.account.subscribe(holder);
    }

    /// Notes that its memory is already charged to `budgets`, and so to all that are around them.
    pub(super) fn exempt_from(&self, budgets: &[Budget]) {
        let accounts = budgets.iter().map(Budget::account);
        let related = accounts.filter(|account| account.shares_tree_with(&self.account));
        let ids: Vec<_> = related.map(|account| account.id).collect();
        if let Some(mut tree) = self.account.own_tree() {
            tree.exempt(self.account.id, &ids);
        }
    }

    /// What stays reserved while it grows. A subscriber may shrink this very lease to make room.
    fn kept(&self) -> u64 {
        (self.account).read(|e| if e.subscribers.is_empty() { e.held } else { 0 })
    }

    fn extend(&self, bytes: u64, deadline: Option<Deadline>) -> Result<()> {
        self.charge(bytes, || self.kept(), deadline, "lease")
    }

    pub(super) fn charge(
        &self,
        bytes: u64,
        kept: impl FnOnce() -> u64,
        deadline: Option<Deadline>,
        operation: &'static str,
    ) -> Result<()> {
        self.account.check(operation)?;
        if self.account.charge_at_once(bytes) {
            return Ok(());
        }
        let charge = Charge {
            bytes,
            kept: kept(),
            deadline,
        };
        self.budget.charge(&self.account, charge, operation)
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("holder", &self.account.read(|entry| entry.name.clone()))
            .field("bytes", &self.bytes())
            .field("budget", &self.budget)
            .finish()
    }
}
